"""The computation in one of Trainer's steps: forward and backward passes, the gradient allreduce, and the update."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hvdtrain.checkpoint import Checkpoint
from hvdtrain.cluster.team import Team, Votes
from hvdtrain.data.loading.steps import LoadedMicroBatch
from hvdtrain.data.split import Batch
from hvdtrain.errors import InputError, is_out_of_memory
from hvdtrain.models import buffers, lean_batchnorm, small_maps
from hvdtrain.models.modes import Modes, replacing_forwards
from hvdtrain.models.state_dicts import load_state
from hvdtrain.plan.steps import Step
from hvdtrain.step import grad_checkpointing
from hvdtrain.step.batchnorm import Statistics
from hvdtrain.step.compiling import Compiled
from hvdtrain.step.divisors import StepDivisors
from hvdtrain.step.ema import Ema
from hvdtrain.step.lr import LearningRate
from hvdtrain.step.means import Means
from hvdtrain.step.meter import Meter
from hvdtrain.step.sync_batchnorm import Synchronised
from hvdtrain.step.task import Task
from hvdtrain.step.update import Update
from hvdtrain.system.device import Hardware, map_tensors


class StepSettings(NamedTuple):
    clip_grad_norm: float | None
    ema_decay: float
    ema_every: int
    sync_bn: bool
    scheduler_interval: str
    fp16_allreduce: bool
    grad_checkpointing: bool


class TrainStep:
    """Runs the phases of Trainer's step, and owns their state: the optimizer, the EMA and the BatchNorm statistics."""

    def __init__(
        self,
        model: nn.Module,
        modes: Modes,
        task: Task,
        update: Update,
        lr: LearningRate,
        statistics: Statistics,
        hardware: Hardware,
        team: Team,
        settings: StepSettings,
        compiled: Compiled | None,
    ) -> None:
        self._model, self._task, self._hardware, self._team, self._settings = model, task, hardware, team, settings
        self._update, self.optimizer, self.lr = update, update.optimizer, lr
        self.modes = modes
        self._divisors = StepDivisors(team, can_rescale=not (update.scaler.is_enabled() or settings.fp16_allreduce))
        self._stateful = nn.ModuleList([model, *task.modules])
        # The buffers before the first step, which may have to be redone.
        self._before_step: buffers.Snapshot | None = None
        self._is_first_step = True
        self.before_update: list[Callable[[], None]] = []
        self.after_pass: list[Callable[[Batch, Batch, Tensor | None], None]] = []  # get it unmixed, mixed, and scored
        self.meter = Meter(team.cluster, hardware.device)
        self.statistics = statistics
        self.ema = Ema(update.parameters, statistics) if settings.ema_decay else None
        self._compiled = compiled
        self._forwards = self.statistics.counting({} if settings.sync_bn else lean_batchnorm.forwards(model))
        if hardware.device.type == "cpu" and hardware.channels_last:
            self._forwards |= small_maps.forwards(model)
        self._checkpointed = grad_checkpointing.forwards(model) if settings.grad_checkpointing else {}
        self.is_open, self._lacks_memory, self._needs_merge = True, False, False

    def measured(self, micro_batches: Iterable[LoadedMicroBatch]) -> Iterable[LoadedMicroBatch]:
        """Returns the step's micro-batches, after a forward pass over them if the loss's divisors must be known first.

        All workers call it together.
        """
        if not self._divisors.must_measure:
            return micro_batches
        mine: list[LoadedMicroBatch] = []
        with self._team.guard():
            mine += micro_batches
            for batch, seed, *_ in mine:
                if batch.size:
                    self._measure(map_tensors(torch.clone, batch), seed)
        self._divisors.end_measuring()
        return mine

    def _measure(self, batch: Batch, seed: int) -> None:
        self._hardware.seed(seed)
        mixed, is_usual = self._task.mix(batch), batch.size == self._update.batch.sizes.batch_size
        means = self._divisors.watch(mixed)
        before = buffers.Snapshot(self._stateful)
        with self._hardware.computing(training=True, is_usual=is_usual), self._synchronising():
            loss, _ = self._task.loss(self._model, mixed, training=True, means=means)
        self._divisors.note(means, loss, batch.size)
        before.restore()

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """Wraps a step's forward and backward passes, and holds back any error until the workers vote.

        Running out of memory is no error if the step can be redone with a smaller micro-batch.
        """
        self._update.batch.begin_step()
        self._update.parameters.clear_gradients()
        self.meter.begin_step()
        self._before_step = buffers.Snapshot(self._stateful) if self._is_first_step else None
        self._is_first_step = False
        self._lacks_memory, self._needs_merge = False, self.statistics.begin_step()
        with self._team.guard():
            try:
                yield
            except (RuntimeError, MemoryError) as error:
                if not (is_out_of_memory(error) and self._update.batch.can_back_off):
                    raise
                self._lacks_memory = True

    def backward(self, micro_batch: LoadedMicroBatch) -> None:
        """Runs the forward and backward pass for one micro-batch, which adds its gradient to the step's."""
        batch, seed, share, is_last = micro_batch
        if self._needs_merge:
            return
        self._hardware.seed(seed)
        self.meter.skipped += batch.skipped
        is_usual = batch.size == self._update.batch.sizes.batch_size
        compiled = self._compiled if is_usual else None
        with self.statistics.weighing(share, is_compiled=bool(compiled)):
            if not batch.size:
                if self._settings.sync_bn:
                    raise InputError("--sync-bn met a micro-batch with no readable image. Run `hvdtrain check-data`.")
                return
            mixed = self._task.mix(batch)
            means = self._divisors.watch(mixed)
            # The backward pass is inside too, because activation checkpointing repeats the forward pass there.
            faster = compiled.active() if compiled else replacing_forwards(self._forwards)
            with faster, replacing_forwards(self._checkpointed):
                with self._hardware.computing(training=True, is_usual=is_usual), self._synchronising():
                    loss, outputs = compiled.loss(mixed, means) if compiled else self._eager_loss(mixed, means)
                if self._task.watch.take_missed_loss():
                    self._needs_merge = True  # which redoes the step
                    return
                loss = self._divisors.weighed(loss, means, batch.size)
                self._update.backward(loss, batch.size, is_last=is_last)
        scores = self._task.scores(outputs)
        self.meter.add(batch, scores, loss.detach())
        for observe in self.after_pass:
            observe(batch, mixed, scores)

    def _eager_loss(self, batch: Batch, means: Means) -> tuple[Tensor, Any]:
        return self._task.loss(self._model, batch, training=True, means=means)

    def _synchronising(self) -> contextlib.AbstractContextManager[Any]:
        is_needed = self._settings.sync_bn and self._team.cluster.size > 1
        return Synchronised(self._team.cluster) if is_needed else contextlib.nullcontext()

    def allreduce(self, requests: Votes) -> Votes:
        """Waits for the gradients' sum, and returns the workers' summed votes, which say whether to redo the step."""
        own = {
            "out_of_memory": self._lacks_memory,
            "merge": self._needs_merge,
            "batchnorm": self.statistics.has_new_pattern,
        }
        with self.meter.waiting_for_workers:
            votes = self._update.allreduce(requests._replace(**own, divisors=self._divisors.may_be_uneven))
        if not self._divisors.settle(may_be_uneven=bool(votes.divisors) and not votes.repeats_step):
            votes = votes._replace(merge=True)
        if votes.repeats_step:
            self.statistics.abandon_step()
            if self._before_step:
                self._before_step.restore()
        else:
            self.meter.end_step(self._divisors.factor)
            self.statistics.end_step(is_exchanged=bool(votes.batchnorm))
        return votes

    def update(self, step: Step, lr: float, *, is_warming_up: bool) -> float:
        """Clips the gradients, and steps the optimizer, the scheduler and the EMA.

        It returns the learning rate that was used, which a scheduler or an adaptive batch may have changed.
        """
        with self._team.guard():
            for action in self.before_update:
                action()
            limit = self._settings.clip_grad_norm
            self._update.finish_gradients(unscale=bool(limit), factor=self._divisors.factor)
            if limit:  # every worker has the same sum, so this needs no communication
                torch.nn.utils.clip_grad_norm_(self._update.parameters.named().values(), limit)
            lr = self._update.step(self.lr.applied(lr))
            self.lr.after_step(is_due=step.ends_epoch or self._settings.scheduler_interval == "step")
            self.update_ema(step.after.step, is_warming_up=is_warming_up)
        return lr

    def update_ema(self, step: int, *, is_warming_up: bool) -> None:
        """Updates the moving average of the weights if it is due.

        During warmup it copies them, as torchvision's does.
        """
        every, batch = self._settings.ema_every, self._update.batch
        if self.ema and (step % every == 0 or step == 1):
            starting_steps = every * batch.sizes.global_batch / batch.start.global_batch
            self.ema.update(0 if is_warming_up or step == 1 else self._settings.ema_decay**starting_steps)

    def weights_to_validate(self) -> list[contextlib.AbstractContextManager[None]]:
        """Returns a context for each set of weights to validate: the model's own, and then the EMA if there is one."""
        return [contextlib.nullcontext(), *([self.ema.applied()] if self.ema else [])]

    def merge(self) -> None:
        """Makes the model's and the EMA's buffers the same on all workers. All must call it together."""
        self.statistics.merge()
        buffers.share(self._model, self._team.cluster)
        if self.ema:
            self.ema.merge()

    def snapshot(self, copy: Callable[[Any], Any]) -> Checkpoint:
        state = Checkpoint(
            state_dict=self._model.state_dict(),
            optimizer=self.optimizer.state_dict(),
            parameters=self._update.parameters.state_dict() | {"training": self.modes.state_dict()},
            scaler=self._update.scaler.state_dict(),
            scheduler=self.lr.state_dict(),
            unlogged=self.meter.carried,
            measures_divisors=self._divisors.must_measure,
        )
        state = copy(state)
        if self.ema:
            with self.ema.applied():
                state["state_dict_ema"] = copy(self._model.state_dict())
        return state

    def restore(self, saved: Checkpoint) -> None:
        self._divisors.must_measure = saved["measures_divisors"]
        if self.ema:
            with self.ema.applied():
                load_state(self._model, saved["state_dict_ema"])
        load_state(self._model, saved["state_dict"])
        self._update.restore(saved["optimizer"], saved["parameters"], saved["scaler"])
        self.lr.load_state_dict(saved["scheduler"])
        self.statistics.restart()
        self.meter.carried = saved["unlogged"]

    def close(self) -> None:
        self.is_open = False
        self.modes.release_backbone()
