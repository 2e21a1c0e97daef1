"""The results of a validation beyond its loss: metrics, counts for each class, and the wrong answers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hvdtrain.data.targets.outcomes import Outcomes


class Mistake(NamedTuple):
    """One validation sample that the model got wrong."""

    row: int  # the sample's index in its split
    truths: list[int]
    answers: list[int]
    confidence: float


class LabelResult(NamedTuple):
    """How well a multi-label model finds one class. The properties are percentages."""

    total: int  # images that have the class
    answered: int  # images for which the model names it
    correct: int
    average_precision: float

    @property
    def precision(self) -> float:
        return 100 * self.correct / max(1, self.answered)

    @property
    def recall(self) -> float:
        return 100 * self.correct / max(1, self.total)

    @property
    def f1(self) -> float:
        return 200 * self.correct / max(1, self.total + self.answered)


class TargetResult(NamedTuple):
    """How near a regression model comes to one target. The first two are in the target's units."""

    mae: float
    rmse: float
    r2: float


class Estimates(NamedTuple):
    """A regression model's answers for a split. The tables have a row for each sample and a column for each target."""

    rows: NDArray[np.int64]  # the samples' indices in their split
    truths: NDArray[np.float64]
    answers: NDArray[np.float64]
    results: list[TargetResult]


@dataclass
class Findings:
    """What a scorer has counted in one validation. The per-class results and the mistakes are only on rank 0."""

    labelled: int = 0  # samples whose targets are classes, or the numbers of --regression
    correct_top1: int = 0
    correct_top5: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    confusion: Counter[tuple[int, int]] = field(default_factory=Counter)  # by true class and answer
    labels: Sequence[LabelResult] = ()  # with --multi-label
    mistakes: Sequence[Mistake] = ()  # the most confident first
    regression_metrics: dict[str, float] = field(default_factory=dict)
    estimates: Estimates | None = None
    outcomes: Outcomes | None = None

    def with_groups(self, groups: NDArray[np.int64] | None) -> "Findings":
        """Tells the outcomes which samples belong together. `groups` has a code for each sample of the split."""
        if groups is None or not self.outcomes:
            return self
        return replace(self, outcomes=self.outcomes._replace(groups=groups[self.outcomes.rows]))
