"""Fits a model's first convolution, and pretrained weights for it, to another number of input channels."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from hvdtrain.errors import InputError


def resize(model: nn.Module, channels: int, arch: str) -> None:
    """Gives a new model for RGB this many input channels, with initial weights that keep its outputs' variance."""
    first = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
    if first is None or first.in_channels == channels:  # a function of the user's may have seen to it
        return
    if (first.in_channels, first.groups) != (3, 1):
        raise InputError(
            f"The images have {channels} channels, but the first convolution of {arch} takes {first.in_channels}. "
            "Build it for as many, or pick bands with --bands."
        )
    deviation = first.weight.detach().std() * math.sqrt(3 / channels)
    first.weight = nn.Parameter(torch.randn(first.out_channels, channels, *first.kernel_size) * deviation)
    first.in_channels = channels


def adapted(tensors: Mapping[str, Tensor], wanted: Mapping[str, Tensor], channels: int) -> dict[str, Tensor]:
    """Returns those weights that are for another number of input channels, adapted to the model's as timm does it."""

    def differs_in_inputs(theirs: Tensor, ours: Tensor) -> bool:
        is_first_layer = theirs.ndim == ours.ndim == 4 and ours.shape[1] == channels != theirs.shape[1]
        return is_first_layer and (len(theirs), theirs.shape[2:]) == (len(ours), ours.shape[2:])

    both = [(name, x) for name, x in tensors.items() if isinstance(x, Tensor) and name in wanted]
    return {name: _with_inputs(x, channels) for name, x in both if differs_in_inputs(x, wanted[name])}


def _with_inputs(weight: Tensor, channels: int) -> Tensor:
    """One channel gets the sum of the filters, so grey gives the same outputs. More get them in turn, scaled down."""
    if channels == 1:
        return weight.float().sum(1, keepdim=True)
    before = weight.shape[1]
    return weight.float()[:, torch.arange(channels) % before] * (before / channels)


def picked(tensors: Mapping[str, Tensor], channels: int, places: list[int]) -> dict[str, Tensor]:
    """Returns the first convolution of weights for that many channels, with only the filters at these places."""
    for name, weight in tensors.items():
        if isinstance(weight, Tensor) and weight.ndim == 4 and weight.shape[1] == channels:
            return {name: weight[:, places] * (channels / len(places))}
    return {}
