"""Changes the gradients of layer norms and of attention, so that they tell what has contributed to an answer.

A layer norm's true gradient is near zero where the evidence is strongest, since more of the same changes nothing. A
heat map from it marks the background. So its divisor and the attention weights count as constants, as in Ali et al.,
"XAI for Transformers" (2022). The values of the forward pass stay as they are.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    dimensions = tuple(range(-len(shape), 0))
    centred = x - x.mean(dimensions, keepdim=True)
    result = centred * (centred.detach().square().mean(dimensions, keepdim=True) + eps).rsqrt()
    if weight is not None:
        result = result * weight
    return result if bias is None else result + bias


def _attention(query: Tensor, key: Tensor, *more: Any, **options: Any) -> Tensor:
    return F.scaled_dot_product_attention(query.detach(), key.detach(), *more, **options)


class ConservingGradients(TorchFunctionMode):
    """Applies these rules to all that runs in its `with` block, however a model calls the functions."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        if function is F.layer_norm:
            return _layer_norm(*arguments, **options)
        if function is F.scaled_dot_product_attention:
            return _attention(*arguments, **options)
        result = function(*arguments, **options)
        is_softmax = function in (F.softmax, torch.softmax, Tensor.softmax)
        is_attention = is_softmax and result.ndim > 2 and result.shape[-2] == result.shape[-1] > 1
        return result.detach() if is_attention else result
