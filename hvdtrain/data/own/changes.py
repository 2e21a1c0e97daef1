"""Tells whether a data set has changed since its loaders got their copy."""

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


def outline(owners: Any) -> list[Any]:
    """Returns a value that changes with the attributes near the top. It is quick enough to take after every step."""
    return [_mark(part) for part in parts(owners, most=_MOST_PARTS, most_items=_MOST_ITEMS, with_code=False)]


def survey(owners: Any) -> object:
    """Returns a value that changes with all that a loader is sent, and with the variables that its code reads."""
    found = parts(owners, most=_MOST_PARTS_WITH_CODE, most_items=_MOST_ITEMS)
    return _checksum(owners), [_mark(part) for part in found]


def _mark(part: Any) -> Any:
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
        """torch would copy each tensor first, and name it after its address."""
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
