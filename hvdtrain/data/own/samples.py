"""Compares samples of the user's own data: between workers, between a loader and its worker, and across a resume."""

import math
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from hvdtrain.data.split import Batch, Collated
from hvdtrain.plan import randomness

# Tolerances as fractions of an array's norm. Between CPUs, floats can differ in their last bits, and pixels by one
# level.
_INPUT_TOLERANCE, _TARGET_TOLERANCE = 1e-2, 1e-3


class Sketches(NamedTuple):
    """Short numeric summaries of some samples' inputs and targets, by which samples can be compared across
    processes.
    """

    inputs: list[list[float]]
    targets: list[list[float]]

    @classmethod
    def of(cls, batches: Iterable[Batch]) -> "Sketches":
        found = cls([], [])
        for batch in batches:
            own = batch.inputs if isinstance(batch.inputs, Collated) else Collated((batch.inputs, batch.targets))
            found.inputs.append(_numbers(own.arguments(), are_targets=False))
            found.targets.append(_numbers(own.targets(), are_targets=True))
        return found


def _numbers(values: Any, *, are_targets: bool) -> list[float]:
    """Summarises a sample with two numbers for each of its arrays: a fixed random projection, and its tolerance."""
    found: list[float] = []
    for leaf in pytree.tree_leaves(values):
        if isinstance(leaf, str | bytes) and are_targets:  # among the inputs it may be a path that differs by host
            found += [float(zlib.crc32(ascii(leaf).encode())), 0.0]
        elif (array := _as_array(leaf)) is not None:
            array = np.nan_to_num(array, nan=0.5, posinf=1, neginf=-1)
            weights = randomness.uniforms(np.zeros(1, np.uint64), len(array) + 1)[0] * 2 - 1
            is_exact = are_targets and np.array_equal(array, array.round())
            if is_exact:
                tolerance = 1e-12
            elif are_targets:
                tolerance = _TARGET_TOLERANCE
            else:
                tolerance = _INPUT_TOLERANCE
            found += [float((array * weights[:-1]).sum() + weights[-1]), tolerance * math.sqrt(np.square(array).sum())]
    return found


def _as_array(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor) and not leaf.is_nested:
        leaf = leaf.detach().to_dense().cpu()
        leaf = (torch.view_as_real(leaf) if leaf.is_complex() else leaf).double().numpy()
    is_numeric = isinstance(leaf, int | float | np.ndarray | np.generic) and np.asarray(leaf).dtype.kind in "biuf"
    return np.asarray(leaf, np.float64).ravel() if is_numeric else None


def are_alike(first: Sequence[float], second: Sequence[float]) -> bool:
    """Returns whether the summaries of two samples agree within their tolerances."""
    if len(first) != len(second):
        return False
    return all(abs(first[n] - second[n]) <= max(first[n + 1], second[n + 1]) for n in range(0, len(first), 2))
