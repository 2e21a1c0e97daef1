"""The settings of `--recipe speedrun` that follow the run's length and its model.

A longer run earns a larger model, and must be kept from learning its images by heart. Every length states the same
settings, so that a stored run keeps all of them when it is resumed with other --epochs.
"""

from typing import Any


def for_length(epochs: int) -> dict[str, Any]:
    is_long = epochs > 5
    return {
        "model_kwargs": ("width=48", "depth=5") if is_long else ("width=32", "depth=4"),
        "warmup_epochs": epochs / 20,
        "weight_decay": 0.17 if is_long else 0.1,
        "shift": 1 if is_long else 0,
        "random_erase": 0.4 if is_long else 0.0,
    }


def adapted(recipe: dict[str, Any], epochs: int | None, arch: str | None, *, has_weights: bool) -> dict[str, Any]:
    """Returns the recipe for a run's length, without the settings that build a model if that comes from elsewhere."""
    settings = recipe | for_length(epochs or recipe["epochs"])
    is_other_model = arch not in (None, recipe["arch"])
    if is_other_model or has_weights:
        del settings["model_kwargs"]
    if is_other_model:
        del settings["whiten"]
    return settings
