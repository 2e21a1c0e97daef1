"""The training loop, and `Trainer`, which runs it."""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from hvdtrain import checkpoint, randomness, validator
from hvdtrain.callbacks import Callback
from hvdtrain.cluster import ending
from hvdtrain.cluster.base import Regroup
from hvdtrain.cluster.start import connect
from hvdtrain.cluster.stopping import StopRequests
from hvdtrain.cluster.team import Team, Votes
from hvdtrain.config import TrainConfig
from hvdtrain.data.split import Collate, Split
from hvdtrain.errors import HvdtrainError, InputError, Stopped
from hvdtrain.inference import evaluate as scoring
from hvdtrain.models import weights
from hvdtrain.models.catalogue import Loss
from hvdtrain.plan import Progress, Step
from hvdtrain.results import FitResult, ValidationResult
from hvdtrain.run import session as lifecycle
from hvdtrain.run.assembly import Job
from hvdtrain.run.folder import next_default_path
from hvdtrain.run.training import Run
from hvdtrain.step.overrides import OptimizerFactory, Parts, SchedulerFactory, StepFunction


class Trainer:
    """Trains on all the workers of the job. Each of them builds a Trainer and calls the same methods.

    Whatever is not handed in is built from `config`. docs/python.md describes each part.
    """

    def __init__(
        self,
        config: TrainConfig | None = None,
        *,
        model: nn.Module | None = None,
        train_data: Any = None,
        val_data: Any = None,
        test_data: Any = None,
        collate: Collate | None = None,
        loss: Loss | None = None,
        step: StepFunction | None = None,
        metrics: Mapping[str, Any] | None = None,
        optimizer: OptimizerFactory | None = None,
        scheduler: SchedulerFactory | None = None,
        callbacks: Sequence[Callback] = (),
        comm: Any = None,
    ) -> None:
        self._config = config or TrainConfig()
        self._parts = Parts(
            model=model,
            train_data=train_data,
            val_data=val_data,
            test_data=test_data,
            collate=collate,
            loss=loss,
            step=step,
            metrics=dict(metrics or {}),
            optimizer=optimizer,
            scheduler=scheduler,
        )
        self._callbacks = tuple(callbacks)
        self._team = Team(connect(deterministic=self._config.deterministic, device=self._config.device, comm=comm))
        self._job: Job | None = None
        self._run: Run | None = None

    def fit(self) -> FitResult:
        """Trains the model in place, or resumes the run in `config.output`. A stop signal ends in SystemExit(143)."""
        memory = lifecycle.Memory()

        def attempt() -> FitResult:
            with lifecycle.attempt(self._config, self._parts, self._callbacks, self._team, memory) as run:
                self._job, self._run = run.job, run
                self._train(run, stop)
                if run.owes_test:
                    _test(run, stop)
            return run.result()

        with ending.reported_once(), StopRequests() as stop, randomness.preserved():
            result = self._team.cluster.run(attempt)
        if not self._config.output:
            next_default_path()
        self._config = self._config.replace(output=result.output)
        return result

    def _train(self, run: Run, stop: StopRequests) -> None:
        plan, learner, meter, team = run.plan, run.learner, run.meter, run.team
        if run.owes_validation:
            self._validate_and_save(run, stop)
        if run.is_over:
            return

        for step, hand in run.feed.steps(run.progress, meter.waiting_for_data):
            # The gradient of the global batch, of which this worker computes its hand.
            learner.begin_step()
            with team.guard(), learner.within_memory():
                for card in hand:
                    meter.add(card.batch, *learner.backward(card, step))
            wishes = run.wishes(stop=stop.is_requested)
            with meter.waiting_for_workers:
                votes = learner.sum_gradients(wishes)
            if votes.repeats_step:
                run.repeat_step(votes)
                continue

            # The same update on every worker.
            rate = math.nan
            with team.guard():
                rate = learner.update(step, plan.epochs_done(step.before))
            run.advance(step, rate)
            with team.guard():
                for callback in run.callbacks():
                    callback.on_step(self)

            self._save_if_due(run, step, votes, stop)
            if run.is_over:
                return
            if votes.regroup:
                raise Regroup

    def _save_if_due(self, run: Run, step: Step, votes: Votes, stop: StopRequests) -> None:
        if votes.stop:
            _save_and_stop(run, stop)
        every, is_last = run.job.config.checkpoint_every, step.ends_epoch or run.plan.is_over(step.after)
        save = bool(is_last or votes.save or (every and step.after.step % every == 0))
        if run.owes_validation:
            self._validate_and_save(run, stop)
        elif save or votes.commit or votes.regroup:
            run.commit(save=save)

    def _validate_and_save(self, run: Run, stop: StopRequests) -> None:
        assert run.job.data.val
        run.settle()
        run.team.check()
        with _saving_if_cut_short(run, stop):
            plain, averaged = _score(run, run.job.data.val, stop), None
            if run.learner.average:
                with run.learner.average.applied():
                    averaged = _score(run, run.job.data.val, stop)
        run.record(plain, averaged)
        with run.team.guard():
            if not run.progress.consumed:  # not for the extra validation at --max-steps
                run.learner.rates.after_validation(plain.result)
            for callback in run.callbacks():
                callback.on_validation(self, plain.result)
        run.commit(save=True)

    def validate(self) -> ValidationResult:
        """Scores the model as it is now, on the validation data."""
        with self._scoring() as job:
            return scoring.validate(job, self._team)

    def predict(self, dataset: Any) -> Any:
        """The model's outputs for a data set of inputs or (input, target) pairs: one row each, in order."""
        with self._scoring() as job:
            return scoring.predict(job, dataset, self._parts.collate, self._team)

    @contextlib.contextmanager
    def _scoring(self) -> Iterator[Job]:
        if self._run and self._run.learner.is_open:
            raise InputError("validate() and predict() cannot be called during fit(). Use Callback.on_validation.")
        with ending.reported_once(), randomness.preserved():
            self._job = self._job or scoring.assemble_for_scoring(self._config, self._parts, self._team)
            scoring.share_model(self._job, self._team)
            yield self._job

    @property
    def model(self) -> nn.Module:
        """The model that was handed in, or else the one that `fit` or `validate` has built."""
        model = self._job.model if self._job else self._parts.model
        if model is None:
            raise HvdtrainError("The model is built by fit() or validate(). Call one of them first.")
        return model

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        if not self._run:
            raise HvdtrainError("The optimizer is built by fit(). Use it in a callback, or afterwards.")
        return self._run.learner.optimizer

    @property
    def step(self) -> int:
        """Completed updates."""
        return (self._run.progress if self._run else Progress()).step

    @property
    def epoch(self) -> int:
        """Completed epochs."""
        return (self._run.progress if self._run else Progress()).epoch

    @property
    def rank(self) -> int:
        return self._team.cluster.rank

    @property
    def world_size(self) -> int:
        return self._team.cluster.size


def _score(run: Run, split: Split, stop: StopRequests) -> validator.Scores:
    return validator.validate(run.job, split, run.team, lambda: stop.is_requested)


@contextlib.contextmanager
def _saving_if_cut_short(run: Run, stop: StopRequests) -> Iterator[None]:
    try:
        yield
    except validator.Interrupted:
        _save_and_stop(run, stop)
    except Exception as error:
        if hasattr(error, "_hvdtrain_failure"):  # a bad validation file must not cost the epoch before it
            run.commit(save=True)
            run.finish_saving()
        raise


def _test(run: Run, stop: StopRequests) -> None:
    """Scores the best model, or without validation the last, on the test split."""
    assert run.job.data.test
    run.finish_saving()
    path, scores = run.path / (checkpoint.BEST if run.standing.best else checkpoint.LAST), None
    if best := run.team.lead(lambda: weights.read(str(path))[0] if path.exists() else None):
        with _saving_if_cut_short(run, stop), weights.borrowed(run.job.model, best):
            scores = _score(run, run.job.data.test, stop)
    else:
        run.notice(f"{path} is missing, so the test split is not scored.")
    run.record_test(scores)
    run.commit(save=True)


def _save_and_stop(run: Run, stop: StopRequests) -> NoReturn:
    run.commit(save=True)
    run.finish_saving()
    cluster = run.team.cluster
    if not cluster.elastic:
        raise Stopped
    # A signal to one worker of an elastic job is for that worker alone. One to the launcher reaches them
    # all, though not in the same instant.
    for pause in (0, 0.5):
        time.sleep(pause)
        leaves = stop.is_requested
        if run.team.vote(Votes(stop=leaves)).result().stop == cluster.size:
            raise Stopped
    raise lifecycle.Left if leaves else Regroup
