"""Calculates how long a step takes on any number of workers, from the times that one worker has measured."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hvdtrain.plan.steps import Plan, Progress, assign

GBIT = 1e9 / 8  # bytes


class Network(NamedTuple):
    bandwidth: float  # bytes a second, each way, on a ring's slowest link
    latency: float  # seconds for each doubling of the workers
    copy_rate: float = math.inf  # bytes a second that a CPU worker sums, on the cores that it computes on

    def allreduce_seconds(self, size: int, workers: int) -> float:
        """Estimates the time of one allreduce, with the latency of a tree and the traffic of a ring."""
        return self.latency * math.log2(workers) + traffic(size, workers) / self.bandwidth


def traffic(size: float, workers: int) -> float:
    """Returns how many bytes each worker sends, and also receives, in a ring allreduce of `size` bytes."""
    return 2 * size * (workers - 1) / workers


class SentBucket(NamedTuple):
    size: int  # bytes
    lead: float  # seconds of the backward pass that are left when it is ready


class Communication(NamedTuple):
    """The seconds that summing the gradients takes in one step, and how many of them the step has to wait for."""

    total: float = 0.0
    exposed: float = 0.0  # that the backward pass does not hide

    @property
    def hidden_share(self) -> float:
        return 1 - self.exposed / self.total if self.total else 1.0


def communication(
    buckets: Sequence[SentBucket], blocking_sums: int, network: Network, workers: int, blocking_bytes: float = 0
) -> Communication:
    """Simulates sending a step's gradient buckets in turn, each as soon as the backward pass has filled it."""
    total, free_at = 0.0, -math.inf
    for size, lead in buckets:
        total += (seconds := network.allreduce_seconds(size, workers))
        free_at = max(free_at, -lead) + seconds
    copying = traffic(sum(size for size, _ in buckets), workers) / network.copy_rate
    blocked = blocking_sums * network.allreduce_seconds(0, workers)
    blocked += traffic(blocking_bytes, workers) / min(network.bandwidth, network.copy_rate)
    return Communication(max(total, copying) + blocked, max(free_at, copying) + blocked)


@dataclass(frozen=True)
class Pace:
    """The seconds that one worker needs for each part of a training step."""

    image: float  # for its forward and backward pass
    update: float  # for the rest of a step
    exposed: float = 0.0
    slowdown: float = 1.0  # of the slowest worker

    def step(self, plan: Plan, images: int, workers: int) -> float:
        """Estimates the seconds of a step with that many images, in which all wait for the worker that has the most."""
        pieces = list(plan.cut(range(images), plan.batch_size))
        busiest = max(sum(map(len, assign(pieces, rank, workers))) for rank in range(min(workers, len(pieces))))
        return self.slowdown * (busiest * self.image + self.update) + self.exposed

    def epoch(self, plan: Plan, workers: int) -> float:
        steps = plan.cut(range(plan.epoch_images), plan.global_batch)
        first, last = (self.step(plan, len(step), workers) for step in (steps[0], steps[len(steps) - 1]))
        return (len(steps) - 1) * first + last

    def efficiency(self, plan: Plan, workers: int) -> float:
        """Returns the speed as a share of the ideal, in which the workers have equal shares and wait for nothing."""
        images = min(plan.global_batch, plan.epoch_images)
        return (images / workers * self.image + self.update) / self.step(plan, images, workers)


class Remainder(NamedTuple):
    """The training, the validations and the checkpoints that a run still has ahead of it."""

    epochs: float  # as many whole ones at full size would take as long
    validations: int
    checkpoints: int


def remainder(plan: Plan, progress: Progress, validate_every: int, sides: Iterable[int] = ()) -> Remainder:
    """Counts what is left of a run. If the crops grow, `sides` has each epoch's, and time goes with their area."""
    steps = plan.steps_per_epoch
    taken = steps - len(plan.cut(range(progress.consumed, plan.epoch_images), plan.global_batch))  # of this epoch
    first = progress.epoch * steps + taken
    begin, end = first / steps, (first + plan.steps_left(progress)) / steps
    last = math.ceil(end)
    epochs, areas = end - begin, [side**2 for side in sides]
    if areas:
        epochs = sum((min(end, n + 1) - max(begin, n)) * areas[n] / areas[-1] for n in range(progress.epoch, last))
    validations = 1 + (last - 1) // validate_every - progress.epoch // validate_every
    return Remainder(epochs, validations, last - progress.epoch)
