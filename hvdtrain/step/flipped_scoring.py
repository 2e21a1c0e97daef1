"""Test-time augmentation with `--tta flip`: a model's answer is the mean for an image and for its mirror image."""

from typing import Any

from torch import Tensor, nn

from hvdtrain.errors import InputError
from hvdtrain.models.outputs import logits


def mean_of_both_sides(model: nn.Module, images: Any, classes: int) -> Tensor:
    """Returns the mean of the logits, as FFCV and airbench take it. The model sees the unflipped images last."""
    if not (isinstance(images, Tensor) and images.ndim == 4):
        raise InputError(
            "--tta flip needs each input to be one image of channels x height x width. Give --tta none instead."
        )
    mirrored = logits(model(images.flip(-1)), classes).float()
    return logits(model(images), classes).float() / 2 + mirrored / 2
