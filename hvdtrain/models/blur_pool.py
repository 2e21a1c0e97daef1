"""BlurPool (Zhang, arXiv 1904.11486) as FFCV applies it: a strided convolution gets a blurred input, against aliasing.

The blur's filter is part of the state dict, so that the weights cannot be loaded into a model without it unnoticed.
"""

from collections.abc import Iterable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FILTER = "hvdtrain_blur"  # a name that no blur of a user's or a library's has
_LEAST_CHANNELS = 16


def add(model: nn.Module) -> None:
    """Blurs the input of each strided convolution, except for the first one, which reads the image."""
    for layer in [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)][1:]:
        if max(layer.stride) > 1 and layer.in_channels >= _LEAST_CHANNELS:
            binomial = torch.tensor([0.25, 0.5, 0.25])
            layer.register_buffer(_FILTER, binomial.outer(binomial).repeat(layer.in_channels, 1, 1, 1))
            layer.register_forward_pre_hook(_blurred)


def _blurred(layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    blur = layer.get_buffer(_FILTER)
    return F.conv2d(inputs[0], blur, padding=1, groups=blur.shape[0]), *inputs[1:]


def is_in(names: Iterable[str]) -> bool:
    """Returns whether the keys of a state dict are those of a model with BlurPool."""
    return any(name.endswith(f".{_FILTER}") for name in names)


def with_filters_of(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns weights that may have been trained without BlurPool, with the filters that the model has."""
    return {name: blur for name, blur in model.named_buffers() if is_in([name])} | dict(tensors)
