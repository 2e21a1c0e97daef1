"""What the loops tell a run's batch size, implemented for one that never changes."""

import contextlib
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from hvdtrain.adaptive.timing import BatchSizes
from hvdtrain.cluster.gradients import BeforeSending, NamedParameters
from hvdtrain.plan.steps import Plan, Progress, Step

_NOTHING = contextlib.nullcontext()


class FixedBatch:
    def __init__(self, sizes: BatchSizes) -> None:
        self.start = self.sizes = sizes

    def watch(self, parameters: NamedParameters) -> None:
        """Names the parameters whose gradients count."""

    def begin_step(self) -> None: ...

    def backward(self, samples: int) -> AbstractContextManager[BeforeSending | None]:
        """Around a backward pass. What it yields must see any gradients that are sent during the pass."""
        return _NOTHING

    def waiting(self) -> AbstractContextManager[None]:
        """Around the wait for the other workers' gradients."""
        return _NOTHING

    def summed(self, loss_scale: Tensor | float = 1.0) -> None:
        """Before the summed gradients are unscaled or clipped."""

    def updating(self, optimizer: torch.optim.Optimizer) -> AbstractContextManager[float]:
        """Around an update. It multiplies the optimizer's learning rates, and yields by what."""
        return contextlib.nullcontext(1.0)

    def end_step(self, step: Step) -> BatchSizes:
        """The sizes that the next step should have. All workers call it together, and get the same."""
        return self.sizes

    def adopt(self, sizes: BatchSizes) -> str:
        """Returns a notice."""
        self.sizes = sizes
        return f"The batch is now {sizes.global_batch:,} a step, in micro-batches of {sizes.batch_size}."

    @property
    def can_back_off(self) -> bool:
        return False

    def back_off(self) -> BatchSizes:
        """After a step that ran out of memory."""
        return self.sizes

    def settle(self) -> None:
        """Brings the state up to date. All workers call it together."""

    def values(self) -> dict[str, float]:
        """For the log."""
        return {}

    def forecast(self, plan: Plan, progress: Progress) -> list[str]:
        return []

    def state_dict(self) -> dict[str, Any] | None:
        return None

    def load_state_dict(self, state: dict[str, Any] | None) -> None: ...
