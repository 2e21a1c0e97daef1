"""BatchNorm's running statistics, kept as if one process had seen every micro-batch.

A step updates them once: running = (1 - m) running + m sum(w x statistic), over its micro-batches, with w a
micro-batch's share of the step's images. That is linear, so each worker keeps only its own terms, as
weight x buffer, where the weights of all workers add up to 1. Adding a term changes the weight and moves the
buffer part of the way to the statistic, which is just what the layer's own update does with the right momentum.
So a step costs no extra kernel and no communication.
"""

import contextlib
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from hvdtrain.cluster.base import Cluster


class RunningStatistics:
    """Its arrays have an entry for each layer, so that a step's bookkeeping is a few operations for any model."""

    def __init__(self, model: nn.Module, cluster: Cluster) -> None:
        self._cluster = cluster
        self._layers = [m for m in model.modules() if isinstance(m, _NormBase) and m.running_mean is not None]
        self._in_layers: list[float | None] = [layer.momentum for layer in self._layers]  # as they were last set
        self._momenta = np.array(self._in_layers, float)  # the model's own; NaN for None, a plain average
        self.restart()

    def restart(self) -> None:
        """Takes the buffers to be the true statistics, the same on all workers."""
        self.buffers = [layer.get_buffer(name) for layer in self._layers for name in ("running_mean", "running_var")]
        self._weights = np.full(len(self._layers), 1 / self._cluster.size)
        self._updates = np.array([int(layer.get_buffer("num_batches_tracked")) for layer in self._layers], int)
        self._training = np.array([layer.training for layer in self._layers], bool)
        self._before = self._weights, self._updates

    def begin_step(self) -> bool:
        """Returns whether a layer has been frozen. It would normalise by this worker's share, so merge first."""
        self._before = self._weights, self._updates
        if not self._layers:
            return False
        training = np.array([layer.training for layer in self._layers], bool)
        if self._cluster.size > 1 and (self._training > training).any():
            return True
        self._note_new_momenta()
        self._training, self._updates = training, self._updates + training
        self._step_momenta = np.where(np.isnan(self._momenta), 1 / self._updates.clip(1), self._momenta)
        self._weights = self._weights * (1 - self._step_momenta)
        return False

    def _note_new_momenta(self) -> None:
        """Some people schedule them."""
        if (found := [layer.momentum for layer in self._layers]) != self._in_layers:
            is_new = [theirs != ours for theirs, ours in zip(found, self._in_layers, strict=True)]
            self._momenta, self._in_layers = np.where(is_new, np.array(found, float), self._momenta), found

    def _set_momenta(self, momenta: list[float | None]) -> None:
        if momenta != self._in_layers:  # without accumulation, they are the same in every step
            for layer, momentum in zip(self._layers, momenta, strict=True):
                vars(layer)["momentum"] = momentum  # Module.__setattr__ takes many times as long
            self._in_layers = momenta

    def abandon_step(self) -> None:
        """The buffers keep what they have seen of it, but the weights must add up to 1."""
        self._weights, self._updates = self._before

    @contextlib.contextmanager
    def weighing(self, share_of_step: float, *, is_compiled: bool) -> Iterator[None]:
        """Around a micro-batch's forward and backward pass."""
        if not self._layers:
            yield
            return
        terms = self._step_momenta * share_of_step
        self._weights = self._weights + terms
        momenta = terms / np.where(terms, self._weights, 1)
        # A new momentum would recompile the model, so there the layer's move is rescaled afterwards.
        used = np.nan_to_num(self._momenta, nan=1) if is_compiled else momenta
        self._set_momenta(used.tolist())
        if not is_compiled or np.allclose(momenta, used, rtol=1e-9, atol=0):
            yield
            return
        before = torch._foreach_mul(self.buffers, 1)
        yield
        torch._foreach_lerp_(self.buffers, before, (1 - momenta / np.where(used, used, 1)).repeat(2).tolist())

    @property
    def shares(self) -> list[float]:
        """Each buffer's weight in the sum over the workers."""
        return self._weights.repeat(2).tolist()

    def merge(self) -> None:
        """Gives every worker the true statistics. All must call it together."""
        self.release()
        merge_shares(list(zip(self.buffers, self.shares, strict=True)), self._cluster)
        for layer, updates in zip(self._layers, self._updates.tolist(), strict=True):
            layer.get_buffer("num_batches_tracked").fill_(updates)
        self.restart()

    def release(self) -> None:
        self._note_new_momenta()
        self._set_momenta([None if math.isnan(momentum) else momentum for momentum in self._momenta.tolist()])


def merge_shares(shares: list[tuple[Tensor, float]], cluster: Cluster) -> None:
    if not shares:
        return
    # In float64, statistics that did not change come back unchanged.
    mine = torch.cat([buffer.double() * weight for buffer, weight in shares]).cpu()
    merged = cluster.sum(mine, "statistics").split([len(buffer) for buffer, _ in shares])
    for (buffer, _), value in zip(shares, merged, strict=True):
        buffer.copy_(value)
