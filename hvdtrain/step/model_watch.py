"""Decides whether `Means` must watch inside the model, which may compute a loss itself, as many of transformers' do.

Watching costs host time for each operator. So it rests as long as the whole loss comes from means outside the model.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from hvdtrain.models.modes import replacing_calls
from hvdtrain.step.means import Means


class ModelWatch:
    """Remembers from one training pass to the next whether the model may have a loss of its own."""

    def __init__(self) -> None:
        self._is_resting, self._may_rest = False, True
        self._has_missed_a_loss = False

    def keep_on(self) -> None:
        self._may_rest = False

    @contextlib.contextmanager
    def watching(self, model: nn.Module, means: Means) -> Iterator[None]:
        """Wraps code that calls the model in a training pass."""
        with means, replacing_calls({model: partial(self._call, model, means)} if self._may_rest else {}):
            yield

    def after_pass(self, means: Means, loss: Tensor) -> None:
        if self._may_rest and not means.explains(loss):
            self.keep_on()
        self._has_missed_a_loss |= self._is_resting and not self._may_rest and means.has_missed_a_loss(loss)
        self._is_resting = self._may_rest

    def take_missed_loss(self) -> bool:
        """Returns whether the model has computed a loss unwatched since the last call. That step must be redone."""
        has_missed, self._has_missed_a_loss = self._has_missed_a_loss, False
        return has_missed

    def _call(self, model: nn.Module, means: Means, /, *arguments: Any, **options: Any) -> Any:
        if self._is_resting:
            return means.call_unwatched(model._call_impl, *arguments, **options)
        before = len(means.found)
        outputs = model._call_impl(*arguments, **options)
        if len(means.found) > before:
            self.keep_on()
        return outputs
