"""A validation's results beyond its counts. Only `metrics` need be the same on all workers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from hvdtrain.cluster.team import Team
from hvdtrain.reporting.classes import LabelResult
from hvdtrain.reporting.mistakes import Wrong


@dataclass
class Findings:
    labelled: int = 0  # samples whose targets are classes
    correct_top1: int = 0
    correct_top5: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    confusion: Counter[tuple[int, int]] = field(default_factory=Counter)  # by true class and answer
    labels: Sequence[LabelResult] = ()  # with --multi-label
    wrong: Sequence[Wrong] = ()  # the most confident first


class Scorer(Protocol):
    def add(self, rows: Sequence[int], scores: Tensor | None, targets: Tensor) -> None:
        """One batch. It must not wait for the device."""

    def finish(self, team: Team) -> Findings:
        """All workers call it together."""
