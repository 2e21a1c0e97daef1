"""Implements --shuffle shards: an order of the samples that can be streamed, and depends only on seed and epoch.

A step has one *lane* for each of its micro-batches. Each epoch lays the shuffled shards end to end, and cuts that line
into the lanes. A lane shuffles within a *window* of a few shards. So a worker reads only its own lanes' shards, once.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hvdtrain.plan import randomness

_WINDOWS_IN_A_LANE = 8  # at least, so that the shards in use are a small part of the data
_LEAST_WINDOW, _USUAL_WINDOW, _USUAL_SHARDS = 1024, 4096, 4  # the first two are in images


@dataclass(frozen=True)
class Lanes:
    """Orders an epoch's samples so that each micro-batch of a step reads from its own few shards.

    The batch sizes are those with which the run began, so that a resume with others keeps the order.
    """

    shards: tuple[int, ...]  # the number of samples in each shard
    batch_size: int
    global_batch: int
    repeats: int = 1

    @property
    def count(self) -> int:
        """The number of lanes, which is the number of micro-batches of distinct images in one step."""
        return -(-self.global_batch // (self.batch_size * self.repeats))

    @property
    def _mean(self) -> int:
        return -(-sum(self.shards) // len(self.shards))

    @property
    def window(self) -> int:
        """The approximate number of images that are shuffled together, which must be in the cache at the same time."""
        share = sum(self.shards) // (self.repeats * self.count * _WINDOWS_IN_A_LANE)
        return min(max(share, min(self._mean, _LEAST_WINDOW)), max(_USUAL_SHARDS * self._mean, _USUAL_WINDOW))

    @property
    def shards_in_a_window(self) -> int:
        return max(1, self.window // self._mean)

    def order(self, seed: int, epoch: int) -> NDArray[np.int64]:
        """Returns an epoch's sample indices in training order.

        With repeated augmentation, it lists only those in use.
        """
        sizes, used = np.array(self.shards), -(-sum(self.shards) // self.repeats)
        shuffled = randomness.permutation(randomness.derive("shards", seed, epoch), len(sizes))
        lengths, first_samples = sizes[shuffled], (np.cumsum(sizes) - sizes)[shuffled]
        line = np.arange(used)
        shard = np.repeat(np.arange(len(sizes)), lengths)[:used]
        inside = line - (np.cumsum(lengths) - lengths)[shard]

        step = line * self.repeats // self.global_batch
        lane_of_place = (line + (-step * self.global_batch) // self.repeats) // self.batch_size
        places = np.argsort(lane_of_place, kind="stable")
        lane = lane_of_place[places]  # along the line

        if self.window >= self._mean:
            window = (shard - shard[np.searchsorted(lane, lane)]) // self.shards_in_a_window
        else:  # equal parts of a large shard
            parts = np.maximum(1, lengths // self.window)
            window = (np.cumsum(parts) - parts)[shard] + inside * parts[shard] // lengths[shard]
        # Every other lane runs backwards, so that two neighbours need the shard that they share at the same time.
        draws = randomness.sequence(randomness.derive("window", seed, epoch), range(used))
        mixed = np.lexsort((draws, np.where(lane % 2, -window, window), lane))
        order = np.empty(used, np.int64)
        order[places] = (first_samples[shard] + inside)[mixed]
        return order
