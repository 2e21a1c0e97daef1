"""Measures and predicts the time of a step, as passes x the time of one pass + communication + the
optimizer's update.
"""

import contextlib
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from hvdtrain.system.timing import mark, seconds_between

Phase = Literal["waiting", "updating"]


class BatchSizes(NamedTuple):
    """The size of one micro-batch, and of the global batch that one optimizer step trains on."""

    batch_size: int
    global_batch: int

    def passes(self, workers: int) -> int:
        """Returns how many micro-batches the busiest worker computes in one step."""
        return -(-self.global_batch // (self.batch_size * workers))


class Lap(NamedTuple):
    """The seconds that one worker spent in each phase of one step."""

    computing: float  # including the wait for data
    waiting: float
    updating: float


class Clock:
    """Times the phases of each step as the device sees them, without waiting for it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._steps: list[list[tuple[str, Any, Any]]] = []
        self.begin()

    def begin(self) -> None:
        self._began = mark(self._device)
        self._phases: list[tuple[str, Any, Any]] = []

    @contextlib.contextmanager
    def phase(self, name: Phase) -> Iterator[None]:
        began = mark(self._device)
        yield
        self._phases.append((name, began, mark(self._device)))

    def end(self) -> None:
        self._steps.append([*self._phases, ("all", self._began, mark(self._device))])

    @property
    def laps(self) -> int:
        return len(self._steps)

    def take(self) -> list[Lap]:
        steps, self._steps = self._steps, []
        laps = []
        for phases in steps:
            whole, waiting, updating = (
                sum(seconds_between(began, ended) for name, began, ended in phases if name == wanted)
                for wanted in ("all", "waiting", "updating")
            )
            laps.append(Lap(whole - waiting - updating, waiting, updating))
        return laps


def _blended(old: float | None, new: float) -> float:
    return new if old is None else old + 0.3 * (new - old)


@dataclass
class StepTime:
    """Predicts the seconds that a step takes for any batch size and worker count. Checkpoints store the fields."""

    of_pass: dict[int, float] = field(default_factory=dict)  # by micro-batch size
    of_communication: dict[int, float] = field(default_factory=dict)  # by number of workers
    of_update: float | None = None

    def add(self, sizes: BatchSizes, laps: Sequence[Sequence[Lap]], *, is_new_machine: bool) -> None:
        """Updates the time model with each worker's step timings. Medians keep a new shape's compiling out of it."""
        workers, steps = len(laps), list(zip(*laps, strict=True))
        # The slowest worker sets the pace, and waits for nothing but the network.
        a_pass = statistics.median(max(lap.computing for lap in step) for step in steps) / sizes.passes(workers)
        communication = statistics.median(min(lap.waiting for lap in step) for step in steps)
        update = statistics.median(lap.updating for step in steps for lap in step)
        if is_new_machine and self.of_pass:  # only the ratios of the old times still hold
            slower = a_pass / self.pass_seconds(sizes.batch_size)
            self.of_pass = {size: slower * seconds for size, seconds in self.of_pass.items()}
            self.of_communication.pop(workers, None)
            self.of_update = None
        self.of_pass[sizes.batch_size] = _blended(self.of_pass.get(sizes.batch_size), a_pass)
        self.of_communication[workers] = _blended(self.of_communication.get(workers), communication)
        self.of_update = _blended(self.of_update, update)

    def pass_seconds(self, batch_size: int) -> float:
        """Returns the seconds for one micro-batch of this size: as measured, or extrapolated linearly from
        the nearest.
        """
        if batch_size in self.of_pass:
            return self.of_pass[batch_size]
        near = min(self.of_pass, key=lambda size: max(size / batch_size, batch_size / size))
        # With one size known, assume that half its time is fixed, so that another gets tried.
        fixed, each = float(near), 1.0
        if len(self.of_pass) > 1:
            sizes, seconds = np.array(list(self.of_pass.items())).T
            each, fixed = np.polyfit(sizes, seconds, 1, w=1 / seconds).clip(0)
        return float(self.of_pass[near] * (fixed + each * batch_size) / (fixed + each * near))

    def communication_seconds(self, workers: int) -> float:
        """Returns the seconds for the allreduce on so many workers: as measured, or scaled as a ring
        allreduce scales.
        """
        known = [count for count in self.of_communication if count > 1]
        if workers in self.of_communication or not known:
            return self.of_communication.get(workers, 0.0)
        near = min(known, key=lambda count: abs(count - workers))
        return self.of_communication[near] * (1 - 1 / workers) / (1 - 1 / near)

    def throughput(self, sizes: BatchSizes, workers: int) -> float:
        computing = sizes.passes(workers) * self.pass_seconds(sizes.batch_size)
        return sizes.global_batch / (computing + self.communication_seconds(workers) + (self.of_update or 0))
