"""Replaces BatchNorm's `forward` during training with a direct call of its kernel, to save host time.

The stock layer launches an extra kernel to count its batches, which `RunningStatistics` counts anyway, and its Python
code takes about as long as launching the normalisation itself.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_DIMENSIONS: dict[type, tuple[int, ...]] = {nn.BatchNorm1d: (2, 3), nn.BatchNorm2d: (4,), nn.BatchNorm3d: (5,)}


def forwards(model: nn.Module) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    layers: Any = (layer for layer in model.modules() if type(layer) in _DIMENSIONS)
    return {
        layer: partial(_normalise, layer, _DIMENSIONS[type(layer)])
        for layer in layers
        if layer.running_mean is not None and layer.eps > 0
    }


def _normalise(layer: Any, dimensions: tuple[int, ...], input: Tensor) -> Tensor:
    if torch.compiler.is_compiling():  # inside the user's own torch.compile, the stock layer is better
        return type(layer).forward(layer, input)
    parameters, buffers, momentum = layer._parameters, layer._buffers, layer.momentum
    is_plain = layer.training and layer.track_running_stats and "weight" in parameters and "bias" in parameters
    if not is_plain or momentum is None or input.ndim not in dimensions or input.numel() <= layer.num_features:
        return type(layer).forward(layer, input)  # the stock layer also raises the errors for wrong input
    tensors = parameters["weight"], parameters["bias"], buffers["running_mean"], buffers["running_var"]
    return torch.batch_norm(input, *tensors, True, momentum, layer.eps, torch._C._get_cudnn_enabled())
