"""Defines the collectives that training needs, and implements them for a job with a single worker."""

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
# A message's first byte says whether it holds a value, or the reason why none could be sent.
_VALUE, _REFUSAL = b"v", b"r"


class Regroup(Exception):
    """Raised on all workers at once when an elastic job is about to gain or lose workers."""


def _windows(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Splits and groups tensors into lists of about 64 MiB, so that a broadcast needs only that much extra memory."""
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
    if window:
        yield window


def _message(value: Any, *, with_tensors: bool) -> bytes:
    """Encodes a value as bytes for other workers. If it is not plain data, the error is sent, so that nobody hangs."""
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
    """An allreduce that has been started. `result` waits for it and returns the sum."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def is_ready(self) -> bool:
        return True

    def result(self) -> Tensor:
        return self._tensor


class Channel:
    """Sums one bucket of gradients over the workers, in place. `start` and `finish` are called once in each step."""

    def start(self) -> None: ...

    def finish(self) -> None: ...


class Cluster:
    """A worker's place in the job, and its collectives. This base class is a job of one, and the engines extend it."""

    engine = "no launcher"
    rank = 0
    size = 1
    local_rank = 0
    local_size = 1
    elastic = False
    comm: Any = None  # the MPI communicator, if this cluster is only a subset of the launcher's workers
    group = ""  # a suffix that tells such a subset from the others
    reduces_on_gpus = True
    sums_in_fixed_order = True
    rounds_integers_on_gpus = False  # whether a sum of 64-bit integers can lose its lowest bits
    members_changed = False  # an elastic launcher has found or lost hosts

    def start_sum(self, tensor: Tensor, name: str) -> PendingSum:
        return PendingSum(tensor)

    def sum(self, tensor: Tensor, name: str) -> Tensor:
        return self.start_sum(tensor, name).result()

    def sum_in_model(self, tensor: Tensor, name: str) -> Tensor:
        """Sums a tensor over the workers from inside a pass or an optimizer's step, on the model's device."""
        return self.sum(tensor, name)

    def gather(self, value: T) -> list[T]:
        """Returns every worker's value, in rank order.

        The values must be small, and plain data that needs no pickle.
        """
        if self.size == 1:
            return [value]
        mine = torch.frombuffer(bytearray(codec.framed(_message(value, with_tensors=True))), dtype=torch.uint8)
        messages = codec.frames(self._gather_bytes(mine).numpy().data)
        return [_value(message, rank) for rank, message in enumerate(messages)]

    def prepare(self, name: str, reduction: Reduction, device: torch.device) -> None:
        """Sets up communication for a named set of gradients, and refuses a kind of reduction that the engine lacks."""

    def channel(self, flat: Tensor, name: str, bucket: str, reduction: Reduction) -> Channel:
        return Channel()

    def run(self, attempt: Callable[[], T]) -> T:
        """Calls `attempt` and returns its result. An elastic job calls it again whenever its workers have changed."""
        return attempt()

    def is_peer_loss(self, error: BaseException) -> bool:
        """Returns whether an error comes from a failed collective, which usually means that another worker has died."""
        return False

    def network_fault(self, error: BaseException) -> str | None:
        """Returns a failed collective's message if it points to the network, or None if a worker has simply gone."""
        return None

    def abort(self, exit_code: int) -> NoReturn:
        """Ends the whole job at once, without waiting for the other workers."""
        os._exit(exit_code)

    def broadcast(self, tree: Any, root: int = 0) -> Any:
        """Returns the root worker's value on every worker. It may be any nesting of plain data and tensors."""
        return self.fill(self.outline(tree, root), root)

    def outline(self, tree: Any, root: int = 0) -> Any:
        """Broadcasts only a value's structure: workers other than the root get its tensors empty, on the `meta` device.

        `fill` then sends the tensors' contents.
        """
        if self.size == 1:
            return tree
        message = self._broadcast_bytes(_message(tree, with_tensors=False) if self.rank == root else b"", root)
        if self.rank == root and message[:1] != _REFUSAL:
            return tree
        return _value(message, root)

    def fill(self, outline: Any, root: int = 0) -> Any:
        """Completes a broadcast that `outline` began, by sending the contents of the tensors.

        A worker may first put its own tensors into the outline, which then receive the values in place. They travel 64
        MiB at a time, so that no copy of the whole is made.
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
        """Returns all workers' byte tensors, which may differ in length, concatenated in rank order."""
        return mine

    def _broadcast_tensors(self, tensors: list[Tensor], root: int) -> None:
        """Overwrites each tensor in place with the root worker's."""
