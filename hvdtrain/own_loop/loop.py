"""Defines `Loop`, which adds sharded data, summed gradients and checkpoints to a training loop of the user's."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from hvdtrain.cluster.placement import HardwareSettings, claim
from hvdtrain.cluster.team import PendingVotes, Votes
from hvdtrain.config.resolve import resolve
from hvdtrain.config.schema import TrainConfig, part, without_effect
from hvdtrain.data.loading.prefetch import Prefetcher
from hvdtrain.data.own import checks, streams
from hvdtrain.data.split import Collate, Split
from hvdtrain.errors import InputError
from hvdtrain.own_loop.backward import Backward
from hvdtrain.own_loop.state import LoopState
from hvdtrain.own_loop.stepping import DistributedOptimizer, MicroBatches
from hvdtrain.plan import randomness
from hvdtrain.plan.steps import Step, validation_requests
from hvdtrain.run import consistency
from hvdtrain.run.folder import default_path
from hvdtrain.run.session import Session
from hvdtrain.run.startup import find_start, join, working
from hvdtrain.schedule import ScheduleSettings
from hvdtrain.step.lr import LearningRate
from hvdtrain.system.notices import Notices
from hvdtrain.system.terminal import say


class Loop:
    """Runs the user's own training loop on many workers, with checkpoints and resuming.

    Use it in a `with` block, on all workers alike. Hand in every optimizer and other state before calling `epochs`.
    """

    def __init__(
        self, config: TrainConfig, train_data: Any, *, collate: Collate | None = None, comm: Any = None
    ) -> None:
        self._config, self._dataset, self._collate = config, train_data, collate
        self._team = join(config, comm)
        self.rank, self.world_size = self._team.cluster.rank, self._team.cluster.size
        self._cleanup = contextlib.ExitStack()
        self._pending: PendingVotes | None = None
        self._has_begun = self._is_sharding = self._knows_autocast = False

    def __enter__(self) -> Self:
        if self._team.cluster.elastic:
            reason = "A Loop cannot go back a few steps, as an elastic job must."
            self._team.fail_together(f"{reason} Use Trainer, or torchrun's restarts.")
        with contextlib.ExitStack() as on_error:
            on_error.enter_context(self._cleanup)
            self._session, self._state = self._open()
            self._hardware = self._session.prefetcher.hardware
            self._micro_batches = MicroBatches(self._hardware)
            self.output, self.device = self._session.output, self._hardware.device
            self._hardware.seed(randomness.derive("weights", self._session.config.seed))
            on_error.pop_all()
        return self

    def _open(self) -> tuple[Session, LoopState]:
        team, cluster, notices = self._team, self._team.cluster, Notices()
        if self._config.lr == "auto":
            team.fail_together("lr='auto' cannot take trial steps of your own loop. Give a rate, or use Trainer.")
        worker = self._cleanup.enter_context(working(self._config, team))
        default_output = partial(default_path, "loop", cluster.group, self._config)
        start = find_start(self._config, worker, default_output, notices, self._cleanup)
        config = team.each(lambda: resolve(start.config, {}, cluster.size, own_lr=True))
        hardware = claim(part(config, HardwareSettings), team, notices)
        # Unless it is asked for, channels_last stays off: it breaks a loop that calls view() on a convolution's output.
        hardware.channels_last = bool(config.channels_last)
        for flag in without_effect(config, "loop"):
            notices.add(f"{flag} has no effect in a loop of your own.")
        split = self._split(self._dataset, "train_data", start.config)
        session = team.each(
            lambda: Session(
                worker,
                start,
                config,
                train_split=split,
                prefetcher=Prefetcher(hardware),
                notices=notices,
                cleanup=self._cleanup,
            )
        )
        fingerprints = consistency.agreed_data(lambda: {"training": split.fingerprint()}, team)
        sampled_targets = checks.require_same_samples([split], team, exact=config.exact)
        return session, LoopState(session, fingerprints["training"], sampled_targets)

    def _split(self, dataset: Any, name: str, config: TrainConfig) -> Split:
        split = self._team.each(lambda: streams.of_user(dataset, name, self._collate, config.seed))
        streams.examine([split], part(config, streams.StreamSettings), self._team)
        return split

    def __exit__(self, *error: Any) -> None:
        session = self._session
        if error[0] or not session.is_running:
            self._cleanup.__exit__(*error)
            return
        with self._cleanup:
            self._finish_vote()
            if session.checkpointer.saved_step != self.step:  # the user has left epochs() early
                self._state.finish_epoch()
                session.checkpointer.commit(self._state, save=True)

    @property
    def step(self) -> int:
        """The number of the step that is being taken, counted from 1. Between steps, it is that of the last one."""
        return self._session.stepper.progress.step if hasattr(self, "_session") else 0

    def optimizer(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, *, schedule: bool = False
    ) -> DistributedOptimizer:
        """Moves the model to the device, and wraps its optimizer so that gradients are summed over the workers.

        Both start as rank 0's, or as the checkpoint's, when `epochs` begins. With `schedule`, the learning rate
        follows the config's warmup and decay.
        """
        self._require_early("optimizer")
        session, state = self._session, self._state
        trained = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if not {p for p in trained if p.requires_grad} <= set(model.to(self.device).parameters()):
            raise InputError("The optimizer must train parameters of this model. For several, pass an nn.ModuleList.")
        if self._hardware.channels_last:
            self._hardware.lay_out_model(model)
        update = session.distribute(model, optimizer, whole_model=False)
        state.add_optimizer(model, update)
        lr = None
        if schedule:
            lr = LearningRate(optimizer, part(session.config, ScheduleSettings))
            lr.fit_to(session.stepper.plan)
        return DistributedOptimizer(update, Backward(update, state.updates), lr, self._micro_batches)

    def keep(self, **parts: Any) -> None:
        """Saves and restores further objects with the run, such as a scheduler. Each needs the state dict methods."""
        self._require_early("keep")
        for name, kept in parts.items():
            if not (hasattr(kept, "state_dict") and hasattr(kept, "load_state_dict")):
                raise InputError(f"keep({name}=...) needs an object with state_dict and load_state_dict.")
        self._state.keep(parts)

    def _require_early(self, method: str) -> None:
        if self._has_begun:
            raise InputError(f"{method}() comes too late: epochs() has begun, and restored the state. Call it earlier.")

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Returns the context for a forward pass in the config's precision, or inside `shard` in validation's."""
        self._knows_autocast = True
        return self._hardware.autocast(training=not self._is_sharding)

    def epochs(self) -> Iterator[int]:
        """Restores the run and yields the number of each epoch that remains, from 0. A checkpoint follows each."""
        self._require_early("epochs")
        self._has_begun = True
        session, state, stepper = self._session, self._state, self._session.stepper
        self._begin()
        self._steps = stepper.steps(contextlib.nullcontext())
        while not state.has_ended:
            epoch = state.finished_epochs
            yield epoch
            self._finish_vote()
            if stepper.progress.epoch == epoch and not stepper.is_over:  # the user has left the epoch early
                stepper.skip_to_epoch(epoch + 1, self.step)
                self._steps = stepper.steps(contextlib.nullcontext())
            state.finish_epoch()
            if self._team.vote(session.pending_requests()).result().stop and not state.has_ended:
                session.save_and_stop(state)
            session.checkpointer.commit(state, save=True)

    def _begin(self) -> None:
        session, state = self._session, self._state
        state.merge()
        restored = session.checkpointer.restore(state, session.notices)
        if session.exactness:
            self._micro_batches._buffers = session.exactness.buffers(nn.ModuleList(state.modules))
        session.begin(state, restored, has_bar=False)

    def steps(self) -> Iterator[MicroBatches]:
        """Yields the remaining steps of the present epoch. Between them it saves checkpoints and obeys stop signals."""
        session, stepper = self._session, self._session.stepper
        if not session.is_running:
            raise InputError("steps() belongs inside `for epoch in loop.epochs():`.")
        is_first = True
        while stepper.progress.epoch == self._state.finished_epochs and not stepper.is_over:
            self._finish_vote()
            stepper.loader.follow_changes(thorough=is_first)
            is_first = False
            stepper.batch.begin_step()
            step, loading = next(self._steps)
            mine = list(loading)
            stepper.advance(step)
            self._state.count_samples(sum(micro_batch.batch.size for micro_batch in mine))
            seed = randomness.derive("step", session.config.seed, self.step)
            self._micro_batches._begin(mine, stepper.plan.batch_size, stepper.plan.epochs_done(step.before), seed)
            self._hardware.seed(seed)
            self._pending = self._team.vote(session.pending_requests())
            yield self._micro_batches
            self._micro_batches._settle()
            self._end_step(step, self._finish_vote())

    def _end_step(self, step: Step, votes: Votes) -> None:
        session, batch = self._session, self._session.stepper.batch
        session.recorder.report(lambda reporter: reporter.stepped(self.step))
        if session.config.precision in ("bf16", "fp16") and not self._knows_autocast:
            self._knows_autocast = True
            session.notices.add("--precision sets the type only inside `with loop.autocast():`, which was not used.")
        sizes = batch.end_step(step)
        if (sizes != batch.sizes or self.step % session.config.log_every == 0) and (values := batch.values()):
            self.log(global_batch=batch.sizes.global_batch, world_size=self.world_size, **values)
        if sizes != batch.sizes:
            session.resize(sizes)
        if votes.stop:
            session.save_and_stop(self._state)
        if session.checkpointer.is_save_due(step.after.step, votes):
            session.checkpointer.commit(self._state, save=True)

    def _finish_vote(self) -> Votes:
        """Waits for the vote that began with the last step, if it is still open, as it is after the user's `break`."""
        pending, self._pending = self._pending, None
        return pending.result() if pending else Votes()

    def shard(self, dataset: Any) -> Iterator[Any]:
        """Yields this worker's batches of a data set, with no padding. `gather` puts the results back in order."""
        self._state.merge()
        cluster, config = self._team.cluster, self._session.config
        split = self._split(dataset, "The data set to shard", config)
        size = config.val_batch_size or config.batch_size
        with contextlib.closing(Prefetcher(self._hardware)) as prefetcher, contextlib.ExitStack() as undo:
            undo.callback(setattr, self, "_is_sharding", False)
            self._is_sharding = True
            prefetcher.start([split], must=False)
            if isinstance(split, streams.Stream):
                batches = prefetcher.shard(split, size, cluster)
            else:
                requests = validation_requests(len(split), size, 0, 1)
                begin, end = (len(requests) * rank // cluster.size for rank in (cluster.rank, cluster.rank + 1))
                batches = prefetcher.batches(split, requests[begin:end])
            for batch in batches:
                prefetcher.hardware.choose_kernels(training=False, is_usual=batch.size == size)
                yield batch.inputs.whole

    def log(self, **values: Any) -> None:
        """Writes rank 0's values to the screen, metrics.jsonl and the dashboards, under the present step."""
        session = self._session
        if session.is_running and self._team.is_leader:
            numbers = {name: float(value) for name, value in values.items()}
            say("  ".join([f"step {self.step:,}", *(f"{name} {value:.5g}" for name, value in numbers.items())]))
            numbers["epochs_done"] = session.stepper.plan.epochs_done(session.stepper.progress)
            session.recorder.report(lambda reporter: reporter.logged(self.step, numbers))
