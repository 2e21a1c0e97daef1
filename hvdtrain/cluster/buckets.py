"""Flat buffers that each hold many parameters' gradients, so that one allreduce sends them all."""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

_MIB = 1 << 20
_SMALLEST, _GROWTH, _LARGEST = _MIB, 4, 32 * _MIB
_ALIGNMENT = 16  # elements; fused optimizers vectorise only over aligned tensors


def cut(sizes: Sequence[int], kinds: Sequence[Hashable]) -> list[list[int]]:
    """Groups gradients into buckets of one device and dtype each, and returns the indices in each bucket.

    `sizes` are in bytes, in the order in which the backward pass produces the gradients. No computation is left to
    overlap with the last bucket's transfer, so that bucket is small, and earlier ones are larger.
    """
    buckets: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}  # a bucket, and the room that is left in it
    capacity = _SMALLEST
    for index in reversed(range(len(sizes))):
        bucket, room = filling.get(kinds[index], ([], -1))
        if sizes[index] > room:
            bucket, room, capacity = [], capacity, min(_GROWTH * capacity, _LARGEST)
            buckets.append(bucket)
        bucket.append(index)
        filling[kinds[index]] = bucket, room - sizes[index]
    return [bucket[::-1] for bucket in reversed(buckets)]


def flat_views(likes: Sequence[Tensor], dtype: torch.dtype, spare: int = 0) -> tuple[Tensor, list[Tensor]]:
    """Allocates one flat buffer of zeros, and returns it with a view for each tensor, in that one's shape and strides.

    The buffer has `spare` extra elements at its end.
    """
    *starts, end = itertools.accumulate((-(-like.numel() // _ALIGNMENT) * _ALIGNMENT for like in likes), initial=0)
    flat = likes[0].new_zeros(end + spare, dtype=dtype)
    strides = (torch.empty_like(like, device="meta").stride() for like in likes)
    return flat, list(map(flat.as_strided, (like.shape for like in likes), strides, starts))


class Bucket:
    """The gradients of several parameters, held in one flat buffer that is summed over the workers as a whole."""

    def __init__(self, parameters: list[nn.Parameter], spare: int = 0) -> None:
        self.parameters = parameters
        self.flat, self._views = flat_views(parameters, parameters[0].dtype, spare)
        self.spare = self.flat[len(self.flat) - spare :]
        self.is_present = [False] * len(parameters)

    def fill(self) -> None:
        """Copies the parameters' gradients into the flat buffer, with zeros for parameters that have none."""
        gradients: list[Any] = [parameter.grad for parameter in self.parameters]
        self.is_present = [gradient is not None for gradient in gradients]
        if not all(self.is_present):
            torch._foreach_zero_([view for view, x in zip(self._views, gradients, strict=True) if x is None])
        self._copy_in(gradients)

    def _copy_in(self, gradients: list[Any]) -> None:
        pairs = [(view, x) for view, x in zip(self._views, gradients, strict=True) if x is not None and x is not view]
        if pairs:
            torch._foreach_copy_([view for view, _ in pairs], [x.to_dense() if x.is_sparse else x for _, x in pairs])

    def adopt(self) -> None:
        """Moves the gradients into the flat buffer, where later passes add to them, so they are not stored twice."""
        gradients = [parameter.grad for parameter in self.parameters]
        self._copy_in(gradients)
        self.hand_out(gradient is not None for gradient in gradients)

    def release(self) -> None:
        """Sets each `.grad` to None after it was copied to the buffer, so that a gradient that arrives late shows."""
        for parameter in self.parameters:
            parameter.grad = None

    def hand_out(self, is_used: Iterable[float]) -> None:
        """Points the `.grad` of each used parameter at its part of the flat buffer."""
        for parameter, view in itertools.compress(zip(self.parameters, self._views, strict=True), is_used):
            parameter.grad = view

    def add_late(self) -> None:
        """Adds to the flat buffer any gradient that arrived after the bucket had been sent."""
        for parameter, view in zip(self.parameters, self._views, strict=True):
            if parameter.grad is not None:
                view.add_(parameter.grad)
