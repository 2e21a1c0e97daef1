"""What each validation image adds to a score, and how far that score could be off by the choice of images."""

import math
import zlib
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

_UPPER_QUANTILE = 0.975
_Z = NormalDist().inv_cdf(_UPPER_QUANTILE)


class Outcomes(NamedTuple):
    """A score as the sum of what the images have `gained` over the sum of what was `possible`, in the split's order."""

    metric: str  # acc1 and micro_f1 are percentages, and mae is in the targets' units
    rows: Integers
    truths: Integers  # a number for each image's target, which tells whether two runs had the same
    gained: Floats
    possible: Floats
    groups: Integers | None = None  # images with one code are alike, and count as one draw

    @property
    def is_percentage(self) -> bool:
        return self.metric != "mae"

    @property
    def score(self) -> float:
        return self._unit * self._ratio

    @property
    def _unit(self) -> int:
        return 100 if self.is_percentage else 1

    @property
    def _ratio(self) -> float:
        return float(self.gained.sum() / self.possible.sum()) if self.possible.any() else 0.0

    def only(self, chosen: NDArray[np.generic]) -> Self:
        parts = (None if part is None else part[chosen] for part in self[1:])  # type: ignore[index]
        return type(self)(self.metric, *parts)  # type: ignore[arg-type]

    def by_group(self, values: Floats) -> Floats:
        """Sums a value for each image within the groups."""
        if self.groups is None:
            return values
        return np.bincount(np.unique(self.groups, return_inverse=True)[1], values).astype(np.float64)

    def influences(self) -> Floats:
        """Returns how far each image pulls the score from its value. They add up to 0."""
        return self._unit * (self.gained - self._ratio * self.possible) / max(1, self.possible.sum())

    def interval(self) -> tuple[float, float] | None:
        """Returns the 95% interval of the score, or None if there are fewer than two images or groups.

        A percentage gets Wilson's interval. With groups, that takes the number of independent images that would
        have the jackknife's variance (Korn and Graubard, 1998).
        """
        pulls = self.by_group(self.influences()) / self._unit
        if (count := len(pulls)) < 2 or not self.possible.any():
            return None
        if self.metric == "acc1" and count == len(self.rows):
            return _wilson(self._ratio, count)
        from scipy.special import stdtrit

        sizes, t = self.by_group(self.possible), float(stdtrit(count - 1, _UPPER_QUANTILE))
        without_each = pulls / (1 - sizes / sizes.sum()).clip(1e-9)  # how far the score moves if a group is left out
        variance = float(np.square(without_each).sum()) * (count - 1) / count
        if not self.is_percentage:
            return max(0.0, self.score - t * math.sqrt(variance)), self.score + t * math.sqrt(variance)
        if 0 < self._ratio < 1 and variance:
            images = min(sizes.sum(), self._ratio * (1 - self._ratio) / variance)
        else:  # nothing shows how alike a group's images are, so they count as one
            images = sizes.sum() ** 2 / np.square(sizes).sum()
        return _wilson(self._ratio, float(images) * (_Z / t) ** 2)


def _wilson(share: float, images: float) -> tuple[float, float]:
    pull = _Z**2 / images
    middle, reach = (share + pull / 2) / (1 + pull), math.sqrt(pull * (share * (1 - share) + pull / 4)) / (1 + pull)
    return 100 * max(0.0, middle - reach), 100 * min(1.0, middle + reach)


def row_codes(table: NDArray[np.generic]) -> Integers:
    """Returns a checksum of each row of a table."""
    return np.array([zlib.crc32(row.tobytes()) for row in table], np.int64)
