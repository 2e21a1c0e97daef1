"""The user's own code inside the training loop."""

from typing import Any, Protocol

import torch

from hvdtrain.results import ValidationResult


class TrainerView(Protocol):
    """What a callback sees of the `Trainer`."""

    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    step: int
    epoch: int
    rank: int
    world_size: int


class Callback:
    """Override what you need. Every worker calls every hook; test `trainer.rank` for work to do once."""

    def on_step(self, trainer: TrainerView) -> None:
        """After each update, and before any checkpoint of it."""

    def on_validation(self, trainer: TrainerView, result: ValidationResult) -> None:
        """After each validation during `fit`, and before its checkpoint."""

    def state_dict(self) -> dict[str, Any]:
        """Rank 0's goes into each checkpoint. It may hold tensors, numbers, strings, lists and dicts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """On every worker, whenever training starts or goes back to a saved state."""
