"""What Trainer and Loop both stand on: the run's folder, resuming, votes, stop signals, checkpoints and records.

A first start, a resume and an elastic regrouping are all one path: `Session()`, `load`, `broadcast`, `begin`.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor, nn

from hvdtrain import checkpoint, recipes
from hvdtrain.adaptive.control import BatchSettings, batch_control
from hvdtrain.adaptive.timing import BatchSizes
from hvdtrain.checkpoint import Checkpoint, StateDict, copied
from hvdtrain.cluster import ending, launcher
from hvdtrain.cluster.base import Regroup
from hvdtrain.cluster.gradients import summed_gradients
from hvdtrain.cluster.reduction import Reduction
from hvdtrain.cluster.team import Votes
from hvdtrain.config.resolve import require_adaptable, resumed
from hvdtrain.config.schema import TrainConfig, flag, given, part
from hvdtrain.data.loading.prefetch import Prefetcher
from hvdtrain.data.loading.steps import step_loader
from hvdtrain.data.own.streams import Stream
from hvdtrain.data.split import Split
from hvdtrain.errors import InputError, Left, Stopped
from hvdtrain.exact.exactness import ArithmeticSettings, Exactness
from hvdtrain.models import factory
from hvdtrain.models.weights import Origin
from hvdtrain.plan.sampling import Balanced
from hvdtrain.plan.shard_shuffle import Lanes
from hvdtrain.plan.steps import Plan, Progress, Step
from hvdtrain.reporting.events import Reporter, Started
from hvdtrain.reporting.reporters import reporters
from hvdtrain.run import consistency, start_weights, startup, summary
from hvdtrain.step.parameters import Parameters
from hvdtrain.step.update import Update
from hvdtrain.system import heartbeat, limits
from hvdtrain.system.terminal import say

# An elastic job commits as often as it can for a fiftieth of its time, within these seconds.
_COMMIT_COST, _COMMIT_SECONDS = 50, (2.0, 60.0)
_NO_TIME_TO_SAVE = (
    "Open MPI 5 leaves no time to save after a SIGTERM to mpirun. To stop with a checkpoint, send it SIGUSR1."
)


class State(Protocol):
    """What is trained. Only `merge` communicates."""

    modules: list[nn.Module]

    def fingerprints(self) -> dict[str, str | None]:
        """What must be the same for a resume, by name."""

    def merge(self) -> None:
        """Makes the state the same on all workers, buffers included."""

    def snapshot(self, copy: Callable[[Any], Any]) -> Checkpoint:
        """With all that is large passed through `copy`."""

    def prepare(self, saved: Checkpoint) -> None:
        """Gets ready for `restore`. The checkpoint's tensors may not have arrived yet."""

    def restore(self, saved: Checkpoint) -> None: ...

    def models(self, snapshot: Checkpoint) -> list[tuple[nn.Module, StateDict]]: ...

    def outcome(self, seconds: float | None) -> list[str]:
        """The closing summary. With None, the run had ended before this launch."""


class Session:
    """Every worker has one and calls its methods together. Only rank 0's has a folder and reporters."""

    def __init__(self, launch: startup.Launch, cleanup: contextlib.ExitStack) -> None:
        """Takes the run's folder, and gives all workers what there is to resume from."""
        team, self.stop, self.cleanup, self._last_commit = launch.team, launch.stop, cleanup, launch.last_commit
        launch.watchdog.meet(team.cluster)
        committed = launch.last_commit.newest(team)
        self.team, (self.path, self._folder) = team, launch.take_folder(cleanup, committed)
        self._start = saved = committed or self._outline(lambda: self._folder.latest() if self._folder else None)
        config, self.notices = launch.config, list[str]()
        if saved:
            asked = launch.config.replace(weights=None)  # the run keeps the record of its own start
            config, self.notices = team.each(lambda: resumed(asked, saved["settings"], self.path))
            if not committed:
                team.lead(lambda: start_weights.require_same(launch.config.weights, saved, self.path))
            self._weights_digest = saved.get("weights_digest")
        else:
            self._weights_digest = team.lead(lambda: start_weights.digest(config.weights))
        self.origin = Origin.of_run(saved) if saved and "classes" in saved else None
        for name in ("arch", "teacher") if self.origin else ():
            if name not in given(launch.config):
                team.each(partial(factory.refuse_unasked, getattr(config, name), f"The run in {self.path}", flag(name)))
        self.config = config.replace(output=self.path)
        self.is_resumed, self._is_regrouped, self.is_running = bool(saved), bool(committed), False
        self.progress, self.saved_step = Progress(), 0
        self._reporters: list[Reporter] = []
        self._updates = 0
        self._owns_status = self.is_resumed
        stalls = launch.telling_stalls(self.path, self._folder, lambda: self.progress, lambda: self._owns_status)
        cleanup.enter_context(stalls)

    @property
    def files(self) -> Path:
        """Where rank 0 has the run's files. With --output at an address, they are uploaded from there."""
        assert self._folder
        return self._folder.path

    def _outline(self, make: Callable[[], Checkpoint | None]) -> Checkpoint | None:
        """Rank 0's checkpoint. The others get its tensors' shapes, and the tensors when they have a place for them."""
        return self.team.cluster.outline(self.team.each(lambda: make() if self.team.is_leader else None))

    def load(self, config: TrainConfig, split: Split, prefetcher: Prefetcher) -> None:
        """Takes the resolved settings, and plans the steps. No communication."""
        assert config.global_batch_size
        if isinstance(split, Stream) and (config.sync_bn or config.repeats > 1):
            raise InputError("sync_bn and repeats need a data set with numbered samples, not a stream. Leave them out.")
        if isinstance(split, Stream) and not len(split) and config.global_batch_size > limits.STREAM_BATCH:
            raise InputError(
                f"The limit for a step of a stream is {limits.STREAM_BATCH:,} samples. Lower the batch size."
            )
        require_adaptable(config)
        if config.exact and not (self.config.global_batch_size or recipes.load(config.recipe).get("global_batch_size")):
            self.notices.append(
                f"To repeat this run on another number of workers, give --global-batch-size {config.global_batch_size}."
            )
        self.config, self.prefetcher, self.hardware = config, prefetcher, prefetcher.hardware
        self.batch = batch_control(part(config, BatchSettings), self.team, self.hardware.device, len(split))
        sizes = len(split), config.batch_size, config.global_batch_size, config.epochs
        plan = Plan(*sizes, config.seed, config.drop_last, config.max_steps, config.repeats, self._lanes(split))
        if config.sampling == "balanced":
            plan = dataclasses.replace(plan, sampler=Balanced(split.strata()))
        self.step_loader = step_loader(split, plan, prefetcher, self.team)
        self.exactness = Exactness(part(config, ArithmeticSettings), self.hardware, self.team) if config.exact else None

    def _lanes(self, split: Split) -> Lanes | None:
        config = self.config
        if config.shuffle != "shards" or (shards := split.shard_sizes()) is None:
            return None
        width = (self._start or {}).get("lane_width") or config.batch_size
        return Lanes(tuple(shards.tolist()), width, config.global_batch_size or width, config.repeats)

    @property
    def plan(self) -> Plan:
        return self.step_loader.plan

    def distribute(self, model: nn.Module, optimizer: torch.optim.Optimizer, *, whole_model: bool) -> Update:
        """Has the optimizer's gradients summed over the workers, until the session ends."""
        parameters, name = Parameters(model, optimizer, whole_model=whole_model), f"gradients{self._updates or ''}"
        if self.exactness:
            gradients = self.exactness.gradients(parameters.named, name)
        else:
            gradients = summed_gradients(parameters.named, self.team, part(self.config, Reduction), name)
        update = Update(parameters, gradients, self.batch, self.hardware, measured=not self._updates)
        self._updates += 1
        self.cleanup.callback(update.close)
        return update

    def broadcast(self, state: State) -> None:
        """Gives every worker the checkpoint's parameters, buffers and optimizer state, or else rank 0's.

        Horovod's broadcast_optimizer_state would take a real step on a fresh optimizer, and weight decay would move
        the weights.
        """
        self._state = state
        if self.exactness:
            self.exactness.require_like_workers()
        start = self._start = self._start or self._outline(self._snapshot)
        assert start
        self.team.each(partial(state.prepare, start))
        if not self._is_regrouped:
            start = self._start = self.team.cluster.fill(self.team.each(partial(self._destinations, start)))
        # An optimizer takes over the tensors that it is given, and an elastic job may have to go back to these.
        is_kept = self.team.cluster.elastic
        self.team.each(lambda: self._restore(start | {"optimizer": copied(start["optimizer"])} if is_kept else start))

    def _destinations(self, outline: Checkpoint) -> Checkpoint:
        """The model receives its weights in place, so that no worker holds them twice."""
        consistency.require_same_run(outline["fingerprints"], self._state.fingerprints(), self.path)
        if self.team.is_leader or self.team.cluster.elastic:
            return outline
        for module, saved in self._state.models(outline):
            for name, live in module.state_dict().items():
                is_alike = isinstance(live, Tensor) and isinstance(saved.get(name), Tensor) and saved[name].is_meta
                if is_alike and (live.shape, live.dtype) == (saved[name].shape, saved[name].dtype):
                    saved[name] = live
        return outline

    def _restore(self, saved: Checkpoint) -> None:
        consistency.require_same_run(saved["fingerprints"], self._state.fingerprints(), self.path)
        if self.exactness and (exact := saved.get("exact")):
            self.notices += self.exactness.load_state_dict(exact, saved["step"])
        self._state.restore(saved)
        self.batch.load_state_dict(saved.get("adaptive"))
        self.step_loader.resize(*self.batch.sizes)
        progress = Progress(saved["epoch"], saved["consumed"], saved["step"])
        self.progress = self.step_loader.resume(progress, saved.get("stream_positions", []), self.notices.append)

    def begin(
        self,
        splits: Sequence[Split | None],
        header: Callable[[], list[str]],
        *,
        is_over: bool,
        has_bar: bool,
        runs_user_code: bool,
    ) -> None:
        """Starts the loaders and the records, unless the run has nothing left to do."""
        start, self._start = self._start, None
        assert start
        if is_over and not self._is_regrouped:
            self._say_finished()
            return
        with self.team.guard():
            self.cleanup.callback(self.prefetcher.close)
            self.notices += self.prefetcher.start(
                splits, must=bool(self.config.loader_workers), may_change=runs_user_code
            )
            if self._folder:
                self._folder.begin(self.config, start.get("unknown_preprocessing", ()))
        self.team.check()
        self._owns_status = True
        if self.team.cluster.elastic:
            startup.require_shared_folder(self.path, self.team)
        self.cleanup.enter_context(self._ending())
        if self._folder:
            self._announce(header(), start, [*self._folder.notices, *self.notices], has_bar)
        self.is_running, self.saved_step, self._saved_at = True, self.progress.step, time.monotonic()
        self._commit_at = self._saved_at + _COMMIT_SECONDS[0]
        self._keep(start | {"settings": self.config.model_dump()}, save=self._is_regrouped)
        self.team.check()

    def _say_finished(self) -> None:
        if self._folder:
            is_whole = self.progress.epoch >= self.plan.epochs or not self.plan.is_over(self.progress)
            reason = "has finished" if is_whole else f"has reached --max-steps {self.plan.max_steps}"
            say("\n".join([f"{self.path} {reason}, so there is nothing to do.", *self._state.outcome(None)]))
            if self._folder.status().get("state") != "finished":  # killed just after its last checkpoint
                self._set_status("finished", 0)

    def _announce(self, header: list[str], start: Checkpoint, notices: list[str], has_bar: bool) -> None:
        plan, progress = self.plan, self.progress
        self._reporters = reporters(self.config.model_dump(), self.files, has_bar=has_bar)
        self._set_status("running", None)
        header = [*header, summary.run(plan, progress, self.path)]
        scored = start.get("validated_step", 0), start.get("tested_step", 0)
        event = Started(header, progress.step, *scored, plan.last_step(progress), plan.epochs, self.team.cluster.size)
        self.report(lambda reporter: reporter.started(event))
        for notice in notices + [_NO_TIME_TO_SAVE] * launcher.kills_at_once():
            self.notice(notice)

    def report(self, tell: Callable[[Reporter], None]) -> None:
        if self._folder:
            with self.team.guard(), self._folder.writing():
                for reporter in self._reporters:
                    tell(reporter)

    def notice(self, text: str) -> None:
        self.report(lambda reporter: reporter.notice(text))

    def resize(self, sizes: BatchSizes, *, again: bool = False) -> None:
        """With `again`, the next step begins where the last one did."""
        self.notice("Memory ran out. " * again + self.batch.adopt(sizes))
        self.step_loader.resize(*sizes, again=again)
        self.report(lambda reporter: reporter.replanned(self.plan.last_step(self.progress)))

    def pending_requests(self) -> Votes:
        """This worker's vote on what follows the step. Only rank 0's clock counts."""
        heartbeat.beat()
        cluster = self.team.cluster
        own = Votes(stop=self.stop.is_requested, regroup=cluster.members_changed)
        if not self._folder:
            return own
        with self.team.guard():
            self._folder.finish_saving(wait=False)
        now, limit = time.monotonic(), 60 * self.config.checkpoint_minutes
        return own._replace(save=0 < limit <= now - self._saved_at, commit=cluster.elastic and now >= self._commit_at)

    def is_save_due(self, step: Step, votes: Votes) -> bool:
        every = self.config.checkpoint_every
        return bool(votes.save or (every and step.after.step % every == 0))

    def commit(self, *, save: bool) -> None:
        """Takes a snapshot that all workers vouch for, and starts writing it if asked to."""
        began = time.monotonic()
        self._state.merge()
        self.batch.settle()
        self.finish_saving()
        consistency.require_sound(self._state.modules, self.progress.step, self.team)
        # Only a worker that writes it or may go back to it holds a copy, and it lets go of the last one first.
        self._last_commit.checkpoint, is_kept = None, self.team.cluster.elastic or bool(self._folder)
        with self.team.guard():
            self._keep(self._snapshot(is_kept=is_kept), save=save)
        self.team.check()
        now = time.monotonic()
        self._commit_at = now + min(max(_COMMIT_COST * (now - began), _COMMIT_SECONDS[0]), _COMMIT_SECONDS[1])

    def _snapshot(self, *, is_kept: bool = True) -> Checkpoint:
        return self._state.snapshot(copied if is_kept else lambda _: {}) | Checkpoint(
            format_version=checkpoint.FORMAT_VERSION,
            epoch=self.progress.epoch,
            consumed=self.progress.consumed,
            step=self.progress.step,
            stream_positions=self.step_loader.positions,
            lane_width=self.plan.lanes.batch_size if self.plan.lanes else None,
            adaptive=self.batch.state_dict(),
            exact=self.exactness.state_dict() if self.exactness else None,
            settings=self.config.model_dump(),
            fingerprints=self._state.fingerprints(),
            weights_digest=self._weights_digest,
        )

    def _keep(self, snapshot: Checkpoint, *, save: bool) -> None:
        if self.team.cluster.elastic:
            self._last_commit.checkpoint = snapshot
        if save:
            self.saved_step, self._saved_at = snapshot["step"], time.monotonic()
        if save and self._folder:
            with self.team.guard():
                self._folder.save(snapshot, is_best=snapshot.get("best_step") == snapshot["step"] > 0)

    def finish_saving(self) -> None:
        """Returns, on every worker, once the last checkpoint is durable."""
        self.team.each(self._folder.finish_saving if self._folder else lambda: None)

    def save_and_stop(self) -> NoReturn:
        self.commit(save=True)
        self.finish_saving()
        if not self.team.cluster.elastic:
            raise Stopped
        # A signal to one worker of an elastic job is for that worker alone. One to the launcher reaches them
        # all, though not in the same instant.
        for pause in (0, 0.5):
            time.sleep(pause)
            leaves = self.stop.is_requested
            if self.team.vote(Votes(stop=leaves)).result().stop == self.team.cluster.size:
                raise Stopped
        raise Left if leaves else Regroup

    @contextlib.contextmanager
    def _ending(self) -> Iterator[None]:
        began, first_step, lines, exit_code = time.monotonic(), self.progress.step, [], 0
        cluster, last_commit = self.team.cluster, self._last_commit
        try:
            yield
            self.finish_saving()
            self._set_status("finished", 0)
            lines = self._state.outcome(time.monotonic() - began) + self.batch.forecast(self.plan, self.progress)
        except (Regroup, Left):
            lines = [f"The workers are changing after step {self.progress.step:,}."]
            raise
        except Stopped:
            self._set_status("stopped", Stopped.exit_code)
            self._end_reports(
                [summary.stopped(self.progress.step, self.path), *self.batch.forecast(self.plan, self.progress)],
                Stopped.exit_code,
            )
            self.team.check()  # a launcher kills rank 0 as soon as another worker exits
            raise
        except BaseException as error:
            if cluster.elastic and cluster.is_peer_loss(error) and (committed := last_commit.checkpoint):
                last_commit.losses = 1 + (last_commit.losses if committed["step"] == first_step else 0)
                lines = [f"A worker was lost. Going back to step {committed['step']:,}."]
                self._keep(committed, save=True)  # too few workers may be left to go on
            else:
                failure = ending.Failure.of(error)
                self._set_status("failed", exit_code := failure.exit_code, failure.message)
            raise
        finally:
            self._end_reports(lines, exit_code)

    def _end_reports(self, lines: list[str], exit_code: int) -> None:
        last, self._reporters = self._reporters, []
        for reporter in last:
            reporter.ended(lines, exit_code)

    def _set_status(self, state: str, exit_code: int | None, message: str = "") -> None:
        if self._folder:
            self._folder.set_status(state, exit_code, self.progress, message)
