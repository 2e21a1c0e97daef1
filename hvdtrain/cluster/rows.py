"""Gathers the workers' evaluation batches, and puts their rows back into the data set's order."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from hvdtrain.cluster import codec
from hvdtrain.cluster.base import Cluster
from hvdtrain.errors import InputError


@dataclass(frozen=True, eq=False)
class NotSent:
    """A placeholder for a part of a batch that cannot be sent, such as a language model's cache. Using it raises."""

    reason: str

    def _refuse(self, *_: object) -> NoReturn:
        raise InputError(f"This part of the outputs or targets has stayed with its worker. {self.reason}")

    __eq__ = __hash__ = __str__ = __iter__ = __len__ = __getitem__ = __float__ = __int__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        reason = vars(self).get("reason", "")  # there is none while the object is being rebuilt
        raise AttributeError(f"There is no .{name}, since this object has stayed with its worker. {reason}")


def _sendable(batch: Any) -> Any:
    """Returns a batch with the parts that cannot be sent to other workers replaced by placeholders.

    A model often returns more than its metrics read, so such a part is an error only if it is used.
    """
    try:
        codec.take_apart(batch)
    except codec.NotPlainData as error:
        if isinstance(batch, Mapping):
            return {key: _sendable(part) for key, part in batch.items()}
        if isinstance(batch, list | tuple):
            return tuple(map(_sendable, batch))
        return NotSent(str(error))
    return batch


def in_order(mine: Sequence[Any], cluster: Cluster, *, adjacent: bool = False) -> list[Any]:
    """Returns all workers' batches, on every worker, in the data set's order.

    With `adjacent`, each worker had a contiguous run of batches. Otherwise they were dealt out in turn.
    """
    sent = [_sendable(batch) for batch in mine] if cluster.size > 1 else list(mine)
    by_worker = [cluster.broadcast(sent, root) for root in range(cluster.size)]
    if adjacent:
        return list(itertools.chain(*by_worker))
    return [batches[turn] for turn in range(max(map(len, by_worker))) for batches in by_worker if turn < len(batches)]


def joined(batches: Sequence[Any]) -> Any:
    """Concatenates batches into one that has all their rows, and the same nesting of tuples and dicts."""
    first = batches[0] if batches else torch.empty(0)
    if isinstance(first, Tensor | np.ndarray):
        if len({batch.shape[1:] for batch in batches}) > 1:
            raise InputError(
                "Batches differ in more than their length, so they cannot be joined. Pad them to one shape."
            )
        if isinstance(first, np.ndarray):
            return np.concatenate([np.atleast_1d(batch) for batch in batches])
        return torch.cat([torch.atleast_1d(batch) for batch in batches or [first]])
    if isinstance(first, Mapping):
        return {key: joined([batch[key] for batch in batches]) for key in first}
    if not isinstance(first, list | tuple):
        return None if all(batch is None for batch in batches) else list(batches)
    if any(isinstance(part, Tensor | np.ndarray | Mapping) for part in first):
        return tuple(joined(parts) for parts in zip(*batches, strict=True))
    return list(itertools.chain(*batches))  # plain rows, such as file names
