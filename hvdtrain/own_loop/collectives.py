"""Lets the workers of any script gather rows, take turns and add up values. All workers must make each call."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves as leaves

from hvdtrain.cluster import rows
from hvdtrain.cluster.start import connect
from hvdtrain.cluster.team import Team
from hvdtrain.system.device import on_host


def gather(mine: Any) -> Any:
    """Returns the rows of all workers, joined in rank order, on every worker's CPU.

    `mine` is a tensor or array, a tuple or dict of them, a list of such batches, or a list of plain rows. A worker with
    no rows may pass None or an empty list. Objects that are not plain data are refused.
    """
    cluster = connect()
    has_arrays = any(isinstance(leaf, Tensor | np.ndarray) for leaf in leaves(mine))
    if mine is None:
        batches = []
    elif isinstance(mine, list) and (has_arrays or not mine):
        batches = mine
    else:
        batches = [mine]
    everyones = [batch for root in range(cluster.size) for batch in cluster.broadcast(on_host(batches), root)]
    # A shard with no rows may have any shape and type, as torch.tensor([]) has.
    filled = [batch for batch in everyones if any(getattr(x, "shape", (1,))[:1] != (0,) for x in leaves(batch))]
    return Team(cluster).each(lambda: rows.joined(filled or everyones[:1]))


@contextlib.contextmanager
def rank_zero_first(*, on_each_host: bool = False) -> Iterator[None]:
    """Runs the block on rank 0 first, and then on the others, as for a download. Use no collective inside.

    If the block fails on rank 0, all workers raise. With `on_each_host`, the first worker of each host goes first.
    """
    team = Team(connect())
    if (team.cluster.local_rank if on_each_host else team.cluster.rank) == 0:
        with team.guard():
            yield
        team.check()
    else:
        team.check()
        yield


class Accumulator:
    """Adds up named values such as losses without waiting for the GPU, and over all workers when it is read."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._sums: dict[str, Any] = {}
        self._counts: dict[str, Any] = {}

    def add(self, count: Any = 1, /, **means: Any) -> None:
        """Adds values that are each a mean over `count` things, such as the samples or the tokens of a batch."""
        for name, mean in means.items():
            value = mean.detach().to(torch.float64).reshape(()) if isinstance(mean, Tensor) else float(mean)
            self._sums[name] = self._sums.get(name, 0.0) + value * count
            self._counts[name] = self._counts.get(name, 0) + count

    def sums(self) -> dict[str, float]:
        return {name: total for name, (total, _) in self.state_dict().items()}

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.state_dict().items() if count}

    def state_dict(self) -> dict[str, tuple[float, float]]:
        merged: dict[str, tuple[float, float]] = {}
        mine = [(name, float(total), float(self._counts[name])) for name, total in self._sums.items()]
        for theirs in Team(connect()).gather(mine):
            for name, total, count in theirs:
                before = merged.get(name, (0.0, 0.0))
                merged[name] = before[0] + total, before[1] + count
        return merged

    def load_state_dict(self, state: dict[str, tuple[float, float]]) -> None:
        self.reset()
        if connect().rank == 0:  # the saved sums are those of all workers, so only one may hold them
            for name, (total, count) in state.items():
                self._sums[name], self._counts[name] = total, count
