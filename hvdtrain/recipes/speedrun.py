"""The settings of `--recipe speedrun` that follow the run's length.

A longer run earns a larger model, and must be kept from learning its images by heart. Every length states the same
settings, so that a stored run keeps all of them when it is resumed with other --epochs.
"""

from typing import Any


def for_length(epochs: int) -> dict[str, Any]:
    if epochs <= 2:
        width, depth = 24, 3
    elif epochs <= 5:
        width, depth = 32, 4
    else:
        width, depth = 48, 5
    is_long = epochs > 5
    return {
        "model_kwargs": (f"width={width}", f"depth={depth}"),
        "warmup_epochs": epochs / 20,
        "weight_decay": 0.17 if is_long else 0.1,
        "shift": 1 if is_long else 0,
        "random_erase": 0.4 if is_long else 0.0,
    }
