"""Decides which samples and seeds each step gets. The worker count enters only in `assign`, so cannot change them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from hvdtrain.plan import randomness
from hvdtrain.plan.sampling import Balanced
from hvdtrain.plan.shard_shuffle import Lanes

T = TypeVar("T")


@dataclass(frozen=True)
class Pieces:
    """A range cut into consecutive pieces of equal length, which are computed on demand.

    The last takes what is left.
    """

    positions: range
    length: int
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> range:
        if not 0 <= index < self.count:
            raise IndexError(index)
        start = index * self.length
        return self.positions[start:] if index == self.count - 1 else self.positions[start : start + self.length]

    def __iter__(self) -> Iterator[range]:
        return map(self.__getitem__, range(self.count))


class Progress(NamedTuple):
    """How far a run has got, in epochs, images and optimizer steps. It is the same on all workers."""

    epoch: int = 0
    consumed: int = 0  # the images of this epoch that have been trained on
    step: int = 0  # completed updates

    @property
    def last_epoch(self) -> int:
        """The epoch, counted from 0, to which the most recent step belongs."""
        return self.epoch if self.consumed else max(0, self.epoch - 1)


class BatchRequest(NamedTuple):
    """What to load for one batch: rows of the data set and, for training, each one's augmentation seed."""

    indices: NDArray[np.int64]
    seeds: randomness.Seeds | None = None
    epoch: int = 0


class MicroBatch(NamedTuple):
    """The part of a global batch that one worker computes in one forward and backward pass."""

    positions: range  # in the epoch's permutation
    seed: int  # for the model's own randomness, such as dropout


@dataclass(frozen=True)
class Step:
    """One optimizer step: the run's progress before and after it, and the number of images in its global batch."""

    before: Progress
    after: Progress
    images: int

    @property
    def ends_epoch(self) -> bool:
        return self.after.epoch > self.before.epoch


@dataclass(frozen=True)
class Plan:
    """Says which samples each step of a run trains on, and how they are cut into micro-batches."""

    size: int
    batch_size: int
    global_batch: int
    epochs: int
    seed: int = 0
    drop_last: bool = False
    max_steps: int | None = None
    repeats: int = 1
    lanes: Lanes | None = None  # set for --shuffle shards
    sampler: Balanced | None = None

    @property
    def epoch_images(self) -> int:
        return self.size - self.size % self.global_batch if self.drop_last else self.size

    def epochs_done(self, progress: Progress) -> float:
        return progress.epoch + progress.consumed / self.epoch_images

    def is_over(self, progress: Progress) -> bool:
        return progress.epoch >= self.epochs or (self.max_steps is not None and progress.step >= self.max_steps)

    @property
    def steps_per_epoch(self) -> int:
        return self._steps_from(0)

    def _steps_from(self, position: int) -> int:
        return len(self.cut(range(position, self.epoch_images), self.global_batch))

    def last_step(self, progress: Progress) -> int | None:
        return progress.step + self.steps_left(progress)

    def steps_left(self, progress: Progress) -> int:
        if self.is_over(progress):
            return 0
        left = self._steps_from(progress.consumed) + (self.epochs - progress.epoch - 1) * self.steps_per_epoch
        return left if self.max_steps is None else min(left, self.max_steps - progress.step)

    def seed_of(self, steps_done: int, micro_batch: int) -> int:
        return randomness.derive("model", self.seed, steps_done, micro_batch)

    def steps(self, progress: Progress) -> Iterator[Step]:
        """Yields the steps that remain after `progress`, to the end of the run."""
        while not self.is_over(progress):
            epoch, consumed, number = progress
            positions = self.cut(range(consumed, self.epoch_images), self.global_batch)[0]
            epochs, consumed = divmod(positions.stop, self.epoch_images)
            step = Step(progress, Progress(epoch + epochs, consumed, number + 1), len(positions))
            yield step
            progress = step.after

    def micro_batches(self, step: Step, rank: int, workers: int) -> list[MicroBatch]:
        """Returns one worker's micro-batches of a step, which may be none. The other workers' are not computed."""
        pieces = self.cut(range(step.before.consumed, step.before.consumed + step.images), self.batch_size)
        mine = assign(range(len(pieces)), rank, workers)
        return [MicroBatch(pieces[index], self.seed_of(step.before.step, index)) for index in mine]

    def requests(self, progress: Progress, rank: int, workers: int) -> Iterator[BatchRequest]:
        """Yields the indices and seeds of each micro-batch that one worker loads, from `progress` to the end of the
        run.
        """
        for step in self.steps(progress):
            epoch, first = step.before.epoch, step.before.consumed
            seed, images = randomness.derive("image", self.seed, epoch), self._distinct(step)
            for positions, _ in self.micro_batches(step, rank, workers):
                indices = images[(np.arange(positions.start, positions.stop) - first) % len(images)]
                yield BatchRequest(indices, randomness.sequence(seed, positions), epoch)

    def _distinct(self, step: Step) -> NDArray[np.int64]:
        """Returns the indices of a step's distinct images.

        With repeated augmentation the step cycles through them, so that an image's copies land in different
        micro-batches.
        """
        epoch, first, _ = step.before
        begin, end = (-(-position // self.repeats) for position in (first, first + step.images))
        return _shuffled(self.seed, epoch, self.size, self.sampler or self.lanes)[min(begin, end - 1) : end]

    def indices(self, step: Step) -> NDArray[np.int64]:
        """Returns the data set indices of a step's whole global batch, repeats included."""
        return np.resize(self._distinct(step), step.images)

    def micro_batch_counts(self) -> tuple[int, int]:
        """Returns the number of micro-batches in an epoch's first step, and in its last."""
        steps = self.cut(range(self.epoch_images), self.global_batch)
        first, last = (len(self.cut(step, self.batch_size)) for step in (steps[0], steps[len(steps) - 1]))
        return first, last

    def utilisation(self, workers: int) -> float:
        """Returns the fraction of a full step in which the workers compute, and do not wait for the busiest of them."""
        pieces = list(self.cut(range(min(self.global_batch, self.size)), self.batch_size))
        busiest = max(sum(map(len, assign(pieces, rank, workers))) for rank in range(workers))
        return pieces[-1].stop / (workers * busiest)

    def cut(self, positions: range, length: int) -> Pieces:
        """Cuts positions into batches of a given length.

        A single leftover image joins the last batch, for BatchNorm's sake.
        """
        whole, rest = divmod(len(positions), length)
        joins = whole > 0 and rest == 1 and min(self.batch_size, self.global_batch) > 1
        return Pieces(positions, length, whole + (rest > 0 and not joins))


class OpenPlan(Plan):
    """The plan for an IterableDataset, whose steps are found as it is read. Its size is its `__len__`, or 0."""

    def epochs_done(self, progress: Progress) -> float:
        return progress.epoch + (progress.consumed / max(self.size, progress.consumed + 1) if self.size else 0)

    def last_step(self, progress: Progress) -> int | None:
        return None

    def utilisation(self, workers: int) -> float:
        return Plan(self.global_batch, self.batch_size, self.global_batch, 1).utilisation(workers)


@lru_cache(maxsize=1)
def _shuffled(seed: int, epoch: int, size: int, own: Lanes | Balanced | None) -> NDArray[np.int64]:
    return own.order(seed, epoch) if own else randomness.permutation(randomness.derive("order", seed, epoch), size)


def assign(batches: Sequence[T], rank: int, workers: int) -> Sequence[T]:
    """Deals batches to the workers in turn, and returns those of one worker, which may be none."""
    return batches[rank::workers]


def validation_batches(count: int, rank: int, workers: int, *, adjacent: bool = False) -> range:
    """Returns the numbers of the validation batches that one worker evaluates.

    With `adjacent` they are consecutive, so that it reads only its own stretch of the shards.
    """
    return range(rank * count // workers, (rank + 1) * count // workers) if adjacent else range(rank, count, workers)


def validation_requests(
    size: int, batch_size: int, rank: int, workers: int, *, adjacent: bool = False
) -> list[BatchRequest]:
    """Returns the indices of each of one worker's validation batches. Nothing is padded, so each sample counts once."""
    starts = (batch_size * n for n in validation_batches(-(-size // batch_size), rank, workers, adjacent=adjacent))
    return [BatchRequest(np.arange(start, min(start + batch_size, size))) for start in starts]


def even_batch_size(global_batch: int, workers: int, near: int) -> int:
    """Returns the micro-batch size closest to `near` that gives all workers equal shares, or as nearly as can be."""
    share = -(-global_batch // workers)
    passes = max(1, round(share / near))
    return -(-share // passes)
