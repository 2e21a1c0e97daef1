"""Implements --sync-bn: BatchNorm over the micro-batches that all workers are computing at the same time.

Horovod's own layer runs on GPUs only, and replaces the model's modules. This one intercepts the function that every
BatchNorm calls, so the model stays as it is, and layers with a fused activation, such as timm's, keep it.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hvdtrain.cluster.base import Cluster


class Synchronised(TorchFunctionMode):
    """A context in which BatchNorm uses statistics over all workers.

    All must run the forward and backward pass together.
    """

    def __init__(self, cluster: Cluster) -> None:
        super().__init__()
        self._cluster, self._calls = cluster, itertools.count()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not F.batch_norm or not kwargs["training"]:
            return function(*args, **kwargs)
        x, running_mean, running_var = args
        name = f"batchnorm.{next(self._calls)}"
        with torch.no_grad():
            variance, mean = (s.double() for s in torch.var_mean(x.float(), _other_axes(x), correction=0))
            mine = torch.stack([torch.ones_like(mean), mean, variance + mean**2]) * (x.numel() // len(mean))
            count, total, squares = self._cluster.sum_in_model(mine, name)
            mean, variance = total / count, (squares / count - (total / count) ** 2).clamp_min(0)
            if running_mean is not None:
                # Through .data, as the built-in kernel does, so that a layer can be called twice in a pass.
                running_mean.data.lerp_(mean.to(running_mean), kwargs["momentum"])
                running_var.data.lerp_((variance * count / (count - 1)).to(running_var), kwargs["momentum"])
        summed = partial(self._cluster.sum_in_model, name=f"{name}.backward")
        statistics = torch.stack([mean, variance, count]).float()
        return _Normalise.apply(x, kwargs["weight"], kwargs["bias"], statistics, kwargs["eps"], summed)


def _other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


class _Normalise(torch.autograd.Function):
    """Normalises by statistics that are summed over the workers, and sums their gradients in the backward pass."""

    @staticmethod
    def forward(
        context: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        statistics: Tensor,
        eps: float,
        summed: Callable[[Tensor], Tensor],
    ) -> Tensor:
        context.save_for_backward(x, weight, statistics)
        context.eps, context.summed = eps, summed
        return F.batch_norm(x, statistics[0], statistics[1], weight, bias, training=False, eps=eps)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        x, weight, statistics = context.saved_tensors
        by_channel = (-1, *[1] * (x.ndim - 2))
        mean, variance, count = statistics.view(3, *by_channel)
        scale = (variance + context.eps).rsqrt()
        of_y, normal = gradients[0].float(), (x - mean) * scale
        of_bias, of_weight = mine = torch.stack([of_y.sum(_other_axes(x)), (of_y * normal).sum(_other_axes(x))])
        through_mean, through_variance = context.summed(mine).view(2, *by_channel) / count
        scale = scale if weight is None else scale * weight.view(by_channel)
        of_x = (of_y - through_mean - normal * through_variance) * scale
        _, wants_weight, wants_bias, *_ = context.needs_input_grad
        return of_x, of_weight if wants_weight else None, of_bias if wants_bias else None, None, None, None
