"""Chooses which of a model's outputs a heat map explains, and draws the map over the pixels that the model saw."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from hvdtrain.data.images import ImageSplit
from hvdtrain.data.targets.base import ClassTargets, Targets
from hvdtrain.models.saliency import heat_map
from hvdtrain.reporting.overlay import overlay


@dataclass(frozen=True)
class Explainer:
    """Draws heat maps of a model, which must be in evaluation mode, for images of one split."""

    model: nn.Module
    form: type[Targets]
    outputs: int  # the number of classes or targets
    split: ImageSplit

    def picture(self, image: Tensor, truth: Tensor | None = None) -> Image.Image:
        """Explains the answer for one of the model's inputs or, given its true target, the most confident mistake."""
        if not issubclass(self.form, ClassTargets):
            # Targets are standardised, so this asks what moves the answers from those for an average image.
            heat = heat_map(self.model, image, self.outputs, lambda answers: answers, either_way=True)
        elif self.form.has_one_class:
            heat = heat_map(self.model, image, self.outputs, partial(_class_against_the_rest, truth))
        else:
            heat = heat_map(self.model, image, self.outputs, partial(_one_label, truth))
        return overlay(self._seen(image), heat.cpu().numpy())

    def _seen(self, image: Tensor) -> Image.Image:
        """Undoes the normalisation of an input, which gives the crop with any padding, exactly as the model got it."""
        mean, deviation = np.array(self.split.statistics)
        pixels = image.permute(1, 2, 0).float().cpu().numpy() * deviation + mean
        if self.split.decoding.is_8_bit:
            pixels = (255 * pixels).round().astype(np.uint8)
        return self.split.shown(pixels)


def _class_against_the_rest(truth: Tensor | None, scores: Tensor) -> Tensor:
    """Weighs the best class that is not `truth` against the mean of all, since softmax ignores what all share."""
    candidates = scores if truth is None else scores.index_fill(0, truth.reshape(1), -torch.inf)
    return F.one_hot(candidates.argmax(), len(scores)) - 1 / len(scores)


def _one_label(truth: Tensor | None, scores: Tensor) -> Tensor:
    """Picks the likeliest label or, given the true ones, the label that is most confidently named or missed wrongly."""
    candidates = scores if truth is None else torch.where(truth > 0, -scores, scores)
    return F.one_hot(candidates.argmax(), len(scores)).float()
