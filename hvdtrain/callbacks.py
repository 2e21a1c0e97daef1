"""Hooks through which the user's own code runs inside the training loop."""

from typing import Any, Protocol

import torch

from hvdtrain.results import ValidationResult


class TrainerView(Protocol):
    """The attributes of the `Trainer` that a callback may use."""

    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    step: int
    epoch: int
    rank: int
    world_size: int


class Callback:
    """The base class for hooks into training.

    Every worker calls every hook, so test `trainer.rank` for work to do once.
    """

    def on_step(self, trainer: TrainerView) -> None:
        """Is called after each optimizer step, before any checkpoint of that step is saved."""

    def on_validation(self, trainer: TrainerView, result: ValidationResult) -> None:
        """Is called after each validation during `fit`, before the checkpoint that follows it is saved."""

    def state_dict(self) -> dict[str, Any]:
        """Returns the callback's state for checkpoints, which keep rank 0's.

        Use tensors, numbers, strings, lists and dicts.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the callback's state.

        It is called on every worker when training starts or returns to a saved state.
        """
