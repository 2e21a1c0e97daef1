"""Proposes each image's likeliest copies, by the coarse pattern of its thumbnail, in a time that is nearly linear.

The images are dealt into small buckets of similar ones, several times over, and compared only within a bucket.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hvdtrain.data.duplicates import sampling
from hvdtrain.data.duplicates.sampling import WHOLE, Floats
from hvdtrain.data.duplicates.thumbnails import Thumbnails
from hvdtrain.plan import randomness
from hvdtrain.system import heartbeat

Indices = NDArray[np.int64]

_CUT = WHOLE // 8
_ALL, _MIDDLE, _FIRST, _LAST = (0, WHOLE), (_CUT // 2, WHOLE - _CUT // 2), (0, WHOLE - _CUT), (_CUT, WHOLE)
# The windows in which a copy is looked for. Each has a span of rows and a span of columns.
WINDOWS = np.array([(_ALL, _ALL), (_MIDDLE, _MIDDLE), *((y, x) for y in (_FIRST, _LAST) for x in (_FIRST, _LAST))])

_GRID, _FREQUENCIES = 16, 8
_LENGTH = 1024  # of every descriptor
_DEALS, _BUCKET, _PIVOTS = 5, 512, 24
_KEPT = 16  # neighbours of each image
_AT_ONCE = 1024


class Neighbours(NamedTuple):
    """Each image's most similar others, the best first. All arrays are images x neighbours."""

    others: Indices  # -1 where there are too few
    similarity: Floats  # 1 at most


def descriptors(thumbnails: Thumbnails) -> Floats:
    """Returns images x windows x 2 x values: the low frequencies that a flip keeps, and those whose sign it turns."""
    frequency = np.arange(_FREQUENCIES)
    cosines = np.rint(32 * np.cos(np.pi * np.outer(frequency, np.arange(_GRID) + 0.5) / _GRID))
    # Low frequencies are the strongest in any photo, and would drown those that tell photos apart.
    emphasis = np.sqrt(np.sqrt(np.add.outer(frequency**2, frequency**2)))
    described = np.empty((len(thumbnails), len(WINDOWS), 2, _FREQUENCIES**2 // 2), np.float32)
    for start in range(0, len(thumbnails), _AT_ONCE):
        images = thumbnails[start : start + _AT_ONCE].astype(np.float32)
        for number, (rows, columns) in enumerate(sampling.positions(WINDOWS[..., 0], WINDOWS[..., 1], _GRID)):
            spectrum = np.rint(cosines @ sampling.sampled(images, rows, columns) @ cosines.T * emphasis / 1024)
            halves = np.stack([spectrum[..., 0::2], spectrum[..., 1::2]], 1).reshape(len(images), 2, -1)
            lengths = np.sqrt((halves**2).sum((1, 2), keepdims=True)).clip(min=1)
            described[start : start + _AT_ONCE, number] = np.rint(halves / lengths * _LENGTH)
        heartbeat.beat()
    return described


def similarities(ones: Floats, others: Floats) -> Floats:
    """Compares each descriptor with each of the others, either as it is or flipped."""
    turned = ones[:, 1] @ others[:, 1].T
    np.abs(turned, out=turned)
    turned += ones[:, 0] @ others[:, 0].T
    return turned


def nearest(described: Floats) -> Neighbours:
    """Finds, for each image, the others of which the whole or a window is most like it."""
    count, windows = described.shape[:2]
    views = described.reshape(count * windows, 2, -1)
    best = np.full((count, _KEPT), -1)  # a similarity and an image in one number, so that no two are ever equal
    for deal in range(_DEALS if count > _BUCKET else 1):
        for members in _buckets(views, windows, deal):
            images = members[members % windows == 0] // windows
            if not len(images):
                continue
            for part in np.array_split(np.sort(members), -(-len(members) // (_BUCKET * windows))):
                found = _best_of(described[images, 0], views[part], images, part // windows, count)
                best[images] = _merged(np.hstack([best[images], found]), count)
                heartbeat.beat()
    return Neighbours(np.where(best < 0, -1, best % count), (best // count / _LENGTH**2).astype(np.float32))


def _best_of(wholes: Floats, views: Floats, images: Indices, owners: Indices, count: int) -> Indices:
    starts = np.flatnonzero(np.diff(owners, prepend=-1))
    alike = np.maximum.reduceat(similarities(views, wholes), starts).T
    found: Indices = alike.astype(np.int64, order="C") * count + owners[starts]
    found[images[:, None] == owners[starts]] = -1
    return np.partition(found, -_KEPT)[:, -_KEPT:] if found.shape[1] > _KEPT else found


def _merged(found: Indices, count: int) -> Indices:
    """Keeps the best entries of each row, and of those that name the same image only one."""
    found = np.sort(found.clip(min=-1))[:, ::-1]
    others = found % count
    found[np.tril(others[:, :, None] == others[:, None, :], -1).any(2)] = -1
    return np.sort(found)[:, ::-1][:, :_KEPT]


def _buckets(views: Floats, windows: int, deal: int) -> Iterator[Indices]:
    """Yields the views in small sets. A large set is parted by which of a few of its members each is most like."""
    waiting = [randomness.permutation(randomness.derive("near-duplicates", deal), len(views))]
    while waiting:
        members = waiting.pop()
        if len(members) <= _BUCKET * windows:
            yield members
            continue
        pivots = views[members[:_PIVOTS]]
        chunks = np.array_split(members, -(-len(members) // (16 * _AT_ONCE)))
        choice = np.concatenate([similarities(views[chunk], pivots).argmax(1) for chunk in chunks])
        if np.bincount(choice).max() > 0.9 * len(members):  # they are all alike, so any halves will do
            choice = members // windows > np.median(members // windows)
        waiting += [members[choice == pivot][::-1] for pivot in np.unique(choice)]
