"""Interprets what a run's starting weights say about their classes, their split and their preprocessing."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from hvdtrain.config.schema import TrainConfig, flag, given
from hvdtrain.data.augmentation.preprocessing import Channels
from hvdtrain.data.classes import are_imagenet_ids
from hvdtrain.errors import InputError
from hvdtrain.models import hub
from hvdtrain.models.factory import HUB
from hvdtrain.models.weights import Origin
from hvdtrain.run import defaults
from hvdtrain.system.text import quoted
from hvdtrain.upgrade import NEEDED_PREPROCESSING

_LABEL_SETTINGS = ("train_labels", "label_column", "label_pattern")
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


def channels_of_weights(origin: Origin, config: TrainConfig) -> Channels | None:
    """Returns the channels that the starting weights have learnt, which are RGB unless they say otherwise."""
    if not (config.weights or config.pretrained):
        return None
    own = origin.settings
    bands = tuple(own.get("bands") or ())
    return Channels(own.get("channels") or len(bands) or 3, bands, own.get("stored_bands"))


def range_of_weights(origin: Origin) -> tuple[float, ...] | None:
    return tuple(origin.settings.get("pixel_range") or ()) or None


def _asks_for_another_split(origin: Origin, asked: Mapping[str, Any]) -> bool:
    own = {"hold_out": TrainConfig().hold_out} | origin.settings | origin.run_settings
    return any(name in asked and asked[name] not in (own.get(name), "none") for name in _SPLIT_SETTINGS)


def held_out(origin: Origin, asked: Mapping[str, Any]) -> str:
    """Returns the record of the images that the weights were validated on, unless the user asks for another split."""
    return "" if _asks_for_another_split(origin, asked) else origin.held_out


def is_unrecorded(origin: Origin, asked: Mapping[str, Any]) -> bool:
    """Returns whether hvdtrain has written the weights, without the names of any images that their run held out."""
    is_ours = bool(origin.settings) and not origin.is_from_hub
    return is_ours and not origin.held_out and not _asks_for_another_split(origin, asked)


def has_drawn_without_a_record(origin: Origin, config: TrainConfig, asked: Mapping[str, Any]) -> bool:
    """Returns whether the weights' run had this very data, and would have to draw its hold-out again to find it."""
    run = origin.run_settings
    is_read_alike = config.classes == run.get("classes") and not run.get("val_dir")
    return is_unrecorded(origin, asked) and is_read_alike and defaults.names_the_same_images(config, run)


def lacking_label_flags(origin: Origin, config: TrainConfig) -> tuple[str, ...]:
    """Returns the flags with which the weights' run chose its labels, if the config chooses none and is no manifest."""
    if any(getattr(config, name) for name in _LABEL_SETTINGS) or (config.data or "").lower().endswith(".csv"):
        return ()
    run = origin.run_settings
    return tuple(f"{flag(name)} {quoted(run[name])}" for name in _LABEL_SETTINGS if run.get(name))


def unknown_preprocessing(stated: Collection[str]) -> tuple[str, ...]:
    """Lists the preprocessing settings that are unknown for a user's own data set, since they were not stated."""
    return tuple(name for name in NEEDED_PREPROCESSING if name not in stated)


def require_preprocessing(origin: Origin, stated: Collection[str], file: object) -> None:
    if lacking := [name for name in origin.unknown_preprocessing if name not in stated]:
        raise InputError(
            f"{file} was trained with transforms of its own, so its preprocessing is unknown. "
            f"State it with {', '.join(map(flag, lacking))}, and with --squash and --interpolation where they apply. "
            "If those cannot describe it, use Trainer.validate() or predict() with your own transforms."
        )
