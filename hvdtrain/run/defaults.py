"""The defaults that come from the data, the model, the recipe and the weights. What the user gave wins over all."""

from collections.abc import Iterable, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

from torch import nn

from hvdtrain import recipes
from hvdtrain.config.schema import LR_SETTINGS, TrainConfig, given, layered, part
from hvdtrain.data import shapes
from hvdtrain.data.augmentation.preprocessing import Channels
from hvdtrain.data.classes import are_imagenet_ids
from hvdtrain.data.decoding.sizes import short_side
from hvdtrain.data.discovery.layout import DataSettings, Layout
from hvdtrain.data.layouts.detect import detect
from hvdtrain.data.shapes import Shapes
from hvdtrain.errors import InputError
from hvdtrain.models import catalogue, families, pretrained, weights
from hvdtrain.models.factory import HUB, is_factory
from hvdtrain.run import epoch_files, regression
from hvdtrain.run.folder import default_path
from hvdtrain.step.overrides import Overrides
from hvdtrain.storage.access import Storage
from hvdtrain.system.address import is_address

_FOLLOW_IMAGE_SIZE = ("resize_size", "train_size", "start_size")
_OWN_MODEL = "your own"  # in place of an --arch
_OF_CROPS = ("resize_mode", "resize_size", "squash")
_OF_READING = (
    "train_labels",
    "val_labels",
    "label_column",
    "label_pattern",
    "class_folders",
    "exclude",
    "val_split",
    "group_column",
)
# The new head keeps the recipe's rate of 5e-4. docs/finetuning.md has the measurements.
_FINETUNE_WITHOUT_BATCHNORM = {"lr": 2e-5, "head_lr_factor": 25.0}


def for_open_settings(
    config: TrainConfig, overrides: Overrides, origin: weights.Origin, storage: Storage, *, training: bool = True
) -> dict[str, Any]:
    """Returns the values that the data, the model, the recipe and the weights suggest, each over those before it."""
    of_reading = regression.inherited(config, overrides, origin, training=training)
    of_reading |= _how_it_was_read(config, origin.run_settings)
    where = part(layered([of_reading, given(config)]), DataSettings)
    if overrides.has_data and not (where.is_demo and config.test_dir is None):
        raise InputError("Data was given both in the config and as train_data or val_data. Give it once.")
    asked, asked_size = given(config), {"image_size": config.image_size}
    of_recipe = _of_recipe(config, overrides, origin)
    of_data, sampled = dict[str, Any](), Shapes([])
    if not overrides.has_data:
        layout = detect(where, storage)
        of_data, sampled = suggested_by_data(config, layout, training=training)
        if training and given(config).keys().isdisjoint(Channels._fields):
            of_reading |= {name: value for name, value in layout.pixels.bands.items() if value}
    of_weights = stated_by_weights(origin, config)
    if training:  # how other photos were turned says nothing about these
        of_weights.pop("exif_rotate", None)
    for name in _left_open(config, overrides, training):
        of_weights.pop(name, None)
    if overrides.model is not None or given(config).get("arch") not in (None, of_weights.get("arch")):
        # Whatever the model is called, weights that fit it have learnt their own preprocessing.
        of_weights = {name: value for name, value in of_weights.items() if name not in ("arch", "model_kwargs")}
    if overrides.model is not None:
        own = {"arch": type(overrides.model).__name__, "pretrained": False}
        levels = [{"image_size": 224}, of_data, of_recipe, of_weights, own]
    else:
        chosen = layered([of_data, of_recipe, of_weights, given(config)])
        catalogue.require_known(chosen.arch)
        downloads = chosen.pretrained and not config.weights
        has_other_size = "image_size" in of_recipe | of_weights
        side = short_side(config.image_size) if config.image_size and not has_other_size else None
        of_model = pretrained.preprocessing(chosen.arch, pretrained=downloads, side=side)
        if config.weights:
            of_model |= pretrained.assumed_for_file(chosen.arch, origin, chosen.model_kwargs)
        if chosen.arch.startswith(HUB) and not config.weights and "pretrained" not in given(chosen):
            of_model |= {"pretrained": True}  # such a name stands for the weights too
        if downloads:  # published weights have not learnt with a recipe's blur
            of_weights["blur_pool"] = False
        # Small images keep their size, unless the weights have learnt another.
        is_pretrained = chosen.pretrained or "pretrained" in of_model
        levels = [*([of_data, of_model] if is_pretrained else [of_model, of_data]), of_recipe, of_weights]
    settings = _stacked([*levels, asked_size]) | of_reading
    is_cropped_by_us = training and overrides.val_transform is None
    if is_cropped_by_us:
        settings |= _of_crops(config, settings, of_data, sampled)
    if not _has_flipped_photos(settings | asked, overrides):  # a recipe's --flip-tta would score what was never learnt
        settings.pop("flip_tta", None)
    return settings


def _has_flipped_photos(settings: Mapping[str, Any], overrides: Overrides) -> bool:
    """Returns whether the run is known to be one of ordinary photos, which it flips in training."""
    has_own_parts = overrides.has_data or overrides.transform is not None or overrides.loss is not None
    return not (has_own_parts or settings.get("regression")) and bool(
        settings.get("hflip", not settings.get("small_images"))
    )


def _of_recipe(config: TrainConfig, overrides: Overrides, origin: weights.Origin) -> dict[str, Any]:
    """Returns the recipe's settings for this run's length and model."""
    asked = given(config)
    arch = _OWN_MODEL if overrides.model is not None else asked.get("arch") or origin.settings.get("arch")
    settings = recipes.for_run(config.recipe, asked.get("epochs"), arch, has_weights=bool(config.weights))
    if arch and (arch == _OWN_MODEL or is_factory(arch)):  # the user's model may have a blur of its own
        settings.pop("blur_pool", None)
    return settings


def _of_crops(
    config: TrainConfig, settings: Mapping[str, Any], of_data: Mapping[str, Any], sampled: Shapes
) -> dict[str, Any]:
    """Returns the settings that keep the images whole, where the usual crops would hide or change what is to be learnt.

    A crop changes a count or a size, and a shift or a flip changes a place, so a regression has none of them.
    """
    is_regression = given(config).get("regression", settings.get("regression"))
    chosen: dict[str, Any] = {"hflip": 0.0} if is_regression else {}
    if of_data.get("small_images"):  # they are trained on whole, so they are validated whole
        squash = of_data.get("squash", False) or settings.get("squash", False)
        chosen |= {"shift": 0} if is_regression else {}
        return chosen | {"resize_size": short_side(settings["image_size"]), "squash": squash}
    if is_regression or (_may_keep_whole(config) and sampled.are_hidden_by_crops(settings["image_size"])):
        chosen["resize_mode"] = "pad" if settings.get("resize_mode") == "pad" else "squash"
    return chosen


def _left_open(config: TrainConfig, overrides: Overrides, training: bool) -> tuple[str, ...]:
    """Names the settings of the weights' channels that must give way to new training images, or to the user's."""
    if training and not overrides.has_data:
        return Channels._fields
    return ("channels",) if config.bands else ()


def _how_it_was_read(config: TrainConfig, run: Mapping[str, Any]) -> dict[str, Any]:
    """Returns how the weights' run has found its labels and its split, if the config names the same images."""
    if not names_the_same_images(config, run):
        return {}
    tables = [(config.train_labels, run.get("train_labels")), (config.val_labels, run.get("val_labels"))]
    if any(ours and not _is_same_place(ours, theirs) for ours, theirs in tables):
        return {}
    return {name: run[name] for name in _OF_READING if run.get(name) is not None}


def names_the_same_images(config: TrainConfig, run: Mapping[str, Any]) -> bool:
    """Returns whether the config has the --data and --train-dir of a run's settings, and no --val-dir."""
    places = [(getattr(config, name), run.get(name)) for name in ("data", "train_dir")]
    return not config.val_dir and any(ours for ours, _ in places) and all(_is_same_place(*pair) for pair in places)


def _is_same_place(one: str | None, other: str | None) -> bool:
    if not (one and other) or is_address(one) or is_address(other):
        return (one or "").rstrip("/") == (other or "").rstrip("/")
    return Path(one).resolve() == Path(other).resolve()


def suggested_by_data(config: TrainConfig, layout: Layout, *, training: bool) -> tuple[dict[str, Any], Shapes]:
    """Returns the settings that suit the data, and a sample of its shapes if the defaults depend on that.

    Small images get the same settings, however they are stored.
    """
    may_be_small = training and _may_have_small_files(config)
    sampled = Shapes([])
    if layout.pixels.array_shape or may_be_small or (training and _may_keep_whole(config)):
        sampled = shapes.sample(layout, rotate=config.exif_rotate, in_full=bool(config.small_images))
    is_small = may_be_small and sampled.sampled and (config.small_images or sampled.are_small)
    if not (is_small or layout.pixels.array_shape):
        return layout.settings | {"small_images": False}, sampled
    settings = layout.settings | shapes.defaults_for_small_images(config.image_size or sampled.own_size)
    settings["small_images"] = True
    if not sampled.are_square and training:  # a crop would hide the sides
        settings["squash"] = True
    if config.pretrained:  # small_cnn has no published weights
        settings.pop("arch", None)
    if given(config).keys() & {"milestones", "decay_rate"}:  # which a cosine would ignore
        del settings["schedule"]
    return settings, sampled


def _may_have_small_files(config: TrainConfig) -> bool:
    if config.small_images is not None:
        return config.small_images
    # --min-crop-area asks for crops. Every config.yaml from before --small-images has it, and so keeps its meaning.
    return "min_crop_area" not in given(config) and not part(config, DataSettings).is_demo


def _may_keep_whole(config: TrainConfig) -> bool:
    """Returns False if the user has said anything about cropping, other than that there is to be none."""
    asks_for_crops = "min_crop_area" in given(config) and config.min_crop_area < 1
    return given(config).keys().isdisjoint(_OF_CROPS) and not (asks_for_crops or part(config, DataSettings).is_demo)


def stated_by_weights(origin: weights.Origin, config: TrainConfig | None = None) -> dict[str, Any]:
    """Returns the model and the preprocessing that a checkpoint or an export states.

    An ImageNet recipe keeps the stored orientation only for its own data. Its model sees any other photo upright.
    """
    run, settings = origin.run_settings, dict(origin.settings)
    if origin.has_blur_pool is not None:
        settings["blur_pool"] = origin.has_blur_pool
    if recipes.keeps_stored_orientation(run.get("recipe")) and not (config and _validates_as(config, origin)):
        settings["exif_rotate"] = True
    return settings


def _validates_as(config: TrainConfig, origin: weights.Origin) -> bool:
    """Returns whether the config names the data that the run was validated on. ImageNet is that wherever it lies."""
    run, named = origin.run_settings, config.val_dir or config.data or config.train_dir
    own = run.get("val_dir") or run.get("data") or run.get("train_dir")
    if not (named and own):
        return False
    if are_imagenet_ids(origin.classes or ()):
        return True
    one, other = (f"{x.rstrip('/') if is_address(x) else Path(x).resolve()}/" for x in (named, own))
    return one.startswith(other) or other.startswith(one)


def for_model(config: TrainConfig, asked: Mapping[str, Any], model: nn.Module) -> TrainConfig:
    """Lowers the backbone's rate in `--recipe finetune` for a model that would forget what it has learnt."""
    has_no_rate = asked.get("lr") == "auto" or asked.keys().isdisjoint(LR_SETTINGS)
    is_recipes_rate = config.recipe == "finetune" and has_no_rate
    if not is_recipes_rate or config.optimizer != "adamw" or config.freeze_backbone:
        return config
    if families.is_batchnorm_network(model):
        return config
    # With --lr auto, the search starts from the lowered rate, and the head keeps its factor.
    lowered = {name: x for name, x in _FINETUNE_WITHOUT_BATCHNORM.items() if name == "lr" or name not in asked}
    return config.model_copy(update=lowered)


def output(config: TrainConfig, overrides: Overrides, storage: Storage, group: str, *, claims: bool = True) -> Path:
    """Returns the folder of a run that has no --output. It is named after the model."""
    if config.checkpoint_format:
        return epoch_files.default_folder(config.checkpoint_format)
    origin = weights.read(config.weights)[1] if config.weights else weights.Origin()
    arch = layered([for_open_settings(config, overrides, origin, storage), given(config)]).arch
    return default_path(arch, group, config, claims=claims)


def _stacked(levels: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Merges levels of settings, each over those before. One that changes the image size scales the other sizes too."""
    merged: dict[str, Any] = {}
    for level in levels:
        if (new := level.get("image_size")) and (old := merged.get("image_size")):
            ratio = Fraction(short_side(new), short_side(old))
            merged |= {name: max(1, round(merged[name] * ratio)) for name in _FOLLOW_IMAGE_SIZE if name in merged}
        merged = given(layered([merged, level]))
    return merged
