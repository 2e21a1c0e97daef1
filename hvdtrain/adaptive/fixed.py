"""Defines the hooks through which training informs its batch size controller, and implements a fixed batch size."""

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
    """A batch size that never changes. Its hooks do nothing, and `AdaptiveBatch` overrides them."""

    def __init__(self, sizes: BatchSizes) -> None:
        self.start = self.sizes = sizes

    def watch(self, parameters: NamedParameters) -> None:
        """Tells the batch size controller which parameters' gradients to measure."""

    def begin_step(self) -> None: ...

    def backward(self, samples: int) -> AbstractContextManager[BeforeSending | None]:
        """Returns a context to wrap a backward pass in.

        It may yield a function to call on gradients before they are sent.
        """
        return _NOTHING

    def waiting(self) -> AbstractContextManager[None]:
        """Returns a context that times the wait for the other workers' gradients."""
        return _NOTHING

    def summed(self, loss_scale: Tensor | float = 1.0) -> None:
        """Measures the gradient once it is summed over the workers. Call it before unscaling or clipping."""

    def updating(self, optimizer: torch.optim.Optimizer) -> AbstractContextManager[float]:
        """Returns a context for the optimizer's step, which multiplies the learning rates by a gain and yields that
        gain.
        """
        return contextlib.nullcontext(1.0)

    def end_step(self, step: Step) -> BatchSizes:
        """Returns the batch sizes for the next step. All workers call it together, and get the same answer."""
        return self.sizes

    def adopt(self, sizes: BatchSizes) -> str:
        """Switches to new batch sizes, and returns a notice that tells the user so."""
        self.sizes = sizes
        return f"{self._describe()}."

    def _describe(self) -> str:
        return f"The batch is now {self.sizes.global_batch:,} a step, in micro-batches of {self.sizes.batch_size}"

    @property
    def can_back_off(self) -> bool:
        return False

    def back_off(self) -> BatchSizes:
        """Returns the batch sizes with which to redo a step that ran out of memory."""
        return self.sizes

    def settle(self) -> None:
        """Exchanges the pending measurements, so that the controller's state is current.

        All workers call it together.
        """

    def values(self) -> dict[str, float]:
        """Returns the batch size controller's current estimates, by name, for the training log."""
        return {}

    def forecast(self, plan: Plan, progress: Progress) -> list[str]:
        return []

    def state_dict(self) -> dict[str, Any] | None:
        return None

    def load_state_dict(self, state: dict[str, Any] | None) -> None: ...
