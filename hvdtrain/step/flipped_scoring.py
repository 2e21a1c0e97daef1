"""Test-time augmentation with `--flip-tta`: a model's answer is the mean for an image and for its mirror image."""

from typing import Any

from torch import Tensor, nn

from hvdtrain.errors import InputError
from hvdtrain.models.outputs import logits


def mean_of_both_sides(model: nn.Module, images: Any, classes: int, *, is_for_own_loss: bool) -> Tensor:
    """Returns the mean of the logits, as FFCV and airbench take it. The model sees the unflipped images last."""
    if not (isinstance(images, Tensor) and images.ndim == 4):
        raise InputError("--flip-tta needs each input to be one image of channels x height x width. Leave it out.")

    def scores(outputs: Any) -> Tensor:
        found = logits(outputs, classes)
        # A map would have to be flipped back, and a user's loss expects all that the model returns.
        if found.ndim != 2 or (is_for_own_loss and found is not outputs):
            raise InputError("--flip-tta needs the model to return one row of scores for each image. Leave it out.")
        return found.float()

    return scores(model(images.flip(-1))) / 2 + scores(model(images)) / 2
