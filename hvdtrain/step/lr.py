"""Sets an optimizer's learning rates from the schedule, or from the user's torch scheduler combined with our warmup."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from hvdtrain.checkpoint import StateDict, copied, plain_state
from hvdtrain.errors import InputError
from hvdtrain.plan.steps import Plan
from hvdtrain.results import ValidationResult
from hvdtrain.schedule import Schedule, ScheduleSettings, peak_lr
from hvdtrain.step.overrides import SchedulerFactory

SHARE_OF_PEAK = "share_of_peak"  # a key of each parameter group that was added during the run
LR_SCALE = "lr_scale"  # timm's key for a group's learning rate multiplier


class LearningRate:
    """Applies the learning rate schedule to an optimizer's parameter groups, or steps the user's scheduler."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, settings: ScheduleSettings, scheduler: SchedulerFactory | None = None
    ) -> None:
        self._optimizer = optimizer
        # The schedule drives the group with the highest rate. The others keep their ratio to it.
        self.own = [float(group["lr"]) for group in optimizer.param_groups]
        self._ratios = [
            group.get(LR_SCALE, 1.0) * (rate / max(self.own) if max(self.own) else 1.0)
            for group, rate in zip(optimizer.param_groups, self.own, strict=True)
        ]
        peak, self.derivation = peak_lr(settings) or (max(self.own), "the optimizer's")
        self.schedule = Schedule.of(settings, peak)
        self.scheduler = None
        if scheduler:
            self._set([peak * ratio for ratio in self._ratios])
            self.scheduler = scheduler(optimizer)
            if getattr(self.scheduler, "optimizer", None) is not optimizer:
                raise InputError("scheduler= must return a torch scheduler of the optimizer that it is given.")
            self.schedule = dataclasses.replace(self.schedule, decay="constant")

    def fit_to(self, plan: Plan) -> None:
        """Aligns the warmup and the decay with the steps of the run's plan."""
        self.schedule = self.schedule.for_steps(plan.global_batch, plan.epoch_images, plan.steps_per_epoch)

    def _set(self, rates: list[float]) -> None:
        for group, rate in zip(self._optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def _share_of_added(self, group: dict[str, Any]) -> float:
        """Returns the learning rate multiplier of a parameter group that was added during the run.

        If the group came with its own rate, that is its peak. Otherwise it is as if it had been there from the start.
        """
        if SHARE_OF_PEAK not in group:
            whole = max(self.own) if group["lr"] == self._optimizer.defaults.get("lr") else self.schedule.peak
            group[SHARE_OF_PEAK] = group.get(LR_SCALE, 1.0) * (float(group["lr"]) / whole if whole else 1.0)
        return group[SHARE_OF_PEAK]

    @contextlib.contextmanager
    def applied(self, rate: float) -> Iterator[float]:
        """Sets each group's learning rate from the schedule's `rate` for one optimizer step, and yields the highest."""
        if not self.scheduler:
            added = map(self._share_of_added, self._optimizer.param_groups[len(self._ratios) :])
            self._set([rate * ratio for ratio in (*self._ratios, *added)])
            yield rate
            return
        groups = self._optimizer.param_groups
        for group in groups[len(self._ratios) :]:
            if SHARE_OF_PEAK not in group and group["lr"] == self._optimizer.defaults.get("lr"):
                group["lr"] = self._share_of_added(group) * max(float(g["lr"]) for g in groups[: len(self._ratios)])
        # Most schedulers compute each rate from the one before, so their own values are restored afterwards.
        theirs = [float(group["lr"]) for group in self._optimizer.param_groups]
        warmup_factor = rate / self.schedule.peak if self.schedule.peak else 1
        self._set([warmup_factor * value for value in theirs])
        yield warmup_factor * max(theirs)
        self._set(theirs)

    def after_step(self, *, is_due: bool) -> None:
        if self.scheduler and is_due and not isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step()

    def after_validation(self, result: ValidationResult, criterion: tuple[str, str]) -> None:
        """Steps a ReduceLROnPlateau scheduler, if there is one, with a metric from the validation.

        That is the metric that picks the best model if the scheduler's mode suits it, and otherwise the loss or
        accuracy.
        """
        if not isinstance(self.scheduler, ReduceLROnPlateau):
            return
        (name, mode), metrics = criterion, result.metrics
        usual = ["loss"] if self.scheduler.mode == "min" else ["acc1", "mAP", "r2"]
        candidates = [name, *usual] if mode == self.scheduler.mode else usual
        watched = [metrics[name] for name in candidates if name in metrics]
        if not watched:
            raise InputError(
                "ReduceLROnPlateau(mode='max') needs a value that rises, and the targets give no accuracy. "
                "Use mode='min' to watch the loss, or name a metric of yours with best_metric and best_mode='max'."
            )
        self.scheduler.step(watched[0])

    def state_dict(self) -> StateDict | None:
        return plain_state(self.scheduler) if self.scheduler else None

    def load_state_dict(self, state: StateDict | None) -> None:
        if self.scheduler and state:
            self.scheduler.load_state_dict(copied(state))
