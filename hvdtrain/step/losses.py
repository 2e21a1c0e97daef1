"""The built-in loss of a run, with its class weights. The formulas belong to the form of the targets."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hvdtrain.data.targets.base import Integers, LossSettings, LossWeights, Targets
from hvdtrain.plan.steps import Plan, Step


class Losses:
    """Computes the training loss and the validation loss from class scores, when the user has passed no loss."""

    def __init__(self, form: type[Targets], settings: LossSettings) -> None:
        self.form, self._settings = form, settings
        self._weights = LossWeights()
        self._sample_weights: NDArray[np.float64] | None = None

    def set_class_weights(self, class_weights: Sequence[float], codes: Integers, device: torch.device) -> None:
        """Weighs the classes in the training loss from now on. `codes` has the target of each training sample."""
        self._weights = LossWeights(torch.tensor(class_weights, device=device))
        self._sample_weights = self.form.sample_weights(class_weights, codes)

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
