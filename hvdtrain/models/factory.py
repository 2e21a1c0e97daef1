"""Models that a function of the user's builds, named as module:function."""

import importlib
import os
import shlex
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.system import heartbeat

TIMM, HUB = "timm:", "hf:"


def is_factory(arch: str) -> bool:
    return ":" in arch and not arch.startswith((TIMM, HUB))


def refuse_unasked(arch: object, file: object, flag: str = "--arch") -> None:
    """Refuses a factory that a file names and the user has not. Importing a module runs it."""
    if is_factory(text := str(arch)):
        raise InputError(
            f"{file} names the model {text!r}, and importing that would run its code, so nothing was imported. "
            f"If you trust it, add {flag} {shlex.quote(text) if text.isprintable() else 'and the name'}"
        )


@heartbeat.doing("working", "importing the model")
def find(arch: str) -> Callable[..., Any]:
    module, _, name = arch.partition(":")
    if not {"", os.getcwd()} & set(sys.path):  # as under `python -m hvdtrain`
        sys.path.append(os.getcwd())
    try:
        found = importlib.import_module(module)
    except (ImportError, ValueError, TypeError) as error:
        raise InputError(
            f"--arch {arch}: {error}. Write package.module:function, and install it or start in its folder."
        ) from None
    if not callable(factory := getattr(found, name, None)):
        raise InputError(f"--arch {arch}: {module} has no function called {name}.{did_you_mean(name, dir(found))}")
    return factory


def build(arch: str, num_classes: int, arguments: dict[str, Any]) -> nn.Module:
    try:
        model = find(arch)(num_classes=num_classes, **arguments)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # inside the function
            raise
        names = ", ".join(["num_classes", *arguments])
        raise InputError(f"--arch {arch} must take {names}, and need nothing else: {error}.") from None
    if not isinstance(model, nn.Module):
        raise InputError(f"--arch {arch} returned a {type(model).__name__}. Make it return a torch.nn.Module.")
    return model
