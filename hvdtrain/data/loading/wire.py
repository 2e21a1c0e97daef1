"""Sends messages between a worker and its loaders, over a private socket pair.

Tensors go as raw bytes and are received straight into their final, possibly pinned, memory. Nothing passes through
/dev/shm, so its size does not matter.
"""

import io
import pickle
import socket
import struct
from typing import Any

import torch
from torch import Tensor

_LENGTH = struct.Struct("Q")


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


# These classes are not defined inside `send` and `receive`. Only the cycle collector frees a class, so a local one
# would keep its batch in memory until that runs.
class _Writer(pickle.Pickler):
    def __init__(self, outline: io.BytesIO) -> None:
        super().__init__(outline, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.layout != torch.strided or not value.numel():
            return None
        self.tensors.append(value.detach().cpu().contiguous())
        return tuple(value.shape), value.dtype


class _Reader(pickle.Unpickler):
    def __init__(self, outline: memoryview, connection: socket.socket, pin: bool) -> None:
        super().__init__(io.BytesIO(outline))
        self._connection, self._pin = connection, pin

    def persistent_load(self, layout: Any) -> Tensor:
        shape, dtype = layout
        tensor = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self._pin)
        _fill(self._connection, _bytes_of(tensor))
        return tensor


def send(connection: socket.socket, message: Any) -> None:
    writer = _Writer(outline := io.BytesIO())
    writer.dump(message)
    connection.sendall(_LENGTH.pack(outline.tell()) + outline.getvalue())
    for tensor in writer.tensors:
        connection.sendall(_bytes_of(tensor))


def receive(connection: socket.socket, *, pin: bool = False) -> Any:
    """Receives one message, with its tensors in pinned memory if asked. Raises EOFError if the other side has gone."""
    (length,) = _LENGTH.unpack(_fill(connection, memoryview(bytearray(_LENGTH.size))))
    return _Reader(_fill(connection, memoryview(bytearray(length))), connection, pin).load()


def _fill(connection: socket.socket, buffer: memoryview) -> memoryview:
    filled = 0
    while filled < len(buffer):
        try:
            received = connection.recv_into(buffer[filled:], 0, socket.MSG_WAITALL)
        except ConnectionError:
            received = 0
        if not received:
            raise EOFError
        filled += received
    return buffer
