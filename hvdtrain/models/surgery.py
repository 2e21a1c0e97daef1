"""Prepares a model for training: it initialises the head and the residual blocks, and freezes the backbone."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from hvdtrain.errors import InputError
from hvdtrain.models import heads
from hvdtrain.plan import randomness
from hvdtrain.system.notices import Notices

_LAST_NORMS = {"BasicBlock": "bn2", "Bottleneck": "bn3"}  # in torchvision's ResNets and in timm's


class StartSettings(NamedTuple):
    arch: str
    seed: int
    head_init_std: float | None
    freeze_backbone: bool
    zero_init_residual: bool


def require_heads(model: nn.Module, classes: int) -> dict[str, nn.Linear | nn.Conv2d]:
    if found := heads.of_every_task(model, classes):
        return found
    lacking = f"with {classes} outputs" if classes else "that gives its outputs"
    raise InputError(
        f"The model has no linear layer {lacking}, so its classifier cannot be found. "
        "Leave out --new-head, --freeze-backbone, --head-init-std and --head-lr-factor."
    )


def head_tensors(model: nn.Module, classes: int) -> set[str]:
    """Returns the state dict keys of all the tensors that --new-head initialises afresh."""
    own = (
        f"{name}.{key}".lstrip(".")
        for name, layer in require_heads(model, classes).items()
        for key in layer.state_dict()
    )
    return {*own, *heads.tensor_names(model, classes)}


def frozen_norms(model: nn.Module, asked: StartSettings) -> list[nn.Module]:
    """Returns the normalisation layers that --freeze-backbone must keep in eval mode, or their statistics
    would move.
    """
    return [module for module in model.modules() if asked.freeze_backbone and isinstance(module, _NormBase)]


def prepare(
    model: nn.Module, asked: StartSettings, classes: int, notices: Notices, trained: Collection[str] | None = None
) -> None:
    """Applies --head-init-std, --freeze-backbone and --zero-init-residual to a model.

    Call it before any weights are loaded. With a frozen backbone, a resumed run trains the main head and those other
    heads whose weights are in `trained`.
    """
    if asked.head_init_std is not None:
        chance = torch.Generator().manual_seed(randomness.derive("head", asked.seed))
        for layer in require_heads(model, classes).values():
            layer.weight.data.copy_(torch.randn(layer.weight.shape, generator=chance) * asked.head_init_std)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    if asked.freeze_backbone:
        model.requires_grad_(False)
        for place, (name, layer) in enumerate(require_heads(model, classes).items()):
            if place == 0 or trained is None or f"{name}.weight" in trained:
                layer.requires_grad_(True)
    if asked.zero_init_residual:
        blocks = [getattr(block, _LAST_NORMS.get(type(block).__name__, ""), None) for block in model.modules()]
        for norm in filter(None, blocks):
            nn.init.zeros_(norm.weight)
        if not any(blocks):
            notices.add(f"--zero-init-residual has no effect: {asked.arch} has none of a ResNet's blocks.")
