"""Loads transformers' image classifiers, named hf:ORG/NAME or hf:FOLDER. Code in a repository is never run."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from hvdtrain.data.augmentation.transforms import CentreCrop
from hvdtrain.data.decoding.decode import Picture
from hvdtrain.data.decoding.sizes import Size
from hvdtrain.data.formats.numeric_labels import numbered_names
from hvdtrain.errors import InputError, extra, one_line
from hvdtrain.models.factory import HUB
from hvdtrain.models.weights import Origin
from hvdtrain.system import heartbeat

_TOLERANCE = 2  # the mean difference in grey levels that our preprocessing may have from theirs


@contextlib.contextmanager
def _transformers_for(arch: str) -> Iterator[tuple[Any, str]]:
    """Yields the silenced transformers module and the model's name in it, and turns its errors into InputErrors."""
    transformers = extra("transformers", "transformers", f"--arch {arch}")
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers, arch.removeprefix(HUB)
    except InputError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{arch} needs code from its repository, which hvdtrain never runs. "
                "If you trust it, build it in a function of yours, and give --arch module:function."
            ) from None
        raise InputError(f"{arch} cannot be loaded ({one_line(error)}). Check its name, and the network.") from None
    finally:
        transformers.logging.set_verbosity(level)


@heartbeat.doing("patient", "asking the hub for a model")
def config(arch: str, arguments: dict[str, Any] | None = None) -> Any:
    with _transformers_for(arch) as (transformers, name):
        found = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if type(found) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            raise InputError(f"{arch} is a {found.model_type} model, and no image classifier. Choose another --arch.")
        if found.model_type == "timm_wrapper":
            raise InputError(f"{arch} is one of timm's models. Name it as timm:NAME.")
    for key, value in (arguments or {}).items():
        if key.startswith("_") or "implementation" in key or not hasattr(found, key):
            raise InputError(f"{arch} has no setting {key}. Check --model-kwargs and --drop-path.")
        setattr(found, key, value)
    found._attn_implementation = found._experts_implementation = None  # which could name a kernel on the hub
    return found


def size_arguments(arch: str, image_size: Size) -> dict[str, Any]:
    """Returns the argument that builds a ViT or a DeiT for this image size, since those take no other than theirs."""
    return {"image_size": image_size} if config(arch).model_type in ("vit", "deit") else {}


def origin(arch: str) -> Origin:
    """Returns what a hub model's config says of its task: the form of its targets, and their names if it has any."""
    found = config(arch)
    names = [str(found.id2label.get(index, index)) for index in range(found.num_labels)]
    if found.problem_type == "regression":  # its head answers in the targets' own units
        scale = {"mean": [0.0] * len(names), "std": [1.0] * len(names)}
        targets = numbered_names(len(names)) if names[:1] == ["LABEL_0"] else names
        return Origin({"regression": True}, targets, scale, is_from_hub=True)
    settings = {"multi_label": True} if found.problem_type == "multi_label_classification" else {}
    return Origin(settings, None if names[:1] in ([], ["LABEL_0"]) else names, is_from_hub=True)


@heartbeat.doing("patient", "asking the hub for a model")
def preprocessing(arch: str) -> dict[str, Any]:
    """Returns the preprocessing settings that reproduce a hub model's image processor, or refuses the model.

    Processors have rules that their configs do not show, so ours is compared with theirs on a test image.
    """
    down, across = np.mgrid[:256, :384]
    ramps = np.stack([across * 2 // 3, down, 255 - down], 2).astype(np.uint8)
    with _transformers_for(arch) as (transformers, name):
        own = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    # Any of these means that it does something else.
    with contextlib.suppress(AttributeError, KeyError, RuntimeError, TypeError, ValueError):
        images = [Image.fromarray(x) for x in (np.zeros_like(ramps), np.full_like(ramps, 255), ramps)]
        black, white, theirs = own(images, return_tensors="pt")["pixel_values"].permute(0, 2, 3, 1).double().numpy()
        size = len(theirs)
        low, span = (x[size // 2, size // 2] for x in (black, white - black))
        resize, squash = _resizing(own, size)
        interpolation = "bilinear" if own.resample == Image.Resampling.BILINEAR else "bicubic"
        ours = np.empty((size, size, 3), np.uint8)
        CentreCrop(size, resize, interpolation, squash)(Picture(ramps), (), ours)
        middle = theirs[:, (theirs.shape[1] - size) // 2 :][:, :size]
        if abs(255 * (middle - low) / span - ours).mean() <= _TOLERANCE:
            mean, std = _as_stated(-low / span, own.image_mean), _as_stated(1 / span, own.image_std)
            sizes = {"image_size": size, "resize_size": resize, "squash": squash}
            return sizes | {"interpolation": interpolation, "mean": mean, "std": std}
    raise InputError(f"{arch} prepares its images otherwise than as resized RGB squares. Choose another --arch.")


def _as_stated(measured: NDArray[np.float64], stated: Any) -> Any:
    """Returns a processor's stated mean or std if our measurement agrees, and otherwise the rounded measurement.

    Some processors do more than they state, as EfficientNet's does.
    """
    return stated if stated and np.allclose(measured, stated) else [float(f"{x:.6g}") for x in measured]


def _resizing(own: Any, size: int) -> tuple[int, bool]:
    """Returns the size to which an image processor resizes before it crops, and whether it resizes both sides to it."""
    short = own.size.get("shortest_edge")
    if share := getattr(own, "crop_pct", None):
        is_whole = size >= 384 and type(own).__name__.startswith("ConvNext")  # ResNets use ConvNeXt's processor too
        return (size, True) if is_whole else (int((short or own.size["height"]) / share), not short)
    if short and type(own).__name__.startswith("Levit"):
        return int(256 / 224 * short), False
    return max(size, short or own.size["height"]), not short


def build(arch: str, num_classes: int, arguments: dict[str, Any]) -> nn.Module:
    found = config(arch, arguments)
    found.num_labels = num_classes
    with _transformers_for(arch) as (transformers, _):
        return transformers.AutoModelForImageClassification.from_config(found, trust_remote_code=False).float()


def download(arch: str) -> dict[str, Tensor]:
    """Returns a hub model's pretrained state dict, without any tensors that transformers had to initialise at
    random.
    """
    found = config(arch)
    with _transformers_for(arch) as (transformers, name):
        model, loaded = transformers.AutoModelForImageClassification.from_pretrained(
            name, config=found, trust_remote_code=False, weights_only=True, output_loading_info=True
        )
    return {key: tensor for key, tensor in model.state_dict().items() if key not in loaded["missing_keys"]}
