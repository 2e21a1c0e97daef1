"""Implements --grad-checkpointing: each block keeps only its input, and is run again in the backward pass.

The second run leaves no trace, so the training is the same as without. The switches of timm and transformers would
update BatchNorm's statistics twice, and many models have none.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from hvdtrain.errors import InputError
from hvdtrain.models.layers import blocks

_state = threading.local()


def is_recomputing() -> bool:
    return getattr(_state, "is_recomputing", False)


def forwards(model: nn.Module) -> dict[nn.Module, Callable[..., Any]]:
    """Returns a `forward` for each of the model's blocks, which discards its activations."""
    found = [block for block in blocks(model) if block is not model and not isinstance(block, torch.jit.ScriptModule)]
    if not found:
        raise InputError("--grad-checkpointing finds no blocks in this model. Leave it out.")
    return {block: partial(_checkpointed, block) for block in found}


def _copies(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Copies a block's inputs, which it or its caller may change: as `Dropout(inplace=True)` does, or a DenseNet."""
    return tuple(x.clone() if isinstance(x, Tensor) else list(x) if isinstance(x, list) else x for x in arguments)


def _versions(values: Any) -> list[int]:
    return [leaf._version for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor)]


def _checkpointed(block: nn.Module, /, *arguments: Any, **options: Any) -> Any:
    forward = partial(type(block).forward, block, **options)
    if torch.compiler.is_compiling():  # which updates buffers once by itself, and drops needless copies
        return checkpoint(lambda *own: forward(*_copies(own)), *arguments, use_reentrant=False)
    kept, originals = _copies(arguments), [arguments]
    versions = _versions((kept, options))

    def run(*inputs: Any) -> Any:
        if originals:
            return forward(*originals.pop())
        if _versions((inputs, options)) != versions:
            raise InputError(
                f"--grad-checkpointing cannot run {type(block).__name__} again, since one of its inputs has been "
                "changed in place. Leave it out."
            )
        with _recomputing(block):
            return forward(*_copies(inputs))

    return checkpoint(run, *kept, use_reentrant=False)


@contextlib.contextmanager
def _recomputing(block: nn.Module) -> Iterator[None]:
    """Lets a block work on copies of its buffers."""
    own = [(layer._buffers, dict(layer._buffers)) for layer in block.modules() if layer._buffers]
    for live, kept in own:
        live.update({name: buffer.clone() for name, buffer in kept.items() if buffer is not None})
    was_recomputing, _state.is_recomputing = is_recomputing(), True
    try:
        yield
    finally:
        _state.is_recomputing = was_recomputing
        for live, kept in own:
            live.update(kept)
