"""Divides a model's parameters into optimizer groups, one for each weight decay and learning rate multiplier."""

from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

from hvdtrain.models import heads, layers, surgery
from hvdtrain.step.lr import LR_SCALE

_NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
# The names that torchvision's reference script uses.
_EMBEDDINGS = ("class_token", "position_embedding", "relative_position_bias_table")


class GroupSettings(NamedTuple):
    weight_decay: float
    weight_decay_on: str
    norm_weight_decay: float | None
    bias_weight_decay: float | None
    transformer_embedding_decay: float | None
    layer_decay: float | None
    layer_decay_groups: str
    head_lr_factor: float | None


def decay_groups(model: nn.Module, settings: GroupSettings, classes: int = 0) -> list[dict[str, Any]]:
    """Returns optimizer parameter groups for the trainable parameters, with each group's weight decay and `lr_scale`.

    The number of `classes`, where it is known, tells which layers are heads.
    """
    matrices_only, by_layer = settings.weight_decay_on == "matrices", settings.layer_decay
    spared = set(getattr(model, "no_weight_decay", tuple)()) if matrices_only else set()
    depths_below_head = layers.depths_below_head(model, settings.layer_decay_groups) if by_layer else {}
    in_head = surgery.head_tensors(model, heads.width(model, classes)) if settings.head_lr_factor else set()
    groups: dict[tuple[float, int, float], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        owner, _, role = name.rpartition(".")
        if isinstance(model.get_submodule(owner), _NORMS):
            decay = settings.norm_weight_decay
        elif role == "bias":
            decay = settings.bias_weight_decay
        else:
            decay = settings.transformer_embedding_decay if role in _EMBEDDINGS else None
        if decay is None:
            is_spared = parameter.ndim < 2 or role == "bias" or any(fnmatchcase(name, pattern) for pattern in spared)
            decay = 0.0 if matrices_only and is_spared else settings.weight_decay
        if parameter.requires_grad:
            depth = depths_below_head.get(name, 0)
            scale = (by_layer or 1.0) ** depth
            if settings.head_lr_factor and name in in_head:
                scale *= settings.head_lr_factor
            groups.setdefault((decay, depth, scale), []).append(parameter)
    return [
        {"params": parameters, "weight_decay": decay} | ({LR_SCALE: scale} if by_layer or in_head else {})
        for (decay, _, scale), parameters in groups.items()
    ]
