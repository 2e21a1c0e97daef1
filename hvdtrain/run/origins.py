"""Interprets what a run's starting weights say about their classes, their split and their preprocessing."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from hvdtrain.config.schema import TrainConfig, flag, given
from hvdtrain.data.classes import are_imagenet_ids
from hvdtrain.errors import InputError
from hvdtrain.models import hub
from hvdtrain.models.factory import HUB
from hvdtrain.models.weights import Origin
from hvdtrain.upgrade import NEEDED_PREPROCESSING

_SPLIT_SETTINGS = ("hold_out", "val_split")


def of_hub_model(config: TrainConfig, *, training: bool) -> Origin:
    """Returns the class names of the published weights, if --arch names a model of the hub with its weights."""
    if not config.arch.startswith(HUB) or not given(config).get("pretrained", True):
        return Origin()
    origin = hub.origin(config.arch)
    return dataclasses.replace(origin, settings={}) if training else origin


def matched_to_classes(origin: Origin, classes: Sequence[str]) -> Origin:
    """Drops a hub model's names for ImageNet's classes if the data has WordNet ids, so that they match by position."""
    is_by_position = origin.is_from_hub and are_imagenet_ids(classes) and len(classes) == len(origin.classes or ())
    return dataclasses.replace(origin, classes=None) if is_by_position and origin.classes != classes else origin


def held_out(origin: Origin, asked: Mapping[str, Any]) -> str:
    """Returns the record of the images that the weights were validated on, unless the user asks for another split."""
    own = {"hold_out": TrainConfig().hold_out} | origin.settings | origin.run_settings
    is_overruled = any(name in asked and asked[name] != own.get(name) for name in _SPLIT_SETTINGS)
    return "" if is_overruled else origin.held_out


def unknown_preprocessing(stated: Collection[str]) -> tuple[str, ...]:
    """Lists the preprocessing settings that are unknown for a user's own data set, since they were not stated."""
    return tuple(name for name in NEEDED_PREPROCESSING if name not in stated)


def require_preprocessing(origin: Origin, stated: Collection[str], file: object) -> None:
    if lacking := [name for name in origin.unknown_preprocessing if name not in stated]:
        raise InputError(
            f"{file} was trained on a data set with transforms of its own, so its preprocessing is unknown. "
            f"State it with {', '.join(map(flag, lacking))}, and with --squash and --interpolation where they apply. "
            "If those cannot describe it, use Trainer.validate() or predict() with your own data set."
        )
