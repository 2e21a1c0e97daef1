"""The arithmetic of one step: backward passes, the gradients' sum, and the update."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hvdtrain.adaptive.control import batch_control
from hvdtrain.cluster.gradients import summed_gradients
from hvdtrain.cluster.reduction import Reduction
from hvdtrain.cluster.team import Team, Votes
from hvdtrain.data.loading.steps import Card
from hvdtrain.errors import InputError, is_out_of_memory
from hvdtrain.models import lean_batchnorm, small_maps
from hvdtrain.models.compiling import Compiled
from hvdtrain.models.modes import replacing_forwards
from hvdtrain.models.weights import load_state
from hvdtrain.plan import Step
from hvdtrain.run import consistency as snapshots
from hvdtrain.run.assembly import Job
from hvdtrain.step import optimizers
from hvdtrain.step.batchnorm import RunningStatistics
from hvdtrain.step.ema import Average
from hvdtrain.step.lr import Rates
from hvdtrain.step.overrides import OptimizerFactory, SchedulerFactory
from hvdtrain.step.parameters import Parameters
from hvdtrain.step.sync_batchnorm import Synchronised


class Learner:
    def __init__(
        self, job: Job, team: Team, factory: OptimizerFactory | None, scheduler: SchedulerFactory | None
    ) -> None:
        cluster = team.cluster
        self._model, self._hardware, self._task = job.model, job.hardware, job.task
        if not self._model.training:
            self._model.train()
        if not any(parameter.requires_grad for parameter in self._model.parameters()):
            raise InputError("The model has no parameter that requires a gradient, so there is nothing to train.")
        self.optimizer = factory(list(self._model.parameters())) if factory else optimizers.build(job.model, job.config)
        self._take_on_unfrozen = (
            None if factory else optimizers.Unfreezing(job.model, self.optimizer, job.config, can_grow=not scheduler)
        )
        self._parameters = Parameters(self._model, self.optimizer, whole_model=True)
        self.rates = Rates(self.optimizer, job.config, scheduler)
        self.description = f"{type(self.optimizer).__name__} with rates {self.rates.own}" if factory else None
        assert job.data.train
        self.batch = batch_control(job.config, team, job.hardware.device, len(job.data.train))
        self.batch.watch(self._parameters.named)
        # torch's usual first scale suits the mean over one micro-batch, of which a step has many.
        first_scale = 2.0 ** (15 + max(1, self.batch.start.global_batch // job.config.batch_size).bit_length())
        self._scaler = torch.amp.GradScaler(
            job.hardware.device.type, init_scale=first_scale, enabled=job.hardware.precision == "fp16"
        )
        self.statistics = RunningStatistics(self._model, cluster)
        self._config, self._cluster = job.config, cluster
        self.average = (
            Average(self._model, self._parameters, self.statistics, cluster) if job.config.ema_decay else None
        )
        self._compiled = Compiled(self._model) if job.config.compile else None
        self._forwards = {} if job.config.sync_bn else lean_batchnorm.forwards(self._model)
        if job.hardware.device.type == "cpu" and job.hardware.channels_last:
            self._forwards |= small_maps.forwards(self._model)
        self._gradients = summed_gradients(self._parameters.named, team, Reduction.of(job.config), "gradients")
        self._loss_scale: Tensor | float = 1.0
        self.is_open, self.lacks_memory, self.needs_merge = True, False, False

    def begin_step(self) -> None:
        self.batch.begin_step()
        self._parameters.clear_gradients()
        self.lacks_memory, self.needs_merge = False, self.statistics.begin_step()
        if self._scaler.is_enabled():  # a scaler that has scaled nothing, as on an idle worker, cannot step
            self._loss_scale = self._scaler.scale(torch.ones((), device=self._hardware.device))

    @contextlib.contextmanager
    def within_memory(self) -> Iterator[None]:
        """Around a step's passes. Where a smaller batch can be tried, running out only sets `lacks_memory`."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not (is_out_of_memory(error) and self.batch.can_back_off):
                raise
            self.lacks_memory = True

    def backward(self, card: Card, step: Step) -> tuple[Any, Tensor | None]:
        """Adds one micro-batch's gradient. Returns the model's output and the mean loss."""
        micro_batch, batch, is_last = card
        if self.needs_merge:
            return None, None
        self._hardware.seed(micro_batch.seed)
        with self.statistics.weighing(len(micro_batch.positions) / step.images, is_compiled=bool(self._compiled)):
            if not batch.size:
                if self._config.sync_bn:
                    raise InputError("--sync-bn met a micro-batch with no readable image. Run `hvdtrain check-data`.")
                return None, None
            mixed, is_usual = self._task.mix(batch), batch.size == self.batch.layout.batch_size
            # The backward pass is inside too, since checkpointed layers compute again there, and must do so alike.
            with self._compiled.active() if self._compiled and is_usual else replacing_forwards(self._forwards):
                with self._hardware.computing(training=True, is_usual=is_usual), self._synchronising():
                    loss, outputs = self._task.loss(self._model, mixed, training=True)
                with self.batch.backward(batch.size) as measure:
                    if is_last:
                        self._gradients.arm(measure)
                    # Every image weighs 1 / global batch, and Horovod sums. Weighing by the workers for it to average
                    # would let their number decide when fp16 overflows.
                    self._scaler.scale(loss.float() * (batch.size / self.batch.layout.global_batch)).backward()
        return outputs, loss.detach()

    def _synchronising(self) -> contextlib.AbstractContextManager[Any]:
        is_needed = self._config.sync_bn and self._cluster.size > 1
        return Synchronised(self._cluster) if is_needed else contextlib.nullcontext()

    def sum_gradients(self, votes: Votes) -> Votes:
        """This worker's votes travel with the gradients. Returns their count."""
        with self.batch.waiting():
            return self._gradients.wait(votes._replace(out_of_memory=self.lacks_memory, merge=self.needs_merge))

    def update(self, step: Step, epochs_done: float) -> float:
        """Returns the learning rate."""
        self.batch.summed(self._loss_scale)
        if self._take_on_unfrozen:
            self._take_on_unfrozen()
        with self.rates.at(epochs_done) as rate, self.batch.updating(self.optimizer) as gain:
            self._step_optimizer()
        self.rates.after_step(ends_epoch=step.ends_epoch)
        self.update_average(step.after.step, is_warming_up=epochs_done < self.rates.schedule.warmup)
        return rate * gain

    def _step_optimizer(self) -> None:
        if all(parameter.grad is None for group in self.optimizer.param_groups for parameter in group["params"]):
            self.optimizer.step()  # as when no image was readable. A scaler refuses a step without gradients.
            return
        if self._config.clip_grad_norm:  # every worker has the same sum, so this needs no communication
            self._scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self._parameters.named().values(), self._config.clip_grad_norm)
        self._scaler.step(self.optimizer)
        self._scaler.update()

    def update_average(self, step: int, *, is_warming_up: bool) -> None:
        """During the warmup it just follows the weights, as torchvision's does."""
        every = self._config.ema_every
        if self.average and (step % every == 0 or step == 1):
            starting_steps = every * self.batch.layout.global_batch / self.batch.start.global_batch
            self.average.update(0 if is_warming_up or step == 1 else self._config.ema_decay**starting_steps)

    def merge(self) -> None:
        """Makes the buffers and estimates the same on all workers. All must call it together."""
        self.statistics.merge()
        self.batch.settle()
        if self.average:
            self.average.merge()

    def snapshot(self) -> dict[str, Any]:
        state = snapshots.copied(
            {
                "state_dict": self._model.state_dict(),
                "optimizer": self.optimizer.state_dict(),
                "parameters": self._parameters.state_dict(),
                "scaler": self._scaler.state_dict(),
                "scheduler": self.rates.state_dict(),
                "adaptive": self.batch.state_dict(),
            }
        )
        if self.average:
            with self.average.applied():
                state["state_dict_ema"] = snapshots.copied(self._model.state_dict())
        return state

    def restore(self, state: dict[str, Any]) -> None:
        if self.average:
            with self.average.applied():
                load_state(self._model, state["state_dict_ema"])
        load_state(self._model, state["state_dict"])
        self._parameters.load_state_dict(state.get("parameters"))
        optimizers.load_state(self.optimizer, state["optimizer"])
        self.rates.load_state_dict(state.get("scheduler"))
        self.batch.load_state_dict(state.get("adaptive"))
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
        self.statistics.restart()

    def close(self) -> None:
        self.is_open = False
        self._gradients.close()
        self.statistics.release()
        self._parameters.clear_gradients()
