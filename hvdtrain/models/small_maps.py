"""Speeds up wide convolutions on tiny feature maps on a CPU, by computing them as plain matrix products.

oneDNN rearranges a convolution's weights on every call. On a 2 x 2 map, as in a ResNet's last stage at 64 px, that
takes longer than the arithmetic. In channels_last, the weights are already laid out as the product needs them.
"""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

_MOST_POSITIONS, _LEAST_WEIGHTS = 4, 500_000


def forwards(model: nn.Module) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    layers = (layer for layer in model.modules() if type(layer) is nn.Conv2d)
    return {layer: partial(_convolve, layer) for layer in layers if _qualifies(layer)}


def _qualifies(layer: nn.Conv2d) -> bool:
    return (
        (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
        and not isinstance(layer.padding, str)
        and max(layer.kernel_size) > 1
        and layer.weight.numel() >= _LEAST_WEIGHTS
    )


def _convolve(layer: nn.Conv2d, input: Tensor) -> Tensor:
    down, across = map(int, layer.padding)
    height, width = (
        (side + 2 * padding - kernel) // stride + 1
        for side, padding, kernel, stride in zip(
            input.shape[-2:], (down, across), layer.kernel_size, layer.stride, strict=True
        )
    )
    if input.ndim != 4 or not 0 < height * width <= _MOST_POSITIONS:
        return nn.Conv2d.forward(layer, input)
    patches = F.pad(input.permute(0, 2, 3, 1), (0, 0, across, across, down, down))
    for axis in (0, 1):
        patches = patches.unfold(1 + axis, layer.kernel_size[axis], layer.stride[axis])
    rows, matrix = patches.permute(0, 1, 2, 4, 5, 3).flatten(3), layer.weight.permute(0, 2, 3, 1).flatten(1)
    return F.linear(rows, matrix, layer.bias).permute(0, 3, 1, 2)
