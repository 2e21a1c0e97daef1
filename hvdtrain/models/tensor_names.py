"""Gives the tensors of a file the names that the model has for them."""

import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from hvdtrain.errors import InputError
from hvdtrain.models.other_checkpoints import NAME_OF_AN_AVERAGE, Tensors, below
from hvdtrain.system.text import some

_WRAPPERS = re.compile(r"(?:module\.|_orig_mod\.|model\.)")
# For each family of files: the replacements that turn its names into today's, in order.
_EARLIER_NAMES = {
    "ConvNeXt's script, for timm's model": (
        (r"^downsample_layers\.0\.", "stem."),
        (r"^stages\.(\d)\.(\d+)\.", r"stages.\1.blocks.\2."),
        (r"^downsample_layers\.(\d)\.", r"stages.\1.downsample."),
        (r"\.dwconv\.", ".conv_dw."),
        (r"\.pwconv(\d)\.", r".mlp.fc\1."),
        (r"^head\.(weight|bias)$", r"head.fc.\1"),
        (r"^norm\.", "head.norm."),
    ),
    "DeiT III's script, for timm's model": ((r"\.gamma_(\d)$", r".ls\1.gamma"),),
    "torchvision's published DenseNets": ((r"(denselayer\d+\.(?:norm|conv))\.([12])\.", r"\1\2."),),
}


class Matched(NamedTuple):
    tensors: Tensors
    prefix: str = ""  # under which the model lay in the file, if other tensors lay beside it
    left_out: tuple[str, ...] = ()  # those others, apart from the model's average


def matched(tensors: Tensors, wanted: Collection[str], source: str) -> Matched:
    """Finds the model among the tensors of a file, which may wrap it or hold more, and renames them as it wants."""
    while tensors.keys().isdisjoint(wanted) and all(_WRAPPERS.match(name) for name in tensors):
        tensors = {name.split(".", 1)[1]: tensor for name, tensor in tensors.items()}
    tensors = {name if name in wanted else name.replace("_orig_mod.", ""): x for name, x in tensors.items()}
    if all(name in wanted for name in tensors):
        return Matched(tensors)
    prefix = _prefix_of_model(tensors, wanted, source)
    left_out = tuple(name for name in tensors if not (name.startswith(prefix) or NAME_OF_AN_AVERAGE.search(name)))
    tensors = below(tensors, prefix)
    versions = [tensors, *(_renamed(tensors, replacements) for replacements in _EARLIER_NAMES.values())]
    return Matched(max(versions, key=lambda names: sum(name in wanted for name in names)), prefix, left_out)


def _prefix_of_model(names: Collection[str], wanted: Collection[str], source: str) -> str:
    """Returns the prefix under which most of the model's tensors lie, or "" if there is none."""
    found = Counter[str]()
    for name in names:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
        found.update(name[:start] for start in starts if name[start:] in wanted)
    most = max(found.values(), default=0)
    best = [prefix for prefix, count in found.items() if count == most]
    if 2 * most <= len(wanted) or "" in best:
        return ""
    best = [prefix for prefix in best if not NAME_OF_AN_AVERAGE.search(prefix)] or best
    if len(best) > 1 and "model." not in best:
        raise InputError(
            f"{source} holds several such models: {some([f'{prefix}*' for prefix in best])}. "
            "Save the state dict of the one that you want alone."
        )
    return best[0] if len(best) == 1 else "model."


def _renamed(tensors: Tensors, replacements: tuple[tuple[str, str], ...]) -> Tensors:
    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in replacements:
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    return renamed if len(renamed) == len(tensors) else tensors
