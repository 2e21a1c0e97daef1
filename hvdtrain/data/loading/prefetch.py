"""Brings batches from the loaders to the device."""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from hvdtrain.cluster.base import Cluster
from hvdtrain.data.loading.copies import Copies
from hvdtrain.data.loading.loader import CannotSend, Loader
from hvdtrain.data.own.dataset import UserSplit
from hvdtrain.data.own.streams import Stream
from hvdtrain.data.split import Batch, Split
from hvdtrain.plan.steps import BatchRequest, validation_batches, validation_requests
from hvdtrain.system import heartbeat, seeding
from hvdtrain.system.device import Hardware, map_tensors

T = TypeVar("T")


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """One for the process. The allocator keeps memory by stream, so each new one would begin with none."""
    return torch.get_device_module(device).Stream()


def one_ahead(
    prepare: Callable[[T], T], batches: Iterable[T], device: torch.device, *, in_thread: bool = False
) -> Iterator[T]:
    """`map`, with each batch prepared on a side stream while the one before it is being used."""
    streams, side = torch.get_device_module(device), _side_stream(device)

    def on_side_stream(batch: T) -> tuple[T, Any]:
        with streams.stream(side):
            return prepare(batch), side.record_event()

    def handed_over(batch: T, is_ready: Any) -> T:
        if device.type == "cuda":
            (stream := streams.current_stream()).wait_event(is_ready)
            # Or the side stream would reuse the memory too soon.
            map_tensors(lambda x: x.record_stream(stream) if x.is_cuda else None, batch)
        return batch

    with ThreadPoolExecutor(1, "prefetch", streams.set_device, (device,)) as thread:  # which starts on first use
        coming: deque[Any] = deque()
        for batch in itertools.chain(batches, [None]):
            if batch is not None:
                coming.append(thread.submit(on_side_stream, batch) if in_thread else on_side_stream(batch))
            if len(coming) > (batch is not None):
                yield handed_over(*(coming.popleft().result() if in_thread else coming.popleft()))


class _Unlike(CannotSend):
    """A loader's copy of the data set behaves differently."""


class Prefetcher:
    """Until `start`, and for streams, the worker loads for itself."""

    def __init__(self, hardware: Hardware, local_workers: int = 1) -> None:
        self.hardware, self._local_workers, self._loader = hardware, local_workers, Loader([], 0)
        self._splits: list[Split] = []
        self._copies: Copies | None = None

    @property
    def processes(self) -> int:
        return self._loader.processes

    def start(self, splits: Iterable[Split | None], *, must: bool, may_change: bool = False) -> list[str]:
        """Starts the loaders, and returns notices. `may_change` says that the user's code runs between the steps."""
        self._splits = [split for split in splits if split and not isinstance(split, Stream)]
        own = [split for split in self._splits if isinstance(split, UserSplit)]
        self._copies = Copies(own, may_change=may_change) if own else None
        try:
            self._start_loaders()
        except CannotSend as error:
            if must and not isinstance(error, _Unlike):
                raise
            if self._copies:
                self._copies.postpone()
            return [f"{error} For now, each worker loads for itself."]
        return []

    def _start_loaders(self) -> None:
        hardware = self.hardware
        processes = hardware.loaders if self._splits else 0
        self._loader = Loader(self._splits, processes, hardware.device, hardware.of_loaders, self._local_workers)
        if self._copies and processes:
            with seeding.preserved():
                unlike = self._copies.unlike_in(self._loader)
            if unlike:
                self.close()
                raise _Unlike(
                    f"{unlike.title} gives other samples in a loader process, which imports its modules afresh. "
                    "Keep what the script changes in the data set's own attributes."
                )
            self._copies.sent()

    def follow_changes(self, *, thorough: bool) -> bool:
        """Call it after the user's code. Returns whether the batches that were loaded ahead must be dropped."""
        if not (copies := self._copies):
            return False
        if copies.has_changed(thorough=thorough and bool(self.processes)) or (thorough and not self.processes):
            for split in self._splits:
                if isinstance(split, UserSplit):
                    split.forget_generators()
            if self.processes:
                self.close()
                copies.withdrawn()
                return True
        if self.processes or not (self.hardware.loaders and copies.is_due):
            return False
        try:
            self._start_loaders()
        except CannotSend:
            copies.postpone()
        return bool(self.processes)

    def close(self) -> None:
        with contextlib.closing(self._loader):
            self._loader = Loader([], 0)

    def batches(self, split: Split, requests: Iterable[BatchRequest]) -> Iterator[Batch]:
        return self.ready(split, self._loader.stream(split, requests))

    def shard(self, split: Split, batch_size: int, cluster: Cluster) -> Iterator[Batch]:
        """This worker's part of a pass over the split."""
        if isinstance(split, Stream):
            return self.ready(split, split.shard(batch_size, cluster.rank, cluster.size))
        mine = validation_requests(len(split), batch_size, cluster.rank, cluster.size, adjacent=bool(split.cache))
        return self.batches(split, mine)

    def batch_numbers(self, split: Split, batch_size: int, cluster: Cluster) -> Iterator[int]:
        """The numbers of `shard`'s batches in the whole pass."""
        if not split.cache:
            return itertools.count(cluster.rank, cluster.size)
        return iter(validation_batches(-(-len(split) // batch_size), cluster.rank, cluster.size, adjacent=True))

    def ready(self, split: Split, loaded: Iterable[Batch]) -> Iterator[Batch]:
        """On the device, and in the model's memory format."""
        device = self.hardware.device

        def prepare(batch: Batch) -> Batch:
            heartbeat.beat()
            batch = split.to_device(batch, device)
            return batch._replace(inputs=self.hardware.lay_out(batch.inputs))

        if isinstance(split, UserSplit) and not self.processes:
            return map(prepare, loaded)  # a batch that is loaded ahead would miss a callback's change to the data set
        if device.type == "cuda" or split.needs_thread:
            return one_ahead(prepare, loaded, device, in_thread=split.needs_thread)
        return map(prepare, loaded)
