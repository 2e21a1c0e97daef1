"""Implements --sampling balanced: an order of the samples in which all classes are equally frequent.

The order depends only on the seed and the epoch. The classes take turns, and each cycles through its own shuffled
samples, continuing from one epoch to the next. So no sample of a large class repeats before all have been seen.
"""

import numpy as np
from numpy.typing import NDArray

from hvdtrain.plan import randomness


class Balanced:
    """A sampler that draws all classes equally often. It is given the class of each sample."""

    def __init__(self, classes: NDArray[np.integer]) -> None:
        self._classes = classes

    def order(self, seed: int, epoch: int) -> NDArray[np.int64]:
        size = len(self._classes)
        shuffled = randomness.permutation(randomness.derive("balanced", seed), size)
        by_class = shuffled[np.argsort(self._classes[shuffled], kind="stable")]
        counts = np.unique(self._classes, return_counts=True)[1]
        round_, turn = np.divmod(epoch * size + np.arange(size), len(counts))
        drawn = by_class[(np.cumsum(counts) - counts)[turn] + round_ % counts[turn]]
        return drawn[randomness.permutation(randomness.derive("order", seed, epoch), size)]
