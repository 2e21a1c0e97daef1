"""Regression, in which an image has one number or several. The metrics are scikit-learn's, in the targets' units."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from hvdtrain.cluster.team import Team
from hvdtrain.data.targets.base import Answer, Baseline, Integers, LossSettings, LossWeights, Scorer, Targets
from hvdtrain.data.targets.findings import Estimates, Findings, TargetResult
from hvdtrain.data.targets.outcomes import Outcomes, row_codes
from hvdtrain.data.targets.regression_names import PREDICTED, metrics_of_targets
from hvdtrain.data.targets.scale import as_columns
from hvdtrain.errors import InputError
from hvdtrain.system.text import some

_LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"mse": F.mse_loss, "l1": F.l1_loss, "huber": F.huber_loss}
_MODES = {"mae": "min", "rmse": "min", "r2": "max"}
_LEAST_R2 = 0.02  # below this a model has not learnt, however many images it was scored on


@dataclass(eq=False)
class Regression(Targets):
    """The numbers of a split's images, in their own units. A target's code is its row in `values`."""

    has_one_class = False
    settings: ClassVar[Mapping[str, Any]] = {"regression": True}
    metrics = ("r2", "mae", "rmse")  # r2 is the one that weighs targets in different units alike
    metric_for_uneven_classes = None
    problem_type = "regression"
    output_noun = "target"

    code_of_label: Integers
    values: NDArray[np.float64]  # a row for each distinct label, and a column for each target

    def batch(self, codes: Sequence[int]) -> Tensor:
        return torch.from_numpy(self.values[np.array(codes, np.int64)])

    def values_of(self, code: int) -> list[Any]:
        return self.values[code].tolist()

    @classmethod
    def spelt(cls, values: Sequence[Any], classes: Sequence[str]) -> list[str]:
        return list(map(repr, values))

    def class_counts(self, codes: Integers, classes: int) -> Integers:
        """Counts the samples that have a value for each target, which all do."""
        return np.full(classes, len(codes))

    def fingerprint(self) -> bytes:
        return self.values.astype("<f8").tobytes()

    def notices(self, read_codes: Callable[[], Integers], classes: Sequence[str], *, training: bool) -> list[str]:
        spreads = np.ptp(self.values[read_codes()], axis=0)
        constant = [name for name, spread in zip(classes, spreads, strict=True) if not spread]
        if training or not constant:
            return []
        return [f"All validation images have the same {some(constant)}, so r2 says nothing. Go by mae or rmse."]

    @classmethod
    def training_loss(cls, scores: Tensor, targets: Tensor, settings: LossSettings, weights: LossWeights) -> Tensor:
        return _LOSSES[settings.loss](as_columns(scores, targets.shape[1]).float(), targets.float())

    @classmethod
    def validation_loss(cls, scores: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(as_columns(scores, targets.shape[1]).double(), targets)

    @classmethod
    def scorer(cls, classes: Sequence[str]) -> Scorer:
        return ErrorScorer(classes)

    @classmethod
    def best_mode(cls, metric: str) -> str | None:
        return _MODES.get(metric.partition("_")[0])

    @classmethod
    def baseline(
        cls, metrics: Mapping[str, float], counts: Integers | None, samples: int, classes: int
    ) -> Baseline | None:
        # Answers that have nothing to do with the images reach an r2 of 4 / samples about once in twenty times.
        least = min(0.5, max(_LEAST_R2, 4 / samples))
        return Baseline("r2", metrics["r2"], chance=0, least_gain=least, number_format=".3f")

    @classmethod
    def answers(cls, scores: Tensor, classes: int, top_k: int) -> list[Answer]:
        if not scores.isfinite().all():
            raise InputError(
                "The model's answers are not finite. Its training has diverged, or its precision is too low. "
                "Use an earlier checkpoint, or fp32."
            )
        return [Answer(top=[], confidences=[], present=[], values=values) for values in scores.tolist()]

    @classmethod
    def answer_columns(cls, answer: Answer | None, classes: Sequence[str], top_k: int) -> dict[str, Any]:
        return {PREDICTED + name: answer.values[place] if answer else None for place, name in enumerate(classes)}


def target_result(truths: NDArray[np.float64], answers: NDArray[np.float64]) -> TargetResult:
    """Computes the errors of one target. If all truths are equal, r2 is 1 for perfect answers and otherwise 0."""
    errors = answers - truths
    squared = float(np.square(errors).mean())
    r2 = 1 - squared / float(truths.var()) if np.ptp(truths) else float(squared == 0)
    return TargetResult(mae=float(np.abs(errors).mean()), rmse=squared**0.5, r2=r2)


class ErrorScorer:
    """Computes mae, rmse and r2 from all answers in the split's order, so that the workers' shares leave no trace."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._rows: list[int] = []
        self._batches: list[Tensor] = []  # for each image, its targets and then the answers

    def add(self, rows: Sequence[int], scores: Tensor | None, targets: Tensor) -> None:
        assert scores is not None
        self._rows += rows
        self._batches.append(torch.cat([targets, scores], 1))

    def finish(self, team: Team) -> Findings:
        mine = torch.cat(self._batches).cpu().numpy() if self._batches else np.empty((0, 2 * len(self._names)))
        rows, table = map(np.concatenate, zip(*team.gather((np.array(self._rows, np.int64), mine)), strict=True))
        order = np.argsort(rows)
        truths, answers = np.hsplit(table[order], 2)
        results = list(map(target_result, truths.T, answers.T))
        means = dict(zip(TargetResult._fields, np.mean(results, 0).tolist(), strict=True))
        for names, result in zip(metrics_of_targets(self._names), results, strict=False):
            means |= dict(zip(names, result, strict=True))
        return Findings(
            labelled=len(rows),
            # Hosts may add in different orders, and all workers must agree on the best model.
            regression_metrics=team.cluster.broadcast(means),
            estimates=Estimates(rows=rows[order], truths=truths, answers=answers, results=results),
            outcomes=Outcomes("mae", rows[order], row_codes(truths), abs(answers - truths).mean(1), np.ones(len(rows))),
        )
