"""Works out how deep in a model each parameter lies, for layer-wise learning rate decay."""

import re
from collections.abc import Iterator

from torch import nn

from hvdtrain.errors import InputError, extra
from hvdtrain.models import data_flow

_LISTS = (nn.ModuleList, nn.ModuleDict)
_CONVNEXT_STAGE = re.compile(r"stages\.([0-3])\.(?:blocks\.(\d+)|downsample)\.")


def depths_below_head(model: nn.Module, groups: str = "blocks") -> dict[str, int]:
    """Returns, for each parameter's name, the number of layers between it and the model's head.

    `groups` is --layer-decay-groups, which says what counts as one layer.
    """
    if groups == "convnext":
        layer = _by_convnext_script(model)
    else:
        layer = _by_timm(model) if hasattr(model, "group_matcher") else _by_blocks(model)
    top = max(layer.values())
    if not top:
        raise InputError("--layer-decay finds no blocks in this model. Leave it out.")
    return {name: top - layer.get(name, top) for name, _ in model.named_parameters()}


def _by_timm(model: nn.Module) -> dict[str, int]:
    matcher = model.group_matcher(coarse=False)  # type: ignore[operator]
    return extra("timm.models", "timm", "--layer-decay").group_parameters(model, matcher, reverse=True)


def _by_convnext_script(model: nn.Module) -> dict[str, int]:
    """Numbers the layers as ConvNeXt's main.py does: 0 for the stem, 1 to 12 for the stages, and 13 for the head.

    Each stage is one layer, but the long third stage has one for every three blocks.
    """
    if type(model).__name__ != "ConvNeXt" or not hasattr(model, "stages"):
        raise InputError(
            "--layer-decay-groups convnext needs one of timm's ConvNeXts, such as timm:convnext_base. "
            "For this model, give --layer-decay-groups blocks."
        )
    layers = {}
    for name, _ in model.named_parameters():
        if found := _CONVNEXT_STAGE.match(name):
            stage, block = int(found[1]), int(found[2] or 0)
            layers[name] = (1, 2, 3 + block // 3, 12)[stage]
        else:
            layers[name] = 0 if name.startswith("stem.") else 13
    return layers


def _by_blocks(model: nn.Module) -> dict[str, int]:
    """Numbers each parameter's layer: 0 for the stem, then each block, then the head.

    A parameter between two blocks belongs to the later one.
    """
    deep = [block for block in blocks(model) if block is not model and any(True for _ in block.parameters())]
    block_of = {parameter: block for block in deep for parameter in block.parameters()}
    parameters, numbers = dict(model.named_parameters()), dict[nn.Module, int]()
    layers, current = {}, 0
    for name in data_flow.in_order(model, parameters):
        block = block_of.get(parameters[name])
        if block is not None:
            current = numbers.setdefault(block, len(numbers) + 1)
        layers[name] = current if block is not None or not current else current + 1
    return layers


def blocks(model: nn.Module) -> list[nn.Module]:
    """Returns a model's repeated units, such as a ResNet's bottlenecks or a transformer's layers."""
    whole = _size(model)

    def within(module: nn.Module) -> Iterator[nn.Module]:
        nested = [child for child in module.children() if any(True for _ in child.children())]
        is_frame = isinstance(module, nn.Sequential) or _size(module) > whole / 2
        if isinstance(module, _LISTS) or (nested and is_frame):
            for child in nested:
                yield from within(child)
        else:
            yield module

    return list(dict.fromkeys(within(model))) or [model]


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
