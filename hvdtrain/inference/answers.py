"""Turns a model's class scores into its answers, for `hvdtrain predict` and `hvdtrain.load` alike."""

from torch import Tensor

from hvdtrain.data.targets.base import Answer, Targets
from hvdtrain.errors import InputError


def answers(form: type[Targets], scores: Tensor, classes: int, top_k: int) -> list[Answer]:
    """Returns the `top_k` likeliest classes for each image of a batch, and refuses scores that fit no class list."""
    scores = scores.float().cpu()
    top = scores.topk(min(top_k, scores.shape[1])).indices
    confidences = form.probabilities(scores).gather(1, top)
    present = form.present_classes(scores, top)
    if confidences.isnan().any():
        raise InputError(
            "The model's scores are not numbers. Its training has diverged, or its precision is too low. "
            "Use an earlier checkpoint, or fp32."
        )
    if top.shape[1] < top_k or any((indices >= classes).any() for indices in (top, *present)):
        raise InputError(
            f"The model has {scores.shape[1]:,} outputs, and not one for each of {classes:,} classes. "
            "List them all with --classes FILE, or give --num-classes."
        )
    return [Answer(*(part.tolist() for part in image)) for image in zip(top, confidences, present, strict=True)]
