"""Moves batches from the loaders to the device, one batch ahead of their use."""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from hvdtrain.cluster.base import Cluster
from hvdtrain.data.loading.copies import LoaderCopies
from hvdtrain.data.loading.loader import CannotSend, Loader
from hvdtrain.data.own.seeded import SeededSplit
from hvdtrain.data.own.streams import Stream
from hvdtrain.data.split import Batch, Split
from hvdtrain.plan.steps import BatchRequest, validation_batches, validation_requests
from hvdtrain.system import heartbeat, seeding
from hvdtrain.system.device import Hardware, map_tensors

T = TypeVar("T")


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """Returns the process's one stream for prefetching. The allocator caches memory by stream, so it must be reused."""
    return torch.get_device_module(device).Stream()


def one_ahead(
    prepare: Callable[[T], T], batches: Iterable[T], device: torch.device, *, in_thread: bool = False
) -> Iterator[T]:
    """Yields `prepare(batch)` for each batch, and prepares the next one on a side stream while this one is in use."""
    streams, side = torch.get_device_module(device), _side_stream(device)

    def on_side_stream(batch: T) -> tuple[T, Any]:
        with streams.stream(side):
            return prepare(batch), side.record_event()

    def handed_over(batch: T, is_ready: Any) -> T:
        if device.type == "cuda":
            (stream := streams.current_stream()).wait_event(is_ready)
            # Without this, the side stream could reuse the memory while the main stream still reads it.
            map_tensors(lambda x: x.record_stream(stream) if x.is_cuda else None, batch)
        return batch

    with ThreadPoolExecutor(1, "prefetch", streams.set_device, (device,)) as thread:  # it starts on first use
        coming: deque[Any] = deque()

        def oldest() -> T:
            return handed_over(*(coming.popleft().result() if in_thread else coming.popleft()))

        for batch in batches:
            coming.append(thread.submit(on_side_stream, batch) if in_thread else on_side_stream(batch))
            if len(coming) > 1:
                yield oldest()
        if coming:
            yield oldest()


class _CopyDiffers(CannotSend):
    """A loader process's copy of the user's data set gives different samples than the original."""


class Prefetcher:
    """Owns a worker's loader processes, and delivers their batches on the device.

    Before `start`, and for an IterableDataset, the worker loads its batches itself.
    """

    def __init__(self, hardware: Hardware, local_workers: int = 1) -> None:
        self.hardware, self._local_workers, self._loader = hardware, local_workers, Loader([], 0)
        self._splits: list[Split] = []
        self._copies: LoaderCopies | None = None

    @property
    def processes(self) -> int:
        return self._loader.processes

    def start(self, splits: Iterable[Split | None], *, must: bool, may_change: bool = False) -> list[str]:
        """Starts the loader processes, and returns notices for the user.

        If a data set cannot be pickled, that is an error with `must`, and otherwise the worker loads its batches
        itself. `may_change` says that the user's code runs between steps, and so could change a data set.
        """
        self._splits = [split for split in splits if split and not isinstance(split, Stream)]
        own = [split for split in self._splits if isinstance(split, SeededSplit)]
        self._copies = LoaderCopies(own, may_change=may_change) if own else None
        try:
            self._start_loaders()
        except CannotSend as error:
            if must and not isinstance(error, _CopyDiffers):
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
                mismatch = self._copies.first_mismatch(self._loader)
            if mismatch:
                self.close()
                raise _CopyDiffers(
                    f"{mismatch.title} gives other samples in a loader process, which imports its modules afresh. "
                    "Keep what the script changes in the data set's own attributes."
                )
            self._copies.sent()

    def follow_changes(self, *, thorough: bool) -> bool:
        """Stops or restarts the loaders if the user's code has changed a data set. Call it after that code has run.

        It returns whether the batches that were loaded ahead must be dropped.
        """
        if not (copies := self._copies):
            return False
        if copies.has_changed(thorough=thorough and bool(self.processes)) or (thorough and not self.processes):
            for split in self._splits:
                if isinstance(split, SeededSplit):
                    split.forget_generators()
            if self.processes:
                self.close()
                copies.loaders_stopped()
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
        """Returns this worker's batches of one evaluation pass over the split, on the device."""
        if isinstance(split, Stream):
            return self.ready(split, split.shard(batch_size, cluster.rank, cluster.size))
        mine = validation_requests(len(split), batch_size, cluster.rank, cluster.size, adjacent=bool(split.cache))
        return self.batches(split, mine)

    def batch_numbers(self, split: Split, batch_size: int, cluster: Cluster) -> Iterator[int]:
        """Returns the position in the whole evaluation pass of each batch that `shard` gives this worker."""
        if not split.cache:
            return itertools.count(cluster.rank, cluster.size)
        return iter(validation_batches(-(-len(split) // batch_size), cluster.rank, cluster.size, adjacent=True))

    def ready(self, split: Split, loaded: Iterable[Batch]) -> Iterator[Batch]:
        """Moves loaded batches to the device, and converts them to the model's memory format."""
        device = self.hardware.device

        def prepare(batch: Batch) -> Batch:
            heartbeat.beat()
            batch = split.to_device(batch, device)
            return batch._replace(inputs=self.hardware.lay_out(batch.inputs))

        if isinstance(split, SeededSplit) and not self.processes:
            return map(prepare, loaded)  # a batch that is loaded ahead would miss a callback's change to the data set
        if device.type == "cuda" or split.needs_thread:
            return one_ahead(prepare, loaded, device, in_thread=split.needs_thread)
        return map(prepare, loaded)
