"""Lets a checkpoint load although it also holds objects of well-known libraries, without building any of them.

ConvNeXt's script saves its learning rates as NumPy scalars, and Lightning saves whatever the model's constructor got.
Torch's restricted loader is handed a stand-in for each such class, so nothing that the file names is imported or run.
"""

from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

_LIBRARIES = (
    *("numpy.", "torch.nn.", "torch.optim.", "torchvision.", "torchmetrics.", "timm."),
    *("lightning.", "lightning_fabric.", "pytorch_lightning.", "omegaconf.", "easydict.", "yacs."),
    *("collections.", "datetime.", "functools.", "pathlib.", "typing."),
)
_PLAIN_TYPES = {f"builtins.{kind.__name__}" for kind in (bool, int, float, str, list, tuple, dict, object)}
_DICTS = ("AttributeDict", "defaultdict", "EasyDict", "CfgNode")


class _Ignored:
    """Takes the place of an object, and forgets whatever it is given."""

    def __init__(self, *_arguments: Any) -> None:
        pass

    def __setstate__(self, _state: Any) -> None:
        pass


class _IgnoredDict:
    """Takes the place of a subclass of dict. It yields a real dict, since the loader puts items into no other."""

    def __new__(cls, *_arguments: Any) -> Any:
        return OrderedDict()


def for_file(path: Path) -> list[tuple[Callable[..., Any], str]]:
    """Returns a stand-in for each well-known class that a checkpoint names, as torch's `safe_globals` takes them."""
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)  # It only scans the file.
    except Exception:  # The file is of the old format, or damaged. Loading it will tell.
        return []
    known = (name for name in names if name.startswith(_LIBRARIES) or name in _PLAIN_TYPES)
    return [(_IgnoredDict if name.endswith(_DICTS) else _Ignored, name) for name in known]
