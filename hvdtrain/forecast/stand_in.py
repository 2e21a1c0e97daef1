"""Lets one process take a step as worker 0 of a large cluster would, with its share of the cores and the batch."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from hvdtrain.cluster.base import Channel, Cluster
from hvdtrain.cluster.reduction import Reduction
from hvdtrain.system import timing
from hvdtrain.system.resources import usable_cores

T = TypeVar("T")


class StandIn(Cluster):
    """A pretended cluster whose other workers always agree and add nothing to a sum. It records what would be sent."""

    engine = "forecast"

    def __init__(self, workers: int, per_host: int) -> None:
        self.size, self.local_size = workers, per_host
        self.sent: list[tuple[int, Any]] = []  # each bucket's bytes, and when it was ready
        self.blocking_sums = self.blocking_bytes = 0

    def gather(self, value: T) -> list[T]:
        return [value] * self.size

    def sum_in_model(self, tensor: Tensor, name: str) -> Tensor:
        self.blocking_sums += 1
        self.blocking_bytes += tensor.nbytes
        return tensor

    def channel(self, flat: Tensor, name: str, bucket: str, reduction: Reduction) -> Channel:
        return _RecordingChannel(self.sent, 2 * flat.numel() if reduction.fp16_allreduce else flat.nbytes, flat.device)


class _RecordingChannel(Channel):
    def __init__(self, sent: list[tuple[int, Any]], size: int, device: torch.device) -> None:
        self._sent, self._size, self._device = sent, size, device

    def start(self) -> None:
        self._sent.append((self._size, timing.mark(self._device)))


@contextlib.contextmanager
def share_of_cores(per_host: int) -> Iterator[list[int]]:
    """Confines this thread, and what it starts, to one worker's cores. Yields the cores of the host's other workers."""
    allowed = sorted(os.sched_getaffinity(0))
    usable = allowed[: usable_cores()]
    share = max(1, len(usable) // per_host)
    os.sched_setaffinity(0, usable[:share])
    try:
        yield usable[share : share * per_host]
    finally:
        os.sched_setaffinity(0, allowed)


@contextlib.contextmanager
def kept_busy(cores: list[int]) -> Iterator[None]:
    """Keeps the given cores computing, since real neighbours slow a worker through shared caches and hyperthreads."""
    is_over, threads = threading.Event(), torch.get_num_threads()

    def compute(core: int) -> None:
        os.sched_setaffinity(0, [core])
        torch.get_num_threads()  # a thread's first call would overwrite the next line's choice
        torch.set_num_threads(1)
        while not is_over.is_set():
            matrix @ matrix  # long enough that the interpreter's lock is seldom wanted

    matrix = torch.ones(1024, 1024, device="cpu")
    neighbours = [threading.Thread(target=compute, args=[core], daemon=True) for core in cores]
    for thread in neighbours:
        thread.start()
    try:
        yield
    finally:
        is_over.set()
        for thread in neighbours:
            thread.join()
        torch.set_num_threads(threads)
