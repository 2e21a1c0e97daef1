"""`Loop`: a run's session and data, around a loop that is the user's."""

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
from hvdtrain.plan.steps import Progress, Step, validation_requests
from hvdtrain.run import consistency, summary
from hvdtrain.run.folder import default_path
from hvdtrain.run.session import Session
from hvdtrain.run.startup import join, launching
from hvdtrain.schedule import ScheduleSettings
from hvdtrain.step.lr import LearningRate
from hvdtrain.system.terminal import say


class Loop:
    """Use it in a `with` block, on all workers alike. Hand in every optimizer and other state before `epochs`."""

    def __init__(
        self, config: TrainConfig, train_data: Any, *, collate: Collate | None = None, comm: Any = None
    ) -> None:
        self._config, self._dataset, self._collate = config, train_data, collate
        self._team = join(config, comm)
        self.rank, self.world_size = self._team.cluster.rank, self._team.cluster.size
        self._pending: PendingVotes | None = None
        self._has_begun = self._is_sharding = self._knows_autocast = False

    def __enter__(self) -> Self:
        team, cluster = self._team, self._team.cluster
        if cluster.elastic:
            reason = "A Loop cannot go back a few steps, as an elastic job must."
            team.fail_together(f"{reason} Use Trainer, or torchrun's restarts.")
        with contextlib.ExitStack() as cleanup:
            default_output = partial(default_path, "loop", cluster.group, self._config)
            launch = cleanup.enter_context(launching(self._config, team, default_output))
            session = self._session = Session(launch, cleanup)
            config = team.each(lambda: resolve(session.config, {}, cluster.size, own_lr=True))
            hardware = claim(part(config, HardwareSettings), team)
            # Unasked, it would break a loop that calls view() on a convolution's output.
            hardware.channels_last = bool(config.channels_last)
            session.notices += [
                f"{flag} has no effect in a loop of your own." for flag in without_effect(config, "loop")
            ]
            session.notices += hardware.notices
            self.output, self.device, self._micro_batches = session.path, hardware.device, MicroBatches(hardware)
            split = self._split(self._dataset, "train_data")
            team.each(lambda: session.load(config, split, Prefetcher(hardware)))
            data = consistency.agreed_data(lambda: {"training": split.fingerprint()}, team)
            sampled = checks.require_same_samples([split], team, exact=config.exact)
            self._state = LoopState(team, data["training"], sampled)
            hardware.seed(randomness.derive("weights", config.seed))
            session.cleanup = cleanup.pop_all()
        return self

    def _split(self, dataset: Any, name: str) -> Split:
        split = self._team.each(lambda: streams.of_user(dataset, name, self._collate, self._session.config.seed))
        streams.examine([split], part(self._session.config, streams.StreamSettings), self._team)
        return split

    def __exit__(self, *error: Any) -> None:
        session = self._session
        if error[0] or not session.is_running:
            session.cleanup.__exit__(*error)
            return
        with session.cleanup:
            self._count()
            if session.saved_step != self.step:  # the user has left epochs() early
                self._state.finished_epochs = session.progress.epoch
                session.commit(save=True)

    @property
    def step(self) -> int:
        """The number of the present step, from 1; between steps, of the last."""
        return self._session.progress.step if hasattr(self, "_session") else 0

    def optimizer(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, *, schedule: bool = False
    ) -> DistributedOptimizer:
        """Moves the model to the device. Both start as rank 0's, or as the checkpoint's, when `epochs` begins."""
        self._require_early("optimizer")
        session, state = self._session, self._state
        trained = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if not {p for p in trained if p.requires_grad} <= set(model.to(self.device).parameters()):
            raise InputError("The optimizer must train parameters of this model. For several, pass an nn.ModuleList.")
        if session.hardware.channels_last:
            session.hardware.lay_out_model(model)
        state.modules += [] if model in state.modules else [model]
        state.updates.append(update := session.distribute(model, optimizer, whole_model=False))
        lr = LearningRate(optimizer, part(session.config, ScheduleSettings)) if schedule else None
        if lr:
            lr.fit_to(session.plan)
        return DistributedOptimizer(update, Backward(update, state.updates), lr, self._micro_batches)

    def keep(self, **parts: Any) -> None:
        """Further objects with `state_dict` and `load_state_dict`, such as a scheduler or an Accumulator."""
        self._require_early("keep")
        for name, kept in parts.items():
            if not (hasattr(kept, "state_dict") and hasattr(kept, "load_state_dict")):
                raise InputError(f"keep({name}=...) needs an object with state_dict and load_state_dict.")
        self._state.kept |= parts

    def _require_early(self, method: str) -> None:
        if self._has_begun:
            raise InputError(f"{method}() comes too late: epochs() has begun, and restored the state. Call it earlier.")

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Around a forward pass: the config's precision, which inside `shard` is that of validation."""
        self._knows_autocast = True
        return self._session.hardware.autocast(training=not self._is_sharding)

    def epochs(self) -> Iterator[int]:
        """The epochs that remain, from 0. A checkpoint follows each."""
        self._require_early("epochs")
        session, state, cluster, self._has_begun = self._session, self._state, self._team.cluster, True
        state.merge()
        session.broadcast(state)
        if session.exactness:
            self._micro_batches._buffers = session.exactness.buffers(nn.ModuleList(state.modules))
        batch = summary.batch(session.plan, cluster.size, session.config.adaptive_batch)
        splits, is_over = [session.step_loader.split], self._is_over()
        workers = partial(summary.workers, cluster, session.prefetcher)  # once the loaders have started
        session.begin(splits, lambda: [workers(), batch], is_over=is_over, has_bar=False, runs_user_code=True)
        self._steps = session.step_loader.steps(session.progress, contextlib.nullcontext())
        while not self._is_over():
            yield (epoch := state.finished_epochs)
            self._count()
            if session.progress.epoch == epoch and not session.plan.is_over(session.progress):  # the user left it early
                session.progress, session.step_loader.positions = Progress(epoch + 1, 0, self.step), []
                self._steps = session.step_loader.steps(session.progress, contextlib.nullcontext())
            state.finished_epochs = session.progress.epoch
            if self._team.vote(session.pending_requests()).result().stop and not self._is_over():
                session.save_and_stop()
            session.commit(save=True)

    def _is_over(self) -> bool:
        progress = self._session.progress
        return self._session.plan.is_over(progress) and self._state.finished_epochs == progress.epoch

    def steps(self) -> Iterator[MicroBatches]:
        """The steps that remain of the present epoch. Checkpoints and stop signals are dealt with between them."""
        if not (session := self._session).is_running:
            raise InputError("steps() belongs inside `for epoch in loop.epochs():`.")
        is_first = True
        while session.progress.epoch == self._state.finished_epochs and not session.plan.is_over(session.progress):
            self._count()
            session.step_loader.follow_changes(thorough=is_first)
            is_first = False
            session.batch.begin_step()
            step, loading = next(self._steps)
            mine, session.progress = list(loading), step.after
            self._state.samples += sum(micro_batch.batch.size for micro_batch in mine)
            seed = randomness.derive("step", session.config.seed, self.step)
            self._micro_batches._begin(mine, session.plan.batch_size, session.plan.epochs_done(step.before), seed)
            session.hardware.seed(seed)
            self._pending = self._team.vote(session.pending_requests())
            yield self._micro_batches
            self._micro_batches._settle()
            self._end_step(step, self._count())

    def _end_step(self, step: Step, votes: Votes) -> None:
        session, batch = self._session, self._session.batch
        session.report(lambda reporter: reporter.stepped(self.step))
        if session.config.precision in ("bf16", "fp16") and not self._knows_autocast:
            self._knows_autocast = True
            session.notice("--precision sets the type only inside `with loop.autocast():`, which was not used.")
        sizes = batch.end_step(step)
        if (sizes != batch.sizes or self.step % session.config.log_every == 0) and (values := batch.values()):
            self.log(global_batch=batch.sizes.global_batch, world_size=self.world_size, **values)
        if sizes != batch.sizes:
            session.resize(sizes)
        if votes.stop:
            session.save_and_stop()
        if session.is_save_due(step, votes):
            session.commit(save=True)

    def _count(self) -> Votes:
        """Of the vote that travels beside a step. A `break` leaves one under way."""
        pending, self._pending = self._pending, None
        return pending.result() if pending else Votes()

    def shard(self, dataset: Any) -> Iterator[Any]:
        """This worker's batches of a data set, with no padding. `gather` puts results back in the data set's order."""
        self._state.merge()
        split, cluster, config = self._split(dataset, "The data set to shard"), self._team.cluster, self._session.config
        size = config.val_batch_size or config.batch_size
        with contextlib.closing(Prefetcher(self._session.hardware)) as prefetcher, contextlib.ExitStack() as undo:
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
        """Rank 0's values go to the screen, metrics.jsonl and the dashboards, at the present step."""
        if (session := self._session).is_running and self._team.is_leader:
            numbers = {name: float(value) for name, value in values.items()}
            say("  ".join([f"step {self.step:,}", *(f"{name} {value:.5g}" for name, value in numbers.items())]))
            numbers["epochs_done"] = session.plan.epochs_done(session.progress)
            session.report(lambda reporter: reporter.logged(self.step, numbers))
