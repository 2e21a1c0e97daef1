"""The training loop of Goyal et al., and `Trainer`, which runs it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from hvdtrain.callbacks import Callback
from hvdtrain.cluster import ending
from hvdtrain.cluster.stalls.watchdog import watching
from hvdtrain.cluster.team import Votes
from hvdtrain.config import TrainConfig
from hvdtrain.data.loading.steps import LoadedMicroBatch
from hvdtrain.data.own.transform import UserTransform
from hvdtrain.data.split import Collate
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.inference import evaluate, folds
from hvdtrain.lr_search.search import search_lr
from hvdtrain.models.outputs import Loss
from hvdtrain.plan.steps import Step
from hvdtrain.results import FitResult, ValidationResult
from hvdtrain.run.assembly import Components
from hvdtrain.run.startup import Worker, join, working
from hvdtrain.run.training import Training
from hvdtrain.run.training_start import Parts, start_training
from hvdtrain.step.overrides import OptimizerFactory, Overrides, SchedulerFactory, StepFunction
from hvdtrain.step.parameters import learning, set_learning
from hvdtrain.step.train_step import TrainStep
from hvdtrain.system import seeding
from hvdtrain.system.notices import Notices


def _train(trainer: "Trainer", training: Training) -> None:
    session = training.session
    training.begin()  # all workers start from rank 0's parameters, or from the checkpoint's
    _validate_if_due(trainer, training)  # for a run that was stopped during a validation

    for step, my_micro_batches in training.steps():
        epochs_done = session.stepper.plan.epochs_done(step.before)
        votes, lr = take_step(training.train_step, step, my_micro_batches, epochs_done, session.pending_requests)
        if votes.repeats_step:
            training.repeat_step(votes)
            continue
        training.end_step(step, lr)
        training.call("on_step", trainer)

        if votes.stop:
            session.save_and_stop(training)
        _validate_if_due(trainer, training)
        training.save_if_due(step, votes)


def take_step(
    train_step: TrainStep,
    step: Step,
    my_micro_batches: Iterable[LoadedMicroBatch],
    epochs_done: float,
    my_votes: Callable[[], Votes],
) -> tuple[Votes, float]:
    """Trains on one global batch. Returns the workers' votes, and the learning rate unless they vote to repeat it."""
    # The gradient of the global batch: this worker's part, and then the sum over all workers.
    with train_step.computing():
        for micro_batch in my_micro_batches:
            train_step.backward(micro_batch)
    votes = train_step.allreduce(my_votes())
    if votes.repeats_step:
        return votes, 0.0

    # The same update on every worker. The peak rate is scaled linearly with the global batch, and reached by a warmup.
    schedule = train_step.lr.schedule
    return votes, train_step.update(step, schedule.lr(epochs_done), is_warming_up=epochs_done < schedule.warmup)


def _search_lr(parts: Parts) -> float:
    return search_lr(parts, take_step)


def _validate_if_due(trainer: "Trainer", training: Training) -> None:
    """Validates the model and its moving average. Each worker scores its share of the images, with no padding."""
    components = training.components
    if training.is_validation_due and components.data.val:
        scores, split = [], training.features.of(components.data.val)
        with training.scoring():
            for weights in training.train_step.weights_to_validate():
                with weights:
                    scores.append(components.validator.validate(split, training.session.stop))
        training.record(*scores)
        training.call("on_validation", trainer, scores[0].result)
        training.commit(save=True)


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
        transform: UserTransform | None = None,
        val_transform: UserTransform | None = None,
    ) -> None:
        self._config = config or TrainConfig()
        self._overrides = Overrides(
            model=model,
            train_data=train_data,
            val_data=val_data,
            test_data=test_data,
            transform=transform,
            val_transform=val_transform,
            collate=collate,
            loss=loss,
            step=step,
            metrics=dict(metrics or {}),
            optimizer=optimizer,
            scheduler=scheduler,
        )
        self._callbacks = tuple(callbacks)
        self._team = join(self._config, comm)
        self._components: Components | None = None
        self._training: Training | None = None

    def fit(self) -> FitResult:
        """Trains the model in place, or resumes the run in `config.output`. A stop signal ends in SystemExit(143)."""
        config, overrides = self._config, self._overrides
        requires_grad_at_start = {} if overrides.model is None else learning(overrides.model)
        self._components = self._training = None

        def fit_one(config: TrainConfig, worker: Worker) -> tuple[FitResult, Components]:
            # After a regrouping, the model must be as a worker that has just joined has it.
            if self._components and self._components.modes:
                set_learning(self._components.model, requires_grad_at_start)
                self._components.modes.reset()
            self._components = self._training = None  # frees the last attempt's model and optimizer
            with contextlib.ExitStack() as cleanup:
                training = start_training(config, overrides, self._callbacks, worker, cleanup, choose_lr=_search_lr)
                self._training, self._components = training, training.components
                _train(self, training)
                training.finish()
            return training.result, training.components

        def attempt() -> FitResult:
            return folds.fit(config, overrides, worker, fit_one) if config.folds else fit_one(config, worker)[0]

        with working(config, self._team) as worker:
            if config.folds:
                folds.require_foldable(config, overrides, self._callbacks)
            result = self._team.cluster.run(attempt)
        self._config = config.replace(output=result.output)
        return result

    def validate(self) -> ValidationResult:
        """Scores the model as it is now, on the validation data."""
        with self._scoring() as (components, notices):
            return evaluate.validate(components, notices)

    def predict(self, dataset: Any) -> Any:
        """Returns the model's outputs for a data set of inputs or (input, target) pairs: one row each, in order."""
        with self._scoring() as (components, notices):
            return evaluate.predict(components, dataset, self._overrides.collate, notices)

    @contextlib.contextmanager
    def _scoring(self) -> Iterator[tuple[Components, Notices]]:
        if self._training and self._training.train_step.is_open:
            raise InputError("validate() and predict() cannot be called during fit(). Use Callback.on_validation.")
        if self._config.folds and self._config.fold is None:
            raise InputError("With folds there are several models. Use hvdtrain.load() on a fold's folder.")
        notices = Notices()  # they are not shown, since validate() and predict() print nothing
        with ending.reported_once(), seeding.preserved(), watching(self._team.cluster, self._config.stall_timeout):
            if not self._components:
                self._components = evaluate.assemble_for_scoring(self._config, self._overrides, self._team, notices)
            evaluate.share_model(self._components)
            yield self._components, notices

    @property
    def model(self) -> nn.Module:
        """The model that was handed in, or else the one that `fit` or `validate` has built."""
        model = self._components.model if self._components else self._overrides.model
        if model is None:
            raise HvdtrainError("The model is built by fit() or validate(). Call one of them first.")
        return model

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        if not self._training:
            raise HvdtrainError("The optimizer is built by fit(). Use it in a callback, or afterwards.")
        return self._training.train_step.optimizer

    @property
    def step(self) -> int:
        """The number of optimizer updates that the run has completed."""
        return self._training.session.stepper.progress.step if self._training else 0

    @property
    def epoch(self) -> int:
        """The number of epochs that the run has completed."""
        return self._training.session.stepper.progress.epoch if self._training else 0

    @property
    def rank(self) -> int:
        return self._team.cluster.rank

    @property
    def world_size(self) -> int:
        return self._team.cluster.size
