"""The built-in losses. Each takes class scores, and class indices or a target for each class."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from hvdtrain.errors import InputError
from hvdtrain.plan.steps import Plan, Step


class LossSettings(NamedTuple):
    loss: str
    label_smoothing: float
    bce_target_thresh: float | None
    bce_sum: bool
    multi_label: bool = False


class Losses:
    def __init__(self, settings: LossSettings) -> None:
        self._settings = settings
        self.class_weights: Tensor | None = None
        self._weight_of_sample: NDArray[np.float64] | None = None
        self._mean_weight = 1.0  # in the global batch

    def weigh(self, class_weights: list[float], targets: NDArray[np.int64], device: torch.device) -> None:
        """`targets` has each training sample's. With several labels, a class's weight is that of its positives."""
        self.class_weights = torch.tensor(class_weights, device=device)
        self._weight_of_sample = None if self._settings.multi_label else np.array(class_weights)[targets]

    def begin_step(self, plan: Plan, step: Step) -> None:
        """The plan knows the whole batch, so its weight costs no communication. Mixing does not change it."""
        if self._weight_of_sample is not None:
            self._mean_weight = float(self._weight_of_sample[plan.indices(step)].mean()) or 1.0

    def training(self, scores: Tensor, targets: Tensor) -> Tensor:
        settings, weights = self._settings, self.class_weights
        smoothing, classes = settings.label_smoothing, scores.shape[1]
        if settings.multi_label:
            return self._binary(
                scores, _marks(targets, scores).float() * (1 - smoothing) + smoothing / 2, pos_weight=weights
            )
        if settings.loss == "bce":  # as in "ResNet strikes back" (arXiv 2110.00476)
            dense = (targets if targets.ndim == scores.ndim else F.one_hot(targets, classes)).float()
            of_samples = None if weights is None else (dense * weights).sum(1, keepdim=True) / self._mean_weight
            return self._binary(scores, dense * (1 - smoothing) + smoothing / classes, weight=of_samples)
        if weights is None:
            return F.cross_entropy(scores, targets, label_smoothing=smoothing)
        total = F.cross_entropy(scores.float(), targets, weights, reduction="sum", label_smoothing=smoothing)
        return total / (len(scores) * self._mean_weight)

    def _binary(
        self, scores: Tensor, targets: Tensor, weight: Tensor | None = None, pos_weight: Tensor | None = None
    ) -> Tensor:
        if (threshold := self._settings.bce_target_thresh) is not None:
            targets = (targets > threshold).float()
        mean = F.binary_cross_entropy_with_logits(scores.float(), targets, weight, pos_weight=pos_weight)
        return mean * scores.shape[1] if self._settings.bce_sum else mean

    def validation(self, scores: Tensor, targets: Tensor) -> Tensor:
        """Plain, so that runs with other training losses can be compared."""
        if self._settings.multi_label:
            return F.binary_cross_entropy_with_logits(scores.double(), _marks(targets, scores).double())
        return F.cross_entropy(scores.double(), targets)


def _marks(targets: Tensor, scores: Tensor) -> Tensor:
    if getattr(targets, "shape", None) != scores.shape:
        raise InputError(
            f"With multi_label, a target is a tensor with a 0 or a 1 for each of the {scores.shape[1]} classes."
        )
    return targets
