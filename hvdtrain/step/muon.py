"""Muon (Jordan et al., 2024) for a model's hidden matrices and convolutions, with AdamW for its other parameters.

The arithmetic is that of `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`, so both parts share one learning
rate and one weight decay. The workers divide the matrices among them, and exchange the orthogonalised updates.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.optim.adamw import adamw

from hvdtrain.cluster.team import Team
from hvdtrain.models import data_flow, heads
from hvdtrain.step import orthogonalise

_MOST_ROUNDS = 20
_ADAMW_SIZE = 0.2  # the usual root mean square of AdamW's updates (Liu et al., arXiv 2502.16982)


def hidden_matrices(model: nn.Module, classes: int = 0) -> set[nn.Parameter]:
    """Returns the weights that Muon suits: those of linear, attention and convolutional layers inside the model.

    The first layer, the heads and depthwise convolutions are left out, and so are embeddings and vectors.
    """
    modules = {f"{name}.weight": module for name, module in model.named_modules()}
    in_order = (modules[name] for name in data_flow.in_order(model, modules))
    layers = [x for x in in_order if isinstance(x, nn.Linear | nn.MultiheadAttention | _ConvNd)]
    first = next((x for x in layers if isinstance(x, _ConvNd)), None) or next(iter(layers), None)
    outer = {first, *heads.of_every_task(model, heads.width(model, classes)).values()}
    return {
        weight
        for layer in layers
        if layer not in outer
        for name, weight in layer.named_parameters(recurse=False)
        if name.endswith("weight") and weight.ndim > 1 and min(weight.shape[:2]) > 1 and weight.is_floating_point()
    }


def owners(costs: Sequence[int], workers: int) -> list[int]:
    """Returns a worker for each matrix. The costliest matrices go first, each to the worker with the least to do."""
    loads, chosen = [0] * min(workers, len(costs)), [0] * len(costs)
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        chosen[index] = loads.index(min(loads))
        loads[chosen[index]] += costs[index]
    return chosen


def _inputs_last(weight: Tensor) -> Tensor:
    """Orders a convolution's weights as channels_last does, which then become a matrix without a copy."""
    return weight.movedim(1, -1)


def _matrix_shape(weight: Tensor) -> tuple[int, int]:
    return len(weight), weight.numel() // len(weight)


class Muon(torch.optim.Optimizer):
    """Updates the `matrices` with Muon and all other parameters with AdamW. All workers call `step` together.

    Every worker keeps the whole state, so a checkpoint resumes on any number of them.
    """

    def __init__(
        self,
        groups: list[dict[str, Any]],
        matrices: Collection[nn.Parameter],
        team: Team,
        *,
        momentum: float,
        nesterov: bool = True,
        ns_steps: int = 5,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
    ) -> None:
        if not (isinstance(ns_steps, int) and 1 <= ns_steps <= _MOST_ROUNDS):
            raise ValueError(f"ns_steps should be a whole number from 1 to {_MOST_ROUNDS}")
        if len(betas) != 2 or not all(0 <= share < 1 for share in (momentum, *betas)):
            raise ValueError("it needs a momentum and two betas, each at least 0 and below 1")
        defaults = {"momentum": momentum, "nesterov": nesterov, "ns_steps": ns_steps, "betas": betas, "eps": eps}
        super().__init__(groups, defaults | {"lr": 1.0, "weight_decay": 0.0})
        self._matrices, self._team = set(matrices), team

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        matrices: list[tuple[nn.Parameter, dict[str, Any]]] = []
        for group in self.param_groups:
            used = [parameter for parameter in group["params"] if parameter.grad is not None]
            matrices += [(weight, group) for weight in used if weight in self._matrices]
            self._step_with_adamw([parameter for parameter in used if parameter not in self._matrices], group)
        if not matrices:
            return
        for (weight, group), update in zip(matrices, self._shared_updates(matrices), strict=True):
            size = _ADAMW_SIZE * math.sqrt(max(_matrix_shape(weight)))
            target = _inputs_last(weight).mul_(1 - group["lr"] * group["weight_decay"])
            target.sub_(update.view(target.shape), alpha=group["lr"] * size)

    def _shared_updates(self, matrices: list[tuple[nn.Parameter, dict[str, Any]]]) -> Sequence[Tensor]:
        """Returns each matrix's orthogonalised momentum, of which this worker computes its share.

        A worker sends zeros in place of the others' shares, so the sum is exact, and the same for any worker count.
        """
        cluster, first = self._team.cluster, matrices[0][0]
        sizes = [weight.numel() for weight, _ in matrices]
        costs = [orthogonalise.cost(*_matrix_shape(weight), group["ns_steps"]) for weight, group in matrices]
        # A GPU has computed with fewer bits than float16 has, so that halves the traffic at no loss.
        flat = first.new_zeros(sum(sizes), dtype=torch.float16 if first.is_cuda else torch.float32)
        shares = zip(matrices, flat.split(sizes), owners(costs, cluster.size), strict=True)
        with self._team.guard():  # a worker that fails must still take part in the sum
            for (weight, group), update, owner in shares:
                gradient, momentum = weight.grad, self._momentum(weight, group)
                assert gradient is not None
                if owner == cluster.rank:
                    ahead = gradient.lerp(momentum, group["momentum"]) if group["nesterov"] else momentum
                    matrix = orthogonalise.orthogonalised(_inputs_last(ahead).flatten(1), group["ns_steps"])
                    update.view(matrix.shape).add_(matrix)  # which turns -0 into 0, as the sum would
        return (cluster.sum_in_model(flat, f"muon.{len(flat)}") if cluster.size > 1 else flat).split(sizes)

    def _momentum(self, weight: nn.Parameter, group: dict[str, Any]) -> Tensor:
        """Moves a matrix's average gradient towards this step's, and returns it."""
        state = self.state[weight]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        return state["momentum_buffer"].lerp_(weight.grad, 1 - group["momentum"])

    def _step_with_adamw(self, parameters: list[Any], group: dict[str, Any]) -> None:
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter] = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                self.state[parameter]["step"] = torch.zeros((), device="cpu")
        means, squares, steps = ([self.state[p][key] for p in parameters] for key in ("exp_avg", "exp_avg_sq", "step"))
        adamw(
            parameters,
            [parameter.grad for parameter in parameters],
            means,
            squares,
            [],
            steps,
            foreach=True,
            has_complex=any(parameter.is_complex() for parameter in parameters),
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )
