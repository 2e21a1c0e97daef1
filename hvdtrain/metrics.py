"""Custom validation metrics whose values do not depend on the batch size or the number of workers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Sum:
    """A metric that adds up what `values(outputs, targets)` returns for all batches, and applies `then` to the sum."""

    values: Callable[[Any, Any], Any]
    then: Callable[[float], float] = float

    def _finish(self, total: float, count: float) -> float:
        return float(self.then(total))


class Mean(Sum):
    """A metric that averages what `values(outputs, targets)` returns for all batches, and applies `then` to the mean.

    Each value counts once, so a batch may give one for each sample, each token or each pixel.
    """

    def _finish(self, total: float, count: float) -> float:
        return float(self.then(total / count)) if count else float("nan")


def true_classes(scores: Any, targets: Any) -> Tensor | None:
    """Returns the targets as a vector of class indices, or None if scores and targets are not those of a classifier."""
    if not (isinstance(scores, Tensor) and isinstance(targets, Tensor)) or targets.is_floating_point():
        return None
    has_rows = scores.ndim == 2 and scores.shape[1] > 1
    return targets.flatten() if has_rows and targets.shape in ((len(scores),), (len(scores), 1)) else None
