"""Keeps BatchNorm's running statistics as if one process had seen every micro-batch, without a collective per step.

Each micro-batch's pass starts from the step's statistics and updates them as a plain loop would, however often it calls
a layer: to `kept * running + new`. The step's result is the mean of these, weighted by the micro-batches' shares of its
images. That is linear, so each worker holds only its own terms, as `weight * buffer`, where the weights of all workers
add up to 1. The workers need to agree only on `kept`, which they exchange when a pass has called the layers in a new
pattern.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from hvdtrain.cluster.base import Cluster
from hvdtrain.errors import InputError
from hvdtrain.exact.buffers import ExactBuffers
from hvdtrain.models.buffers import norms, statistics
from hvdtrain.step.grad_checkpointing import is_recomputing

Forward = Callable[..., Any]
# Two rows with a column for each layer: the product of (1 - momentum) over a pass's calls, and the number of calls.
Pattern = NDArray[np.float64]


class _Calls:
    """Counts how often each forward pass calls each BatchNorm layer, and with what momentum."""

    def __init__(self, layers: list[Any]) -> None:
        self._layers = layers
        self._seen: list[tuple[int, float | None]] = []  # each call's layer index and momentum
        self._last: tuple[object, Pattern] = None, np.empty(0)
        self.unseen: dict[bool, list[int]] = {}  # layers called inside compiled code, by whether the pass is compiled

    def counting(self, forwards: Mapping[nn.Module, Forward]) -> dict[nn.Module, Forward]:
        """Returns a `forward` for each BatchNorm layer that records the call, and then runs the given or its own."""
        wrapped: dict[nn.Module, Forward] = {}
        for place, layer in enumerate(self._layers):
            forward = forwards.get(layer) or partial(type(layer).forward, layer)
            wrapped[layer] = partial(self._call, place, layer, forward)
        return wrapped

    def _call(self, place: int, layer: Any, forward: Forward, *arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling() or is_recomputing() or not (layer.training and layer.track_running_stats):
            return forward(*arguments, **options)
        self._seen.append((place, layer.momentum))
        if layer.momentum is not None or not isinstance(layer, _BatchNorm):
            return forward(*arguments, **options)
        # With momentum=None the layer would read its counter for a cumulative average, and so wait for the GPU.
        layer.momentum = 1 / (int(self._updates[place]) + self._seen.count((place, None)))
        try:
            return forward(*arguments, **options)
        finally:
            layer.momentum = None

    def _counters(self) -> Tensor:
        return torch.stack([layer._buffers["num_batches_tracked"] for layer in self._layers])

    def begin(self, updates: NDArray[np.int64], is_compiled: bool) -> None:
        """Starts counting the BatchNorm calls of one pass.

        Calls in compiled code show only in the layers' counters. Reading those waits for a GPU, so there it is done
        only once after each merge.
        """
        self._seen, self._is_compiled, unseen = [], is_compiled, self.unseen.get(is_compiled)
        self._updates = updates
        is_free = self._layers[0].num_batches_tracked.is_cpu
        self._before = self._counters() if unseen is None or (is_free and (unseen or is_compiled)) else None

    def end(self) -> Pattern:
        """Returns the pattern of BatchNorm calls in the pass that has ended.

        It is the same object if nothing has changed.
        """
        if self._before is not None:
            seen = {place for place, _ in self._seen}
            hidden = [place for place in range(len(self._layers)) if place not in seen]
            counts = (self._counters() - self._before).tolist() if hidden else []
            # InstanceNorm has a counter too, but does not advance it.
            is_uncounted = [not isinstance(x, _BatchNorm) and x.training and self._is_compiled for x in self._layers]
            self.unseen[self._is_compiled] = [n for n in hidden for _ in range(counts[n] or is_uncounted[n])]
        calls = self._seen + [(place, self._layers[place].momentum) for place in self.unseen[self._is_compiled]]
        if calls != self._last[0]:
            pattern = np.array([np.ones(len(self._layers)), np.zeros(len(self._layers))])
            for place, momentum in calls:
                pattern[:, place] = pattern[0, place] * (1 - (momentum or 0)), pattern[1, place] + 1
            self._last = calls, pattern
        return self._last[1]


class RunningStatistics:
    """Tracks one worker's share of a model's BatchNorm statistics, and merges the workers' shares on request.

    Its arrays have an entry for each layer, so that a step's bookkeeping takes a few operations for any model.
    """

    def __init__(self, model: nn.Module, cluster: Cluster) -> None:
        self._cluster = cluster
        self._layers = norms(model)
        self._is_counted = np.array([isinstance(layer, _BatchNorm) for layer in self._layers], bool)
        self._calls = _Calls(self._layers)
        self._agreed: Pattern | None = None  # the last pattern that the workers exchanged
        self._passes: list[tuple[float, Pattern]] = []  # this step's passes, each with its share of the images
        self.restart()

    def counting(self, forwards: Mapping[nn.Module, Forward]) -> dict[nn.Module, Forward]:
        """Returns a `forward` for each BatchNorm layer that counts its calls, and wraps the one in
        `forwards`, if any.
        """
        return self._calls.counting(forwards)

    def restart(self) -> None:
        """Starts tracking afresh, and takes the layers' buffers to be the true statistics, equal on all workers."""
        self.buffers = statistics(self._layers)
        self._at_start, self._mean = ([torch.empty_like(buffer) for buffer in self.buffers] for _ in range(2))
        self._weights = np.full(len(self._layers), 1 / self._cluster.size)
        self._updates = np.array([int(layer.num_batches_tracked) for layer in self._layers], int)
        self._training = [layer.training for layer in self._layers]
        self._calls.unseen.clear()
        self._has_begun = False

    def begin_step(self) -> bool:
        """Saves the BatchNorm statistics at the start of a step, or returns True if the workers must merge them first.

        That is so when a layer has just been put in eval mode, since it would normalise by this worker's share alone.
        """
        self._passes, self._has_begun = [], False
        training = [layer.training for layer in self._layers]
        if training != self._training and self._cluster.size > 1 and np.greater(self._training, training).any():
            return True
        if self._layers:
            self._training, self._has_begun = training, True
            self._averaging = [n for n, x in enumerate(self._layers) if x.momentum is None and self._is_counted[n]]
            torch._foreach_copy_(self._at_start, self.buffers)
        return False

    @contextlib.contextmanager
    def weighing(self, share_of_step: float, *, is_compiled: bool) -> Iterator[None]:
        """Wraps a micro-batch's forward and backward pass, and weights its BatchNorm update by its share of
        the step.
        """
        if not self._has_begun:
            yield
            return
        if self._passes:
            self._add_last_pass()
            torch._foreach_copy_(self.buffers, self._at_start)
        for place in self._averaging:  # in case the user has compiled the model
            self._layers[place].num_batches_tracked.fill_(self._updates[place])
        self._calls.begin(self._updates, is_compiled)
        # With momentum=None a layer reads its counter, which compiled code cannot do. So there it takes the last call's
        # statistics, and we average them in afterwards.
        plain = self._averaging if is_compiled else []
        for place in plain:
            self._layers[place].momentum = 1.0
        try:
            yield
        finally:
            for place in plain:
                self._layers[place].momentum = None
        pattern = self._calls.end()
        if plain and pattern[1, plain].max() > 1:
            raise InputError(
                "--compile cannot keep the statistics of a BatchNorm with momentum=None that is called twice in a "
                "pass. Give it a momentum, or leave out --compile."
            )
        self._passes.append((share_of_step, pattern))
        for place in plain:
            both = slice(2 * place, 2 * place + 2)
            torch._foreach_lerp_(self.buffers[both], self._at_start[both], float(self._kept(pattern)[place]))

    def _add_last_pass(self) -> None:
        if len(self._passes) == 1:
            torch._foreach_copy_(self._mean, self.buffers)
        else:
            torch._foreach_lerp_(self._mean, self.buffers, self._last_share())

    def _last_share(self) -> float:
        return self._passes[-1][0] / sum(share for share, _ in self._passes)

    @property
    def has_new_pattern(self) -> bool:
        """Whether this step called the BatchNorm layers in a pattern that the workers have not agreed on yet."""
        patterns = (pattern for _, pattern in self._passes if pattern is not self._agreed)
        return any(self._agreed is None or not np.allclose(x, self._agreed, rtol=0, atol=1e-12) for x in patterns)

    def _kept(self, pattern: Pattern) -> NDArray[np.float64]:
        """Returns, for each BatchNorm layer, the fraction of its old statistics that a pass with these calls keeps."""
        plain = self._averaging
        if not plain:
            return pattern[0]
        kept, before = pattern[0].copy(), self._updates[plain]
        kept[plain] = 1 - pattern[1, plain] / (before + pattern[1, plain]).clip(1)
        return kept

    def end_step(self, *, is_exchanged: bool) -> None:
        """Combines this worker's passes into its share of the BatchNorm statistics.

        With `is_exchanged`, the workers first exchange their call patterns, so all must call it together.
        """
        if not self._has_begun or (self._agreed is None and not is_exchanged):
            return
        own_share = sum(share for share, _ in self._passes)
        own_kept = sum((share * self._kept(pattern) for share, pattern in self._passes), np.zeros(len(self._layers)))
        if is_exchanged:
            patterns = sum((share * pattern for share, pattern in self._passes), np.zeros((2, len(self._layers))))
            mine = np.vstack([np.full(len(self._layers), own_share), own_kept, patterns])
            summed = self._cluster.sum(torch.from_numpy(mine), "batchnorm.calls").numpy()
            kept, self._agreed = summed[1] / summed[0], summed[2:] / summed[0]
        if self._passes and not self.has_new_pattern:
            self._agreed = self._passes[-1][1]  # an equal pattern, which the next step recognises by identity
        assert self._agreed is not None
        self._weights = (kept if is_exchanged else self._kept(self._agreed)) * self._weights + own_share - own_kept
        self._updates = self._updates + self._is_counted * np.ceil(self._agreed[1] - 1e-9).astype(int)
        if len(self._passes) > 1:
            torch._foreach_lerp_(self.buffers, self._mean, 1 - self._last_share())
        back = 1 - own_share / np.where(self._weights > 1e-12, self._weights, np.inf)
        if self._passes and np.abs(back).max() > 1e-9:  # it is 0 while each worker's share stays the same
            torch._foreach_lerp_(self.buffers, self._at_start, back.repeat(2).tolist())

    def abandon_step(self) -> None:
        if self._has_begun:
            torch._foreach_copy_(self.buffers, self._at_start)

    def own_part(self) -> list[Tensor]:
        """Returns this worker's scaled copies of the BatchNorm buffers, whose mean over the workers is the true
        statistics.
        """
        factors = (self._cluster.size * self._weights).repeat(2).tolist()
        return list(torch._foreach_mul(self.buffers, factors)) if self.buffers else []

    def merge_parts(self, parts: list[Tensor]) -> None:
        """Replaces each tensor, in place, with its mean over the workers. All workers must call it together."""
        merge_shares([(part, 1 / self._cluster.size) for part in parts], self._cluster)

    def merge(self) -> None:
        """Merges the workers' shares, so that every model holds the true BatchNorm statistics.

        All must call it together.
        """
        merge_shares(list(zip(self.buffers, self._weights.repeat(2).tolist(), strict=True)), self._cluster)
        for layer, updates in zip(self._layers, self._updates.tolist(), strict=True):
            layer.num_batches_tracked.fill_(updates)
        self.restart()


Statistics = RunningStatistics | ExactBuffers


def merge_shares(shares: list[tuple[Tensor, float]], cluster: Cluster) -> None:
    """Sets each buffer to the sum over all workers of that buffer times its weight."""
    if not shares:
        return
    # In float64, statistics that did not change come back unchanged.
    mine = torch.cat([buffer.double() * weight for buffer, weight in shares]).cpu()
    merged = cluster.sum(mine, "statistics").split([len(buffer) for buffer, _ in shares])
    for (buffer, _), value in zip(shares, merged, strict=True):
        buffer.copy_(value)
