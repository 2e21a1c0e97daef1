"""An ImageNet trainer on Horovod. The names below are the whole public interface."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hvdtrain.callbacks import Callback
    from hvdtrain.cluster.spawn.launch import launch
    from hvdtrain.config import TrainConfig
    from hvdtrain.errors import HvdtrainError, InputError
    from hvdtrain.inference.classifier import load
    from hvdtrain.metrics import Mean, Sum
    from hvdtrain.own_loop.collectives import Accumulator, gather, rank_zero_first
    from hvdtrain.own_loop.loop import Loop
    from hvdtrain.results import FitResult, ValidationResult
    from hvdtrain.trainer import Trainer
    from hvdtrain.tuning.search import tune

# Imported on first use, so that `hvdtrain --help` does not wait for torch.
_MODULES = {
    "callbacks": ["Callback"],
    "config": ["TrainConfig"],
    "errors": ["HvdtrainError", "InputError"],
    "inference.classifier": ["load"],
    "cluster.spawn.launch": ["launch"],
    "metrics": ["Mean", "Sum"],
    "own_loop.collectives": ["Accumulator", "gather", "rank_zero_first"],
    "own_loop.loop": ["Loop"],
    "results": ["FitResult", "ValidationResult"],
    "trainer": ["Trainer"],
    "tuning.search": ["tune"],
}
__all__ = ["Accumulator", "Callback", "FitResult", "HvdtrainError", "InputError", "Loop", "Mean", "Sum"]
__all__ += ["TrainConfig", "Trainer", "ValidationResult", "gather", "launch", "load", "rank_zero_first", "tune"]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"hvdtrain.{module}"), name)
    raise AttributeError(f"module 'hvdtrain' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
