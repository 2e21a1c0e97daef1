"""One optimizer's part of a step, for both Trainer and Loop: weight the loss, sum the gradients, and update."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from hvdtrain.adaptive.fixed import FixedBatch
from hvdtrain.checkpoint import ParametersState, StateDict
from hvdtrain.cluster.gradients import Gradients
from hvdtrain.cluster.team import Votes
from hvdtrain.step import optimizers
from hvdtrain.step.parameters import Parameters
from hvdtrain.system.device import Hardware


class Update:
    """Runs the backward passes, the gradient allreduce and the step of one optimizer, with loss scaling for fp16.

    An adaptive batch watches the gradients of only the one optimizer that is `measured`, but scales all learning rates.
    """

    def __init__(
        self, parameters: Parameters, gradients: Gradients, batch: FixedBatch, hardware: Hardware, *, measured: bool
    ) -> None:
        self.parameters, self.optimizer, self.batch = parameters, parameters.optimizer, batch
        self._gradients, self._device = gradients, hardware.device
        self._measured = batch if measured else FixedBatch(batch.sizes)
        self._measured.watch(parameters.named)
        # torch's default initial scale suits the mean over one micro-batch, and ours is a small share of the step's.
        first_scale = 2.0 ** (15 + max(1, batch.start.global_batch // batch.start.batch_size).bit_length())
        self.scaler = torch.amp.GradScaler(self._device.type, first_scale, enabled=hardware.precision == "fp16")

    def backward(
        self, loss: Tensor, images: int, *, is_last: bool, run: Callable[[Tensor], None] = Tensor.backward
    ) -> None:
        """Runs backward on a micro-batch's mean loss, weighted by its share of the global batch.

        In the step's last pass, gradients are sent to the other workers as they become ready.
        """
        with self._measured.backward(images) as measure:
            if is_last:
                self._gradients.arm(measure)
            # Each image has the weight 1 / global batch, and Horovod sums. If Horovod averaged, the number of workers
            # would decide when fp16 overflows.
            run(self.scaler.scale(loss.float() * (images / self.batch.sizes.global_batch)))
        self._gradients.end_pass()

    def allreduce(self, votes: Votes) -> Votes:
        """Waits until the gradients are summed over the workers, and returns the summed votes, which travel
        with them.
        """
        with self.batch.waiting():
            return self._gradients.wait(votes)

    def finish_gradients(self, *, unscale: bool, factor: float = 1.0) -> None:
        """Multiplies the summed gradients by `factor`, and with `unscale` removes fp16's loss scale.

        The optimizer's step removes that scale itself, so only code that reads the gradients first needs `unscale`.
        """
        # A GradScaler that has scaled nothing, as on an idle worker, would refuse to step.
        scale = self.scaler.scale(torch.ones((), device=self._device)) if self.scaler.is_enabled() else 1.0
        self._measured.summed(scale / factor if factor != 1 else scale)
        if factor != 1 and self._has_gradients:
            torch._foreach_mul_([p.grad for p in self.parameters.named().values() if p.grad is not None], factor)
        if unscale and self._has_gradients:
            self.scaler.unscale_(self.optimizer)

    @property
    def _has_gradients(self) -> bool:
        """Whether any parameter has a gradient.

        None has if no image was readable, and a GradScaler refuses such a step.
        """
        return any(p.grad is not None for group in self.optimizer.param_groups for p in group["params"])

    def step(self, lr: contextlib.AbstractContextManager[float]) -> float:
        """Steps the optimizer inside the context `lr`, which sets the rate.

        Returns that rate times an adaptive batch's gain.
        """
        with lr as scheduled, self.batch.updating(self.optimizer) as gain:
            if self._has_gradients:
                self.scaler.step(self.optimizer)
                self.scaler.update()
        return scheduled * gain

    def restore(self, optimizer: StateDict, parameters: ParametersState | None, scaler: StateDict | None) -> None:
        self.parameters.load_state_dict(parameters)
        optimizers.load_state(self.optimizer, optimizer)
        if scaler:
            self.scaler.load_state_dict(scaler)

    def close(self) -> None:
        self._gradients.close()
        self.parameters.clear_gradients()
