"""Builds the model that --arch names: torchvision's, timm's, transformers', our own, or a user's function's."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from hvdtrain.data.decoding.sizes import Size, short_side, shown, sides
from hvdtrain.errors import InputError, did_you_mean, extra, is_out_of_memory, one_line
from hvdtrain.models import arch_hints, blur_pool, factory, first_layer, hub, small_cnn, speed_cnn, stochastic_depth
from hvdtrain.models.factory import HUB, TIMM
from hvdtrain.models.modes import evaluating
from hvdtrain.plan import randomness
from hvdtrain.system import heartbeat
from hvdtrain.system.keywords import keywords

BUILT_IN: dict[str, Callable[..., nn.Module]] = {"small_cnn": small_cnn.small_cnn, "speed_cnn": speed_cnn.speed_cnn}
_LARGEST_FOR_BUILT_IN = 64  # px
_IMAGE_SIZES = dict.fromkeys(BUILT_IN, 32) | {"inception_v3": 299}
_RESERVED = ("num_classes", "weights", "checkpoint_path", "cache_dir", "model_name")


def default_image_size(arch: str) -> int:
    return _IMAGE_SIZES.get(arch, 224)


def names() -> list[str]:
    import torchvision  # imported only when needed, since it takes seconds

    return [*BUILT_IN, *torchvision.models.list_models(torchvision.models)]


def require_known(arch: str, flag: str = "--arch") -> None:
    """Refuses a model name that no library knows. A `module:function` name is accepted without being imported."""
    if meant := arch_hints.of_hub_address(arch):
        raise InputError(f"{flag} {arch} is not a known model. Did you mean {meant}?")
    if arch.startswith(TIMM):
        timm_settings(arch, flag)
    elif arch.startswith(HUB):
        hub.config(arch)
    elif not factory.is_factory(arch) and arch not in BUILT_IN and arch not in names():
        raise InputError(f"{flag} {arch} is not a known model.{arch_hints.for_unknown(arch, names(), flag)}")


def timm_settings(arch: str, flag: str = "--arch") -> Any:
    """Returns timm's pretrained config for a model, which describes its input. Nothing is downloaded."""
    timm, name = extra("timm", "timm", f"{flag} {arch}"), arch.removeprefix(TIMM)
    try:
        if timm.is_model(name):
            return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:  # an unknown tag
        pass
    hint = did_you_mean(name, timm.list_pretrained() if "." in name else timm.list_models(), lambda near: TIMM + near)
    raise InputError(f"{flag} {arch} is not one of timm's models.{hint or ' timm.list_models() names them.'}")


@heartbeat.doing("working", "building the model")
def build(
    arch: str,
    num_classes: int,
    image_size: Size,
    seed: int,
    other_sizes: Iterable[Size] = (),
    *,
    channels: int = 3,
    model_kwargs: tuple[str, ...] = (),
    drop_path: float | None = None,
    has_blur_pool: bool = False,
) -> nn.Module:
    require_known(arch)
    if arch in BUILT_IN and short_side(image_size) > _LARGEST_FOR_BUILT_IN:
        raise InputError(
            f"{arch} takes images up to {_LARGEST_FOR_BUILT_IN} px, not {shown(image_size)}. "
            "Lower --image-size, or choose another --arch, such as resnet18."
        )
    if arch == "speed_cnn" and short_side(image_size) < speed_cnn.PATCH:
        raise InputError(f"speed_cnn needs images of at least {speed_cnn.PATCH} px. Raise --image-size.")
    own = arguments(arch, image_size, model_kwargs, channels)
    if arch.startswith((TIMM, HUB)) and drop_path is not None:
        own["drop_path_rate"], drop_path = drop_path, None
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(randomness.derive("weights", seed))
        if factory.is_factory(arch):
            model = factory.build(arch, num_classes, own)
            if channels != 3:
                first_layer.resize(model, channels, arch)
        else:
            try:
                model = _from_library(arch, num_classes, image_size, {image_size, *other_sizes}, own, channels)
            except InputError:
                raise
            except Exception as error:
                if not own or is_out_of_memory(error):
                    raise
                raise InputError(
                    f"{arch} cannot be built with {', '.join(own)}: {one_line(error)}. "
                    "Check --model-kwargs and --drop-path."
                ) from None
    if drop_path is not None:
        stochastic_depth.add(model, drop_path, arch)
    if has_blur_pool:
        blur_pool.add(model)
    return model


def arguments(arch: str, image_size: Size, model_kwargs: tuple[str, ...], channels: int = 3) -> dict[str, Any]:
    """Returns the keyword arguments for a model's constructor, apart from the number of classes.

    They may come from a checkpoint, so arguments that would load a file are refused.
    """
    own = keywords(model_kwargs)
    reserved = [name for name in own if name in _RESERVED or name.startswith("pretrained")]
    if reserved:
        raise InputError(f"--model-kwargs cannot set {reserved[0]}. Use --num-classes, --pretrained or --weights.")
    if arch.startswith(TIMM):
        known = timm_settings(arch)
        if known.fixed_input_size and sides(image_size) != tuple(known.input_size[1:]):
            own = {"img_size": image_size} | own
        if channels != known.input_size[0]:
            own = {"in_chans": channels} | own
    elif arch.startswith(HUB) and channels != 3:
        own = {"num_channels": channels} | own
    return own


def _from_library(
    arch: str, num_classes: int, image_size: Size, sizes: set[Size], own: dict[str, Any], channels: int
) -> nn.Module:
    if arch in BUILT_IN:
        return BUILT_IN[arch](num_classes, channels, **own)
    import torchvision

    options: dict[str, Any] = {"num_classes": num_classes}
    make, usual = torchvision.models.get_model, default_image_size(arch)
    if arch.startswith(TIMM):
        make, usual = sys.modules["timm"].create_model, timm_settings(arch).input_size[-1]
    elif arch.startswith(HUB):
        usual = hub.preprocessing(arch)["image_size"]
        of_size = {} if image_size == usual else hub.size_arguments(arch, image_size)

        def make(arch: str, num_classes: int, **arguments: Any) -> nn.Module:
            return hub.build(arch, num_classes, of_size | arguments)

    elif arch in ("googlenet", "inception_v3"):
        options["init_weights"] = True
    elif arch.startswith("vit_"):
        options["image_size"] = image_size
    elif arch.startswith("maxvit"):
        options["input_size"] = sides(image_size)
    size = min(sizes, key=short_side)
    try:
        if arch == "inception_v3" and short_side(size) < usual:
            raise ValueError("its auxiliary head needs larger images")
        model = make(arch.removeprefix(TIMM), **options | own)
        if channels != 3 and not arch.startswith((TIMM, HUB)):
            first_layer.resize(model, channels, arch)
        if sizes != {usual}:
            for size in sorted(sizes, key=short_side):
                with torch.no_grad(), evaluating(model):
                    model(torch.zeros(1, own.get("in_chans", channels), *sides(size)))
    except (AssertionError, RuntimeError, ValueError, TypeError) as error:
        if sizes == {usual} or (isinstance(error, TypeError) and own.keys() - {"img_size", "in_chans"}):
            raise
        remedy = f"--image-size {usual}" if size == image_size else "--train-size and --start-size at the image size"
        raise InputError(f"{arch} cannot take {shown(size)} px images ({error}). Try {remedy}.") from None
    return model
