"""Metrics that are exact whatever the batches and shards are."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Sum:
    """The sum of all the values that `values(outputs, targets)` returns for all batches, passed through `then`."""

    values: Callable[[Any, Any], Any]
    then: Callable[[float], float] = float

    def _finish(self, total: float, count: float) -> float:
        return float(self.then(total))


class Mean(Sum):
    """Their mean. Each value counts once, so a batch may give one for each sample, each token or each pixel."""

    def _finish(self, total: float, count: float) -> float:
        return float(self.then(total / count)) if count else float("nan")


def are_class_scores(outputs: Any, targets: Any) -> bool:
    return (
        isinstance(outputs, Tensor)
        and isinstance(targets, Tensor)
        and (outputs.ndim, targets.ndim) == (2, 1)
        and len(outputs) == len(targets)
        and outputs.shape[1] > 1
        and not targets.is_floating_point()
    )
