"""Lays one thumbnail over another, and measures how well their edges agree."""

import numpy as np
from numpy.typing import NDArray

from hvdtrain.data.duplicates import sampling
from hvdtrain.data.duplicates.sampling import STEPS, WHOLE, Floats

Doubles = NDArray[np.float64]

_GRID = 24
_MARGIN = 2 * STEPS  # is left out, since the other image may lack it
_ROUNDS = 4
_FURTHEST = WHOLE // 4  # from the image's edge, a window's edge may move
_RAMP = 2.0 * np.arange(1, _GRID - 1) + 1 - _GRID  # each inner sample's distance from the middle, in half samples


def agreement(copies: Floats, originals: Floats, windows: NDArray[np.int64]) -> Doubles:
    """Returns the correlation of each copy's gradients with those of the best window of its original.

    The windows are moved and scaled from where they are given, by the method of Lucas and Kanade (1981).
    """
    inner = sampling.positions(_MARGIN, WHOLE - _MARGIN, _GRID)
    wanted = sampling.sampled(copies, inner, inner).astype(np.float64)
    spans = windows + np.diff(windows) * _MARGIN // WHOLE * [1, -1]
    edges, best = _gradients(wanted), np.zeros(len(copies))
    for _ in range(_ROUNDS):
        grid = sampling.positions(spans[..., 0], spans[..., 1], _GRID)
        seen = sampling.sampled(originals, grid[:, 0], grid[:, 1]).astype(np.float64)
        seen_edges = _gradients(seen)
        lengths = np.sqrt(_dot(edges, edges) * _dot(seen_edges, seen_edges))
        best = np.maximum(best, _dot(edges, seen_edges) / lengths.clip(min=1))
        spans = _moved(spans, wanted, seen, seen_edges)
    return best


def _gradients(images: Doubles) -> Doubles:
    """Returns images x 2 x rows x columns: the change downwards, and the change to the right."""
    return np.stack([images[:, 2:, 1:-1] - images[:, :-2, 1:-1], images[:, 1:-1, 2:] - images[:, 1:-1, :-2]], 1)


def _dot(ones: Doubles, others: Doubles) -> Doubles:
    products: Doubles = np.vecdot(ones.reshape(len(ones), -1), others.reshape(len(ones), -1))
    return products


def _centred(images: Doubles) -> Doubles:
    inner = images[:, 1:-1, 1:-1]
    centred: Doubles = inner - np.rint(inner.mean((1, 2), keepdims=True))
    return centred


def _moved(spans: NDArray[np.int64], wanted: Doubles, seen: Doubles, edges: Doubles) -> NDArray[np.int64]:
    """Shifts and stretches each span by least squares, so that what is seen comes nearer to what is wanted."""
    wanted, seen = _centred(wanted), _centred(seen)
    contrast = np.sqrt(_dot(seen, seen) / _dot(wanted, wanted).clip(min=1))
    error = np.rint(wanted * contrast[:, None, None]) - seen
    down, right = edges[:, 0], edges[:, 1]
    pull = np.stack([np.einsum("nij,nij->ni", down, error), np.einsum("nij,nij->nj", right, error)], 1)
    weight = np.stack([np.einsum("nij,nij->ni", down, down), np.einsum("nij,nij->nj", right, right)], 1)
    plain, mixed, squared = weight.sum(2), weight @ _RAMP, weight @ _RAMP**2
    determinant = (plain * squared - mixed * mixed).clip(min=1)
    shift = (squared * pull.sum(2) - mixed * (pull @ _RAMP)) / determinant
    stretch = (plain * (pull @ _RAMP) - mixed * pull.sum(2)) / determinant * _GRID
    in_steps = 2 * np.diff(spans) / _GRID  # a gradient spans two samples
    moved = spans + np.rint(np.stack([shift - stretch, shift + stretch], 2) * in_steps)
    limited: NDArray[np.int64] = moved.clip([-_FURTHEST, WHOLE - _FURTHEST], [_FURTHEST, WHOLE + _FURTHEST]).astype(int)
    return limited
