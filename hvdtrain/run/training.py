"""A run in progress: where it stands, what it has logged, and its commits and checkpoints."""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hvdtrain import checkpoint, randomness
from hvdtrain.adaptive.timing import Layout
from hvdtrain.callbacks import Callback
from hvdtrain.checkpoint import Checkpoint
from hvdtrain.cluster.team import Team, Votes
from hvdtrain.data.loading.steps import feed
from hvdtrain.data.split import most_unreadable
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.plan import Plan, Progress, Step
from hvdtrain.reporting.events import Reporter, Trained, Validated
from hvdtrain.results import FitResult
from hvdtrain.run import consistency as snapshots
from hvdtrain.run.assembly import Job
from hvdtrain.run.best import Standing
from hvdtrain.run.bottleneck import Bottleneck
from hvdtrain.run.folder import RunFolder
from hvdtrain.step.meter import Meter
from hvdtrain.step.train_step import Learner
from hvdtrain.validator import Scores

# An elastic job commits as often as it can for a fiftieth of its time, within these seconds.
_COMMIT_COST, _COMMIT_SECONDS = 50, (2.0, 60.0)
_DIVERGED = (
    "Nothing was saved over the last checkpoint. Lower the learning rate or lengthen --warmup-epochs in a new "
    "run (--weights can start it from that checkpoint), use --precision bf16 or fp32, or check the data."
)


class Run:
    """Every worker has one and calls its methods together. Only rank 0's has a folder and reporters."""

    def __init__(
        self, job: Job, learner: Learner, callbacks: Sequence[Callback], team: Team, folder: RunFolder | None
    ) -> None:
        config = job.config
        assert job.data.train and config.global_batch_size and config.output
        self.job, self.learner, self.team, self.folder = job, learner, team, folder
        self.path = Path(config.output)
        self.feed = feed(job.data.train, config, job.supply, team)
        self.meter = Meter(team.cluster, job.hardware.device)
        self.reporters: list[Reporter] = []
        self.progress = Progress()
        self.standing = Standing()
        self.committed: Checkpoint | None = None  # kept in an elastic job, to go back to
        self.bottleneck = Bottleneck()
        self._callbacks = callbacks
        self._unreadable: set[str] = set()
        self._unlogged: tuple[Step, float] | None = None
        self._saved_at = time.monotonic()
        self._commit_at = self._saved_at + _COMMIT_SECONDS[0]

    @property
    def plan(self) -> Plan:
        return self.feed.plan

    @property
    def epoch_of_last_step(self) -> int:
        return checkpoint.last_epoch(self.progress._asdict())

    @property
    def is_over(self) -> bool:
        return self.plan.is_over(self.progress) or self.standing.has_given_up(self.progress, self.job.config.patience)

    @property
    def owes_validation(self) -> bool:
        epoch, consumed, step = self.progress
        is_due = (not consumed and epoch % self.job.config.validate_every == 0) or self.plan.is_over(self.progress)
        return is_due and self.job.data.val is not None and self.standing.validated_step < step

    @property
    def owes_test(self) -> bool:
        return self.is_over and self.job.data.test is not None and self.standing.tested_step < self.progress.step

    def result(self) -> FitResult:
        (epoch, _, step), scores = self.progress, self.standing
        return FitResult(
            output=self.path, step=step, epoch=epoch, validation=scores.validation, best=scores.best, test=scores.test
        )

    def report(self, tell: Callable[[Reporter], None]) -> None:
        if self.folder:
            with self.team.guard(), self.folder.disk_errors():
                for reporter in self.reporters:
                    tell(reporter)

    def notice(self, text: str) -> None:
        self.report(lambda reporter: reporter.notice(text))

    def wishes(self, *, stop: bool) -> Votes:
        """This worker's vote on what follows the step. Only rank 0's clock counts."""
        cluster = self.team.cluster
        own = Votes(stop=stop, regroup=cluster.members_changed)
        if not self.folder:
            return own
        with self.team.guard():
            self.folder.finish_saving(wait=False)
        now, limit = time.monotonic(), 60 * self.job.config.checkpoint_minutes
        return own._replace(save=0 < limit <= now - self._saved_at, commit=cluster.elastic and now >= self._commit_at)

    def advance(self, step: Step, rate: float) -> None:
        self.progress, self._unlogged = step.after, (step, rate)
        self.report(lambda reporter: reporter.stepped(step.after.step))
        # The first step's record shows early that the run works, and keeps start-up out of the next one.
        if step.after.step % self.job.config.log_every == 0 or step.after.step == 1:
            self.log()
        if (layout := self.learner.batch.end_step(step)) != self.learner.batch.layout:
            self._resize(layout)

    def callbacks(self) -> Sequence[Callback]:
        """To be called now. What they draw, such as a new layer's weights, is the same on all workers."""
        if self._callbacks:
            self.learner.statistics.release()  # so that they see the model's own momenta
            self.job.hardware.seed(randomness.derive("callbacks", self.plan.seed, self.progress.step))
        return self._callbacks

    def repeat_step(self, votes: Votes) -> None:
        """Drops the step, so that it is dealt again: in smaller micro-batches, or with merged statistics."""
        self.learner.statistics.abandon_step()
        if votes.out_of_memory:
            self._resize(self.learner.batch.back_off(), again=True)
        else:
            self.learner.merge()
            self.feed.resize(*self.learner.batch.layout, again=True)

    def _resize(self, layout: Layout, *, again: bool = False) -> None:
        self.log()
        self.notice("Memory ran out. " * again + self.learner.batch.adopt(layout))
        self.feed.resize(*layout, again=again)
        self.report(lambda reporter: reporter.replanned(self.plan.last_step(self.progress)))

    def log(self) -> None:
        if not self._unlogged:
            return
        (step, rate), self._unlogged = self._unlogged, None
        reading = self.meter.read()
        event = Trained(
            step=step.after.step,
            epoch=step.before.epoch,
            epochs_done=self.plan.epochs_done(step.after),
            lr=rate,
            loss=reading.loss,
            acc1=reading.acc1,
            images=reading.images,
            global_batch=self.plan.global_batch,
            world_size=self.team.cluster.size,
            images_per_s=reading.images / reading.seconds,
            data_wait=reading.data_wait,
            compute=1 - reading.data_wait - reading.communication_wait,
            communication_wait=reading.communication_wait,
            more=self.learner.batch.values(),
        )
        self.report(lambda reporter: reporter.trained(event))
        if slow_worker := self.bottleneck.add(reading, self.job.hardware.hosts):
            self.notice(slow_worker)
        self._note_unreadable(reading.skipped)
        if not math.isfinite(reading.loss):
            self.team.fail_together(HvdtrainError(f"The loss is {reading.loss} by step {event.step}. {_DIVERGED}"))

    def _note_unreadable(self, skipped: list[str]) -> None:
        for problem in skipped:
            if problem not in self._unreadable:
                self._unreadable.add(problem)
                self.notice(f"Skipping {problem}")
        share = self.job.config.max_unreadable
        if len(self._unreadable) > most_unreadable(self.plan.size, share):
            self.team.fail_together(
                InputError(
                    f"{len(self._unreadable):,} of the {self.plan.size:,} training images are unreadable: over "
                    f"--max-unreadable {share:g}. `hvdtrain check-data` lists them. Repair them, or raise the limit."
                )
            )

    def settle(self) -> None:
        """Brings the log up to date, and makes the model the same on all workers, buffers included."""
        self.log()
        self.learner.merge()

    def record(self, plain: Scores, averaged: Scores | None) -> None:
        self.standing.record(plain.result, averaged.result if averaged else None, self.progress, self.job.config)
        self._report_scores("validation", plain)
        if averaged:
            self._report_scores("validation_ema", averaged)

    def record_test(self, scores: Scores | None) -> None:
        self.standing.tested_step, self.standing.test = self.progress.step, scores.result if scores else None
        if scores:
            self._report_scores("test", scores)

    def _report_scores(self, kind: Any, scores: Scores) -> None:
        event = Validated(
            self.progress.step,
            self.epoch_of_last_step,
            scores.result,
            is_best=scores.result is self.standing.best,
            kind=kind,
            confusion=scores.confusion,
            classes=self.job.data.classes,
        )
        self.report(lambda reporter: reporter.validated(event))

    def commit(self, *, save: bool) -> None:
        """Takes a snapshot that all workers vouch for, and starts writing it if asked to."""
        began = time.monotonic()
        self.settle()
        self.finish_saving()
        snapshot = self.team.each(self._sound_snapshot)
        checksum = snapshots.parameter_checksum(self.job.model, snapshot["state_dict"])
        snapshots.require_same_replicas(checksum, self.progress.step, self.team)
        self.keep(snapshot, save=save)
        now = time.monotonic()
        self._commit_at = now + min(max(_COMMIT_COST * (now - began), _COMMIT_SECONDS[0]), _COMMIT_SECONDS[1])
        self.meter.restart()

    def keep(self, snapshot: Checkpoint, *, save: bool) -> None:
        if self.team.cluster.elastic:
            self.committed = snapshot
        if save and self.folder:
            self._saved_at = time.monotonic()
            with self.team.guard():
                self.folder.save(snapshot, is_best=snapshot["best_step"] == snapshot["step"] > 0)

    def finish_saving(self) -> None:
        """Returns, on every worker, once the last checkpoint is durable."""
        with self.team.guard():
            if self.folder:
                self.folder.finish_saving()
        self.team.check()

    def snapshot(self) -> Checkpoint:
        return {
            "format_version": checkpoint.FORMAT_VERSION,
            "arch": self.job.config.arch,
            "classes": self.job.data.classes,
            **self.progress._asdict(),
            **self.standing.state_dict(),
            "stream_positions": self.feed.positions,
            "unreadable": sorted(self._unreadable),
            "settings": self.job.config.model_dump(),
            "fingerprints": self._fingerprints(),
            "callbacks": snapshots.callback_states(self._callbacks),
            **self.learner.snapshot(),
        }

    def _sound_snapshot(self) -> Checkpoint:
        snapshot = self.snapshot()
        if name := snapshots.first_not_finite(self.job.model, snapshot["state_dict"]):
            raise HvdtrainError(f"{name} is no longer finite at step {self.progress.step}. {_DIVERGED}")
        return snapshot

    def _fingerprints(self) -> dict[str, str | None]:
        return {f"{name} data": value for name, value in self.job.fingerprints.items()} | {
            "optimizer": self.learner.description,
            "scheduler": self.learner.rates.scheduler and type(self.learner.rates.scheduler).__name__,
        }

    def restore(self, saved: Checkpoint) -> None:
        snapshots.require_same_run(saved["fingerprints"], self._fingerprints(), self.path)
        if saved["classes"] != self.job.data.classes:
            raise InputError(f"{self.path} holds a run with other classes. Use its --classes, or another --output.")
        try:
            self.learner.restore(saved)
        except (RuntimeError, ValueError) as error:
            raise snapshots.misfit(self.path, error) from None
        self.feed.resize(*self.learner.batch.layout)
        snapshots.restore_callbacks(self._callbacks, saved["callbacks"])
        progress = Progress(saved["epoch"], saved["consumed"], saved["step"])
        self.progress = self.feed.resume(progress, saved.get("stream_positions", []), self.job.notices.append)
        self._unreadable = set(saved.get("unreadable", ()))
        self.standing = Standing.of(saved)

    def set_status(self, state: str, exit_code: int | None, message: str = "") -> None:
        if self.folder:
            self.folder.set_status(state, exit_code, self.progress, message)
