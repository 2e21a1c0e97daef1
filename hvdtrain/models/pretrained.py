"""Downloads a model's published weights, and looks up the preprocessing that they were trained with."""

from typing import Any

from torch import Tensor

from hvdtrain.errors import InputError, extra, one_line
from hvdtrain.models import catalogue, hub
from hvdtrain.models.factory import HUB, TIMM
from hvdtrain.models.weights import Origin
from hvdtrain.system import heartbeat
from hvdtrain.system.keywords import keywords

# torchvision's pretrained versions of these two convert ImageNet's normalisation to 0.5 inside the model.
_USE_HALVES = ("googlenet", "inception_v3")


def preprocessing(arch: str, *, pretrained: bool, side: int | None = None) -> dict[str, Any]:
    """Returns the preprocessing that a model expects, as a dict of settings, without downloading its weights.

    A timm model states the share that its crop keeps, so for another `side` its sizes are rounded as timm rounds them.
    """
    if arch.startswith(HUB):
        return hub.preprocessing(arch)
    if arch.startswith(TIMM):
        known = catalogue.timm_settings(arch)
        size = side or known.input_size[-1]
        return {
            "image_size": size,
            "resize_size": max(size, int(size / known.crop_pct)),
            "squash": known.crop_mode == "squash",
            "interpolation": "bilinear" if known.interpolation == "bilinear" else "bicubic",
            "mean": known.mean,
            "std": known.std,
        }
    if not pretrained:
        return {"image_size": catalogue.default_image_size(arch)}
    known = _torchvision_weights(arch).transforms()
    uses_halves = arch in _USE_HALVES
    return {
        "image_size": known.crop_size[0],
        "resize_size": known.resize_size[0],
        "interpolation": known.interpolation.value,
        "mean": 0.5 if uses_halves else known.mean,
        "std": 0.5 if uses_halves else known.std,
    }


def assumed_for_file(arch: str, origin: Origin, model_kwargs: tuple[str, ...] = ()) -> dict[str, Any]:
    """Returns the normalisation for a file of weights that states none, if it differs from the model's usual one.

    Such a file for Inception or GoogLeNet is taken for the published weights, or for a fine-tune of them.
    """
    is_open = not (origin.settings or origin.is_from_scratch or "transform_input" in keywords(model_kwargs))
    return {"mean": 0.5, "std": 0.5} if arch in _USE_HALVES and is_open else {}


def _torchvision_weights(arch: str) -> Any:
    import torchvision

    if arch in catalogue.BUILT_IN or ":" in arch:
        raise InputError(f"{arch} has no published weights. Give --weights FILE, or --no-pretrained.")
    return torchvision.models.get_model_weights(arch).DEFAULT


@heartbeat.doing("working", "downloading weights")
def download(arch: str, arguments: dict[str, Any], flag: str = "--weights") -> dict[str, Tensor]:
    """Returns a model's published state dict, through its library's own download cache.

    timm is given the constructor's `arguments`, so that it resizes position embeddings to the image size.
    """
    if arch.startswith(HUB):
        return hub.download(arch)
    import torchvision

    published = None if arch.startswith(TIMM) else _torchvision_weights(arch)
    try:
        if published:
            return torchvision.models.get_model(arch, weights=published, progress=False).state_dict()
        return extra("timm", "timm", arch).create_model(arch.removeprefix(TIMM), True, **arguments).state_dict()
    except Exception as error:
        raise InputError(
            f"The weights of {arch} could not be downloaded ({one_line(error)}). "
            f"Check the network, or fetch them elsewhere and give {flag} FILE."
        ) from None
