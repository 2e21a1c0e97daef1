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


def true_classes(scores: Any, targets: Any) -> Tensor | None:
    """Returns each sample's class, if there is a row of class scores and one whole number for each sample."""
    if not (isinstance(scores, Tensor) and isinstance(targets, Tensor)) or targets.is_floating_point():
        return None
    has_rows = scores.ndim == 2 and scores.shape[1] > 1
    return targets.flatten() if has_rows and targets.shape in ((len(scores),), (len(scores), 1)) else None
