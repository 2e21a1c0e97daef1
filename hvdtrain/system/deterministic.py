"""Turns torch's deterministic algorithms on and off, and supplies one that CUDA lacks.

CUDA's backward pass of adaptive average pooling adds with atomics, so torch refuses it in deterministic mode. VGG,
AlexNet and GoogLeNet all need it. It is replaced below the model, which keeps its layers and its forward pass.
"""

import os

import torch
from torch import Tensor

_is_ours = False  # whether a run turned the mode on, and not the user's script
_kernels: torch.library.Library | None = None  # torch unregisters them when this object is freed


def turn_on(*, fills_new_tensors: bool) -> None:
    global _is_ours, _kernels
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    _is_ours = _is_ours or not torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = fills_new_tensors  # type: ignore[attr-defined]
    if _kernels is None:
        _kernels = torch.library.Library("aten", "IMPL")
        # This key comes before CUDA's own kernel, and lets autograd differentiate ours for a second derivative.
        _kernels.impl("_adaptive_avg_pool2d_backward", adaptive_pooling_gradient, "AutogradCUDA")


def undo() -> None:
    """Puts back what an earlier run has changed. A mode that the user's script turned on stays on."""
    global _is_ours, _kernels
    if _is_ours:
        torch.use_deterministic_algorithms(False)
    _is_ours, _kernels = False, None


def adaptive_pooling_gradient(of_output: Tensor, pooled: Tensor) -> Tensor:
    """Returns the gradient of adaptive 2-D average pooling for its input `pooled`, with additions in a fixed order."""
    gradient = of_output.to(torch.promote_types(of_output.dtype, torch.float32))
    across = _spread(gradient, pooled.shape[-1])
    down = _spread(across.transpose(-1, -2), pooled.shape[-2]).transpose(-1, -2)
    return torch.empty_like(pooled).copy_(down)


def _spread(gradient: Tensor, inputs: int) -> Tensor:
    """Shares each window's gradient evenly among the inputs that it covers, along the last axis."""
    windows = gradient.shape[-1]
    if windows == inputs:
        return gradient
    starts, ends = _spans(windows, inputs, gradient.device)
    shares = gradient / (ends - starts)
    # The windows that cover an input follow from the same rule as the inputs that a window covers.
    firsts, beyond = _spans(inputs, windows, gradient.device)
    total = shares.index_select(-1, firsts)
    for offset in range(1, windows // inputs + 2):
        further = shares.index_select(-1, (firsts + offset).clamp(max=windows - 1))
        total = total + torch.where(firsts + offset < beyond, further, 0)
    return total


def _spans(parts: int, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Cuts a length into equal parts, and returns each one's start, rounded down, and its end, rounded up."""
    numbers = torch.arange(parts, device=device)
    return numbers * length // parts, ((numbers + 1) * length + parts - 1) // parts
