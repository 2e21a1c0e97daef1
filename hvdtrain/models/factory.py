"""Builds a model by calling the user's own function, which --arch names as `module:function`."""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.system import heartbeat
from hvdtrain.system.text import quoted

TIMM, HUB = "timm:", "hf:"


def is_factory(arch: str) -> bool:
    return ":" in arch and not arch.startswith((TIMM, HUB))


def refuse_unasked(arch: object, file: object, flag: str = "--arch") -> None:
    """Refuses a `module:function` model that only a file names, and not the user, because importing it would
    run code.
    """
    text = str(arch)
    if is_factory(text):
        raise InputError(
            f"{file} names the model {text!r}, and importing that would run its code, so nothing was imported. "
            f"If you trust it, add {flag} {quoted(text) if text.isprintable() else 'and the name'}"
        )


@heartbeat.doing("working", "importing the model")
def find(arch: str) -> Callable[..., Any]:
    module, _, name = arch.partition(":")
    if not {"", os.getcwd()} & set(sys.path):  # so that the `hvdtrain` command finds what `python -m hvdtrain` would
        sys.path.append(os.getcwd())
    try:
        found = importlib.import_module(module)
    except (ImportError, ValueError, TypeError) as error:
        raise InputError(
            f"--arch {arch}: {error}. Write package.module:function, and install it or start in its folder."
        ) from None
    factory = getattr(found, name, None)
    if not callable(factory):
        raise InputError(f"--arch {arch}: {module} has no function called {name}.{did_you_mean(name, dir(found))}")
    return factory


def build(arch: str, num_classes: int, arguments: dict[str, Any]) -> nn.Module:
    try:
        model = find(arch)(num_classes=num_classes, **arguments)
    except TypeError as error:
        # It was raised inside the function, and not by its signature.
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        names = ", ".join(["num_classes", *arguments])
        raise InputError(f"--arch {arch} must take {names}, and need nothing else: {error}.") from None
    if not isinstance(model, nn.Module):
        raise InputError(f"--arch {arch} returned a {type(model).__name__}. Make it return a torch.nn.Module.")
    return model
