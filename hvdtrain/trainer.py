"""The training loop of Goyal et al., and `Trainer`, which runs it."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from hvdtrain.callbacks import Callback
from hvdtrain.cluster import ending
from hvdtrain.cluster.stalls.watchdog import watching
from hvdtrain.config import TrainConfig
from hvdtrain.data.split import Collate
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.inference import evaluate
from hvdtrain.models.outputs import Loss
from hvdtrain.results import FitResult, ValidationResult
from hvdtrain.run import defaults
from hvdtrain.run.assembly import Job, assemble
from hvdtrain.run.session import Session
from hvdtrain.run.startup import join, launching
from hvdtrain.run.training import Run
from hvdtrain.step.overrides import OptimizerFactory, Overrides, SchedulerFactory, StepFunction
from hvdtrain.step.parameters import learning, set_learning
from hvdtrain.system import seeding


def _train(trainer: "Trainer", run: Run) -> None:
    session, train_step = run.session, run.train_step
    session.broadcast(run)  # all workers start from rank 0's parameters, or from the checkpoint's
    schedule = train_step.lr.schedule  # its peak is scaled linearly with the global batch, and reached by a warmup
    run.begin()
    _validate_if_due(trainer, run)  # for a run that was stopped during a validation

    for step, my_micro_batches in run.steps():
        # The gradient of the global batch: this worker's part, and then the sum over all workers.
        with train_step.computing():
            for micro_batch in my_micro_batches:
                train_step.backward(micro_batch)
        votes = train_step.allreduce(session.pending_requests())
        if votes.repeats_step:
            run.repeat_step(votes)
            continue

        # The same update on every worker.
        epochs_done = session.plan.epochs_done(step.before)
        lr = train_step.update(step, schedule.lr(epochs_done), is_warming_up=epochs_done < schedule.warmup)
        run.end_step(step, lr)
        run.call("on_step", trainer)

        if votes.stop:
            session.save_and_stop()
        _validate_if_due(trainer, run)
        run.save_if_due(step, votes)


def _validate_if_due(trainer: "Trainer", run: Run) -> None:
    """Each worker scores its shard, with no padding, and the correct and total counts are summed as integers."""
    if run.owes_validation and run.job.data.val:
        scores = []
        with run.scoring():
            for weights in run.train_step.weights_to_validate():
                with weights:
                    scores.append(run.job.validator.validate(run.job.data.val, run.session.stop))
        run.record(*scores)
        run.call("on_validation", trainer, scores[0].result)
        run.commit(save=True)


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
        data = train_data, val_data, test_data, collate
        self._overrides = Overrides(model, *data, loss, step, dict(metrics or {}), optimizer, scheduler)
        self._callbacks = tuple(callbacks)
        self._team = join(self._config, comm)
        self._job: Job | None = None
        self._run: Run | None = None

    def fit(self) -> FitResult:
        """Trains the model in place, or resumes the run in `config.output`. A stop signal ends in SystemExit(143)."""
        config, overrides, team = self._config, self._overrides, self._team
        at_start = {} if overrides.model is None else learning(overrides.model)
        self._job = self._run = None

        def attempt() -> FitResult:
            if self._job and self._job.modes:  # after a regrouping, the model is to be as a worker that joins has it
                set_learning(self._job.model, at_start)
                self._job.modes.reset()
            self._job = self._run = None  # the last attempt's model and optimizer must not stay beside the new ones
            with contextlib.ExitStack() as cleanup:
                session = Session(launch, cleanup)
                job = self._job = assemble(session.config, overrides, team, training=True, resumed=session.origin)
                run = self._run = team.each(lambda: Run(session, job, overrides, self._callbacks))
                _train(self, run)
                if run.owes_test:
                    run.test()
            return run.result

        with launching(config, team, lambda: defaults.output(config, overrides, team.cluster.group)) as launch:
            result = team.cluster.run(attempt)
        self._config = config.replace(output=result.output)
        return result

    def validate(self) -> ValidationResult:
        """Scores the model as it is now, on the validation data."""
        with self._scoring() as job:
            return evaluate.validate(job)

    def predict(self, dataset: Any) -> Any:
        """The model's outputs for a data set of inputs or (input, target) pairs: one row each, in order."""
        with self._scoring() as job:
            return evaluate.predict(job, dataset, self._overrides.collate)

    @contextlib.contextmanager
    def _scoring(self) -> Iterator[Job]:
        if self._run and self._run.train_step.is_open:
            raise InputError("validate() and predict() cannot be called during fit(). Use Callback.on_validation.")
        with ending.reported_once(), seeding.preserved(), watching(self._team.cluster, self._config.stall_timeout):
            self._job = self._job or evaluate.assemble_for_scoring(self._config, self._overrides, self._team)
            evaluate.share_model(self._job)
            yield self._job

    @property
    def model(self) -> nn.Module:
        """The model that was handed in, or else the one that `fit` or `validate` has built."""
        model = self._job.model if self._job else self._overrides.model
        if model is None:
            raise HvdtrainError("The model is built by fit() or validate(). Call one of them first.")
        return model

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        if not self._run:
            raise HvdtrainError("The optimizer is built by fit(). Use it in a callback, or afterwards.")
        return self._run.train_step.optimizer

    @property
    def step(self) -> int:
        """Completed updates."""
        return self._run.session.progress.step if self._run else 0

    @property
    def epoch(self) -> int:
        """Completed epochs."""
        return self._run.session.progress.epoch if self._run else 0

    @property
    def rank(self) -> int:
        return self._team.cluster.rank

    @property
    def world_size(self) -> int:
        return self._team.cluster.size
