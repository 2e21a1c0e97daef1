"""Implements `eval --class-subset`: the model answers only with classes that the scored images have.

ImageNet-R and ImageNet-A are published that way. Each has 200 of ImageNet's 1,000 classes.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hvdtrain.data.classes import named
from hvdtrain.data.split import Split
from hvdtrain.errors import InputError
from hvdtrain.models.outputs import logits
from hvdtrain.reporting.classes import Confusion
from hvdtrain.run.assembly import Components
from hvdtrain.system.notices import Notices


def restrict(components: Components, split: Split, notices: Notices) -> int:
    """Keeps the model from answering with a class that has no image in the split, and returns how many are left."""
    if not components.task.form.has_one_class:
        raise InputError("--class-subset is for models that give each image one class. Leave it out.")
    classes = components.data.classes
    is_absent = torch.from_numpy(split.class_counts(len(classes)) == 0)
    left = int((~is_absent).sum())
    if left < 2:
        raise InputError("--class-subset would leave one class, so every answer would be right. Leave it out.")
    components.model.register_forward_hook(partial(_without, is_absent.to(components.hardware.device)))
    notices.add(f"The model chooses among the {left:,} classes that the data has, and not among all {len(classes):,}.")
    return left


def _without(is_absent: Tensor, _model: nn.Module, _inputs: Any, outputs: Any) -> Tensor:
    scores = logits(outputs, len(is_absent))
    return scores.masked_fill(is_absent, torch.finfo(scores.dtype).min)


def suggest(confusion: Confusion, classes: list[str], notices: Notices) -> None:
    """Mentions --class-subset if the scored images have at most half of the model's classes."""
    present, known = len({truth for truth, _ in confusion}), len(named(classes))
    if 2 <= present <= known / 2:
        notices.add(
            f"The data has {present:,} of the model's {known:,} classes, and the model has chosen among all. "
            "--class-subset scores among the data's alone."
        )
