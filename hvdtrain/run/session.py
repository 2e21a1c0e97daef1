"""The part of a run that `Trainer` and `Loop` share: how it begins, follows stop signals, and ends.

A first start, a resume and an elastic regrouping all take one path: `find_start`, `Session()`, and `Session.begin`.
"""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import NoReturn, Protocol

import torch
from torch import nn

from hvdtrain import recipes
from hvdtrain.adaptive.timing import BatchSizes
from hvdtrain.checkpoint import Checkpoint
from hvdtrain.cluster import ending, launcher
from hvdtrain.cluster.base import Regroup
from hvdtrain.cluster.gradients import summed_gradients
from hvdtrain.cluster.reduction import Reduction
from hvdtrain.cluster.team import Votes
from hvdtrain.config.schema import TrainConfig, part
from hvdtrain.data.loading.prefetch import Prefetcher
from hvdtrain.data.split import Split
from hvdtrain.errors import Left, Stopped
from hvdtrain.exact.exactness import ArithmeticSettings, Exactness
from hvdtrain.reporting.events import Started
from hvdtrain.run import elastic, summary
from hvdtrain.run.checkpointer import Checkpointer, TrainedState
from hvdtrain.run.recorder import Recorder
from hvdtrain.run.startup import Start, Worker
from hvdtrain.run.stepper import Stepper
from hvdtrain.step.parameters import Parameters
from hvdtrain.step.update import Update
from hvdtrain.system import heartbeat
from hvdtrain.system.notices import Notices
from hvdtrain.system.terminal import say

_NO_TIME_TO_SAVE = (
    "Open MPI 5 leaves no time to save after a SIGTERM to mpirun. To stop with a checkpoint, send it SIGUSR1."
)


class Trainee(TrainedState, Protocol):
    """What a session needs to know of the training that it serves, besides the state to save."""

    @property
    def splits(self) -> Sequence[Split]:
        """The splits that the loader processes will be asked to read."""

    @property
    def runs_user_code(self) -> bool:
        """Whether the user's code runs between the steps, where it may change a data set."""

    @property
    def has_ended(self) -> bool:
        """Whether the restored run has nothing left to do."""

    def header(self) -> list[str]:
        """Returns the lines that describe the run when it begins."""

    def outcome(self, seconds: float | None) -> list[str]:
        """Returns the lines that sum up the finished run. `seconds` is None if it had finished before this command."""


class Session:
    """One attempt at a run, from its start to its end or to the next change of an elastic job's workers.

    It ties together the stepper, the checkpointer and the recorder. Every worker has one, and all call its methods
    together. Building it does not communicate. What it opens is closed by `cleanup`.
    """

    def __init__(
        self,
        worker: Worker,
        start: Start,
        config: TrainConfig,
        *,
        train_split: Split,
        prefetcher: Prefetcher,
        notices: Notices,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self.team, self.stop = worker.team, worker.stop
        self.config, self.output = config, start.output
        self.prefetcher, self.notices = prefetcher, notices
        self.is_resumed = bool(start.checkpoint)
        self._folder, self._is_regrouped, self._cleanup = start.folder, start.is_regrouped, cleanup
        self._has_claimed_folder = self._is_running = False
        self._optimizers = 0

        lane_width = start.checkpoint["lane_width"] if start.checkpoint else None
        self.stepper = Stepper(config, train_split, prefetcher, self.team, lane_width)
        self.exactness = None
        if config.exact:
            self.exactness = Exactness(part(config, ArithmeticSettings), prefetcher.hardware, self.team)
            if not (start.config.global_batch_size or recipes.load(config.recipe).get("global_batch_size")):
                flag = f"--global-batch-size {config.global_batch_size}"
                notices.add(f"To repeat this run on another number of workers, give {flag}.")
        self.checkpointer = Checkpointer(worker, start, config, self.stepper, self.exactness)
        self.recorder = Recorder(self.team, start.folder)
        cleanup.enter_context(
            worker.recording_stalls(
                self.output,
                self._folder,
                progress=lambda: self.stepper.progress,
                owns_status=lambda: self.is_resumed or self._has_claimed_folder,
            )
        )

    @property
    def is_running(self) -> bool:
        """Whether the run has begun to train and to keep records."""
        return self._is_running

    def distribute(self, model: nn.Module, optimizer: torch.optim.Optimizer, *, whole_model: bool) -> Update:
        """Arranges for the gradients of an optimizer's parameters to be summed over the workers in each step."""
        parameters = Parameters(model, optimizer, whole_model=whole_model)
        is_first = self._optimizers == 0
        name = "gradients" if is_first else f"gradients{self._optimizers}"
        if self.exactness:
            gradients = self.exactness.gradients(parameters.named, name)
        else:
            gradients = summed_gradients(parameters.named, self.team, part(self.config, Reduction), name)
        update = Update(parameters, gradients, self.stepper.batch, self.prefetcher.hardware, measured=is_first)
        self._optimizers += 1
        self._cleanup.callback(update.close)
        return update

    def begin(self, trainee: Trainee, restored: Checkpoint, *, has_bar: bool) -> None:
        """Starts the loaders and the records of a run that has been restored, unless it has nothing left to do."""
        if trainee.has_ended and not self._is_regrouped:
            self._say_finished(trainee)
            return
        self.prepare(trainee, restored)
        if self.team.cluster.elastic:
            elastic.require_shared_folder(self.output, self.team)
        self._cleanup.enter_context(self._recording_the_end(trainee))
        if self.team.is_leader:
            self._announce(trainee, restored, has_bar=has_bar)
        self.notices.show_with(self.recorder.show_notice)
        self._is_running = True
        self.checkpointer.begin(restored)
        self.team.check()

    def prepare(self, trainee: Trainee, restored: Checkpoint) -> None:
        """Starts the loader processes and makes the run's folder ready. A dry run follows a real one up to here."""
        with self.team.guard():
            self._cleanup.callback(self.prefetcher.close)
            needs_loaders = bool(self.config.loader_workers)
            self.notices.extend(
                self.prefetcher.start(trainee.splits, must=needs_loaders, may_change=trainee.runs_user_code)
            )
            if self._folder:
                self._folder.begin(self.config, restored.get("unknown_preprocessing", ()))
        self.team.check()
        self._has_claimed_folder = True

    def _say_finished(self, trainee: Trainee) -> None:
        if not self.team.is_leader:
            return
        plan, progress = self.stepper.plan, self.stepper.progress
        is_cut_short = progress.epoch < plan.epochs and self.stepper.is_over
        reason = f"has reached --max-steps {plan.max_steps}" if is_cut_short else "has finished"
        say("\n".join([f"{self.output} {reason}, so there is nothing to do.", *trainee.outcome(None)]))
        self.recorder.ensure_finished(progress)

    def _announce(self, trainee: Trainee, restored: Checkpoint, *, has_bar: bool) -> None:
        plan, progress = self.stepper.plan, self.stepper.progress
        event = Started(
            header=[*trainee.header(), summary.run_line(plan, progress, self.output)],
            step=progress.step,
            validated_step=restored.get("validated_step", 0),  # a Loop neither validates nor tests
            tested_step=restored.get("tested_step", 0),
            last_step=plan.last_step(progress),
            epochs=plan.epochs,
            world_size=self.team.cluster.size,
        )
        self.recorder.open(self.config, progress, event, has_bar=has_bar)
        if launcher.kills_at_once():
            self.notices.add(_NO_TIME_TO_SAVE)

    def resize(self, sizes: BatchSizes, *, after_out_of_memory: bool = False) -> None:
        """Changes the batch sizes from the next step on. A step that ran out of memory is taken again."""
        stepper = self.stepper
        change = stepper.batch.adopt(sizes)
        self.notices.add(f"Memory ran out. {change}" if after_out_of_memory else change)
        stepper.loader.resize(*sizes, again=after_out_of_memory)
        self.recorder.report(lambda reporter: reporter.replanned(stepper.plan.last_step(stepper.progress)))

    def pending_requests(self) -> Votes:
        """Returns this worker's votes on what should follow the present step: stopping, saving or regrouping."""
        heartbeat.beat()
        return self.checkpointer.votes()._replace(
            stop=self.stop.is_requested, regroup=self.team.cluster.members_changed
        )

    def save_and_stop(self, state: TrainedState) -> NoReturn:
        """Writes a checkpoint after a stop signal, and then raises the exception that ends this attempt."""
        self.checkpointer.commit(state, save=True)
        self.checkpointer.finish_saving()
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
    def _recording_the_end(self, trainee: Trainee) -> Iterator[None]:
        """Writes the final status and the closing lines, however the training inside the block ends."""
        stepper, recorder, cluster = self.stepper, self.recorder, self.team.cluster
        began, first_step = time.monotonic(), stepper.progress.step
        lines: list[str] = []
        exit_code = 0
        try:
            yield
            self.checkpointer.finish_saving()
            recorder.set_status("finished", 0, stepper.progress)
            lines = trainee.outcome(time.monotonic() - began) + stepper.batch.forecast(stepper.plan, stepper.progress)
        except (Regroup, Left):
            lines = [f"The workers are changing after step {stepper.progress.step:,}."]
            raise
        except Stopped:
            recorder.set_status("stopped", Stopped.exit_code, stepper.progress)
            forecast = stepper.batch.forecast(stepper.plan, stepper.progress)
            recorder.close([summary.stopped(stepper.progress.step, self.output), *forecast], Stopped.exit_code)
            self.team.check()  # a launcher kills rank 0 as soon as another worker exits
            raise
        except BaseException as error:
            can_go_on = cluster.elastic and cluster.is_peer_loss(error)
            committed_step = self.checkpointer.save_last_commit(first_step) if can_go_on else None
            if committed_step is not None:
                lines = [f"A worker was lost. Going back to step {committed_step:,}."]
            else:
                failure = ending.Failure.of(error)
                exit_code = failure.exit_code
                recorder.set_status("failed", exit_code, stepper.progress, failure.message)
            raise
        finally:
            recorder.close(lines, exit_code)
