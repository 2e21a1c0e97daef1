"""Saves and restores everything that the user has handed to a `Loop`."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from hvdtrain.checkpoint import Checkpoint, StateDict, copied, plain_state
from hvdtrain.data.own import checks
from hvdtrain.data.split import Split
from hvdtrain.models import buffers
from hvdtrain.models.state_dicts import load_state
from hvdtrain.own_loop.collectives import Accumulator
from hvdtrain.run import consistency, summary
from hvdtrain.run.session import Session
from hvdtrain.step.batchnorm import merge_shares
from hvdtrain.step.update import Update


class LoopState:
    """Holds the models, optimizers and other objects that the user has handed to a `Loop`, for saving and restoring."""

    runs_user_code = True

    def __init__(self, session: Session, data: str | None, sampled_targets: checks.SampledTargets) -> None:
        self._session, self._team = session, session.team
        self._data, self._sampled_targets = data, sampled_targets
        self.modules: list[nn.Module] = []
        self.updates: list[Update] = []
        self.finished_epochs = 0  # whose whole body has run, the user's validation included
        self._kept: dict[str, Any] = {}
        self._samples = 0  # that this worker has trained on since the last merge
        self._summed: dict[str, Any] = {}  # the Accumulators' states, at the last merge

    def add_optimizer(self, model: nn.Module, update: Update) -> None:
        if model not in self.modules:
            self.modules.append(model)
        self.updates.append(update)

    def keep(self, parts: Mapping[str, Any]) -> None:
        self._kept |= parts

    def count_samples(self, samples: int) -> None:
        self._samples += samples

    def finish_epoch(self) -> None:
        """Notes that the user's code for an epoch has run to its end, so that a resume does not run it again."""
        self.finished_epochs = self._session.stepper.progress.epoch

    @property
    def splits(self) -> Sequence[Split]:
        return [self._session.stepper.loader.split]

    @property
    def has_ended(self) -> bool:
        stepper = self._session.stepper
        return stepper.is_over and self.finished_epochs == stepper.progress.epoch

    def header(self) -> list[str]:
        session, cluster = self._session, self._team.cluster
        return [
            summary.workers_line(cluster, session.prefetcher),
            summary.batch_line(session.stepper.plan, cluster.size, session.config.adaptive_batch),
        ]

    def fingerprints(self) -> dict[str, str | None]:
        kinds = [type(part).__name__ for part in (*self.modules, *(update.optimizer for update in self.updates))]
        return {"training data": self._data, "parts": ", ".join([*kinds, *sorted(self._kept)])}

    def merge(self) -> None:
        """Averages BatchNorm's statistics over the workers, by their samples. Other buffers become rank 0's."""
        if total := sum(self._team.gather(self._samples)):
            named = itertools.chain(*(module.named_buffers() for module in self.modules))
            means = dict.fromkeys(x for name, x in named if name.endswith(("running_mean", "running_var")))
            merge_shares([(buffer, self._samples / total) for buffer in means], self._team.cluster)
            for module in self.modules:
                buffers.share(module, self._team.cluster)
        self._samples = 0
        self._summed = {name: part.state_dict() for name, part in self._kept.items() if isinstance(part, Accumulator)}

    def snapshot(self, copy: Callable[[Any], Any]) -> Checkpoint:
        return Checkpoint(
            finished_epochs=self.finished_epochs,
            sampled_targets=self._sampled_targets,
            models=[copy(module.state_dict()) for module in self.modules],
            optimizers=[copy(update.optimizer.state_dict()) for update in self.updates],
            parameter_lists=[copy(update.parameters.state_dict()) for update in self.updates],
            scalers=[update.scaler.state_dict() for update in self.updates],
            kept={name: plain_state(part) for name, part in self._kept.items() if name not in self._summed}
            | self._summed,
        )

    def prepare(self, saved: Checkpoint) -> None:
        """Does nothing before a checkpoint is loaded, since in a `Loop` the user sets the models' training modes."""

    def restore(self, saved: Checkpoint) -> None:
        checks.require_same_targets(saved["sampled_targets"], self._sampled_targets, "--output")
        with consistency.explaining_misfit("the run"):
            for module, state in self.models(saved):
                load_state(module, state)
            states = saved["optimizers"], saved["parameter_lists"], saved["scalers"]
            for update, optimizer, parameters, scaler in zip(self.updates, *states, strict=True):
                update.restore(optimizer, parameters, scaler)
        for name, part in self._kept.items():
            part.load_state_dict(copied(saved["kept"][name]))
        self.finished_epochs = saved["finished_epochs"]

    def models(self, snapshot: Checkpoint) -> list[tuple[nn.Module, StateDict]]:
        return list(zip(self.modules, snapshot["models"], strict=True))

    def outcome(self, seconds: float | None) -> list[str]:
        return []
