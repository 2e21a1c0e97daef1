"""Exports a model as a folder that timm or transformers can load, with our class names and preprocessing."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
from PIL import Image
from torch import Tensor

from hvdtrain.config import TrainConfig
from hvdtrain.data.augmentation.preprocessing import Preprocessing
from hvdtrain.data.decoding.sizes import scaled, short_side, sides
from hvdtrain.data.targets.forms import target_form
from hvdtrain.errors import InputError, extra
from hvdtrain.models import catalogue
from hvdtrain.models.factory import HUB, TIMM, is_factory
from hvdtrain.models.outputs import Logits

Forward = Callable[[Tensor], Tensor]
# torchvision's models that timm has under the same name, with the same tensors.
_IN_BOTH = ("resnet", "resnext50_32x4d", "resnext101_", "wide_resnet")


def require_library(arch: str, preprocessing: Preprocessing, *, has_blur_pool: bool = False) -> None:
    """Refuses a model that neither library has, or a preprocessing that its library cannot describe."""
    if has_blur_pool:
        raise InputError(
            "Neither timm nor transformers can build a model with --blur-pool, so it cannot be exported as a folder. "
            "Let --output end in .safetensors, .pt2 or .onnx."
        )
    is_oblong_crop = preprocessing.resize_mode == "crop" and not isinstance(preprocessing.image_size, int)
    is_beyond_transformers = is_oblong_crop or preprocessing.resize_mode == "pad" or preprocessing.channel_count != 3
    if preprocessing.has_bands or (arch.startswith(HUB) and is_beyond_transformers):
        raise InputError(
            f"{'transformers' if arch.startswith(HUB) else 'timm'} cannot describe this model's channels or resizing, "
            "so it cannot be exported as a folder. Let --output end in .safetensors, .pt2 or .onnx."
        )
    if is_factory(arch) or not arch.startswith((TIMM, HUB, *_IN_BOTH)):
        raise InputError(
            f"Neither timm nor transformers has {arch}, so it cannot be exported as a folder. "
            "Let --output end in .safetensors, .pt2 or .onnx."
        )


def usage(arch: str, folder: Path) -> str:
    if arch.startswith(HUB):
        return f"AutoModelForImageClassification.from_pretrained({str(folder)!r})"
    return f"timm.create_model({f'local-dir:{folder}'!r}, pretrained=True)"


def write(scoring: Logits, config: TrainConfig, classes: list[str], folder: Path) -> Forward:
    """Writes the model's folder, and returns the model as timm or transformers loads it from there."""
    folder.mkdir()
    scoring = Logits(scoring.without_wrapper(), len(classes))
    return (_for_transformers if config.arch.startswith(HUB) else _for_timm)(scoring, config, classes, folder)


def _for_timm(scoring: Logits, config: TrainConfig, classes: list[str], folder: Path) -> Forward:
    timm, size, channels = extra("timm", "timm", "Exporting a folder"), config.image_size, len(config.mean)
    assert size and config.resize_size
    crop_mode = {"pad": "border", "squash": "squash"}.get(str(config.resize_mode), "center")
    own = {
        "input_size": (channels, *sides(size)),
        "interpolation": config.interpolation,
        "mean": config.mean,
        "std": config.std,
        "crop_pct": short_side(size) / (config.resize_size + 1e-6),  # timm rounds the size down
        "crop_mode": "squash" if config.squash else crop_mode,
        "num_classes": len(classes),
    }
    known = catalogue.timm_settings(TIMM + config.arch.removeprefix(TIMM))
    own |= {name: getattr(known, name) for name in ("first_conv", "classifier", "fixed_input_size")}
    about = {
        "architecture": config.arch.removeprefix(TIMM).partition(".")[0],
        "num_classes": len(classes),
        "label_names": classes,
        "model_args": catalogue.arguments(TIMM + config.arch.removeprefix(TIMM), size, config.model_kwargs, channels),
        "pretrained_cfg": own,
    }
    (folder / "config.json").write_text(json.dumps(about, indent=2) + "\n")
    tensors = {name: tensor.contiguous().clone() for name, tensor in scoring.model.state_dict().items()}
    (folder / "model.safetensors").write_bytes(safetensors.torch.save(tensors))
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


def _for_transformers(scoring: Logits, config: TrainConfig, classes: list[str], folder: Path) -> Forward:
    transformers, model = extra("transformers", "transformers", "Exporting a folder"), scoring.model
    about: Any = model.config
    about.id2label, about.label2id = dict(enumerate(classes)), {name: index for index, name in enumerate(classes)}
    about.problem_type = target_form(config).problem_type
    model.save_pretrained(folder)  # type: ignore[operator]
    assert config.image_size
    (height, width), (rows, columns) = sides(config.image_size), sides(scaled(config.image_size, config.resize_size))
    squashes = config.squash or config.resize_mode == "squash"
    # BiT's processor can do all that ours does: resize either way, crop, and normalise.
    transformers.BitImageProcessor(
        size={"height": rows, "width": columns} if squashes else {"shortest_edge": rows},
        crop_size={"height": height, "width": width},
        resample=Image.Resampling[config.interpolation.upper()],
        image_mean=list(config.mean),
        image_std=list(config.std),
    ).save_pretrained(folder)
    return Logits(transformers.AutoModelForImageClassification.from_pretrained(folder).eval(), len(classes))
