"""Measures gradient noise and step time during a run, and from them sets the batch size and a learning rate gain."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvdtrain.adaptive.choice import Bounds, choose, goodput
from hvdtrain.adaptive.fixed import FixedBatch
from hvdtrain.adaptive.noise import Noise, gain
from hvdtrain.adaptive.norms import Norms, combined
from hvdtrain.adaptive.timing import BatchSizes, Clock, StepTime
from hvdtrain.cluster.gradients import BeforeSending, NamedParameters
from hvdtrain.cluster.team import Team
from hvdtrain.errors import InputError
from hvdtrain.plan.steps import Plan, Progress, Step
from hvdtrain.system.device import room_to_grow
from hvdtrain.system.terminal import duration

_REVIEW_STEPS = 32
_FEWEST_LAPS = 8
_SMALLEST = 16  # BatchNorm's statistics get poor in smaller micro-batches
# Computing a norm costs about as much as training on one sample. So with small micro-batches only every few steps are
# measured: one for each 128 samples of a micro-batch, and at least one step in 8.
_SAMPLES_A_MEASUREMENT, _RAREST = 128, 8
_SECOND_MOMENTS = (torch.optim.RMSprop, torch.optim.Adagrad, torch.optim.Adafactor)  # beside Adam's family


class BatchSettings(NamedTuple):
    batch_size: int
    global_batch_size: int
    adaptive_batch: int | None
    min_batch_size: int | None
    max_batch_size: int | None


def batch_control(given: BatchSettings, team: Team, device: torch.device, samples: int) -> FixedBatch:
    """Returns the controller of the run's batch size, fixed or adaptive. `samples` is the data set's size, or 0."""
    start = BatchSizes(given.batch_size, given.global_batch_size)
    if not given.adaptive_batch:
        return FixedBatch(start)
    most = min(given.adaptive_batch, max(start.global_batch, samples or given.adaptive_batch))
    if not 4 <= start.global_batch <= most:
        raise InputError(
            f"--adaptive-batch {given.adaptive_batch} is the largest global batch, and the run would start from "
            f"{start.global_batch}. The start must be between 4 and the largest; set it with --global-batch-size."
        )
    largest = given.max_batch_size or most
    smallest = given.min_batch_size or min(start.batch_size, start.global_batch // 2, largest, _SMALLEST)
    limit = min(largest, start.global_batch // 2)
    if smallest > limit:
        raise InputError(
            f"--min-batch-size {smallest} is above --max-batch-size, or half the starting batch. Lower it to {limit}."
        )
    return AdaptiveBatch(Bounds(start, most, smallest, largest), team, device)


class AdaptiveBatch(FixedBatch):
    """Changes the batch size during a run.

    All workers share their measurements, and so make the same choice together.
    """

    def __init__(self, bounds: Bounds, team: Team, device: torch.device) -> None:
        super().__init__(bounds.fitted(bounds.start))
        self._bounds, self._team, self._device = bounds, team, device
        self._noise, self._times, self._clock = Noise(self.start.global_batch), StepTime(), Clock(device)
        self._norms: Norms | None = None
        self._by_epoch: dict[int, tuple[float, float]] = {}  # signal and variance
        self._steps = 0
        self._tried = self.sizes.batch_size  # the largest micro-batch so far
        self._room = math.inf  # how many times that micro-batch would fit in memory
        self._is_new_machine = True

    def watch(self, parameters: NamedParameters) -> None:
        self._norms = Norms(parameters, self._team.cluster.rank, self._team.cluster.size, self._device)

    @property
    def _interval(self) -> int:
        return min(_RAREST, -(-_SAMPLES_A_MEASUREMENT // self.sizes.batch_size))

    @property
    def _measuring(self) -> Norms | None:
        return None if self._steps % self._interval else self._norms

    def begin_step(self) -> None:
        self._clock.begin()
        if self._norms:
            self._norms.forget_parts()

    def backward(self, samples: int) -> AbstractContextManager[BeforeSending | None]:
        norms = self._measuring
        return norms.of_part(samples) if norms else contextlib.nullcontext()

    def waiting(self) -> AbstractContextManager[None]:
        return self._clock.phase("waiting")

    def summed(self, loss_scale: Tensor | float = 1.0) -> None:
        if norms := self._measuring:
            norms.of_whole(loss_scale / self.sizes.global_batch)

    @property
    def _gain(self) -> float:
        return gain(self._noise.signal, self._noise.variance, self.sizes.global_batch / self.start.global_batch)

    @contextlib.contextmanager
    def updating(self, optimizer: torch.optim.Optimizer) -> Iterator[float]:
        divides_by_noise = "betas" in optimizer.defaults or isinstance(optimizer, _SECOND_MOMENTS)
        factor = math.sqrt(self._gain) if divides_by_noise else self._gain
        rates = [group["lr"] for group in optimizer.param_groups]
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * factor
        try:
            with self._clock.phase("updating"):
                yield factor
        finally:
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate

    def end_step(self, step: Step) -> BatchSizes:
        if step.images == self.sizes.global_batch:
            self._clock.end()
        self._steps += 1
        if self._steps % _REVIEW_STEPS:
            return self.sizes
        self.settle()
        self._by_epoch[step.before.epoch] = self._noise.signal, self._noise.variance
        return self._best()

    def settle(self) -> None:
        shares = self._norms.take() if self._norms else []
        laps = self._clock.take() if self._clock.laps >= _FEWEST_LAPS else []
        room = room_to_grow(self._device, self._team.cluster.local_size) if laps else 1.0
        all_shares, all_laps, rooms = zip(*self._team.gather((shares, laps, room)), strict=True)
        for of_step in zip(*all_shares, strict=True):
            self._noise.add(combined(of_step), stands_for=self._interval * self.sizes.global_batch)
        if laps:
            self._times.add(self.sizes, all_laps, is_new_machine=self._is_new_machine)
            self._is_new_machine = False
            self._tried = max(self._tried, self.sizes.batch_size)
            self._room = min(rooms)

    def _goodput(self, workers: int, signal: float, variance: float) -> Callable[[BatchSizes], float]:
        return goodput(self._times, workers, signal, variance, self.start.global_batch)

    def _allowed(self) -> Bounds:
        """Returns the limits on the batch sizes.

        The micro-batch may not grow if twice its size would not fit in memory.
        """
        if self._room >= 2:
            return self._bounds
        return dataclasses.replace(self._bounds, largest=min(self._bounds.largest, self._tried))

    def _best(self) -> BatchSizes:
        if not (self._noise.is_known and self._times.of_pass):
            return self.sizes
        workers = self._team.cluster.size
        # The time model is trusted only up to twice the largest micro-batch that it has seen.
        candidates = [x for x in self._allowed().candidates(workers) if x.batch_size <= 2 * self._tried]
        return choose(self.sizes, candidates, self._goodput(workers, self._noise.signal, self._noise.variance))

    def adopt(self, sizes: BatchSizes) -> str:
        self._clock.take()  # discards the timings of the old sizes
        self.sizes = sizes
        return f"{self._describe()}, with a gain of {self._gain:.2f}."

    @property
    def can_back_off(self) -> bool:
        return self.sizes.batch_size > self._bounds.smallest

    def back_off(self) -> BatchSizes:
        self.settle()
        size = max(self._bounds.smallest, self.sizes.batch_size // 2)
        self._bounds = dataclasses.replace(self._bounds, largest=size)
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        return self._bounds.fitted(self.sizes)

    def values(self) -> dict[str, float]:
        values = {"batch_size": self.sizes.batch_size, "gain": self._gain}
        if self._noise.count:
            values |= {"signal": self._noise.signal, "variance": self._noise.variance}
        if self._times.of_pass:
            merit = self._goodput(self._team.cluster.size, self._noise.signal, self._noise.variance)
            values["goodput"] = merit(self.sizes)
        return values

    def forecast(self, plan: Plan, progress: Progress) -> list[str]:
        """Returns a notice that predicts the training time on more workers, with the best batch size for each epoch.

        It covers the rest of the run, or the whole run if that has ended.
        """
        if not (self._noise.is_known and self._times.of_pass and plan.size):
            return ["The run was too short, or its data has no length, so there is no prediction for more workers."]
        left, latest = plan.epochs - plan.epochs_done(progress), (self._noise.signal, self._noise.variance)
        whole = [(1.0, self._by_epoch.get(epoch, latest)) for epoch in range(plan.epochs)]

        def seconds(workers: int) -> float:
            candidates = list(self._allowed().candidates(workers))
            return sum(
                epochs
                * plan.size
                / self._times.throughput(max(candidates, key=self._goodput(workers, *noise)), workers)
                for epochs, noise in ([(left, latest)] if left else whole)
            )

        now = self._team.cluster.size
        times = ", ".join(f"{duration(seconds(multiple * now))} on {multiple * now}" for multiple in (2, 4, 8))
        network = "the same network" if max(self._times.of_communication) > 1 else "free communication"
        return [
            f"Prediction: training {'the rest' if left else 'the whole run'} would take {times} workers, against "
            f"{duration(seconds(now))} on {now}. It assumes like workers and {network}."
        ]

    def state_dict(self) -> dict[str, Any]:
        return {
            "layout": tuple(self.sizes),
            "workers": self._team.cluster.size,
            "steps": self._steps,
            "noise": dataclasses.asdict(self._noise),
            "times": dataclasses.asdict(self._times),
            "by_epoch": dict(self._by_epoch),
        }

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Restores the measurements and batch sizes.

        What fits in memory is not restored: this may be another machine.
        """
        assert state
        state = copy.deepcopy(state)
        self._noise, self._times = Noise(**state["noise"]), StepTime(**state["times"])
        self._steps, self._by_epoch = state["steps"], state["by_epoch"]
        self.sizes = self._bounds.fitted(BatchSizes(*state["layout"]))
        self._tried = self.sizes.batch_size
        if state["workers"] != self._team.cluster.size:
            self.sizes = self._best()
