"""An exponential moving average (EMA) of a model's weights and BatchNorm statistics.

Between merges a worker has only its share of the statistics. Averaging is linear too, so it averages that share, and
the workers' averages are merged when the statistics are.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from hvdtrain.step.batchnorm import Statistics
from hvdtrain.step.parameters import Parameters


def _can_learn(parameter: Tensor) -> bool:
    return parameter.is_floating_point() or parameter.is_complex()


class Ema:
    """The moving average of a model's weights. It includes frozen ones, which may have been trained or may be later."""

    def __init__(self, parameters: Parameters, statistics: Statistics) -> None:
        self._parameters, self._statistics = parameters, statistics
        self._of_buffers = [buffer.clone() for buffer in statistics.buffers]
        self._of_parameters: dict[nn.Parameter, Tensor] = {}
        self._named: object = None
        self._follow_parameters()

    def _follow_parameters(self) -> None:
        named = self._parameters.named()
        if named is not self._named:
            self._named = named
            new = (p for p in self._parameters.model.parameters() if p not in self._of_parameters and _can_learn(p))
            self._of_parameters |= {parameter: parameter.detach().clone() for parameter in new}

    @torch.no_grad()
    def update(self, decay: float) -> None:
        self._follow_parameters()
        current: list[Tensor] = [*self._of_parameters, *self._statistics.own_part()]
        torch._foreach_lerp_([*self._of_parameters.values(), *self._of_buffers], current, 1 - decay)

    def merge(self) -> None:
        self._statistics.merge_parts(self._of_buffers)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Swaps the averaged weights into the model for the block. Weights loaded meanwhile become the new average."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for live, kept in (*self._of_parameters.items(), *zip(self._statistics.buffers, self._of_buffers, strict=True)):
            spare = live.data.clone()
            live.data.copy_(kept)
            kept.copy_(spare)
