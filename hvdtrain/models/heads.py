"""Finds a model's classifier heads, and matches the rows of a saved head to the data's classes by name."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from torch import nn

from hvdtrain.data.classes import named
from hvdtrain.errors import InputError
from hvdtrain.models import data_flow
from hvdtrain.models.data_flow import Role
from hvdtrain.system.text import is_number, some

AUXILIARY = ("aux1", "aux2", "AuxLogits")
# Such as head_dist, aux_head and cls_classifier, but not multihead_attn, or timm's conv_head and pre_logits.
_HEAD_NAME = re.compile(r"(^|(?<!conv)(?<!pre)_)(heads?|classifiers?|aux|logits)\d*(_|$)", re.IGNORECASE)
_LISTS = (nn.ModuleList, nn.ModuleDict)


def last_layer(model: nn.Module, classes: int) -> tuple[str, nn.Linear | nn.Conv2d] | None:
    """Returns the name and module of the last Linear or Conv2d layer with `classes` outputs, or with any
    number for 0.
    """
    layers = reversed(data_flow.outer_layers(model))
    made = ((name, layer) for name, layer in layers if not isinstance(layer.weight, nn.UninitializedParameter))
    return next(((name, layer) for name, layer in made if classes in (0, len(layer.weight))), None)


def size(model: nn.Module | None) -> int | None:
    """Returns the number of outputs of a model's last Linear or Conv2d layer, or None if there is none."""
    last = last_layer(model, 0) if model is not None else None
    return len(last[1].weight) if last else None


def width(model: nn.Module, classes: int) -> int:
    """Returns the head's number of outputs: `classes` if a layer has that many, and otherwise the last layer's."""
    return classes if classes and last_layer(model, classes) else size(model) or 0


def may_score(model: nn.Module | None, classes: int) -> bool:
    """Tells whether a model's head, or the last layer of another of its outputs, could score so many classes."""
    outer = data_flow.outer_layers(model) if model is not None else []
    widths = [len(layer.weight) for _, layer in outer if data_flow.role(layer) > Role.OTHER]
    return classes in (*widths, size(model) or classes)


def require_clear(model: nn.Module) -> None:
    """Asks for `num_classes` if one of a traced model's outputs feeds another, and either could be the scores."""
    of_role = {data_flow.role(layer): name for name, layer in data_flow.outer_layers(model)}
    if Role.SCORES not in of_role and {Role.RETURNED_AND_FEEDING, Role.POSSIBLE_SCORES} <= of_role.keys():
        raise InputError(
            f"The model returns the outputs of its layers {of_role[Role.RETURNED_AND_FEEDING]!r} and "
            f"{of_role[Role.POSSIBLE_SCORES]!r}, and it is unclear which is its classifier. Set num_classes."
        )


def _is_named_as_head(name: str) -> bool:
    return name in AUXILIARY or bool(_HEAD_NAME.search(name))


def _named_as_heads(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if _is_named_as_head(name) or (prefix and isinstance(module, _LISTS)):
            yield prefix + name, child
            yield from _named_as_heads(child, f"{prefix}{name}.")
        elif not prefix:  # a whole model inside a wrapper
            yield from ((f"{name}.{x}", part) for x, part in child.named_children() if _is_named_as_head(x))


def _side_heads(model: nn.Module, classes: int) -> Iterator[tuple[str, nn.Module]]:
    """Yields the model's children that look like extra heads: they end in class scores that no later layer
    could take.
    """
    children = [] if isinstance(model, nn.Sequential) else list(model.named_children())
    for place, (name, child) in enumerate(children):
        later = (layer for _, part in children[place + 1 :] for layer in part.modules())
        if any(_takes(layer, classes) for layer in later):
            continue
        parts = [(f"{name}.{x}", part) for x, part in child.named_children()] if isinstance(child, _LISTS) else []
        for part_name, part in parts or [(name, child)]:
            last = last_layer(part, 0)
            if last and isinstance(last[1], nn.Linear) and last[1].out_features == classes:
                yield part_name, part


def layers(model: nn.Module, classes: int) -> dict[str, nn.Linear | nn.Conv2d]:
    """Returns the last layer of each classifier head, by name. The main head's comes first."""
    found, classes = {}, classes or size(model) or 0
    for name, part in [("", model), *_named_as_heads(model), *_side_heads(model, classes)]:
        if last := last_layer(part, classes):
            found[f"{name}.{last[0]}".strip(".")] = last[1]
    return found


def of_every_task(model: nn.Module, classes: int) -> dict[str, nn.Linear | nn.Conv2d]:
    """Returns the last layers of all heads by name, including heads of other widths that serve further tasks."""
    found = layers(model, classes)
    if not found or isinstance(model, nn.Sequential):
        return found
    outer = data_flow.outer_layers(model)
    found |= {name: layer for name, layer in outer if data_flow.role(layer) >= Role.POSSIBLE_SCORES}
    features = {layer.weight.shape[1] for layer in found.values()}
    for name, child in model.named_children():
        is_beside = isinstance(child, nn.Linear) and child.in_features in features
        if (is_beside or _is_named_as_head(name)) and (last := last_layer(child, 0)):
            width = len(last[1].weight)
            linears = (layer for layer in model.modules() if isinstance(layer, nn.Linear) and layer is not last[1])
            if not any(_takes(layer, width) for layer in linears):
                found.setdefault(f"{name}.{last[0]}".strip("."), last[1])
    return found


def _takes(layer: nn.Module, width: int) -> bool:
    return width in (getattr(layer, "in_features", 0), getattr(layer, "in_channels", 0))


def tensor_names(model: nn.Module, classes: int) -> list[str]:
    """Returns the state dict keys of the tensors with a row for each class: those in the heads or after the
    last layer.
    """
    classes = classes or size(model) or 0
    prefixes = tuple(f"{name}.".lstrip(".") for name in layers(model, classes))
    state, names, is_behind = model.state_dict(), list[str](), False
    for name in data_flow.in_order(model, state):
        is_behind |= name.startswith(prefixes[:1])
        if (is_behind or name.startswith(prefixes)) and getattr(state[name], "shape", ())[:1] == (classes,):
            names.append(name)
    return names


def _keyed(classes: Sequence[str]) -> dict[tuple[str, int], int]:
    """Returns each named class's index, keyed by its name and its occurrence, since two classes may share a name."""
    seen, real, keys = Counter[str](), set(named(classes)), dict[tuple[str, int], int]()
    for index, name in enumerate(classes):
        seen[name] += 1
        if name in real:
            keys[name, seen[name]] = index
    return keys


def matched(
    theirs: Sequence[str] | None, ours: Sequence[str], source: str, *, training: bool
) -> tuple[dict[int, int] | None, str | None]:
    """Matches our classes to a saved head's by name, and returns the mapping and a remark on it for the user.

    The mapping takes each of our class indices that the weights know to its row in their head. None means that the rows
    are taken by position.
    """
    if not theirs or not ours or list(theirs) == list(ours):
        return None, None
    old, new = _keyed(theirs), _keyed(ours)
    rows = {index: old[key] for key, index in new.items() if key in old}
    is_same_size, is_in_place = len(theirs) == len(ours), all(index == row for index, row in rows.items())
    # Rows go by position if one side has only numbers for names. For scoring, other words for the classes do too.
    is_numbered = not rows and any(all(map(is_number, names)) for names in (theirs, ours))
    if is_same_size and is_in_place and (not training or is_numbered):
        changed = next(pair for pair in zip(theirs, ours, strict=True) if pair[0] != pair[1])
        return None, f"The classes are taken in the order of {source}: its {changed[0]} is {changed[1]}, and so on."
    fresh = [name for name, count in new if (name, count) not in old]
    lost = [name for name, count in old if (name, count) not in new]
    if not training and (fresh or not is_same_size):
        problem = f"it has no output for {some(fresh)}" if fresh else f"it also scores {some(lost)}"
        raise InputError(
            f"{source} has other classes than the data: {problem}. "
            "List all of the model's classes with --classes FILE, or leave that out to use the file's own."
        )
    if not rows:
        return rows, f"{source} has none of these classes, so the head starts afresh."
    remarks = [f"The head of {source} follows its classes by name: {len(rows):,} keep their rows"]
    if fresh:
        remarks.append(f"{some(fresh)} {'is' if len(fresh) == 1 else 'are'} new")
    if lost:
        remarks.append(f"{some(lost)} {'is' if len(lost) == 1 else 'are'} dropped")
    return rows, "; ".join(remarks) + "."
