"""Lists the batch sizes that an adaptive run may take, and picks the one with the most training progress per second."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hvdtrain.adaptive.noise import gain
from hvdtrain.adaptive.timing import BatchSizes, StepTime

_WORTH_A_SWITCH = 1.05  # a new batch size must promise 5% more goodput


@dataclass(frozen=True)
class Bounds:
    """The batch sizes that an adaptive run starts with, and the limits that it must stay within."""

    start: BatchSizes
    most: int  # the largest global batch
    smallest: int  # the smallest micro-batch
    largest: int  # the largest micro-batch

    def fitted(self, sizes: BatchSizes) -> BatchSizes:
        """Returns the same global batch with an allowed micro-batch size.

        Measuring noise takes two micro-batches or more.
        """
        batch_size = min(max(sizes.batch_size, self.smallest), self.largest, sizes.global_batch // 2)
        return sizes._replace(batch_size=batch_size)

    def candidates(self, workers: int) -> Iterator[BatchSizes]:
        """Yields the batch sizes worth considering, which keep all workers equally busy.

        Micro-batch sizes go up by doubling, since each new size costs autotuning or compiling.
        """
        yield self.fitted(self.start)
        workers = min(workers, self.most // self.smallest)  # any further workers have to idle
        micro_batches = max(2, workers)
        top = min(self.largest, self.most // micro_batches)
        doubled = (self.start.batch_size * 2**power // 256 for power in range(40))
        for size in sorted(size for size in {*doubled, self.smallest, top} if self.smallest <= size <= top):
            fewest = max(-(-self.start.global_batch // (size * workers)), micro_batches // workers)
            most = self.most // (size * workers)
            for passes in _growing_counts(fewest, most if size == top else min(fewest, most)):
                yield BatchSizes(size, size * workers * passes)


def _growing_counts(first: int, last: int) -> Iterator[int]:
    """Yields whole numbers from `first` to `last`, each about 1.5 times the one before."""
    while first <= last:
        yield first
        first = max(first + 1, min(last, first * 3 // 2))


def goodput(times: StepTime, workers: int, signal: float, variance: float, start: int) -> Callable[[BatchSizes], float]:
    """Returns a function that gives a batch size's goodput: its samples per second, times their statistical efficiency.

    The efficiency is 1 at the starting batch size, and falls as the batch grows.
    """

    def of(sizes: BatchSizes) -> float:
        multiple = sizes.global_batch / start
        return times.throughput(sizes, workers) * gain(signal, variance, multiple) / multiple

    return of


def choose(present: BatchSizes, candidates: list[BatchSizes], merit: Callable[[BatchSizes], float]) -> BatchSizes:
    """Returns the candidate with the highest merit, or the present batch sizes unless it beats them by more than 5%."""
    best = max(candidates, key=merit, default=present)
    return best if merit(best) > _WORTH_A_SWITCH * merit(present) else present
