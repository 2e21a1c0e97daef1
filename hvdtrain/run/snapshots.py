"""Copies a run's tensors for a checkpoint, in the shortest time for which training must stand still.

Fresh memory costs several times as much as the copy itself, and so does a change of memory format. So each snapshot
takes over the memory of the one before, in the live tensors' own format, and the thread that writes it reorders them.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from hvdtrain.checkpoint import copied
from hvdtrain.system import heartbeat


class SnapshotMemory:
    """Holds the tensors of one snapshot at a time."""

    def __init__(self) -> None:
        self._in_use: list[torch.UntypedStorage] = []
        self._free: defaultdict[int, list[torch.UntypedStorage]] = defaultdict(list)

    def recycle(self) -> None:
        """Frees the last snapshot's memory for the next. Nothing may read that snapshot afterwards."""
        self._free.clear()
        for storage in reversed(self._in_use):
            self._free[storage.nbytes()].append(storage)
        self._in_use = []

    def copy(self, value: Any) -> Any:
        """Does what `checkpoint.copied` does, but leaves each tensor in its memory format."""
        return copied(value, self._copy_tensor)

    def _copy_tensor(self, live: Tensor) -> Tensor:
        heartbeat.beat()
        live = live.detach()
        if type(live) is not Tensor or live.layout != torch.strided or live.is_quantized:
            return copied(live)
        free = self._free[live.nbytes]
        storage = free.pop() if free else torch.UntypedStorage(live.nbytes, device="cpu")
        self._in_use.append(storage)
        strides = torch.empty_like(live, device="meta").stride()
        return torch.empty(0, dtype=live.dtype, device="cpu").set_(storage, 0, live.shape, strides).copy_(live)


def make_contiguous(snapshot: Any) -> None:
    """Reorders a snapshot's tensors within their own memory, since checkpoints hold contiguous ones."""
    for tensor in pytree.tree_leaves(snapshot):
        if isinstance(tensor, Tensor) and tensor.layout == torch.strided:
            strides = torch.empty(tensor.shape, device="meta").stride()
            if tensor.is_contiguous():  # but an axis of length 1 may have any stride
                tensor.as_strided_(tensor.shape, strides)
            else:
                values = tensor.clone(memory_format=torch.contiguous_format)
                tensor.as_strided_(tensor.shape, strides).copy_(values)
