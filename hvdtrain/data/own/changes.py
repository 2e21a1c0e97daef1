"""Takes snapshots of a user's data set, to tell whether it has changed since the loaders got their copies."""

import pickle
import zlib
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from hvdtrain.data.own.parts import PLAIN, parts

_MOST_PARTS, _MOST_ITEMS, _SMALL_BYTES = 300, 32, 1 << 14
_MOST_PARTS_WITH_CODE = 5_000


def quick_snapshot(owners: Any) -> list[Any]:
    """Returns a value that changes when a data set's top-level attributes do. It is quick enough for every step."""
    return [_mark(part) for part in parts(owners, most=_MOST_PARTS, most_items=_MOST_ITEMS, with_code=False)]


def full_snapshot(owners: Any) -> object:
    """Returns a value that changes with anything in the pickled data set, or with a variable that its code reads."""
    found = parts(owners, most=_MOST_PARTS_WITH_CODE, most_items=_MOST_ITEMS)
    return _checksum(owners), [_mark(part) for part in found]


def _mark(part: Any) -> Any:
    """Returns a cheap stand-in for one object, which changes if the object is replaced or, where it shows, modified."""
    if isinstance(part, PLAIN):
        return part if part == part else "NaN"
    if isinstance(part, Tensor):
        return id(part), 0 if part.is_inference() else part._version
    if isinstance(part, np.ndarray) and part.nbytes <= _SMALL_BYTES:
        return part.tobytes()
    return id(part), len(part) if isinstance(part, dict | list | set) else 0


class _Checksum:
    value = 0

    def write(self, data: Any) -> None:
        self.value = zlib.crc32(data.raw() if isinstance(data, pickle.PickleBuffer) else data, self.value)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickles a tensor as its shape and bytes. torch's own way would copy it, and include its memory address."""
        if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized:
            return tuple, ([value.shape, value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()],)
        return super().reducer_override(value)


def _checksum(owners: Any) -> int | None:
    sink = _Checksum()
    try:
        _Pickler(sink, pickle.HIGHEST_PROTOCOL).dump(owners)
    except Exception:
        return None
    return sink.value
