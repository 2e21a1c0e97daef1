"""Remembers a run's validation images by name, so that added or removed files do not move them into another split."""

import base64
import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from hvdtrain.data.formats.source import Source

_HASH = np.dtype("<u8")


def _distinct(names: Iterable[bytes]) -> Iterator[bytes]:
    """Images in Parquet files may share a name. The later ones get a number."""
    seen = Counter[bytes]()
    for name in names:
        yield b"%s\0%d" % (name, seen[name]) if seen[name] else name
        seen[name] += 1


def _hashes(source: Source) -> NDArray[np.uint64]:
    digests = (hashlib.blake2b(name, digest_size=_HASH.itemsize).digest() for name in _distinct(source.own_names()))
    return np.frombuffer(b"".join(digests), _HASH)


def record(source: Source, rows: NDArray[np.int32]) -> str:
    """Returns a text that stands for the names of these images."""
    return base64.b64encode(np.sort(_hashes(source)[rows]).tobytes()).decode()


def find(recorded: str, source: Source) -> tuple[NDArray[np.bool_], int]:
    """Returns for each image of the source whether `record` has named it, and how many images that has named."""
    hashes = np.frombuffer(base64.b64decode(recorded), _HASH)
    return np.isin(_hashes(source), hashes), len(hashes)
