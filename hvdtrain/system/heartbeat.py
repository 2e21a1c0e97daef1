"""Gives the watchdog its evidence: when each process last made progress, what it reads, and what it is doing.

A loader writes its heartbeat into memory that it shares with its worker.
"""

import contextlib
import mmap
import os
import struct
import time
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, Literal, NamedTuple, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# What a thread is doing decides how the watchdog tells that it is alive.
#   computing  it must call `beat`, since a thread that waits for a hung GPU uses processor time too
#   working    long work of ours, which counts as alive for as long as it uses the processor
#   loading    it waits for a loader, or for a read
#   waiting    it waits for the other workers
#   patient    it waits for something outside the job, which has its own time limit
#   users      it runs the user's callback or loop
Kind = Literal["computing", "working", "loading", "waiting", "patient", "users"]

_TIME = struct.Struct("d")
_SLOTS, _SLOT_BYTES = 16, 1024  # each read that a process has under way is named in one slot
_ROW_BYTES = _TIME.size + _SLOTS * _SLOT_BYTES


class Activity(NamedTuple):
    kind: Kind
    words: str  # that complete "The worker is ..."


activities: dict[CodeType, Activity] = {}


def doing(kind: Kind, words: str) -> Callable[[F], F]:
    """Returns a decorator that tells the watchdog what a thread is doing while it is inside the function.

    The function is not wrapped, so this costs nothing: the watchdog finds it on the thread's stack.
    """

    def mark(function: F) -> F:
        activities[function.__code__] = Activity(kind, words)
        return function

    return mark


class Heartbeat:
    """One process's time of last progress and its reads under way, kept in a buffer that another process can read."""

    def __init__(self, memory: memoryview) -> None:
        self._memory = memory
        self._free = list(range(_TIME.size, _ROW_BYTES, _SLOT_BYTES))

    def beat(self) -> None:
        _TIME.pack_into(self._memory, 0, time.monotonic())

    @property
    def last_beat(self) -> float:
        """The monotonic time at which the process last reported progress, or 0 if it never has."""
        return _TIME.unpack_from(self._memory)[0]

    def begin_read(self, what: str) -> int | None:
        try:
            slot = self._free.pop()
        except IndexError:
            return None
        text = what.encode(errors="backslashreplace")[1 - _SLOT_BYTES :] + b"\0"
        self._memory[slot : slot + len(text)] = text
        return slot

    def end_read(self, slot: int | None) -> None:
        self.beat()
        if slot is not None:
            self._memory[slot] = 0
            self._free.append(slot)

    def reads(self) -> list[str]:
        slots = (
            bytes(self._memory[start : start + _SLOT_BYTES]) for start in range(_TIME.size, _ROW_BYTES, _SLOT_BYTES)
        )
        return [slot.partition(b"\0")[0].decode(errors="replace") for slot in slots if slot[0]]


own = Heartbeat(memoryview(bytearray(_ROW_BYTES)))
of_loaders: list[Heartbeat] = []


def beat() -> None:
    """Tells the watchdog that this process has just made progress."""
    own.beat()


class reading:
    """A context for a read that could block, so that the watchdog can name the file or address if it hangs."""

    def __init__(self, what: str) -> None:
        self._what = what

    def __enter__(self) -> None:
        self._lane = own.begin_read(self._what)

    def __exit__(self, *_: object) -> None:
        own.end_read(self._lane)


def _rows(descriptor: int) -> list[Heartbeat]:
    memory = memoryview(mmap.mmap(descriptor, 0))
    return [Heartbeat(memory[start : start + _ROW_BYTES]) for start in range(0, len(memory), _ROW_BYTES)]


@contextlib.contextmanager
def shared_with(loaders: int) -> Iterator[int]:
    """Creates shared memory for the loaders' heartbeats, and yields the descriptor that they `attach` to.

    Their heartbeats count as this worker's until the block ends.
    """
    descriptor = os.memfd_create("heartbeat")
    os.ftruncate(descriptor, loaders * _ROW_BYTES)
    rows = _rows(descriptor)
    of_loaders.extend(rows)
    try:
        yield descriptor
    finally:
        of_loaders[:] = [heartbeat for heartbeat in of_loaders if heartbeat not in rows]
        os.close(descriptor)


def attach(descriptor: int, loader: int) -> None:
    """Makes this loader process write its heartbeat into the memory that it shares with its worker."""
    global own
    own = _rows(descriptor)[loader]
    own.beat()
