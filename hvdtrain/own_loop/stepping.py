"""Defines a step as the user's loop sees it, and the optimizer that sums its gradients over the workers."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from hvdtrain.cluster.team import Votes
from hvdtrain.data.loading.steps import LoadedMicroBatch
from hvdtrain.errors import InputError
from hvdtrain.exact.buffers import ExactBuffers
from hvdtrain.own_loop.backward import Backward
from hvdtrain.plan import randomness
from hvdtrain.step.lr import LearningRate
from hvdtrain.step.update import Update
from hvdtrain.system.device import Hardware


class MicroBatches:
    """This worker's micro-batches of one step: several, one or none. They can be iterated over more than once."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._buffers: ExactBuffers | None = None
        self._begin((), 0, 0.0, 0)

    def _begin(self, mine: Sequence[LoadedMicroBatch], usual_size: int, epochs_done: float, seed: int) -> None:
        self._mine, self._usual_size = mine, usual_size
        self._epochs_done, self._seed = epochs_done, seed
        self._passes = 0
        self._present: LoadedMicroBatch | None = None

    def __len__(self) -> int:
        return len(self._mine)

    def __iter__(self) -> Iterator[Any]:
        self._passes += 1
        for micro_batch in self._mine:
            self._present = micro_batch
            self._hardware.seed(randomness.derive("pass", micro_batch.seed, self._passes))
            self._hardware.choose_kernels(training=True, is_usual=micro_batch.batch.size == self._usual_size)
            with self._buffers.weighing(micro_batch.share) if self._buffers else contextlib.nullcontext():
                yield micro_batch.batch.inputs.whole
        self._present = None
        # What the loop draws between passes is the same on all workers, however many micro-batches each had.
        self._hardware.seed(randomness.derive("between", self._seed, self._passes))

    def _settle(self) -> None:
        """Brings the buffers of an exact run up to date. All workers call it together."""
        if self._buffers:
            self._buffers.end_step()


class DistributedOptimizer:
    """An optimizer whose gradients are summed over the workers. Call `backward` for each micro-batch, then `step`."""

    def __init__(self, update: Update, backward: Backward, lr: LearningRate | None, step: MicroBatches) -> None:
        self.optimizer = update.optimizer
        self._update, self._backward, self._lr, self._step = update, backward, lr, step
        self._has_run = self._is_armed = self._is_summed = False
        self.optimizer.zero_grad()

    def backward(self, loss: Tensor) -> None:
        """Takes the micro-batch's mean loss, and adds its gradient to this optimizer's parameters alone."""
        if (micro_batch := self._step._present) is None:
            raise InputError("backward() belongs inside `for batch in step:`, which says how much the loss weighs.")
        if self._is_armed or self._is_summed:
            raise InputError(
                "This step's gradients are already being summed. Add up a micro-batch's losses and call backward() "
                "once, and call step() after each `for batch in step:`."
            )
        self._has_run, self._is_armed = True, micro_batch.is_last
        self._update.backward(loss, micro_batch.batch.size, is_last=micro_batch.is_last, run=self._backward)

    def synchronize(self) -> None:
        """Waits until the gradients are summed over all workers and unscaled. Call it before you clip or read them."""
        self._sum(unscale=True)

    def _sum(self, *, unscale: bool) -> None:
        if self._step._present is not None:
            raise InputError("step() belongs after `for batch in step:`, where a worker with no batch reaches it too.")
        if self._is_summed:
            return
        if not self._has_run and any(p.grad is not None for p in self._update.parameters.named().values()):
            raise InputError("Call optimizer.backward(loss), not loss.backward(), so that each sample weighs the same.")
        self._update.allreduce(Votes())
        self._step._settle()
        self._update.finish_gradients(unscale=unscale)
        self._is_summed = True

    def step(self) -> None:
        """Updates the parameters, unless fp16 has overflowed, and clears their gradients."""
        self._sum(unscale=False)
        lr = self._lr
        self._update.step(lr.applied(lr.schedule.lr(self._step._epochs_done)) if lr else contextlib.nullcontext(0.0))
        self._update.parameters.clear_gradients()
        self._has_run = self._is_armed = self._is_summed = False
