"""Resamples windows of thumbnails, with weights that are whole numbers."""

import numpy as np
from numpy.typing import NDArray

from hvdtrain.data.duplicates.thumbnails import SIDE

STEPS = 8  # positions are counted in eighths of a pixel
WHOLE = SIDE * STEPS
Floats = NDArray[np.float32]

_REACH = 12  # of the triangle by which a sample weighs the pixels around it
_TOTAL = 64  # of a sample's weights


def _weights_by_position() -> Floats:
    centres = np.arange(SIDE) * STEPS + STEPS // 2
    summed = np.maximum(0, _REACH - abs(np.arange(WHOLE + 1)[:, None] - centres)).cumsum(1)
    return np.diff((summed * _TOTAL + summed[:, -1:] // 2) // summed[:, -1:], prepend=0).astype(np.float32)


_WEIGHTS = _weights_by_position()


def positions(start: NDArray[np.int64] | int, stop: NDArray[np.int64] | int, count: int) -> NDArray[np.int64]:
    """Returns `count` evenly spaced positions for each span, along a new last axis."""
    first, length = np.asarray(start)[..., None], np.asarray(stop - start)[..., None]
    spaced: NDArray[np.int64] = first + (length * (2 * np.arange(count) + 1) + count) // (2 * count)
    return spaced


def sampled(images: Floats, rows: NDArray[np.int64], columns: NDArray[np.int64]) -> Floats:
    """Returns the images' values at a grid of positions, in sixteenths of a grey level. The edges extend outwards."""
    weighted = _WEIGHTS[rows.clip(0, WHOLE)] @ images @ _WEIGHTS[columns.clip(0, WHOLE)].swapaxes(-1, -2)
    values: Floats = np.rint(weighted * np.float32(16 / _TOTAL**2))
    return values
