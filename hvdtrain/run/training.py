"""Trainer's run: what its loop trains and scores, and what follows each step and each validation."""

import contextlib
import functools
import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from torch import nn

from hvdtrain import checkpoint
from hvdtrain.callbacks import Callback
from hvdtrain.checkpoint import Checkpoint, StateDict
from hvdtrain.cluster.base import Regroup
from hvdtrain.cluster.team import Votes
from hvdtrain.data.loading.steps import LoadedMicroBatch
from hvdtrain.data.own import checks
from hvdtrain.data.split import most_unreadable
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.evaluation.validator import Interrupted, Scores
from hvdtrain.models import weights
from hvdtrain.models.digest import model_digest
from hvdtrain.plan import randomness
from hvdtrain.plan.steps import Progress, Step
from hvdtrain.reporting.events import Trained
from hvdtrain.results import FitResult
from hvdtrain.run import consistency, epoch_files, summary
from hvdtrain.run.assembly import Job
from hvdtrain.run.best import BestTracker, criterion
from hvdtrain.run.bottleneck import Bottleneck
from hvdtrain.run.learning import Learning
from hvdtrain.run.session import Session
from hvdtrain.run.step_assembly import assemble_step
from hvdtrain.step.meter import Reading
from hvdtrain.step.overrides import Overrides
from hvdtrain.system import heartbeat


class Run:
    """The session's `State`. Every worker has one, and calls its methods together."""

    def __init__(self, session: Session, job: Job, overrides: Overrides, callbacks: Sequence[Callback]) -> None:
        self.session, self.job, self._team, self._config = session, job, session.team, job.config
        self.train_step = assemble_step(job, overrides, session)
        self.modules = [job.model]
        self._has_own_optimizer = overrides.optimizer is not None
        self._scores, self._bottleneck, self._learning = BestTracker(), Bottleneck(), Learning()
        kinds = Counter[str]()
        self._callbacks: dict[str, Callback] = {}  # by their names in a checkpoint
        for callback in callbacks:
            kinds[kind := type(callback).__name__] += 1
            self._callbacks[f"{kind}.{kinds[kind]}"] = callback
        self._unreadable: set[str] = set()
        self._unlogged: tuple[Step, float] | None = None
        if self._config.checkpoint_format and self._team.is_leader and not session.is_resumed:
            self._adopt_epoch_file(self._config.checkpoint_format)

    def _adopt_epoch_file(self, pattern: str) -> None:
        if found := epoch_files.latest(pattern, self._config.epochs):
            epoch, path = found
            epoch_files.adopt(path, self.job.model, self.train_step.optimizer)
            self.train_step.statistics.restart()
            self.train_step.update_ema(1, is_warming_up=True)
            self.session.progress = Progress(epoch, 0, epoch * self.session.plan.steps_per_epoch)
            self.session.notices.append(f"Going on from {path}, after epoch {epoch}.")

    def begin(self) -> None:
        self.session.notices += self.job.notices
        splits, has_callbacks = list(self.job.data.splits.values()), bool(self._callbacks)
        self.session.begin(splits, self.header, is_over=self.has_ended, has_bar=True, runs_user_code=has_callbacks)
        self.train_step.meter.restart()

    def header(self) -> list[str]:
        plan, cluster = self.session.plan, self._team.cluster
        return [
            *summary.data_and_workers(self.job, cluster),
            *summary.shuffle(plan, self.job.data.train),
            summary.batch(plan, cluster.size, self._config.adaptive_batch),
            summary.lr(self.train_step.lr, None if self._has_own_optimizer else self._config.head_lr_factor),
        ]

    @property
    def has_ended(self) -> bool:
        """Before this launch."""
        return self.session.is_resumed and self._is_over and not (self.owes_validation or self.owes_test)

    @property
    def _is_over(self) -> bool:
        progress = self.session.progress
        return self.session.plan.is_over(progress) or self._scores.has_given_up(progress, self._config.patience)

    @property
    def owes_validation(self) -> bool:
        epoch, consumed, step = progress = self.session.progress
        is_due = (not consumed and epoch % self._config.validate_every == 0) or self.session.plan.is_over(progress)
        return is_due and self.job.data.val is not None and self._scores.validated_step < step

    @property
    def owes_test(self) -> bool:
        is_untested = self._scores.tested_step < self.session.progress.step
        return self._is_over and self.job.data.test is not None and is_untested

    def steps(self) -> Iterator[tuple[Step, Iterable[LoadedMicroBatch]]]:
        """Those that remain, each with this worker's micro-batches."""
        steps = self.session.step_loader.steps(self.session.progress, self.train_step.meter.waiting_for_data)
        while not self._is_over:
            step, my_micro_batches = next(steps)
            self.job.task.losses.begin_step(self.session.plan, step)
            if not step.before.consumed:
                with self._team.guard():
                    self.train_step.modes.train()
            yield step, self.train_step.measured(my_micro_batches)

    def repeat_step(self, votes: Votes) -> None:
        """Drops the step, so that it is taken again: in smaller micro-batches, or with merged statistics."""
        if votes.out_of_memory:
            self._log()
            self.session.resize(self.session.batch.back_off(), again=True)
        else:
            self.train_step.merge()
            self.session.step_loader.resize(*self.session.batch.sizes, again=True)

    def end_step(self, step: Step, lr: float) -> None:
        session = self.session
        session.progress, self._unlogged = step.after, (step, lr)
        session.report(lambda reporter: reporter.stepped(step.after.step))
        # The first step's record shows early that the run works, and keeps start-up out of the next one.
        if step.after.step % self._config.log_every == 0 or step.after.step == 1:
            self._log()
        if (sizes := session.batch.end_step(step)) != session.batch.sizes:
            self._log()
            session.resize(sizes)

    @heartbeat.doing("users", "in a callback of yours")
    def call(self, hook: str, *arguments: Any) -> None:
        """Calls each callback's. What they draw, such as a new layer's weights, is the same on all workers."""
        if self._callbacks:
            self.job.hardware.seed(randomness.derive("callbacks", self._config.seed, self.session.progress.step))
            with self._team.guard():
                for callback in self._callbacks.values():
                    getattr(callback, hook)(*arguments)
                    self.train_step.modes.after_user_code()
                self.session.step_loader.follow_changes(thorough=not self.session.progress.consumed)

    def save_if_due(self, step: Step, votes: Votes) -> None:
        """A validation has saved its step already."""
        session = self.session
        save = step.ends_epoch or session.plan.is_over(step.after) or session.is_save_due(step, votes)
        if session.saved_step < step.after.step and (save or votes.commit or votes.regroup):
            self.commit(save=save)
        if votes.regroup and not self._is_over:
            raise Regroup

    def commit(self, *, save: bool) -> None:
        self.session.commit(save=save)
        self.train_step.meter.restart()

    def _log(self, *, carries_on: bool = False) -> None:
        """With `carries_on`, the steps so far are checked now, and count in the next record."""
        if not self._unlogged:
            return
        (step, lr), self._unlogged = self._unlogged, None
        reading = self.train_step.meter.read(carries_on=carries_on)
        if not carries_on or self.session.plan.is_over(step.after):
            self._report_steps(step, lr, reading)
        self._note_unreadable(reading.skipped)
        if not math.isfinite(reading.loss):
            problem = f"The loss is {reading.loss} by step {step.after.step}."
            self._team.fail_together(f"{problem} {consistency.DIVERGED}", HvdtrainError)

    def _report_steps(self, step: Step, lr: float, reading: Reading) -> None:
        session = self.session
        event = Trained(
            step=step.after.step,
            epoch=step.before.epoch,
            epochs_done=session.plan.epochs_done(step.after),
            lr=lr,
            loss=reading.loss,
            acc1=reading.acc1,
            images=reading.images,
            global_batch=session.plan.global_batch,
            world_size=self._team.cluster.size,
            images_per_s=reading.images / reading.seconds,
            data_wait=reading.data_wait,
            compute=1 - reading.data_wait - reading.communication_wait,
            communication_wait=reading.communication_wait,
            more=session.batch.values(),
        )
        session.report(lambda reporter: reporter.trained(event))
        self._learning.add(reading)
        if slow_worker := self._bottleneck.add(reading, self.job.hardware.hosts):
            session.notice(slow_worker)

    def _note_unreadable(self, skipped: list[str]) -> None:
        for problem in skipped:
            if problem not in self._unreadable:
                self._unreadable.add(problem)
                self.session.notice(f"Skipping {problem}")
        size, share = self.session.plan.size, self._config.max_unreadable
        if len(self._unreadable) > most_unreadable(size, share):
            self._team.fail_together(
                f"{len(self._unreadable):,} of the {size:,} training images are unreadable: over "
                f"--max-unreadable {share:g}. `hvdtrain check-data` lists them. Repair them, or raise the limit."
            )

    @contextlib.contextmanager
    def scoring(self) -> Iterator[None]:
        """Around a validation. If that is cut short, the training before it is saved."""
        self.merge()
        self.session.batch.settle()
        self._team.check()
        try:
            yield
        except Interrupted:
            self.session.save_and_stop()
        except Exception as error:
            if hasattr(error, "_hvdtrain_failure"):  # all workers are here, as after a bad validation file
                self.session.commit(save=True)
                self.session.finish_saving()
            raise

    def record(self, plain: Scores, ema: Scores | None = None) -> None:
        if (wanted := self._config.best_metric) and wanted not in plain.result.metrics:
            self._team.fail_together(
                f"best_metric is {wanted}, but the outputs are not a row of class scores for each sample with one "
                "class as its target. Use the loss or a metric of your own."
            )
        self._scores.record(plain.result, ema.result if ema else None, self.session.progress, criterion(self._config))
        self._report_scores("validation", plain)
        self._report_scores("validation_ema", ema)
        if not self.session.progress.consumed:  # not for the extra validation at --max-steps
            with self._team.guard():
                self.train_step.lr.after_validation(plain.result, criterion(self._config))

    def test(self) -> None:
        """Scores the best model, or without validation the last, on the test split."""
        assert self.job.data.test
        self.session.finish_saving()
        name, scores = checkpoint.BEST if self._scores.best else checkpoint.LAST, None
        if best := self._team.lead(
            lambda: weights.read(str(x))[0] if (x := self.session.files / name).exists() else None
        ):
            with self.scoring(), weights.borrowed(self.job.model, best):
                scores = self.job.validator.validate(self.job.data.test, self.session.stop)
        else:
            self.session.notice(f"{self.session.path / name} is missing, so the test split is not scored.")
        self._scores.tested_step, self._scores.test = self.session.progress.step, scores.result if scores else None
        self._report_scores("test", scores)
        self.commit(save=True)

    def _report_scores(self, kind: Any, scores: Scores | None) -> None:
        if scores:
            at, is_best, classes = self.session.progress, scores.result is self._scores.best, self.job.data.classes
            event = scores.event(at.step, at.last_epoch, classes, is_best=is_best, kind=kind)
            self.session.report(lambda reporter: reporter.validated(event))

    @functools.cached_property
    def result(self) -> FitResult:
        """Once the run is over."""
        (epoch, _, step), scores, path = self.session.progress, self._scores, self.session.path
        return FitResult(
            output=cast(Path, path),
            step=step,
            epoch=epoch,
            validation=scores.validation,
            best=scores.best,
            test=scores.test,
            model_digest=model_digest(self.job.model),
        )

    def outcome(self, seconds: float | None) -> list[str]:
        if seconds is None:
            return summary.outcome(self.result)
        plan, limits = self.session.plan, self._bottleneck
        lines = summary.finished(self.result, plan, seconds, limits.seconds and limits.images / limits.seconds)
        failure = self._learning.verdict(self.job, self.result)
        lines[1:1] = failure or limits.verdict(self.job, plan.utilisation(self._team.cluster.size))
        return lines

    def fingerprints(self) -> dict[str, str | None]:
        optimizer, lr = type(self.train_step.optimizer).__name__, self.train_step.lr
        return {f"{name} data": value for name, value in self.job.fingerprints.items()} | {
            "optimizer": f"{optimizer} with rates {lr.own}" if self._has_own_optimizer else None,
            "class weights": f"{zlib.crc32(repr(x).encode()):08x}" if (x := self.job.class_weights) else None,
            "teacher": self.job.task.distillation.digest if self.job.task.distillation else None,
            "scheduler": lr.scheduler and type(lr.scheduler).__name__,
        }

    def merge(self) -> None:
        # When a run is saved depends on clocks and signals, which an exact run's records must not.
        self._log(carries_on=self._config.exact and self.session.progress.consumed > 0)
        self.train_step.merge()

    def models(self, snapshot: Checkpoint) -> list[tuple[nn.Module, StateDict]]:
        return [(self.job.model, snapshot["state_dict"])]

    def snapshot(self, copy: Callable[[Any], Any]) -> Checkpoint:
        callbacks = {name: checkpoint.plain_state(callback) for name, callback in self._callbacks.items()}
        own = Checkpoint(arch=self._config.arch, classes=self.job.data.classes, unreadable=sorted(self._unreadable))
        own["unknown_preprocessing"] = list(self.job.unknown_preprocessing)
        own["held_out"] = self.job.data.held_out
        own["sampled_targets"] = self.job.sampled_targets
        return own | self._scores.state_dict() | self.train_step.snapshot(copy) | {"callbacks": callbacks}

    def prepare(self, saved: Checkpoint) -> None:
        """A change of mode may fold an adapter into the weights, so it comes before they arrive."""
        self.train_step.modes.load_state_dict(saved["parameters"]["training"] if "parameters" in saved else {})

    def restore(self, saved: Checkpoint) -> None:
        if saved["classes"] != self.job.data.classes:
            raise InputError(
                f"{self.session.path} holds a run with other classes. Use its --classes, or another --output."
            )
        checks.require_same_targets(saved.get("sampled_targets", {}), self.job.sampled_targets, self.session.path)
        with consistency.fitting(self.session.path):
            self.train_step.restore(saved)
        for name, callback in self._callbacks.items():
            if state := saved["callbacks"].get(name):
                callback.load_state_dict(checkpoint.copied(state))
                self.train_step.modes.after_user_code()
        self._unreadable, self._scores = set(saved.get("unreadable", ())), BestTracker.of(saved)
