"""Adds stochastic depth (Huang et al., arXiv 1603.09382) to torchvision's models. timm's have their own."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from hvdtrain.errors import InputError

# For each kind of residual block without stochastic depth of its own: the last layer of each of its branches.
_BRANCH_ENDS = {
    "BasicBlock": ("bn2",),
    "Bottleneck": ("bn3",),
    "ResBottleneckBlock": ("f",),
    "EncoderBlock": ("dropout", "mlp"),
}


def add(model: nn.Module, last: float, arch: str) -> None:
    """Makes a model skip residual blocks at random, with a chance that rises from 0 to `last` with depth, as in timm.

    It uses hooks, so the state dict stays as it is.
    """
    from torchvision.ops import StochasticDepth

    units = [x for x in model.modules() if isinstance(x, StochasticDepth) or _branch_ends(x)]
    if last and not units:
        raise InputError(f"--drop-path finds no residual blocks that it knows in {arch}. Leave it out.")
    for place, unit in enumerate(units):
        chance = last * place / max(1, len(units) - 1)
        if isinstance(unit, StochasticDepth):
            unit.p = chance
        if chance:
            for end in _branch_ends(unit):
                unit.get_submodule(end).register_forward_hook(partial(_dropped, chance))


def _branch_ends(block: nn.Module) -> tuple[str, ...]:
    """Returns the names of the last layers of a known residual block's branches, and none for any other module."""
    ends = _BRANCH_ENDS.get(type(block).__name__, ())
    return ends if all(hasattr(block, end) for end in ends) else ()


def _dropped(chance: float, end: nn.Module, _inputs: Any, branch: Tensor) -> Tensor:
    from torchvision.ops import stochastic_depth

    return stochastic_depth(branch, chance, "row", end.training)
