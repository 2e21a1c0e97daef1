"""Searches a data set's images for near-duplicates, and keeps the answer in the cache until an image changes."""

import contextlib
import hashlib
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL

from hvdtrain.data.duplicates import pairs, thumbnails
from hvdtrain.data.duplicates.neighbours import Indices
from hvdtrain.data.formats import changes
from hvdtrain.data.formats.arrays import ArrayImages
from hvdtrain.data.manifest import Part
from hvdtrain.system import files, heartbeat, limits
from hvdtrain.system.resources import cache_folder, usable_cores
from hvdtrain.system.terminal import progress

_BYTES_AN_IMAGE = 4096
_WORTH_CACHING = 200  # images
_MOST_THREADS, _AT_ONCE = 8, 64
_SAMPLED_FOR_THE_KEY = 16


class Duplicates(NamedTuple):
    """The near-duplicates among the images of some parts, which are numbered through in their order."""

    parts: list[Part]  # one for each source, with sorted rows
    pairs: Indices  # rows of two numbers, the closest pair first

    def numbers(self, part: Part) -> Indices:
        """Returns the numbers of a part's images, all of which must have been searched."""
        place = [searched.source for searched in self.parts].index(part.source)
        return _count(self.parts[:place]) + np.searchsorted(self.parts[place].all_rows, part.all_rows)

    def within(self, *parts: Part) -> Indices:
        """Returns the pairs that lie in these parts, as indices into the parts' images laid end to end."""
        numbers = np.concatenate([self.numbers(part) for part in parts])
        index_of = np.full(_count(self.parts), -1)
        index_of[numbers] = np.arange(len(numbers))
        found: Indices = index_of[self.pairs]
        return found[(found >= 0).all(1)]


def _count(parts: Sequence[Part]) -> int:
    return sum(len(part.all_rows) for part in parts)


@heartbeat.doing("working", "looking for near-duplicates")
def search(parts: Sequence[Part]) -> Duplicates:
    """Returns the same answer however a source's images are divided into parts. One process of a host does the work."""
    merged = [
        Part(source, np.unique(np.concatenate([part.all_rows for part in parts if part.source is source])))
        for source in dict.fromkeys(part.source for part in parts)
    ]
    if _count(merged) < _WORTH_CACHING:
        return Duplicates(merged, _pairs(merged))
    path = cache_folder("duplicates") / f"{_key(merged)}.npy"
    with files.locked(path.with_suffix(".lock")):
        with contextlib.suppress(OSError, ValueError, EOFError):
            return Duplicates(merged, np.load(path, allow_pickle=False))
        found = _pairs(merged)
        with contextlib.suppress(OSError), files.replacing(path) as file:  # a full disk only costs another search
            np.save(file, found)
    return Duplicates(merged, found)


def _pairs(parts: list[Part]) -> Indices:
    count = _count(parts)
    what = f"Looking for near-duplicates among {count:,} images"
    limits.require_memory(count * _BYTES_AN_IMAGE, what, "Add --no-near-duplicates.")
    small, done = np.empty((count, thumbnails.SIDE, thumbnails.SIDE), np.uint8), 0
    threads = min(usable_cores(), _MOST_THREADS)
    # The decoders hide their warnings by changing a global, which several threads would leave changed.
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(threads) as pool, progress(what, count) as show:
        for part in parts:
            rows = part.all_rows.tolist()
            batches = [rows[start : start + _AT_ONCE] for start in range(0, len(rows), _AT_ONCE)]
            for batch in pool.map(partial(thumbnails.of_rows, part.source), batches):
                small[done : done + len(batch)] = batch
                done += len(batch)
                show(done)
    return pairs.among(small)


def _key(parts: list[Part]) -> str:
    """Returns a hash of this code, of the images' index, and of the time stamps of the files that hold them."""
    code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    key = hashlib.sha256(code + PIL.__version__.encode())
    for part in parts:
        source, rows = part.source, part.all_rows
        step = 1 if isinstance(source, ArrayImages) else -(-len(rows) // _SAMPLED_FOR_THE_KEY)
        key.update(source.digest(rows[::step].tolist()) + rows.tobytes())
        for name in source.archive_names() or source.names():
            key.update(ascii((name, changes.stamp(name))).encode())
            heartbeat.beat()
    return key.hexdigest()[:32]
