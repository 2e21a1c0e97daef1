"""Implements --compile, which applies torch.compile to each block of a model separately.

A model that is compiled whole has one backward function, which hands over all gradients at its very end. With a
function for each block, the last blocks' gradients are on the network while the first are still being computed. Blocks
that are alike also share their compiled code.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from hvdtrain.errors import HvdtrainError
from hvdtrain.models.modes import replacing_forwards

_LISTS = (nn.ModuleList, nn.ModuleDict)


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


def _forward(block: nn.Module, *arguments: Any, **options: Any) -> Any:
    return type(block).forward(block, *arguments, **options)


class Compiled:
    """Compiled versions of a model's blocks, which take the place of their `forward` methods only inside `active()`."""

    def __init__(self, model: nn.Module) -> None:
        forward = torch.compile(_forward, dynamic=False)
        self._forwards = {block: partial(forward, block) for block in blocks(model)}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Makes the model run its compiled blocks.

        Outside this context it is untouched, so validation compiles nothing.
        """
        try:
            # Every block at every image size counts as a recompilation of one function, so the limits are raised.
            with (
                torch._dynamo.config.patch(recompile_limit=1024, accumulated_recompile_limit=1024),
                replacing_forwards(self._forwards),
            ):
                yield
        except torch._dynamo.exc.ShortenTraceback as error:  # the base of the compiler's own failures
            reason = " ".join(str(error).split("\n\n")[0].split())[:300]
            raise HvdtrainError(f"--compile failed: {reason}. It needs a C++ compiler; or leave it out.") from None
