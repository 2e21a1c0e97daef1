"""Updates a model's buffers under --exact, so that all workers hold the same true values after every step.

Each micro-batch starts from the step's buffers. BatchNorm's statistics then move by the mean of what the micro-batches
did to them. There is no general way to combine other buffers, so they keep the values that the step's first micro-batch
gave them.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hvdtrain.cluster.base import Cluster
from hvdtrain.exact.sums import ExactSums
from hvdtrain.models import buffers


class ExactBuffers:
    """Takes the place of `RunningStatistics` under --exact.

    It sums BatchNorm's updates in every step, so never merges.
    """

    has_new_pattern = False

    def __init__(self, model: nn.Module, cluster: Cluster, sums: ExactSums) -> None:
        self._model, self._cluster, self._sums = model, cluster, sums
        self._layers = buffers.norms(model)
        self._has_own = bool(buffers.OtherBuffers(model))
        self._after_first: buffers.OtherBuffers | None = None  # on rank 0, which has the first micro-batch
        self._is_changed = False
        self.restart()

    def counting(self, forwards: Mapping[nn.Module, Callable[..., Any]]) -> dict[nn.Module, Callable[..., Any]]:
        """Returns no replacement `forward`s, because here the BatchNorm layers' own counters record their calls."""
        return {}

    def restart(self) -> None:
        self.buffers = buffers.statistics(self._layers)
        self._counters: list[Any] = [layer.num_batches_tracked for layer in self._layers]
        self._sizes = [*map(len, self.buffers), len(self._counters)]
        self._likes = self._named(self._read()) if self._layers else {}
        self._sums.arrange([self._likes] if self._layers else [])

    def _read(self) -> Tensor:
        return torch.cat([torch.cat(self.buffers).double(), torch.stack(self._counters)])

    def _write(self, values: Tensor) -> None:
        *statistics, counts = values.split(self._sizes)
        torch._foreach_copy_(self.buffers, statistics)
        torch._foreach_copy_(self._counters, (counts - 1e-6).ceil().long().unbind())

    def _named(self, values: Tensor) -> dict[str, Tensor]:
        return {str(place): part for place, part in enumerate(values.split(self._sizes))}

    def begin_step(self) -> bool:
        return False

    @contextlib.contextmanager
    def weighing(self, share_of_step: float, *, is_compiled: bool = False) -> Iterator[None]:
        """Wraps a micro-batch's passes: it adds their weighted change of the buffers to the step's sum, and then undoes
        it.
        """
        before = self._read() if self._layers else None
        own = buffers.OtherBuffers(self._model) if self._has_own else None
        yield
        if before is not None:
            self._sums.add(self._named((self._read() - before) * share_of_step))
            self._write(before)
        if own:
            if self._cluster.rank == 0 and self._after_first is None:
                self._after_first = buffers.OtherBuffers(self._model)
                self._is_changed = self._after_first.differs_from(own)
            own.restore()

    def end_step(self, *, is_exchanged: bool = False) -> None:
        """Applies all workers' summed changes to the model's buffers. All workers call it together."""
        if not (self._layers or self._has_own):
            return
        after_first, self._after_first = self._after_first, None
        summed = self._sums.finish(self._likes, [bool(after_first and self._is_changed)])
        if summed.tensors:
            self._write(self._read() + torch.cat([summed.tensors[name] for name in self._likes]))
        if summed.counts[0]:
            if after_first:
                after_first.restore()
            buffers.share(self._model, self._cluster)

    def abandon_step(self) -> None:
        """Discards the buffer changes of a step that will be redone. All workers call it together."""
        self._after_first = None
        if self._layers:
            self._sums.finish(self._likes, [False])

    def merge(self) -> None: ...

    def own_part(self) -> list[Tensor]:
        return self.buffers

    def merge_parts(self, parts: list[Tensor]) -> None: ...
