"""`Loop`: a run's folder, progress, data and workers, around a loop that is the user's."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
from torch import nn

from hvdtrain import checkpoint, randomness
from hvdtrain.adaptive.control import batch_control
from hvdtrain.cluster.ending import Failure, reported_once
from hvdtrain.cluster.gradients import summed_gradients
from hvdtrain.cluster.placement import claim
from hvdtrain.cluster.reduction import Reduction
from hvdtrain.cluster.start import connect
from hvdtrain.cluster.stopping import StopRequests
from hvdtrain.cluster.team import Ballot, Team, Votes
from hvdtrain.config import resolve as settings
from hvdtrain.config.schema import TrainConfig, flag, is_default
from hvdtrain.data import streams
from hvdtrain.data.loading.prefetch import Supply
from hvdtrain.data.loading.steps import Feed, feed
from hvdtrain.data.split import Collate, Split
from hvdtrain.errors import InputError, Stopped
from hvdtrain.own_loop.state import State
from hvdtrain.own_loop.stepping import DistributedOptimizer, Turn
from hvdtrain.plan import Progress, Step, validation_orders
from hvdtrain.reporting.dashboards import dashboards
from hvdtrain.reporting.events import Reporter, Started
from hvdtrain.reporting.records import Records
from hvdtrain.run import consistency as snapshots
from hvdtrain.run import session as lifecycle
from hvdtrain.run import summary as describe
from hvdtrain.run.folder import default_path, next_default_path
from hvdtrain.step.lr import Rates
from hvdtrain.step.parameters import Parameters
from hvdtrain.system.terminal import note, say

# Settings that someone may well expect a Loop to follow.
_TRAINERS_ALONE = ("recipe", "weights", "clip_grad_norm", "ema_decay", "patience", "precision", "compile", "sync_bn")


class Loop:
    """Use it in a `with` block, on all workers alike. Hand in every optimizer and other state before `epochs`."""

    def __init__(
        self, config: TrainConfig, train_data: Any, *, collate: Collate | None = None, comm: Any = None
    ) -> None:
        self._config, self._dataset, self._collate = config, train_data, collate
        self._team = Team(connect(deterministic=config.deterministic, device=config.device, comm=comm))
        self.rank, self.world_size = self._team.cluster.rank, self._team.cluster.size
        self._state, self._progress = State(self._team), Progress()
        self._finished_epochs = 0  # whose whole body has run, the user's validation included
        self._reporters: list[Reporter] = []
        self._ballot: Ballot | None = None
        self._has_begun = self._is_running = False

    def __enter__(self) -> Self:
        team, cluster = self._team, self._team.cluster
        if cluster.elastic:
            team.fail_together(
                InputError(
                    "A Loop cannot go back a few steps, as an elastic job must. Use Trainer, or torchrun's restarts."
                )
            )
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(reported_once())
            cleanup.enter_context(randomness.preserved())
            self._stop = cleanup.enter_context(StopRequests())
            found = lifecycle.find_run(
                self._config, team, cleanup, lambda: str(default_path("loop", cluster.group, resumable=True))
            )
            self._folder, self._saved, self._notices = found.folder, found.saved, found.notices
            self._settings = team.each(lambda: settings.resolve(found.config, {}, cluster.size, own_rates=True))
            self._notices += [
                f"{flag(name)} has no effect in a loop of your own."
                for name in _TRAINERS_ALONE
                if not is_default(found.config, name)
            ]
            self.output = Path(found.output)
            self._hardware = claim(self._settings, team)
            self._notices += self._hardware.notices
            self.device = self._hardware.device
            self._supply = cleanup.enter_context(contextlib.closing(Supply(self._hardware)))
            split = self._split(self._dataset, "train_data")
            self._feed: Feed = team.each(lambda: feed(split, self._settings, self._supply, team))
            self._data = team.gather(team.each(split.fingerprint))
            team.each(lambda: snapshots.require_same_data([{"training": theirs} for theirs in self._data]))
            self._batch = team.each(lambda: batch_control(self._settings, team, self.device, len(split)))
            self._turn = Turn(self._hardware, self._batch)
            self._hardware.seed(randomness.derive("weights", self._settings.seed))
            self._cleanup = cleanup.pop_all()
        return self

    def _split(self, dataset: Any, name: str) -> Split:
        split = self._team.each(lambda: streams.of_user(dataset, name, self._collate, self._settings.seed))
        streams.examine([split], self._settings.streams, self._team)
        return split

    def __exit__(self, _kind: object, error: BaseException | None, _trace: TracebackType | None) -> None:
        with self._cleanup:
            if self._is_running and error is None:
                self._count()
                if self._saved_step != self.step:  # the user has left epochs() early
                    self._finished_epochs = self._progress.epoch
                    self._save(stop=False)
                self._finish_saving()
                self._set_status("finished", 0)
                for line in self._batch.forecast(self._feed.plan, self._progress) if self._folder else ():
                    say(line)
            elif self._is_running and error and not isinstance(error, Stopped):
                failure = Failure.of(error)
                self._set_status("failed", failure.exit_code, failure.message)
            for reporter in self._reporters:
                reporter.ended([])
        if error is None and not self._config.output:
            next_default_path()

    @property
    def step(self) -> int:
        """The number of the present step, from 1; between steps, of the last."""
        return self._progress.step

    def optimizer(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, *, schedule: bool = False
    ) -> DistributedOptimizer:
        """Moves the model to the device. Both start as rank 0's, or as the checkpoint's, when `epochs` begins."""
        self._require_early("optimizer")
        config, number = self._settings, len(self._state.optimizers)
        parameters = Parameters(model.to(self.device), optimizer, whole_model=False)
        if not set(model.parameters()) >= set(parameters.named().values()):
            raise InputError("The optimizer must train parameters of this model. For several, pass an nn.ModuleList.")
        gradients = summed_gradients(parameters.named, self._team, Reduction.of(config), f"gradients{number or ''}")
        self._cleanup.callback(gradients.close)
        self._state.models += [] if model in self._state.models else [model]
        self._state.optimizers.append(optimizer)
        self._state.parameters.append(parameters)
        rates = Rates(optimizer, config) if schedule else None
        return DistributedOptimizer(optimizer, parameters, self._state.parameters, gradients, rates, self._turn)

    def keep(self, **parts: Any) -> None:
        """Further objects with `state_dict` and `load_state_dict`, such as a scheduler or an Accumulator."""
        self._require_early("keep")
        for name, part in parts.items():
            self._state.keep(name, part)

    def _require_early(self, method: str) -> None:
        if self._has_begun:
            raise InputError(f"{method}() comes too late: epochs() has begun, and restored the state. Call it earlier.")

    def epochs(self) -> Iterator[int]:
        """The epochs that remain, from 0. A checkpoint follows each."""
        self._require_early("epochs")
        self._begin()
        while self._is_running and not self._is_over():
            yield (epoch := self._finished_epochs)
            self._count()
            if self._progress.epoch == epoch and not self._feed.plan.is_over(self._progress):  # the user left it early
                self._progress, self._feed.positions = Progress(epoch + 1, 0, self.step), []
                self._steps = self._feed.steps(self._progress, contextlib.nullcontext())
            self._finished_epochs = self._progress.epoch
            self._save(
                stop=bool(self._team.vote(Votes(stop=self._stop.is_requested)).result().stop) and not self._is_over()
            )

    def _is_over(self) -> bool:
        return self._feed.plan.is_over(self._progress) and self._finished_epochs == self._progress.epoch

    def steps(self) -> Iterator[Turn]:
        """The steps that remain of the present epoch. Checkpoints and stop signals are dealt with between them."""
        if not self._is_running:
            raise InputError("steps() belongs inside `for epoch in loop.epochs():`.")
        plan, config = self._feed.plan, self._settings
        while self._progress.epoch == self._finished_epochs and not plan.is_over(self._progress):
            self._count()
            self._batch.begin_step()
            step, hand = next(self._steps)
            cards, self._progress = list(hand), step.after
            self._state.samples += sum(card.batch.size for card in cards)
            self._turn._deal(
                cards, plan.epochs_done(step.before), seed := randomness.derive("step", config.seed, self.step)
            )
            self._hardware.seed(seed)
            is_late = self.rank == 0 and 0 < 60 * config.checkpoint_minutes <= time.monotonic() - self._saved_at
            self._ballot = self._team.vote(Votes(stop=self._stop.is_requested, save=is_late))
            yield self._turn
            votes = self._count()
            self._adapt(step)
            if votes.stop or votes.save or (config.checkpoint_every and self.step % config.checkpoint_every == 0):
                self._save(stop=bool(votes.stop))

    def _adapt(self, step: Step) -> None:
        layout = self._batch.end_step(step)
        has_changed = layout != self._batch.layout
        if (has_changed or self.step % self._settings.log_every == 0) and (values := self._batch.values()):
            self.log(global_batch=self._batch.layout.global_batch, world_size=self.world_size, **values)
        if has_changed:
            notice = self._batch.adopt(layout)
            self._feed.resize(*layout)
            if self._folder:
                note(notice)

    def _count(self) -> Votes:
        """Of the vote that travels beside a step. A `break` leaves one under way."""
        ballot, self._ballot = self._ballot, None
        return ballot.result() if ballot else Votes()

    def shard(self, dataset: Any) -> Iterator[Any]:
        """This worker's batches of a data set, with no padding. `gather` puts results back in the data set's order."""
        self._state.merge()
        split, cluster = self._split(dataset, "The data set to shard"), self._team.cluster
        size = self._settings.val_batch_size or self._settings.batch_size
        with contextlib.closing(Supply(self._hardware)) as supply:
            supply.start([split], must=False)
            if isinstance(split, streams.Stream):
                batches = supply.shard(split, size, cluster)
            else:
                orders = validation_orders(len(split), size, 0, 1)
                begin, end = (len(orders) * rank // cluster.size for rank in (cluster.rank, cluster.rank + 1))
                batches = supply.batches(split, orders[begin:end])
            for batch in batches:
                self._hardware.choose_kernels(training=False, is_usual=batch.size == size)
                yield batch.inputs.whole

    def log(self, **values: Any) -> None:
        """Rank 0's values go to the screen, metrics.jsonl and the dashboards, at the present step."""
        if self._reporters:
            numbers = {name: float(value) for name, value in values.items()}
            say("  ".join([f"step {self.step:,}", *(f"{name} {value:.5g}" for name, value in numbers.items())]))
            numbers["epochs_done"] = self._feed.plan.epochs_done(self._progress)
            self._report(lambda reporter: reporter.logged(self.step, numbers))

    def _report(self, tell: Callable[[Reporter], None]) -> None:
        assert self._folder
        with self._folder.disk_errors():
            for reporter in self._reporters:
                tell(reporter)

    def _fingerprints(self) -> dict[str, str | None]:
        return {"training data": self._data[0], "parts": self._state.outline()}

    def _snapshot(self) -> checkpoint.Checkpoint:
        return {
            "format_version": checkpoint.FORMAT_VERSION,
            **self._progress._asdict(),
            "finished_epochs": self._finished_epochs,
            "stream_positions": self._feed.positions,
            "settings": self._settings.model_dump(),
            "fingerprints": self._fingerprints(),
            "adaptive": self._batch.state_dict(),
            **self._state.snapshot(),
        }

    def _begin(self) -> None:
        team, config, self._has_begun = self._team, self._settings, True
        start = self._saved or team.cluster.broadcast(self._snapshot())
        team.each(lambda: snapshots.require_same_run(start["fingerprints"], self._fingerprints(), self.output))
        team.each(lambda: self._state.restore(start))
        self._batch.load_state_dict(start.get("adaptive"))
        self._feed.resize(*self._batch.layout)
        progress, self._saved = Progress(start["epoch"], start["consumed"], start["step"]), None
        self._progress = self._feed.resume(progress, start["stream_positions"], self._notices.append)
        self._finished_epochs = start["finished_epochs"]
        if self._is_over():
            team.lead(lambda: say(f"{self.output} has finished, so there is nothing to do."))
            return
        with team.guard():
            self._notices += self._supply.start([self._feed.split], must=bool(config.loader_workers))
            if self._folder:
                self._announce()
        team.check()
        self._steps = self._feed.steps(self._progress, contextlib.nullcontext())
        self._is_running, self._saved_at, self._saved_step = True, time.monotonic(), self.step

    def _announce(self) -> None:
        assert self._folder
        plan, cluster = self._feed.plan, self._team.cluster
        self._folder.begin(self._settings)
        header = [
            describe.workers(cluster, self._hardware, self._supply),
            describe.batch(plan, cluster.size, self._settings.adaptive_batch),
        ]
        say("\n".join([*header, describe.run(plan, self._progress, self.output)]))
        for notice in (*self._folder.notices, *self._notices):
            note(notice)
        self._reporters = [Records(self.output), *dashboards(self._settings, self.output)]
        event = Started(header, self.step, 0, 0, plan.last_step(self._progress), plan.epochs, cluster.size)
        self._report(lambda reporter: reporter.started(event))
        self._set_status("running", None)

    def _save(self, *, stop: bool) -> None:
        self._batch.settle()
        snapshot = self._snapshot()
        self._state.require_sound(snapshot, self.step)
        self._team.each(lambda: self._folder.save(snapshot, is_best=False) if self._folder else None)
        self._saved_at, self._saved_step = time.monotonic(), self.step
        if stop:
            self._finish_saving()
            self._set_status("stopped", Stopped.exit_code)
            self._team.lead(lambda: say("\n".join(describe.stopped(self.step, self.output))))
            raise Stopped

    def _finish_saving(self) -> None:
        self._team.each(lambda: self._folder.finish_saving() if self._folder else None)

    def _set_status(self, state: str, exit_code: int | None, message: str = "") -> None:
        if self._folder:
            self._folder.set_status(state, exit_code, self._progress, message)
