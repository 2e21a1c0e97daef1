"""A checksum of tensors that runs at the speed of memory, on their own device. It tells whether two copies differ."""

import zlib
from collections.abc import Iterable

import torch
from torch import Tensor

# A large tensor's words are added up in this many rows. Two differences can hide each other only within one row. A sum
# loses the order and the highest bits, so the first words of each row count by themselves too.
_ROWS, _SAMPLED = 251, 4
_LARGE = 16 * _ROWS


def in_memory_order(tensor: Tensor) -> Tensor:
    """Returns a tensor's values in one dimension, and without a copy if they lie together, as in channels_last."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)).contiguous()
    return tensor.view(-1)


def reduced(values: Tensor) -> list[Tensor]:
    """Returns the few bytes that stand for a flat tensor in a checksum."""
    if len(values) < _LARGE or values.element_size() == 1:
        return [values.view(torch.uint8)] if len(values) else []
    words = values.view(torch.int16 if values.element_size() == 2 else torch.int32)
    whole = len(words) - len(words) % _ROWS
    rows = words[:whole].view(_ROWS, -1)
    parts = rows.sum(1, dtype=words.dtype), rows[:, :_SAMPLED].flatten(), words[whole:]
    return [part.view(torch.uint8) for part in parts]


def checksum_of_parts(parts: Iterable[Tensor]) -> int:
    """Finishes a checksum from what `reduced` has returned, with one read from each device."""
    by_device: dict[str, list[Tensor]] = {}
    for part in parts:
        by_device.setdefault(part.device.type, []).append(part)
    return zlib.crc32(b"".join(torch.cat(some).cpu().numpy().data for some in by_device.values()))


def checksum(tensors: Iterable[Tensor]) -> int:
    return checksum_of_parts(part for tensor in tensors for part in reduced(in_memory_order(tensor)))
