"""A run's data: what the settings point at, or the user's own data sets."""

import dataclasses
from typing import Any

from torch import nn

from hvdtrain.config.resolve import resolve
from hvdtrain.config.schema import TrainConfig, given, part
from hvdtrain.data import opening
from hvdtrain.data.augmentation.preprocessing import Preprocessing
from hvdtrain.data.augmentation.transforms import Augmentation
from hvdtrain.data.classes import Known, for_head
from hvdtrain.data.discovery.layout import DataSettings
from hvdtrain.data.images import ImageSplit
from hvdtrain.data.layouts.detect import detect
from hvdtrain.data.own import checks, streams, transform
from hvdtrain.data.split import Data
from hvdtrain.data.tables import class_file
from hvdtrain.errors import InputError
from hvdtrain.models import heads, weights
from hvdtrain.run import defaults, origins
from hvdtrain.step.overrides import Overrides
from hvdtrain.storage.access import Storage

_IMAGENET_CLASSES = 1000
_ARGUMENTS = ("train_data", "val_data", "test_data")


def open_images(
    config: TrainConfig, *, training: bool, known: Known | None = None, storage: Storage | None = None
) -> Data[ImageSplit]:
    """Opens the images that the settings point at. The config must have its image size filled in."""
    known = known or Known()
    return opening.open_data(
        part(config, DataSettings),
        storage or Storage(config.cache_size),
        part(config, Preprocessing),
        part(config, Augmentation) if training else None,
        known._replace(outputs=config.num_classes or known.outputs),
    )


def open_without_model(config: TrainConfig, storage: Storage, *, may_overlap: bool = False) -> Data[ImageSplit]:
    """Opens the data as training would, for a command that builds no model."""
    layout = detect(part(config, DataSettings), storage)
    origin = weights.read(config.weights)[1] if config.weights else weights.Origin()
    if given(config).keys() & {"recipe", "arch", "pretrained", "weights"}:
        suggested = defaults.for_open_settings(config, Overrides(), origin, storage)
    else:  # which spares importing torchvision
        suggested = defaults.for_open_settings(config, Overrides(model=nn.Identity()), origin, storage)
    resolved = resolve(config, suggested, 1, own_lr=True)
    known = Known(
        channels_of_weights=origins.channels_of_weights(origin, resolved),
        pixel_range=None if config.pixel_range else resolved.pixel_range,
        range_of_weights=origins.range_of_weights(origin),
        stated=frozenset(given(config)),
        is_single_label="multi_label" in given(config),
        may_overlap=may_overlap,
    )
    return open_images(resolved, training=layout.train is not None, known=known, storage=storage)


def open_data(config: TrainConfig, overrides: Overrides, known: Known, storage: Storage, *, training: bool) -> Data:
    """Opens a run's data, and gives it a class name for each of the model's outputs."""
    if overrides.open_data:
        named = class_file.read(config.classes).names if config.classes else known.classes or []
        classes = for_head(named, config.num_classes or len(named) or known.outputs or _IMAGENET_CLASSES)
        opened = overrides.open_data(part(config, Preprocessing), classes, known)
        return dataclasses.replace(opened, target_scale=known.target_scale)
    data: Data
    if overrides.has_data:
        data = _users_data(config, overrides, training, known)
    else:
        data = open_images(config, training=training, known=known, storage=storage)
        if overrides.has_own_transforms:
            has_own_model = overrides.model is not None
            data = transform.applied(data, overrides.transform, overrides.val_transform, has_own_model=has_own_model)
    return dataclasses.replace(data, classes=for_head(data.classes, config.num_classes))


def _classes_inside(
    datasets: list[Any], config: TrainConfig, overrides: Overrides, known: Known, *, training: bool
) -> list[str]:
    """Returns the classes of what a Subset or a ConcatDataset wraps, unless the model has other outputs than those."""
    inside = next((names for dataset in datasets for names in checks.classes_within(dataset)), [])
    if known.is_resumed:
        return inside if inside == (known.classes or [])[: len(inside)] else []
    if not training and known.classes:
        return inside if set(inside) & set(known.classes) else known.classes
    fits = config.num_classes == len(inside) if config.num_classes else heads.may_score(overrides.model, len(inside))
    return inside if fits else []


def has_left_out_classes(data: Data, overrides: Overrides) -> bool:
    """Tells whether a data set inside the user's, as in a Subset, has class names that the run has not adopted."""
    return not data.classes and any(map(checks.classes_within, _datasets(overrides).values()))


def with_classes_inside(data: Data, config: TrainConfig, overrides: Overrides, known: Known, *, training: bool) -> Data:
    """Decides on the left-out classes again, now that the model's head is known."""
    datasets = list(_datasets(overrides).values())
    return dataclasses.replace(data, classes=_classes_inside(datasets, config, overrides, known, training=training))


def _datasets(overrides: Overrides) -> dict[str, Any]:
    return {name: dataset for name in _ARGUMENTS if (dataset := getattr(overrides, name)) is not None}


def _users_data(config: TrainConfig, overrides: Overrides, training: bool, known: Known) -> Data:
    if training and overrides.train_data is None:
        raise InputError("There is nothing to train on. Pass train_data as well as val_data.")
    datasets = _datasets(overrides)
    present, wanted = list(datasets.values()), [name for name in datasets if training or name == "val_data"]
    splits = {name: streams.of_user(datasets[name], name, overrides.collate, config.seed) for name in wanted}
    train, val, test = map(splits.get, _ARGUMENTS)
    listed = class_file.read(config.classes).names if config.classes else []
    checks.require_same_classes(datasets, listed)
    classes = listed or next(filter(None, map(checks.class_names, present)), [])
    classes = classes or _classes_inside(present, config, overrides, known, training=training)
    return Data(train, val, classes, type(present[0]).__name__, test=test)
