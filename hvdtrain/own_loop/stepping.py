"""A step as the user's loop sees it, and the optimizer that sums its gradients."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hvdtrain import randomness
from hvdtrain.adaptive.fixed import FixedBatch
from hvdtrain.cluster.gradients import Gradients
from hvdtrain.cluster.placement import Hardware
from hvdtrain.cluster.team import Votes
from hvdtrain.data.loading.steps import Card
from hvdtrain.errors import InputError
from hvdtrain.own_loop.backward import Backward
from hvdtrain.step.lr import Rates
from hvdtrain.step.parameters import Parameters


class Turn:
    """This worker's micro-batches of the present step: several, one or none. It can be gone through again."""

    def __init__(self, hardware: Hardware, batch: FixedBatch) -> None:
        self._hardware, self._batch = hardware, batch
        self._deal((), 0.0, 0)

    def _deal(self, cards: Sequence[Card], epochs_done: float, seed: int) -> None:
        self._cards, self._epochs_done, self._seed, self._passes = cards, epochs_done, seed, 0
        self._card: Card | None = None

    def __len__(self) -> int:
        return len(self._cards)

    def __iter__(self) -> Iterator[Any]:
        self._passes += 1
        for card in self._cards:
            self._card = card
            self._hardware.seed(randomness.derive("pass", card.micro_batch.seed, self._passes))
            self._hardware.choose_kernels(training=True, is_usual=card.batch.size == self._batch.layout.batch_size)
            yield card.batch.inputs.whole
        self._card = None
        # What the loop draws between passes is the same on all workers, however many micro-batches each had.
        self._hardware.seed(randomness.derive("between", self._seed, self._passes))


class DistributedOptimizer:
    """`backward` for each micro-batch, then `step`. `Loop.optimizer` makes one."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        parameters: Parameters,
        of_all_optimizers: Sequence[Parameters],
        gradients: Gradients,
        rates: Rates | None,
        turn: Turn,
    ) -> None:
        self.optimizer = optimizer
        self._gradients, self._rates, self._turn = gradients, rates, turn
        self._parameters = parameters
        self._backward = Backward(parameters, of_all_optimizers)
        self._has_run = self._is_armed = self._is_summed = False
        self._measured = turn._batch if parameters is of_all_optimizers[0] else FixedBatch(turn._batch.layout)
        self._measured.watch(parameters.named)
        optimizer.zero_grad()

    def backward(self, loss: Tensor) -> None:
        """Takes the micro-batch's mean loss, and adds its gradient to this optimizer's parameters alone."""
        card = self._turn._card
        if card is None:
            raise InputError("backward() belongs inside `for batch in step:`, which says how much the loss weighs.")
        if self._is_armed or self._is_summed:
            raise InputError(
                "This step's gradients are already being summed. Add up a micro-batch's losses and call backward() "
                "once, and call step() after each `for batch in step:`."
            )
        self._has_run, self._is_armed = True, card.is_last
        with self._measured.backward(card.batch.size) as measure:
            if card.is_last:
                self._gradients.arm(measure)
            self._backward(loss.float() * (card.batch.size / self._turn._batch.layout.global_batch))

    def synchronize(self) -> None:
        """Waits until the gradients are the global batch's. Call it before you clip or read them."""
        if self._turn._card is not None:
            raise InputError("step() belongs after `for batch in step:`, where a worker with no batch reaches it too.")
        if not (self._has_run or self._is_summed) and any(
            p.grad is not None for p in self._parameters.named().values()
        ):
            raise InputError("Call optimizer.backward(loss), not loss.backward(), so that each sample weighs the same.")
        if not self._is_summed:
            with self._turn._batch.waiting():
                self._gradients.wait(Votes())
            self._measured.summed()
            self._is_summed = True

    def step(self) -> None:
        """Updates the parameters, and clears their gradients."""
        self.synchronize()
        scheduled = self._rates.at(self._turn._epochs_done) if self._rates else contextlib.nullcontext()
        with scheduled, self._turn._batch.updating(self.optimizer):
            self.optimizer.step()
        self._parameters.clear_gradients()
        self._has_run = self._is_armed = self._is_summed = False
