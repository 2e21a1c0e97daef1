"""Converts numeric targets between their own units and the standardised ones in which a model learns them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hvdtrain.errors import InputError

_MOST_DEVIATIONS = 3  # by which two scales may differ and still serve each other's data


class TargetScale(NamedTuple):
    """The mean and the standard deviation of each target in a training split."""

    mean: list[float]
    std: list[float]

    @classmethod
    def of(cls, values: NDArray[np.float64]) -> Self:
        """Measures a column for each target. The sums are exact, so every host gets the same bits."""
        means = [math.fsum(column) / len(column) for column in values.T]
        variances = [math.fsum(column) / len(column) for column in np.square(values - means).T]
        return cls(means, list(map(math.sqrt, variances)))

    @classmethod
    def stored(cls, entry: Mapping[str, Any] | None) -> Self | None:
        """Reads the `target_scale` of a checkpoint or an export, which is None for a classifier."""
        return cls(list(entry["mean"]), list(entry["std"])) if entry else None

    def of_targets(self, wanted: Sequence[str], names: Sequence[str]) -> "TargetScale | None":
        """Returns the scale of the `wanted` targets in their order, or None if this scale's `names` lack one."""
        if not set(wanted) <= set(names):
            return None
        places = list(map(names.index, wanted))
        return TargetScale([self.mean[place] for place in places], [self.std[place] for place in places])

    def suits(self, other: "TargetScale") -> bool:
        """Returns whether targets of the `other` scale are still of a moderate size when this one standardises them."""
        ratios = np.divide(other.std, self.std)
        shifts = np.abs(np.subtract(other.mean, self.mean)) / self.std
        return bool(np.max([ratios, 1 / ratios, shifts]) <= _MOST_DEVIATIONS)


class Units:
    """Applies a `TargetScale` on one device. It computes in float64, since float32 cannot hold a timestamp."""

    def __init__(self, scale: TargetScale, device: torch.device) -> None:
        self._mean, self._std = (torch.tensor(values, dtype=torch.float64, device=device) for values in scale)

    def standardised(self, values: Tensor) -> Tensor:
        return (values - self._mean) / self._std

    def restored(self, outputs: Tensor) -> Tensor:
        """Turns a batch of the model's outputs into the targets' own units."""
        return as_columns(outputs, len(self._mean)).double() * self._std + self._mean


def as_columns(outputs: Tensor, targets: int) -> Tensor:
    """Returns a model's outputs with a column for each target, and refuses a shape that torch would broadcast."""
    columns = outputs[:, None] if outputs.ndim == 1 else outputs
    if columns.shape[1:] != (targets,):
        raise InputError(
            f"The model's outputs have the shape {list(outputs.shape)}, but regression needs a row for each image with "
            f"a number for each target, of which there are {targets}. Give its last layer that many outputs."
        )
    return columns
