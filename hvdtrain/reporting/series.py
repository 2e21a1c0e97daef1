"""Keeps a curve of any length in bounded memory."""

import numpy as np
from numpy.typing import NDArray

_MOST_POINTS = 600


class Series:
    """The points of one curve. If there are too many for a chart, each becomes the mean of some neighbours."""

    def __init__(self) -> None:
        self._sums = np.zeros((0, 3))  # of x, y and 1
        self._count, self._width = 0, 1

    def extend(self, x: NDArray[np.float64], y: NDArray[np.float64]) -> None:
        """Appends points to the curve, and leaves out those that are not finite."""
        points = np.stack([x, y, np.ones(len(x))], 1)[np.isfinite(x + y)]
        before, self._count = self._count, self._count + len(points)
        places = np.arange(len(self._sums)) * self._width
        while self._count > _MOST_POINTS * self._width:
            self._width *= 2
        groups = np.concatenate([places, np.arange(before, self._count)]) // self._width
        self._sums = np.stack([np.bincount(groups, column) for column in np.concatenate([self._sums, points]).T], 1)

    def points(self) -> tuple[list[float], list[float]]:
        x, y, counts = self._sums.T
        return (x / counts).tolist(), (y / counts).tolist()
