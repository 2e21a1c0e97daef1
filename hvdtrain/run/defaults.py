"""The settings that the model, the data, the recipe and the weights bring along. What the user gave wins over all."""

from collections.abc import Iterable, Mapping
from typing import Any

from hvdtrain import recipes
from hvdtrain.config.schema import TrainConfig, given, layered
from hvdtrain.data.sources import detect as layout
from hvdtrain.errors import InputError
from hvdtrain.models import catalogue, pretrained
from hvdtrain.models.weights import Origin
from hvdtrain.step.overrides import Parts

_FOLLOW_IMAGE_SIZE = ("resize_size", "train_size", "start_size")


def brought(config: TrainConfig, parts: Parts, origin: Origin) -> dict[str, Any]:
    if parts.has_data and not (layout.is_demo(config) and config.test_dir is None):
        raise InputError("Data was given both in the config and as train_data or val_data. Give it once.")
    of_data = {} if parts.has_data else layout.detect(config).defaults(config)
    of_recipe, asked_size = recipes.load(config.recipe), {"image_size": config.image_size}
    if parts.model is not None:
        own = {"arch": type(parts.model).__name__, "pretrained": False}
        return _stacked([{"image_size": 224}, of_data, of_recipe, own, asked_size])
    same_model = given(config).get("arch") in (None, origin.settings.get("arch"))
    of_weights = origin.settings if same_model else {}
    chosen = layered([of_data, of_recipe, of_weights, given(config)])
    catalogue.require_known(chosen.arch)
    downloads = chosen.pretrained and not config.weights
    of_model = pretrained.preprocessing(chosen.arch, pretrained=downloads)
    # Small images keep their size, unless the weights have learnt another.
    return _stacked([*([of_data, of_model] if downloads else [of_model, of_data]), of_recipe, of_weights, asked_size])


def _stacked(levels: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Like `layered`, but a level that changes the image size takes the other sizes along."""
    merged: dict[str, Any] = {}
    for level in levels:
        if (new := level.get("image_size")) and (old := merged.get("image_size")):
            merged |= {name: max(1, round(merged[name] * new / old)) for name in _FOLLOW_IMAGE_SIZE if name in merged}
        merged = given(layered([merged, level]))
    return merged
