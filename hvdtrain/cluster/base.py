"""What training needs of a cluster, implemented for a cluster of one."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from hvdtrain.cluster import codec
from hvdtrain.cluster.reduction import Reduction
from hvdtrain.errors import InputError
from hvdtrain.system import heartbeat

T = TypeVar("T")

_WINDOW_BYTES = 64 << 20
_VALUE, _REFUSAL = b"v", b"r"  # a message's first byte


class Regroup(Exception):
    """Raised on all workers at once when the members of an elastic job are about to change."""


def _windows(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    window: list[Tensor] = []
    room = _WINDOW_BYTES
    for tensor in tensors:
        rows = max(1, len(tensor) * _WINDOW_BYTES // tensor.nbytes) if tensor.ndim else 0
        for piece in tensor.split(rows) if rows else [tensor]:
            if window and piece.nbytes > room:
                yield window
                window, room = [], _WINDOW_BYTES
            window.append(piece)
            room -= piece.nbytes
    yield from [window] if window else []


def _message(value: Any, *, with_tensors: bool) -> bytes:
    """If the value cannot be sent, the reason is sent in its place, so that no worker is left waiting."""
    try:
        structure, leaves = codec.take_apart(value)
    except codec.NotPlainData as error:
        return _REFUSAL + str(error).encode()
    if not with_tensors:
        leaves = [torch.empty(x.shape, dtype=x.dtype, device="meta") if isinstance(x, Tensor) else x for x in leaves]
    return _VALUE + codec.to_bytes(codec.Parts(structure, leaves))


def _value(message: memoryview, sender: int) -> Any:
    if message[:1] == _REFUSAL:
        raise InputError(f"Worker {sender} has a value that it cannot send. {str(message[1:], 'utf-8')}")
    return codec.decode(message[1:])


class PendingSum:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def is_ready(self) -> bool:
        return True

    def result(self) -> Tensor:
        return self._tensor


class Channel:
    """Sums one bucket of gradients over the workers, in place, step after step."""

    def start(self) -> None: ...

    def finish(self) -> None: ...


class Cluster:
    engine = "no launcher"
    rank = 0
    size = 1
    local_rank = 0
    local_size = 1
    elastic = False
    comm: Any = None  # the MPI communicator, if this cluster is a part of the launcher's job
    group = ""  # tells such a part from the others
    reduces_on_gpus = True
    sums_in_fixed_order = True
    members_changed = False  # an elastic launcher has found or lost hosts

    def start_sum(self, tensor: Tensor, name: str) -> PendingSum:
        return PendingSum(tensor)

    def sum(self, tensor: Tensor, name: str) -> Tensor:
        return self.start_sum(tensor, name).result()

    def sum_in_model(self, tensor: Tensor, name: str) -> Tensor:
        """For a sum inside a forward or backward pass, on the model's device."""
        return self.sum(tensor, name)

    def gather(self, value: T) -> list[T]:
        """Every worker's value, in rank order. For small values of plain data."""
        if self.size == 1:
            return [value]
        mine = torch.frombuffer(bytearray(codec.framed(_message(value, with_tensors=True))), dtype=torch.uint8)
        messages = codec.frames(self._gather_bytes(mine).numpy().data)
        return [_value(message, rank) for rank, message in enumerate(messages)]

    def prepare(self, name: str, reduction: Reduction, device: torch.device) -> None:
        """For the gradients of that name. Refuses a way of combining them that this cluster does not have."""

    def channel(self, flat: Tensor, name: str, bucket: str, reduction: Reduction) -> Channel:
        return Channel()

    def run(self, attempt: Callable[[], T]) -> T:
        """Calls `attempt`; in an elastic job, again after each change of members."""
        return attempt()

    def is_peer_loss(self, error: BaseException) -> bool:
        """Whether the error is a failed collective's, which as a rule means that another worker has gone."""
        return False

    def network_fault(self, error: BaseException) -> str | None:
        """What a failed collective says, if that is more than that another worker has gone."""
        return None

    def abort(self, exit_code: int) -> NoReturn:
        """Ends the whole job without the others' consent."""
        os._exit(exit_code)

    def broadcast(self, tree: Any, root: int = 0) -> Any:
        """The root's plain data, on every worker."""
        return self.fill(self.outline(tree, root), root)

    def outline(self, tree: Any, root: int = 0) -> Any:
        """The first half of a broadcast. The root keeps its tree, and the others get it with tensors on `meta`."""
        if self.size == 1:
            return tree
        message = self._broadcast_bytes(_message(tree, with_tensors=False) if self.rank == root else b"", root)
        if self.rank == root and message[:1] != _REFUSAL:
            return tree
        return _value(message, root)

    def fill(self, outline: Any, root: int = 0) -> Any:
        """The second half. Tensors that a worker has put into its outline receive their values in place.

        They travel a window at a time, so that any size will do and no copy of the whole is made on the way.
        """
        if self.size == 1:
            return outline
        structure, leaves = codec.take_apart(outline)
        leaves = [torch.empty_like(x, device="cpu") if isinstance(x, Tensor) and x.is_meta else x for x in leaves]
        self._overwrite([x.detach() for x in leaves if isinstance(x, Tensor) and x.numel()], root)
        return codec.put_together(codec.Parts(structure, leaves))

    def _overwrite(self, tensors: list[Tensor], root: int) -> None:
        for window in _windows(tensors):
            on_host = [x.cpu().contiguous() for x in window]
            # As bytes, because Horovod refuses bfloat16 and bool.
            self._broadcast_tensors([x.view(-1).view(torch.uint8) for x in on_host], root)
            for destination, received in zip(window, on_host, strict=True):
                if self.rank != root and received is not destination:
                    destination.copy_(received)
            heartbeat.beat()

    def _broadcast_bytes(self, message: bytes, root: int) -> memoryview:
        length = torch.tensor([len(message)], device="cpu")
        self._overwrite([length], root)
        content = bytearray(message if self.rank == root else int(length))
        self._overwrite([torch.frombuffer(content, dtype=torch.uint8)], root)
        return memoryview(content)

    def _gather_bytes(self, mine: Tensor) -> Tensor:
        """Joins all workers' tensors of bytes, of any lengths, in rank order."""
        return mine

    def _broadcast_tensors(self, tensors: list[Tensor], root: int) -> None:
        """Overwrites the tensors with the root's."""
