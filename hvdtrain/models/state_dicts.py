"""Puts a state dict into a model, adapting the head, the first layer and the position embeddings where needed."""

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from hvdtrain.data.decoding.sizes import Size
from hvdtrain.errors import InputError
from hvdtrain.models import first_layer, heads, position_embeddings, tensor_names
from hvdtrain.system.notices import Notices
from hvdtrain.system.text import some

_AUXILIARY_HEADS = tuple(f"{name}." for name in heads.AUXILIARY)


def _head_of_another_size(tensors: dict[str, Tensor], wanted: Mapping[str, Tensor], classes: int) -> list[str]:
    differing = (name for name, x in tensors.items() if name in wanted and x.shape != wanted[name].shape)
    return [name for name in differing if wanted[name].shape == (classes, *tensors[name].shape[1:])]


def head_size(model: nn.Module, tensors: dict[str, Tensor], classes: int) -> int:
    """Returns how many classes the weights score, by finding the head whose size differs from the model's."""
    wanted = model.state_dict()
    tensors = tensor_names.matched(tensors, wanted, "The file of weights").tensors
    return next((len(tensors[name]) for name in _head_of_another_size(tensors, wanted, classes)), classes)


def load_into(
    model: nn.Module,
    tensors: dict[str, Tensor],
    path: str,
    *,
    classes: int,
    training: bool,
    afresh: Collection[str] = (),
    rows: Mapping[int, int] | None = None,
    channels: int | None = None,
    flag: str = "--arch",
    trained_at: Size | None = None,
    notices: Notices | None = None,
) -> str | None:
    """Loads weights into a model, and refuses those that do not fit. Returns a notice if the head needs one.

    In training, the tensors named in `afresh` and a head of another size keep their initial values. `rows` maps a class
    of the model to its row in the weights' head; the other classes keep their initial rows. With `channels`, a first
    layer for another number is adapted to so many. In training, position embeddings are resampled from the image size
    that they were `trained_at`. Whatever is resampled or left out is told to `notices`.
    """
    wanted, remarks = model.state_dict(), []
    tensors, prefix, left_out = tensor_names.matched(tensors, wanted, path)
    if left_out:
        remarks.append(f"{path} has the model under {prefix}*. Its other tensors are not used: {some(left_out)}.")
    if training:
        for name, tensor, before, after in position_embeddings.resampled(model, tensors, trained_at):
            tensors[name] = tensor
            remarks.append(f"The position embeddings are resampled from {before} to {after} patches.")
    if channels:
        tensors |= first_layer.adapted(tensors, wanted, channels)
    lacking = [n for n in wanted if n not in tensors and not (n.startswith(_AUXILIARY_HEADS) or "num_batches" in n)]
    is_headless = training and bool(lacking) and set(lacking) == set(heads.tensor_names(model, classes))
    if is_headless:
        lacking, rows = [], None  # as after self-supervised training
    extra = [name for name in tensors if name not in wanted]
    kept = tensors.keys() & wanted.keys() - set(afresh)
    other_shape = [name for name in kept if tensors[name].shape != wanted[name].shape]
    head = _head_of_another_size(tensors, wanted, classes)
    misfits = {"lacks": lacking, "has an extra": extra, "has another shape for": sorted({*other_shape} - {*head})}
    for problem, names in misfits.items():
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise InputError(
                f"{path} does not fit the model: it {problem} {names[0]}{more}. "
                f"Give the {flag}, --image-size and --channels that it was trained with."
            )
    if notices:
        notices.extend(remarks)
    if rows is not None:
        head = head or [name for name in heads.tensor_names(model, classes) if name in tensors]
        if not head:
            problem = f"{path} has other classes than the data, and no linear layer whose rows could follow them"
            if not training:
                raise InputError(f"{problem}. List its classes, in its order, with --classes FILE.")
            load_state(model, wanted | tensors)
            return f"{problem}, so its classifier is kept as it is."
        for name in head:
            theirs, tensors[name] = tensors[name], wanted[name].to("cpu", copy=True)
            tensors[name][list(rows)] = theirs[list(rows.values())].to(tensors[name].dtype)
        head = []
    found = f"{path} scores {len(tensors[head[0]])} classes, but the data has {classes}" if head else None
    if head and not training:
        raise InputError(f"{found}. List all of the model's classes, in index order, with --classes FILE.")
    load_state(model, wanted | {name: x for name, x in tensors.items() if name not in (*head, *afresh)})
    found = f"{path} has no head" if is_headless else found
    return found and f"{found}, so the head starts afresh."


def load_state(model: nn.Module, tensors: Mapping[str, Any]) -> None:
    """Loads a plain dict of tensors into a model, adding the layer versions that models such as MNASNet insist on."""
    state = OrderedDict(tensors)
    state._metadata = getattr(model.state_dict(), "_metadata", None)  # type: ignore[attr-defined]
    model.load_state_dict(state)


@contextlib.contextmanager
def borrowed(model: nn.Module, tensors: Mapping[str, Any]) -> Iterator[None]:
    """Puts other weights into the model while the block lasts, and then gives it its own back."""
    own = copy.deepcopy(model.state_dict())
    load_state(model, tensors)
    try:
        yield
    finally:
        load_state(model, own)
