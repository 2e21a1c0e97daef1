"""Ordinary classification, in which each image has one class. The metrics are scikit-learn's, from exact counts."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from hvdtrain.cluster.team import Team
from hvdtrain.data.formats import label_lists
from hvdtrain.data.targets.base import (
    Baseline,
    ClassTargets,
    Integers,
    LossSettings,
    LossWeights,
    ParsedLabels,
    Scorer,
    binary_cross_entropy,
)
from hvdtrain.data.targets.findings import Findings, Mistake
from hvdtrain.data.targets.outcomes import Outcomes
from hvdtrain.errors import InputError
from hvdtrain.metrics import true_classes


@dataclass(eq=False)
class OneLabel(ClassTargets):
    """The targets of images that each have one class. A target's code is the index of its class."""

    has_one_class = True
    settings: ClassVar[Mapping[str, Any]] = {}
    metrics = ("acc1", "acc5", "balanced_acc", "macro_f1")
    metric_for_uneven_classes = "balanced_acc"
    problem_type = "single_label_classification"

    code_of_label: Integers

    @classmethod
    def parse(cls, labels: Sequence[str], where: str, classes: Sequence[str], *, training: bool) -> ParsedLabels:
        for label in labels:
            if label_lists.is_list(label):
                example = label_lists.parts(label)
                raise InputError(f"The labels of {where} are lists, such as {example}. Add --multi-label.")
        return {label: (label,) for label in labels}

    @classmethod
    def class_names(cls, labels: Sequence[str], parsed: ParsedLabels) -> list[str]:
        return list(labels)

    @classmethod
    def encode(cls, labels: Sequence[str], parsed: ParsedLabels, class_indices: Integers, classes: int) -> Self:
        return cls(class_indices)

    def batch(self, codes: Sequence[int]) -> Tensor:
        return torch.tensor(codes, dtype=torch.int64)

    def values_of(self, code: int) -> list[int]:
        return [code]

    def class_counts(self, codes: Integers, classes: int) -> Integers:
        return np.bincount(codes, minlength=classes)

    def strata(self, codes: Integers) -> Integers:
        return codes

    def fingerprint(self) -> bytes:
        return self.code_of_label.astype("<i8").tobytes()

    def notices(self, read_codes: Callable[[], Integers], classes: Sequence[str], *, training: bool) -> list[str]:
        return []

    @classmethod
    def balanced_weights(cls, counts: Integers, samples: int) -> NDArray[np.float64]:
        """Gives every class the same total weight, as scikit-learn's `class_weight="balanced"` does."""
        even_count = samples / np.count_nonzero(counts)
        return np.where(counts > 0, np.maximum(even_count, 1) / np.maximum(counts, 1), 0)

    @classmethod
    def sample_weights(cls, class_weights: Sequence[float], codes: Integers) -> NDArray[np.float64]:
        return np.array(class_weights)[codes]

    @classmethod
    def training_loss(cls, scores: Tensor, targets: Tensor, settings: LossSettings, weights: LossWeights) -> Tensor:
        smoothing, classes = settings.label_smoothing, scores.shape[1]
        if settings.loss == "bce":  # as in "ResNet strikes back" (arXiv 2110.00476)
            dense = (targets if targets.ndim == scores.ndim else F.one_hot(targets, classes)).float()
            of_samples = None
            if weights.of_classes is not None:
                of_samples = (dense * weights.of_classes).sum(1, keepdim=True) / weights.batch_mean
            smoothed = dense * (1 - smoothing) + smoothing / classes
            return binary_cross_entropy(scores, smoothed, settings, weight=of_samples)
        if weights.of_classes is None:
            return F.cross_entropy(scores, targets, label_smoothing=smoothing)
        total = F.cross_entropy(scores.float(), targets, weights.of_classes, reduction="sum", label_smoothing=smoothing)
        return total / (len(scores) * weights.batch_mean)

    @classmethod
    def validation_loss(cls, scores: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(scores.double(), targets)

    @classmethod
    def scorer(cls, classes: Sequence[str]) -> Scorer:
        return ConfusionScorer()

    @classmethod
    def baseline(
        cls, metrics: Mapping[str, float], counts: Integers | None, samples: int, classes: int
    ) -> Baseline | None:
        # Top-1 would not do: with uneven classes, always answering the largest class scores well.
        present = classes if counts is None else int(np.count_nonzero(counts))
        if "balanced_acc" not in metrics or present < 2:
            return None
        return Baseline("balanced accuracy", metrics["balanced_acc"] / 100, chance=1 / present)

    @classmethod
    def doubts(cls, scores: Tensor, targets: Tensor, mixed_in: Tensor) -> tuple[Tensor, Tensor]:
        of_label, others = scores.gather(1, targets[:, None])[:, 0], scores.scatter(1, targets[:, None], -math.inf)
        rivals = others.argmax(1)  # which may be the class that was mixed in, if the image really is of that class too
        if scores.shape[1] > 2:  # or no other would be left
            others.scatter_(1, mixed_in[:, None], -math.inf)
        return others.amax(1) - of_label, rivals

    @classmethod
    def corrected(cls, classes: list[int], rival: int) -> list[int]:
        return [rival]

    @classmethod
    def probabilities(cls, scores: Tensor) -> Tensor:
        return scores.softmax(1)

    @classmethod
    def present_classes(cls, scores: Tensor, top: Tensor) -> Sequence[Tensor]:
        return list(top[:, :1])


def class_metrics(confusion: Mapping[tuple[int, int], int]) -> dict[str, float]:
    """Computes balanced accuracy and macro F1, as percentages, from the counts of (true class, answer) pairs.

    The first is a mean over the classes that have images, and the second over those that have images or answers.
    """
    images, answers = Counter[int](), Counter[int]()
    for (truth, answer), count in confusion.items():
        images[truth] += count
        answers[answer] += count
    if not images:
        return {}
    recalls = [confusion.get((c, c), 0) / images[c] for c in images]
    f1s = [2 * confusion.get((c, c), 0) / (images[c] + answers[c]) for c in images.keys() | answers.keys()]
    return {"balanced_acc": 100 * math.fsum(recalls) / len(recalls), "macro_f1": 100 * math.fsum(f1s) / len(f1s)}


class ConfusionScorer:
    """Counts top-1 and top-5 hits and the confusion matrix of one validation, as exact integers."""

    def __init__(self) -> None:
        self._rows: list[int] = []
        self._batches: list[Tensor] = []  # for each image: its class, the answer, its confidence, and a top-5 hit

    def add(self, rows: Sequence[int], scores: Tensor | None, targets: Tensor) -> None:
        truths = true_classes(scores, targets)
        if scores is None or truths is None or len(scores) != len(rows):
            return
        truths = truths.long()
        truths = truths.where(truths < scores.shape[1], -1)  # such as 255, which a loss is told to ignore
        top5 = scores.topk(min(5, scores.shape[1])).indices
        confidence = scores.float().softmax(1).gather(1, top5[:, :1])[:, 0]
        columns = truths, top5[:, 0], confidence, (top5 == truths[:, None]).any(1)
        self._rows += rows
        self._batches.append(torch.stack([column.double() for column in columns], 1))

    def finish(self, team: Team) -> Findings:
        table = torch.cat(self._batches).cpu().numpy() if self._batches else np.empty((0, 4))
        table = np.concatenate(team.gather(np.column_stack([self._rows, table])[table[:, 0] >= 0]))  # -100 is ignored
        table = table[np.argsort(table[:, 0])]
        rows, truths, answers = table[:, :3].astype(np.int64).T
        pairs, counts = np.unique(truths << 32 | answers, return_counts=True)
        confusion = Counter({divmod(pair, 1 << 32): n for pair, n in zip(pairs.tolist(), counts.tolist(), strict=True)})
        is_right = truths == answers
        wrong = table[~is_right, :4] if team.is_leader else table[:0, :4]
        ranked = wrong[np.lexsort((wrong[:, 0], -wrong[:, 3]))].tolist()
        return Findings(
            labelled=confusion.total(),
            correct_top1=int(is_right.sum()),
            correct_top5=int(table[:, 4].sum()),
            outcomes=Outcomes("acc1", rows, truths, is_right.astype(float), np.ones(len(rows))) if len(rows) else None,
            metrics=class_metrics(confusion),
            confusion=confusion,
            mistakes=[
                Mistake(int(row), [int(truth)], [int(answer)], confidence) for row, truth, answer, confidence in ranked
            ],
        )
