"""The settings of `--recipe speedrun` that follow the run's length: a longer run earns a larger model, and needs more
regularisation.
"""

from typing import Any


def for_length(epochs: int) -> dict[str, Any]:
    settings: dict[str, Any] = {"warmup_epochs": epochs / 20, "weight_decay": 0.1}
    if epochs <= 2:
        return settings | {"model_kwargs": ("width=32", "depth=1"), "shift": 0}
    if epochs <= 5:
        return settings | {"model_kwargs": ("width=32", "depth=2"), "shift": 0}
    return settings | {"model_kwargs": ("width=48", "depth=2")}
