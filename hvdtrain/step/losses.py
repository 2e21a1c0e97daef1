"""The built-in loss of a run, with its class weights. The formulas belong to the form of the targets."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hvdtrain.data.targets.base import ClassTargets, Integers, LossSettings, LossWeights, Targets
from hvdtrain.plan.steps import Plan, Step


class ClassWeights(NamedTuple):
    """The weight of each class in the training loss, with what is needed to find the mean weight of a batch."""

    of_classes: list[float]
    codes: Integers  # of each training sample's target
    device: torch.device


class Losses:
    """Computes the training loss and the validation loss from class scores, when the user has passed no loss."""

    def __init__(self, form: type[Targets], settings: LossSettings, class_weights: ClassWeights | None = None) -> None:
        self.form, self._settings = form, settings
        self._weights = LossWeights()
        self._sample_weights: NDArray[np.float64] | None = None
        if class_weights:
            assert issubclass(form, ClassTargets)
            self._weights = LossWeights(torch.tensor(class_weights.of_classes, device=class_weights.device))
            self._sample_weights = form.sample_weights(class_weights.of_classes, class_weights.codes)

    @property
    def changes_by_step(self) -> bool:
        return self._sample_weights is not None

    def begin_step(self, plan: Plan, step: Step) -> None:
        """Works out the mean class weight in the step's global batch, by which a weighted loss is divided.

        The plan lists the whole batch, so this needs no communication. Mixup and CutMix do not change the mean.
        """
        if self._sample_weights is not None:
            mean = float(self._sample_weights[plan.indices(step)].mean())
            self._weights = self._weights._replace(batch_mean=mean or 1.0)

    def training(self, scores: Tensor, targets: Tensor) -> Tensor:
        return self.form.training_loss(scores, targets, self._settings, self._weights)

    def validation(self, scores: Tensor, targets: Tensor) -> Tensor:
        return self.form.validation_loss(scores, targets)
