"""Decides whether `Means` must watch inside the model, which may compute a loss itself, as many of transformers' do.

Watching costs host time for each operator, so training stops it if the first pass has shown no such loss.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from hvdtrain.models.modes import replacing_forwards
from hvdtrain.step.means import Means


class ModelWatch:
    """Remembers from one training pass to the next whether the model may have a loss of its own."""

    def __init__(self) -> None:
        self._is_on = True
        self._may_stop = True

    def keep_on(self) -> None:
        self._is_on, self._may_stop = True, False

    @contextlib.contextmanager
    def around_model(self, means: Means) -> Iterator[None]:
        """Wraps a call of the model that comes before the user's `loss`."""
        with means if self._is_on else contextlib.nullcontext():
            yield
        if means.found:
            self.keep_on()
        self._is_on = not self._may_stop

    @contextlib.contextmanager
    def around_step(self, model: nn.Module, means: Means) -> Iterator[None]:
        """Wraps the user's `step`, which calls the model itself."""
        forwards = {model: partial(self._forward, model, means)} if self._may_stop else {}
        with means, replacing_forwards(forwards):
            yield

    def after_step(self, means: Means, loss: Any) -> None:
        """Watches the model for good once the loss has a term that was not seen, since that may be the model's."""
        if self._may_stop and not (isinstance(loss, Tensor) and means.explains(loss)):
            self.keep_on()
        self._is_on = not self._may_stop

    def _forward(self, model: nn.Module, means: Means, /, *arguments: Any, **options: Any) -> Any:
        forward = partial(type(model).forward, model)
        if not self._is_on:
            return means.call_unwatched(forward, *arguments, **options)
        before = len(means.found)
        outputs = forward(*arguments, **options)
        if len(means.found) > before:
            self.keep_on()
        return outputs
