"""Which batch sizes a run may take, and which of them has the best goodput."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hvdtrain.adaptive.noise import gain
from hvdtrain.adaptive.timing import BatchSizes, StepTime

_WORTH_A_SWITCH = 1.05


@dataclass(frozen=True)
class Bounds:
    start: BatchSizes
    most: int  # in a step
    smallest: int  # in a micro-batch
    largest: int

    def fitted(self, sizes: BatchSizes) -> BatchSizes:
        """The same global batch, in micro-batches that are allowed, and in two at least: noise needs parts."""
        batch_size = min(max(sizes.batch_size, self.smallest), self.largest, sizes.global_batch // 2)
        return sizes._replace(batch_size=batch_size)

    def candidates(self, workers: int) -> Iterator[BatchSizes]:
        """They keep all workers equally busy. Sizes double, since each new one has to be tuned or compiled for."""
        yield self.fitted(self.start)
        workers = min(workers, self.most // self.smallest)  # any more have to idle
        micro_batches = max(2, workers)
        top = min(self.largest, self.most // micro_batches)
        doubled = (self.start.batch_size * 2**power // 256 for power in range(40))
        for size in sorted(size for size in {*doubled, self.smallest, top} if self.smallest <= size <= top):
            fewest = max(-(-self.start.global_batch // (size * workers)), micro_batches // workers)
            most = self.most // (size * workers)
            for passes in _rising(fewest, most if size == top else min(fewest, most)):
                yield BatchSizes(size, size * workers * passes)


def _rising(first: int, last: int) -> Iterator[int]:
    """From first to last, by about half each time."""
    while first <= last:
        yield first
        first = max(first + 1, min(last, first * 3 // 2))


def goodput(times: StepTime, workers: int, signal: float, variance: float, start: int) -> Callable[[BatchSizes], float]:
    """Samples a second, each counted at what it is worth in the starting batch."""

    def of(sizes: BatchSizes) -> float:
        multiple = sizes.global_batch / start
        return times.throughput(sizes, workers) * gain(signal, variance, multiple) / multiple

    return of


def choose(present: BatchSizes, candidates: list[BatchSizes], merit: Callable[[BatchSizes], float]) -> BatchSizes:
    best = max(candidates, key=merit, default=present)
    return best if merit(best) > _WORTH_A_SWITCH * merit(present) else present
