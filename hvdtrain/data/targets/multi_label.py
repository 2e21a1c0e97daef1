"""Multi-label classification, in which an image has any number of classes. The metrics are scikit-learn's."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from hvdtrain.cluster.team import Team
from hvdtrain.data.tables import tags
from hvdtrain.data.targets.base import (
    Answer,
    Baseline,
    ClassTargets,
    Integers,
    LossSettings,
    LossWeights,
    ParsedLabels,
    Scorer,
    binary_cross_entropy,
)
from hvdtrain.data.targets.findings import Findings, LabelResult, Mistake
from hvdtrain.data.targets.outcomes import Outcomes, row_codes
from hvdtrain.errors import InputError
from hvdtrain.system import heartbeat, limits
from hvdtrain.system.text import is_number, some


@dataclass(eq=False)
class MultiLabel(ClassTargets):
    """The targets of images that each have a set of classes. A target's code is the row of its set in a matrix."""

    has_one_class = False
    settings: ClassVar[Mapping[str, Any]] = {"multi_label": True}
    metrics = ("mAP", "micro_f1", "macro_f1")
    metric_for_uneven_classes = None
    problem_type = "multi_label_classification"

    code_of_label: Integers
    matrix: Any  # sparse, with a row for each distinct label and a 1 in the column of each of its classes

    @classmethod
    def parse(cls, labels: Sequence[str], where: str, classes: Sequence[str], *, training: bool) -> ParsedLabels:
        parsed = tags.split(list(labels), where, classes)
        if training and all(len(names) == 1 for names in parsed.values()):
            raise InputError(
                f"--multi-label is set, but each image in {where} has one label, such as "
                f"{labels[0]!r}. Add --no-multi-label, or put a | between an image's labels."
            )
        return parsed

    @classmethod
    def class_names(cls, labels: Sequence[str], parsed: ParsedLabels) -> list[str]:
        names = {name for label in labels for name in parsed[label]}
        return sorted(names, key=int if all(map(is_number, names)) else str)

    @classmethod
    def encode(cls, labels: Sequence[str], parsed: ParsedLabels, class_indices: Integers, classes: int) -> Self:
        from scipy.sparse import csr_array

        index_of = dict(zip(cls.class_names(labels, parsed), class_indices.tolist(), strict=True))
        rows = [sorted({index_of[name] for name in parsed[label]}) for label in labels]
        columns = list(itertools.chain(*rows))
        row_starts = [0, *itertools.accumulate(map(len, rows))]
        matrix = csr_array((np.ones(len(columns), np.float32), columns, row_starts), (len(rows), classes))
        return cls(np.arange(len(labels)), matrix)

    def batch(self, codes: Sequence[int]) -> Tensor:
        return torch.from_numpy(self.matrix[np.array(codes, np.int64)].toarray())

    def values_of(self, code: int) -> list[int]:
        start, end = self.matrix.indptr[code : code + 2]
        return self.matrix.indices[start:end].tolist()

    def class_counts(self, codes: Integers, classes: int) -> Integers:
        return (np.bincount(codes, minlength=self.matrix.shape[0]) @ self.matrix).astype(np.int64)

    def strata(self, codes: Integers) -> Integers:
        """Gives each sample its rarest class, under which `--sampling balanced` draws it, or -1 if it has none."""
        counts = self.class_counts(codes, 0).tolist()
        every_code = range(self.matrix.shape[0])
        rarest = [min(self.values_of(code), key=counts.__getitem__, default=-1) for code in every_code]
        return np.array(rarest)[codes]

    def fingerprint(self) -> bytes:
        return self.code_of_label.astype("<i8").tobytes() + self.matrix.indices.astype("<i8").tobytes()

    def notices(self, read_codes: Callable[[], Integers], classes: Sequence[str], *, training: bool) -> list[str]:
        codes = read_codes()
        if training:
            unlabelled = int((np.diff(self.matrix.indptr)[codes] == 0).sum())
            if not unlabelled:
                return []
            return [f"{unlabelled:,} training images have no label, and are trained as showing none of the classes."]
        counts = self.class_counts(codes, len(classes))[: len(classes)]
        absent = [classes[index] for index in np.flatnonzero(counts == 0).tolist()]
        if not absent:
            return []
        return [f"No validation image has {some(absent)}, which therefore count as 0 in mAP and macro_f1."]

    @classmethod
    def balanced_weights(cls, counts: Integers, samples: int) -> NDArray[np.float64]:
        """Weighs the images that have a class as much as those that lack it, as torch's `pos_weight` is meant to."""
        return np.where(counts > 0, np.maximum(samples - counts, 1) / np.maximum(counts, 1), 0)

    @classmethod
    def sample_weights(cls, class_weights: Sequence[float], codes: Integers) -> None:
        return None

    @classmethod
    def training_loss(cls, scores: Tensor, targets: Tensor, settings: LossSettings, weights: LossWeights) -> Tensor:
        _require_multi_hot(targets, scores)
        smoothed = targets.float() * (1 - settings.label_smoothing) + settings.label_smoothing / 2
        return binary_cross_entropy(scores, smoothed, settings, pos_weight=weights.of_classes)

    @classmethod
    def validation_loss(cls, scores: Tensor, targets: Tensor) -> Tensor:
        _require_multi_hot(targets, scores)
        return F.binary_cross_entropy_with_logits(scores.double(), targets.double())

    @classmethod
    def scorer(cls, classes: Sequence[str]) -> Scorer:
        return RankingScorer()

    @classmethod
    def baseline(
        cls, metrics: Mapping[str, float], counts: Integers | None, samples: int, classes: int
    ) -> Baseline | None:
        if "mAP" not in metrics or counts is None:
            return None
        return Baseline("mAP", metrics["mAP"] / 100, chance=float(counts.mean()) / samples)

    @classmethod
    def doubts(cls, scores: Tensor, targets: Tensor, mixed_in: Tensor) -> tuple[Tensor, Tensor]:
        against, rivals = (scores * (1 - 2 * targets)).masked_fill_(mixed_in > targets, -math.inf).max(1)
        return against, rivals

    @classmethod
    def corrected(cls, classes: list[int], rival: int) -> list[int]:
        return sorted({*classes} ^ {rival})

    @classmethod
    def probabilities(cls, scores: Tensor) -> Tensor:
        return scores.sigmoid()

    @classmethod
    def present_classes(cls, scores: Tensor, top: Tensor) -> Sequence[Tensor]:
        """Lists for each image of a batch the classes whose probability is above a half."""
        return [(row > 0).nonzero()[:, 0] for row in scores]

    @classmethod
    def answer_columns(cls, answer: Answer | None, classes: Sequence[str], top_k: int) -> dict[str, Any]:
        labels = [classes[index] for index in answer.present] if answer else None
        return {"labels": labels} | super().answer_columns(answer, classes, top_k)


def _require_multi_hot(targets: Tensor, scores: Tensor) -> None:
    if getattr(targets, "shape", None) != scores.shape:
        raise InputError(
            f"With multi_label, a target is a tensor with a 0 or a 1 for each of the {scores.shape[1]} classes."
        )


def average_precision(scores: NDArray[np.floating], is_positive: NDArray[np.bool_]) -> float:
    """Computes the average precision of one class from every image's score for it, or 0 if no image has the class."""
    every, positives = np.sort(scores), np.sort(scores[is_positive])
    # For each positive image: how many images score at least as high, and how many of those are positive.
    above = len(every) - np.searchsorted(every, positives)
    positives_above = len(positives) - np.searchsorted(positives, positives)
    return math.fsum(positives_above / above) / max(1, len(positives))


class RankingScorer:
    """Computes mAP and F1 for a multi-label validation. All scores go to rank 0, which ranks the images by class."""

    def __init__(self) -> None:
        self._rows: list[int] = []
        self._batches: list[tuple[Tensor, Tensor]] = []  # the scores, and the true classes

    def add(self, rows: Sequence[int], scores: Tensor | None, targets: Tensor) -> None:
        if scores is not None and scores.shape == getattr(targets, "shape", None):
            self._rows += rows
            self._batches.append((scores.float(), targets > 0.5))

    def finish(self, team: Team) -> Findings:
        mine = [torch.tensor(self._rows), *(torch.cat(column).cpu() for column in zip(*self._batches, strict=True))]
        needed = 3 * sum(team.gather(sum(tensor.nbytes for tensor in mine)))
        team.lead(lambda: limits.require_memory(needed, "Ranking the validation set", "Validate on fewer images."))
        parts = []
        for root in range(team.cluster.size):
            theirs = team.cluster.broadcast(mine, root)
            if team.is_leader and len(theirs[0]):
                parts.append(theirs)
        found = team.each(lambda: _rank(*map(torch.cat, zip(*parts, strict=True))) if parts else Findings())
        shared = team.cluster.broadcast((found.labelled, found.metrics, found.outcomes and tuple(found.outcomes)))
        found.labelled, found.metrics, found.outcomes = shared[0], shared[1], shared[2] and Outcomes(*shared[2])
        return found


@heartbeat.doing("working", "ranking the validation set")
def _rank(rows: Tensor, logits: Tensor, multi_hot: Tensor) -> Findings:
    scores, truths = logits.numpy(), multi_hot.numpy()
    answers = scores > 0
    counts = (marks.sum(0).tolist() for marks in (truths, answers, truths & answers))
    precisions = map(average_precision, scores.T, truths.T)
    labels = [LabelResult(*values) for values in zip(*counts, precisions, strict=True)]
    total, answered, correct, _ = map(sum, zip(*labels, strict=True))
    metrics = {
        "mAP": 100 * math.fsum(label.average_precision for label in labels) / len(labels),
        "micro_f1": LabelResult(total, answered, correct, 0).f1,
        "macro_f1": math.fsum(label.f1 for label in labels) / len(labels),
    }
    # The size of the logit of each image's most confident wrong decision, or -1 if it has none.
    worst = torch.from_numpy(np.where(truths != answers, abs(scores), -1).max(1))
    ranked = [image for image in np.lexsort((rows.numpy(), -worst.numpy())).tolist() if worst[image] >= 0]
    mistakes = [
        Mistake(
            row=int(rows[image]),
            truths=truths[image].nonzero()[0].tolist(),
            answers=answers[image].nonzero()[0].tolist(),
            confidence=float(worst[image].sigmoid()),
        )
        for image in ranked
    ]
    gained, possible = 2.0 * (truths & answers).sum(1), (truths.sum(1) + answers.sum(1)).astype(float)
    outcomes = Outcomes("micro_f1", rows.numpy(), row_codes(np.packbits(truths, 1)), gained, possible)
    in_order = outcomes.only(np.argsort(outcomes.rows))
    return Findings(labelled=len(rows), metrics=metrics, labels=labels, mistakes=mistakes, outcomes=in_order)
