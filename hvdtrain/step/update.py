"""One optimizer's part of a step, for Trainer and Loop alike: weigh the loss, sum the gradients, and update."""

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
    """Only one optimizer's gradients are `measured` for an adaptive batch, but its gain is for all."""

    def __init__(
        self, parameters: Parameters, gradients: Gradients, batch: FixedBatch, hardware: Hardware, *, measured: bool
    ) -> None:
        self.parameters, self.optimizer, self.batch = parameters, parameters.optimizer, batch
        self._gradients, self._device = gradients, hardware.device
        self._measured = batch if measured else FixedBatch(batch.sizes)
        self._measured.watch(parameters.named)
        # torch's usual first scale suits the mean over one micro-batch, of which a step has many.
        first_scale = 2.0 ** (15 + max(1, batch.start.global_batch // batch.start.batch_size).bit_length())
        self.scaler = torch.amp.GradScaler(self._device.type, first_scale, enabled=hardware.precision == "fp16")

    def backward(
        self, loss: Tensor, images: int, *, is_last: bool, run: Callable[[Tensor], None] = Tensor.backward
    ) -> None:
        """Takes a micro-batch's mean loss. In the step's last pass, gradients leave as they land."""
        with self._measured.backward(images) as measure:
            if is_last:
                self._gradients.arm(measure)
            # Every image weighs 1 / global batch, and Horovod sums. Weighing by the workers for it to average would
            # let their number decide when fp16 overflows.
            run(self.scaler.scale(loss.float() * (images / self.batch.sizes.global_batch)))
        self._gradients.end_pass()

    def allreduce(self, votes: Votes) -> Votes:
        """Waits for the sum. This worker's votes travel with its gradients, and their count is returned."""
        with self.batch.waiting():
            return self._gradients.wait(votes)

    def finish_gradients(self, *, unscale: bool, factor: float = 1.0) -> None:
        """Multiplies the summed gradients by `factor`.

        A fused optimizer undoes the loss's scale for itself, so only what reads them needs `unscale`.
        """
        # A scaler that has scaled nothing, as on an idle worker, could not step.
        scale = self.scaler.scale(torch.ones((), device=self._device)) if self.scaler.is_enabled() else 1.0
        self._measured.summed(scale / factor if factor != 1 else scale)
        if factor != 1 and self._has_gradients:
            torch._foreach_mul_([p.grad for p in self.parameters.named().values() if p.grad is not None], factor)
        if unscale and self._has_gradients:
            self.scaler.unscale_(self.optimizer)

    @property
    def _has_gradients(self) -> bool:
        """There are none when no image was readable, and a scaler refuses such a step."""
        return any(p.grad is not None for group in self.optimizer.param_groups for p in group["params"])

    def step(self, lr: contextlib.AbstractContextManager[float]) -> float:
        """Inside `lr`, which sets the learning rate. Returns that rate, with an adaptive batch's gain."""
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
