"""Finds the weights, and their moving average, in the checkpoints that other trainers write."""

import argparse
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

Tensors = dict[str, Tensor]

CONTAINERS = ("state_dict", "model", "model_state_dict", "model_state", "net", "module")
# timm writes the first. torchvision's reference, DeiT and ConvNeXt write the second.
_CONTAINERS_OF_AVERAGES = ("state_dict_ema", "model_ema", "ema_state_dict", "ema")
NAME_OF_AN_AVERAGE = re.compile(r"(?:^|[_.])(?:ema|swa|averaged?)(?:[_.]|$)")
_COUNTER = "n_averaged"  # which torch's AveragedModel saves beside the weights


class Saved(NamedTuple):
    """The state dicts in a checkpoint. Either is empty if the file has none."""

    plain: Tensors
    average: Tensors
    is_average_usual: bool = False  # whether the trainer itself would load the average


def state_dicts(content: Any) -> Saved:
    if not isinstance(content, dict):
        return Saved({}, {})
    main = _first_state_dict(*map(content.get, CONTAINERS), content)
    if plain := _first_state_dict(content.get("current_model_state")):  # Lightning's WeightAveraging has swapped them.
        return Saved(plain, main, is_average_usual=True)
    average = _first_state_dict(*map(content.get, _CONTAINERS_OF_AVERAGES))
    average.pop(_COUNTER, None)
    return Saved(main, average or _with_inner_average(main))


def is_from_scratch(content: Any) -> bool:
    """Returns whether torchvision's reference script has written the checkpoint, without published weights."""
    flags = content.get("args") if isinstance(content, dict) else None
    is_of_reference = isinstance(flags, argparse.Namespace) and "test_only" in flags
    return is_of_reference and not (vars(flags).get("weights") or vars(flags).get("pretrained"))


def _first_state_dict(*candidates: Any) -> Tensors:
    for found in candidates:
        is_filled = isinstance(found, Mapping) and found
        if is_filled and all(isinstance(name, str) and isinstance(x, Tensor) for name, x in found.items()):
            return dict(found)
    return {}


def _with_inner_average(tensors: Tensors) -> Tensors:
    """Puts an average that lies beside the model, as in a LightningModule's `model_ema`, in that model's place.

    It returns nothing if no part of the state dict is both named as an average and a copy of another part.
    """
    parts = list(dict.fromkeys(name.partition(".")[0] for name in tensors))
    averages = [part for part in parts if NAME_OF_AN_AVERAGE.search(part)]
    for prefix in (f"{part}.{inner}" for part in averages for inner in ("module.", "ema_model.", "")):
        average = below(tensors, prefix)
        for part in parts:
            if average and part not in averages and below(tensors, f"{part}.").keys() == average.keys():
                return tensors | {f"{part}.{name}": tensor for name, tensor in average.items()}
    return {}


def below(tensors: Mapping[str, Tensor], prefix: str) -> Tensors:
    """Returns the tensors whose names begin with the prefix, under their names without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
