"""A model of a step's time: passes x the time of a pass, + communication + the update."""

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
    batch_size: int
    global_batch: int

    def passes(self, workers: int) -> int:
        """Of the busiest worker."""
        return -(-self.global_batch // (self.batch_size * workers))


class Lap(NamedTuple):
    """One worker's seconds in one step."""

    computing: float  # with the wait for data
    waiting: float
    updating: float


class Clock:
    """Times steps as the device sees them, without waiting for it."""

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
    """In seconds. Its fields are checkpointed."""

    of_pass: dict[int, float] = field(default_factory=dict)  # by micro-batch
    of_communication: dict[int, float] = field(default_factory=dict)  # by workers
    of_update: float | None = None

    def add(self, sizes: BatchSizes, laps: Sequence[Sequence[Lap]], *, is_new_machine: bool) -> None:
        """Takes each worker's laps. Medians keep out a new shape's compiling and tuning."""
        workers, steps = len(laps), list(zip(*laps, strict=True))
        # The slowest worker sets the pace, and waits for nothing but the network.
        a_pass = statistics.median(max(lap.computing for lap in step) for step in steps) / sizes.passes(workers)
        communication = statistics.median(min(lap.waiting for lap in step) for step in steps)
        update = statistics.median(lap.updating for step in steps for lap in step)
        if is_new_machine and self.of_pass:  # of the old times, only their proportions still hold
            slower = a_pass / self.pass_seconds(sizes.batch_size)
            self.of_pass = {size: slower * seconds for size, seconds in self.of_pass.items()}
            self.of_communication.pop(workers, None)
            self.of_update = None
        self.of_pass[sizes.batch_size] = _blended(self.of_pass.get(sizes.batch_size), a_pass)
        self.of_communication[workers] = _blended(self.of_communication.get(workers), communication)
        self.of_update = _blended(self.of_update, update)

    def pass_seconds(self, batch_size: int) -> float:
        """What was measured, or else a straight line's way from the nearest size that was."""
        if batch_size in self.of_pass:
            return self.of_pass[batch_size]
        near = min(self.of_pass, key=lambda size: max(size / batch_size, batch_size / size))
        fixed, each = float(near), 1.0  # with one size known, hope that half of its time is fixed, and so try another
        if len(self.of_pass) > 1:
            sizes, seconds = np.array(list(self.of_pass.items())).T
            each, fixed = np.polyfit(sizes, seconds, 1, w=1 / seconds).clip(0)
        return float(self.of_pass[near] * (fixed + each * batch_size) / (fixed + each * near))

    def communication_seconds(self, workers: int) -> float:
        """In a ring, each worker sends (workers - 1) / workers of the gradient twice."""
        known = [count for count in self.of_communication if count > 1]
        if workers in self.of_communication or not known:
            return self.of_communication.get(workers, 0.0)
        near = min(known, key=lambda count: abs(count - workers))
        return self.of_communication[near] * (1 - 1 / workers) / (1 - 1 / near)

    def throughput(self, sizes: BatchSizes, workers: int) -> float:
        computing = sizes.passes(workers) * self.pass_seconds(sizes.batch_size)
        return sizes.global_batch / (computing + self.communication_seconds(workers) + (self.of_update or 0))
