"""Brings batches from the loaders to the device."""

import contextlib
from collections.abc import Iterable, Iterator

from hvdtrain.cluster.base import Cluster
from hvdtrain.cluster.placement import Hardware
from hvdtrain.data.loading.loader import CannotSend, Loader
from hvdtrain.data.split import Batch, Split
from hvdtrain.data.streams import Stream
from hvdtrain.plan import Order, validation_orders
from hvdtrain.system.device import one_ahead


class Supply:
    """Until `start`, and for streams, the worker loads for itself."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware, self._loader = hardware, Loader([], 0)

    @property
    def processes(self) -> int:
        return self._loader.processes

    def start(self, splits: Iterable[Split | None], *, must: bool) -> list[str]:
        """Returns notices."""
        hardware = self._hardware
        numbered = [split for split in splits if split and not isinstance(split, Stream)]
        try:
            self._loader = Loader(numbered, hardware.loaders if numbered else 0, hardware.device, hardware.of_loaders)
        except CannotSend as error:
            if must:
                raise
            return [f"{error} For now, each worker loads for itself."]
        return []

    def close(self) -> None:
        with contextlib.closing(self._loader):
            self._loader = Loader([], 0)

    def batches(self, split: Split, orders: Iterable[Order]) -> Iterator[Batch]:
        return self.ready(split, self._loader.stream(split, orders))

    def shard(self, split: Split, batch_size: int, cluster: Cluster) -> Iterator[Batch]:
        """This worker's part of a pass over the split."""
        if isinstance(split, Stream):
            return self.ready(split, split.shard(batch_size, cluster.rank, cluster.size))
        return self.batches(split, validation_orders(len(split), batch_size, cluster.rank, cluster.size))

    def ready(self, split: Split, loaded: Iterable[Batch]) -> Iterator[Batch]:
        """On the device, and in the model's memory format."""
        device = self._hardware.device

        def prepare(batch: Batch) -> Batch:
            batch = split.to_device(batch, device)
            return batch._replace(inputs=self._hardware.lay_out(batch.inputs))

        if device.type == "cuda" or split.needs_thread:
            return one_ahead(prepare, loaded, device, in_thread=split.needs_thread)
        return map(prepare, loaded)
