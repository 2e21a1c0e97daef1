"""Everything that surrounds the loop in `trainer.py`: callbacks, the best model, and the state to save."""

import contextlib
import functools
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
from hvdtrain.data.own.transform import TransformedImages
from hvdtrain.data.split import Split
from hvdtrain.data.unreadable import SkippedImages
from hvdtrain.errors import InputError
from hvdtrain.evaluation.loop import Interrupted
from hvdtrain.evaluation.validator import Scores
from hvdtrain.models import state_dicts
from hvdtrain.models.digest import model_digest
from hvdtrain.plan import randomness
from hvdtrain.plan.steps import Step
from hvdtrain.reporting import suspects
from hvdtrain.results import FitResult
from hvdtrain.run import consistency, epoch_files, mistake_maps, summary, suspect_labels, test_split
from hvdtrain.run.assembly import Components
from hvdtrain.run.best import BestTracker, criterion
from hvdtrain.run.feature_cache import FeatureCache
from hvdtrain.run.session import Session
from hvdtrain.run.step_log import StepLog
from hvdtrain.step.train_step import TrainStep
from hvdtrain.system import heartbeat


class Training:
    """The bookkeeping of one attempt at `Trainer.fit`. Every worker has one, and all call its methods together."""

    def __init__(
        self,
        session: Session,
        components: Components,
        train_step: TrainStep,
        callbacks: Sequence[Callback],
        features: FeatureCache,
        *,
        has_own_optimizer: bool,
    ) -> None:
        self.session, self.components, self.train_step = session, components, train_step
        self.modules, self.features = [components.model], features
        self._team, self._config, self._stepper = session.team, components.config, session.stepper
        self._has_own_optimizer = has_own_optimizer
        self._callbacks = _by_checkpoint_key(callbacks)
        self._scores, self._log = BestTracker(), StepLog(session, components, train_step.meter)
        self._closing_remarks: list[str] = []  # for a run that had finished before this command
        self._margins = suspect_labels.margins_of(components)
        if self._margins:
            train_step.after_pass.append(self._margins.add)
        if self._config.checkpoint_format and self._team.is_leader and not session.is_resumed:
            self._adopt_epoch_file(self._config.checkpoint_format)

    def _adopt_epoch_file(self, pattern: str) -> None:
        """Goes on from the newest file that Horovod's ImageNet example has left under --checkpoint-format."""
        found = epoch_files.latest(pattern, self._config.epochs)
        if not found:
            return
        epoch, path = found
        epoch_files.adopt(path, self.components.model, self.train_step.optimizer)
        self.train_step.statistics.restart()
        self.train_step.update_ema(1, is_warming_up=True)
        self._stepper.skip_to_epoch(epoch, epoch * self._stepper.plan.steps_per_epoch)
        self.session.notices.add(f"Going on from {path}, after epoch {epoch}.")

    # Beginning.

    def begin(self) -> None:
        """Gives all workers the checkpoint's state, or in a new run rank 0's, and starts the loaders and the logs."""
        restored = self.session.checkpointer.restore(self, self.session.notices)
        if self.session.is_resumed and self._has_trained_enough:
            settings, output = restored["settings"], self.session.output
            self._team.each(lambda: consistency.require_same_pixel_range(settings, self._config, output))
        if self.has_ended:
            self._check_test_score()
        self.session.begin(self, restored, has_bar=True)
        if self.session.is_running and not self._has_trained_enough:
            try:
                self.use_cached_features()
            except Interrupted:
                self.session.save_and_stop(self)
        self.train_step.meter.restart()

    def _check_test_score(self) -> None:
        """Makes sure that a run with nothing left to do repeats its test score only if that still holds."""
        session, scores = self.session, self._scores
        if not (scores.test and self.components.data.test):
            return
        if not (tensors := test_split.weights_to_test(session, scores)):
            scores.record_test(None, scores.tested_step)  # nothing is due, so the checkpoint keeps the score
            self._closing_remarks.append(test_split.why_not_scored(session, scores))
        elif test_split.is_score_stale(session, self.components, scores.test, tensors):
            scores.record_test(None, step=0)
            session.notices.add("The test split no longer scores as it did, so its new score is recorded.")

    def use_cached_features(self) -> None:
        """Trains on a frozen backbone's stored features from now on, if the run allows for that."""
        self.features.fill(self.session.prefetcher, self.session.stop)
        self._stepper.loader.split = self.features.of(self._stepper.loader.split)

    @property
    def splits(self) -> Sequence[Split]:
        return list(self.components.data.splits.values())

    @property
    def runs_user_code(self) -> bool:
        return bool(self._callbacks)

    def header(self) -> list[str]:
        plan, cluster = self._stepper.plan, self._team.cluster
        head_rate = "" if self._has_own_optimizer else summary.head_rate(self.components)
        return [
            *summary.data_and_workers(self.components, cluster),
            *summary.shuffle_lines(plan, self.components.data.train),
            summary.batch_line(plan, cluster.size, self._config.adaptive_batch),
            summary.lr_line(self.train_step.lr, head_rate),
        ]

    # What is left to do.

    @property
    def has_ended(self) -> bool:
        has_work_left = not self._has_trained_enough or self.is_validation_due or self.is_test_due
        return self.session.is_resumed and not has_work_left

    @property
    def _has_trained_enough(self) -> bool:
        return self._stepper.is_over or self._scores.is_out_of_patience(self._stepper.progress, self._config.patience)

    @property
    def is_validation_due(self) -> bool:
        epoch, consumed, step = self._stepper.progress
        is_time = (not consumed and epoch % self._config.validate_every == 0) or self._stepper.is_over
        return is_time and self.components.data.val is not None and self._scores.validated_step < step

    @property
    def is_test_due(self) -> bool:
        is_untested = self._scores.tested_step < self._stepper.progress.step
        return self._has_trained_enough and self.components.data.test is not None and is_untested

    # Steps.

    def steps(self) -> Iterator[tuple[Step, Iterable[LoadedMicroBatch]]]:
        """Yields each step that is still to be taken, with this worker's micro-batches of it."""
        steps = self._stepper.steps(self.train_step.meter.waiting_for_data)
        while not self._has_trained_enough:
            step, my_micro_batches = next(steps)
            yield step, self.begin_step(step, my_micro_batches)

    def begin_step(self, step: Step, my_micro_batches: Iterable[LoadedMicroBatch]) -> Iterable[LoadedMicroBatch]:
        """Prepares the loss and the model's mode for a step, and returns the micro-batches to train on."""
        self.components.task.losses.begin_step(self._stepper.plan, step)
        if self._margins:
            self._margins.begin_step()
        if not step.before.consumed:
            with self._team.guard():
                self.train_step.modes.train()
        return self.train_step.measured(my_micro_batches)

    def repeat_step(self, votes: Votes) -> None:
        """Drops a step so that it is taken again, in smaller micro-batches or after the workers have merged buffers."""
        if votes.out_of_memory:
            self._log.write()
            self.session.resize(self._stepper.batch.back_off(), after_out_of_memory=True)
        else:
            self.train_step.merge()
            self._stepper.loader.resize(*self._stepper.batch.sizes, again=True)

    def end_step(self, step: Step, lr: float) -> None:
        """Counts a finished step, logs it if that is due, and lets an adaptive batch change its size."""
        self._stepper.advance(step)
        if self._margins:
            self._margins.end_step(step.after.step, step.images)
        self._log.add(step, lr)
        sizes = self._stepper.batch.end_step(step)
        if sizes != self._stepper.batch.sizes:
            self._log.write()
            self.session.resize(sizes)

    @heartbeat.doing("users", "in a callback of yours")
    def call(self, hook: str, *arguments: Any) -> None:
        """Calls one hook of every callback. Random numbers that the callbacks draw are the same on all workers."""
        if not self._callbacks:
            return
        progress = self._stepper.progress
        self.components.hardware.seed(randomness.derive("callbacks", self._config.seed, progress.step))
        with self._team.guard():
            for callback in self._callbacks.values():
                getattr(callback, hook)(*arguments)
                self.train_step.modes.after_user_code()
            self._stepper.loader.follow_changes(thorough=not progress.consumed)

    def save_if_due(self, step: Step, votes: Votes) -> None:
        """Saves or commits after a step if that is due, and then lets an elastic job change its workers."""
        checkpointer = self.session.checkpointer
        save = step.ends_epoch or self._stepper.is_over or checkpointer.is_save_due(step.after.step, votes)
        is_saved = checkpointer.saved_step >= step.after.step  # as it is after a validation
        if not is_saved and (save or votes.commit or votes.regroup):
            self.commit(save=save)
        if votes.regroup and not self._has_trained_enough:
            raise Regroup

    def commit(self, *, save: bool) -> None:
        """Takes a snapshot of the run, with `save` on disk too, and keeps that time out of the measured speed."""
        self.session.checkpointer.commit(self, save=save)
        self.train_step.meter.restart()

    # Validation and the test split.

    @contextlib.contextmanager
    def scoring(self) -> Iterator[None]:
        """Gives all workers the same model to validate. If the validation is cut short, the run is saved first."""
        self.merge()
        self._stepper.batch.settle()
        self._team.check()
        try:
            yield
        except Interrupted:
            self.session.save_and_stop(self)
        except Exception as error:
            if hasattr(error, "_hvdtrain_failure"):  # all workers are here, as after a bad validation file
                self.session.checkpointer.commit(self, save=True)
                self.session.checkpointer.finish_saving()
            raise

    def record(self, plain: Scores, ema: Scores | None = None) -> None:
        """Logs a validation of the model and of its moving average, and notes whether either is the best so far."""
        wanted = self._config.best_metric
        if wanted and wanted not in plain.result.metrics:
            self._team.fail_together(
                f"best_metric is {wanted}, but the outputs are not a row of class scores for each sample with one "
                "class as its target. Use the loss or a metric of your own."
            )
        progress = self._stepper.progress
        self._scores.record(plain.result, ema.result if ema else None, progress, criterion(self._config))
        self._report_scores("validation", plain)
        self._report_scores("validation_ema", ema)
        if not progress.consumed:  # a scheduler does not hear of the extra validation at --max-steps
            with self._team.guard():
                self.train_step.lr.after_validation(plain.result, criterion(self._config))

    def test(self) -> None:
        """Scores the test split with the best model, or with the last one if the run has no validation set."""
        session, components = self.session, self.components
        assert components.data.test
        session.checkpointer.finish_saving()
        tensors, scores = test_split.weights_to_test(session, self._scores), None
        if tensors:
            with self.scoring(), state_dicts.borrowed(components.model, tensors):
                scores = components.validator.validate(self.features.of(components.data.test), session.stop)
        else:
            session.notices.add(test_split.why_not_scored(session, self._scores))
        self._scores.record_test(scores.result if scores else None, self._stepper.progress.step)
        self._report_scores("test", scores)
        self.commit(save=True)

    def _report_scores(self, kind: Any, scores: Scores | None) -> None:
        if scores:
            progress, classes = self._stepper.progress, self.components.data.classes
            is_best = scores.result is self._scores.best
            event = scores.event(progress.step, progress.last_epoch, classes, is_best=is_best, kind=kind)
            self.session.recorder.report(lambda reporter: reporter.validated(event))

    # The end.

    def finish(self) -> None:
        """Scores the test split if that is due, and writes what is made only once."""
        if self.is_test_due:
            self.test()
        mistake_maps.add_for_best(self.session, self.components)
        if self._margins:
            write = functools.partial(suspect_labels.write, margins=self._margins, components=self.components)
            self.session.recorder.write(write, unless=None if self.session.is_running else suspects.WORST)
        self._team.check()

    @functools.cached_property
    def result(self) -> FitResult:
        """What `Trainer.fit` returns. It is worked out once, so read it only when the run is over."""
        return FitResult(
            output=cast(Path, self.session.output),
            step=self._stepper.progress.step,
            epoch=self._stepper.progress.epoch,
            validation=self._scores.validation,
            best=self._scores.best,
            test=self._scores.test if self._scores.tested_step == self._stepper.progress.step else None,
            model_digest=model_digest(self.components.model),
        )

    def outcome(self, seconds: float | None) -> list[str]:
        if seconds is None:
            return summary.outcome(self.result, self.components.data.classes) + self._closing_remarks
        return self._log.closing_lines(self.result, seconds)

    # The state that the checkpointer saves and restores.

    def fingerprints(self) -> dict[str, str | None]:
        components, lr = self.components, self.train_step.lr
        optimizer = f"{type(self.train_step.optimizer).__name__} with rates {lr.own}"
        class_weights = f"{zlib.crc32(repr(components.class_weights).encode()):08x}"
        return {f"{name} data": value for name, value in components.fingerprints.items()} | {
            "optimizer": optimizer if self._has_own_optimizer else None,
            "class weights": class_weights if components.class_weights else None,
            "teacher": components.task.distillation.digest if components.task.distillation else None,
            "transform": "your own" if isinstance(components.data.train, TransformedImages) else None,
            "val_transform": "your own" if isinstance(components.data.val, TransformedImages) else None,
            "scheduler": lr.scheduler and type(lr.scheduler).__name__,
        }

    def merge(self) -> None:
        # When a run is saved depends on clocks and signals, and the records of an exact run must not.
        self._log.write(carries_on=self._config.exact and self._stepper.progress.consumed > 0)
        self.train_step.merge()
        if self._margins:
            self._margins.exchange()

    def models(self, snapshot: Checkpoint) -> list[tuple[nn.Module, StateDict]]:
        return [(self.components.model, snapshot["state_dict"])]

    def snapshot(self, copy: Callable[[Any], Any]) -> Checkpoint:
        callbacks = {name: checkpoint.plain_state(callback) for name, callback in self._callbacks.items()}
        scale = self.components.data.target_scale
        about_data = Checkpoint(
            arch=self._config.arch,
            classes=self.components.data.classes,
            target_scale=scale._asdict() if scale else None,
            unreadable=sorted(self._log.unreadable),
            unknown_preprocessing=list(self.components.unknown_preprocessing),
            margins=copy(self._margins.state_dict()) if self._margins else None,
            held_out=self.components.data.held_out,
            image_sizes=self.components.image_sizes,
            sampled_targets=self.components.sampled_targets,
        )
        return about_data | self._scores.state_dict() | self.train_step.snapshot(copy) | {"callbacks": callbacks}

    def prepare(self, saved: Checkpoint) -> None:
        """Restores the layers' training modes before the weights, since a change of mode can fold in an adapter."""
        parameters = saved.get("parameters")  # a Loop's checkpoint has none, and is refused by its fingerprints
        self.train_step.modes.load_state_dict(parameters["training"] if parameters else {})

    def restore(self, saved: Checkpoint) -> None:
        output = self.session.output
        if saved["classes"] != self.components.data.classes:
            raise InputError(f"{output} holds a run with other classes. Use its --classes, or another --output.")
        checks.require_same_targets(saved["sampled_targets"], self.components.sampled_targets, output)
        with consistency.explaining_misfit(output):
            self.train_step.restore(saved)
        for name, callback in self._callbacks.items():
            if state := saved["callbacks"].get(name):
                callback.load_state_dict(checkpoint.copied(state))
                self.train_step.modes.after_user_code()
        if self._margins:
            self._margins.load_state_dict(saved["margins"])
        self._log.unreadable = SkippedImages(saved["unreadable"])
        self._scores = BestTracker.of(saved)


def _by_checkpoint_key(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """Names each callback as a checkpoint does, by its class and a count, such as `Freeze.1` and `Freeze.2`."""
    counts = Counter[str]()
    named = {}
    for callback in callbacks:
        kind = type(callback).__name__
        counts[kind] += 1
        named[f"{kind}.{counts[kind]}"] = callback
    return named
