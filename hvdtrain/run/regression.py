"""What --regression asks of a run: what it takes over from its weights, and what it cannot be combined with."""

from typing import Any

from hvdtrain.config.schema import TrainConfig
from hvdtrain.data.formats.numeric_labels import asked_columns, numbered_names
from hvdtrain.data.split import Data
from hvdtrain.data.targets.regression import Regression
from hvdtrain.data.targets.regression_names import metrics_of_targets
from hvdtrain.data.targets.scale import TargetScale
from hvdtrain.errors import InputError
from hvdtrain.models.weights import Origin
from hvdtrain.step.overrides import Overrides
from hvdtrain.system.text import is_number, some

_OWN_LOSS = "Leave regression out, and train on the numbers as they are with a loss of your own, such as nn.MSELoss()."


def inherited(config: TrainConfig, overrides: Overrides, origin: Origin, *, training: bool) -> dict[str, Any]:
    """Returns the form of the targets, if the flags or the weights choose regression or the flags overrule that.

    Scoring looks for the columns that the weights have learnt, unless the user says where the labels are.
    """
    if config.regression:
        settings: dict[str, Any] = {"multi_label": False} if origin.settings.get("multi_label") else {}
    elif not origin.settings.get("regression"):
        return {}
    elif config.multi_label or (training and overrides.has_own_data):
        return {"regression": False}
    else:
        settings = {"regression": True}
    if not (training or config.label_pattern) and (titles := _learnt_columns(origin)):
        settings["label_column"] = titles
    return settings


def _learnt_columns(origin: Origin) -> str | None:
    """Returns the titles of the columns that the weights have learnt, as --label-column takes them, if they had any."""
    if not (origin.target_scale and origin.classes):
        return None
    names, asked = origin.classes, origin.label_flags.get("label_column")
    if "label_pattern" in origin.label_flags:  # on other files the pattern may find other numbers, so it is not reused
        return ",".join(names)
    if asked and not any(map(is_number, asked_columns(asked, names))):
        return asked
    if len(names) > 1 and names == numbered_names(len(names), names[0].removesuffix("_1")):
        return asked  # they may have been a list in one column
    return ",".join(names) if asked or names != numbered_names(1) else None


def require_usable(config: TrainConfig, overrides: Overrides, origin: Origin, *, training: bool) -> None:
    """Refuses to score weights of one kind as the other, and a user's parts that would miss the standardising."""
    if not training and origin.target_scale and not config.regression:
        raise InputError("The weights answer with numbers, not classes. Leave out --no-regression and --multi-label.")
    if not config.regression:
        return
    if overrides.has_own_data:
        remedy = _OWN_LOSS if training else "Use hvdtrain.load(), or name the images and their labels in the config."
        raise InputError(f"regression standardises the labels of image files, not your own data set's. {remedy}")
    for name in ("loss", "step"):
        if getattr(overrides, name) is not None:
            raise InputError(
                f"regression trains on standardised targets, so it rules out your own {name}=. Choose the loss with "
                "TrainConfig(loss='mse'), 'l1' or 'huber'; or pass your own data set too, and leave regression out."
            )
    if not (training or origin.target_scale):
        raise InputError(
            "The weights were not trained with --regression, so their outputs have no units. Leave the flag out for a "
            "classifier, or give the --weights of a regression run."
        )


def has_other_outputs(origin: Origin, data: Data) -> bool:
    """Returns whether the weights' head is of no use to a fine-tune, since it is for another kind or scale."""
    scale = TargetScale.stored(origin.target_scale)
    if not (scale and data.target_scale):
        return scale != data.target_scale
    return scale.of_targets(data.classes, origin.classes or []) != data.target_scale


def require_known_metric(config: TrainConfig, overrides: Overrides, data: Data) -> None:
    """Refuses a --best-metric of a target that the data lacks."""
    if not config.regression:
        return
    of_targets = [name for names in metrics_of_targets(data.classes) for name in names]
    known = [*Regression.metrics, "loss", *overrides.metrics, *of_targets]
    if config.best_metric not in (None, *known):
        raise InputError(f"--best-metric {config.best_metric} is not a metric. There are {some(known, 16)}.")
