"""Runs the trials of `--lr auto` before a new run, and returns the rate that the run then takes."""

import contextlib
import copy
import dataclasses
import math

from hvdtrain.config.resolve import with_peak
from hvdtrain.config.schema import part
from hvdtrain.data.loading.prefetch import Prefetcher
from hvdtrain.data.own.streams import Stream
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.evaluation.loop import Interrupted
from hvdtrain.lr_search import ladder
from hvdtrain.lr_search.budget import LEAST_IMAGES, Budget, trial_plans
from hvdtrain.lr_search.rollback import rolled_back
from hvdtrain.lr_search.trial import TakeStep, Trial
from hvdtrain.plan.steps import Plan
from hvdtrain.run.stepper import Stepper
from hvdtrain.run.training import Training
from hvdtrain.run.training_start import Parts
from hvdtrain.schedule import ScheduleSettings, peak_lr
from hvdtrain.step.model_watch import ModelWatch
from hvdtrain.system.notices import Notices
from hvdtrain.system.terminal import say

# What a trial does without: none of it changes which rate is best, or it would cost more than the trial.
_OFF_IN_TRIALS = {
    "adaptive_batch": None,
    "min_batch_size": None,
    "max_batch_size": None,
    "checkpoint_format": None,
    "compile": False,
    "ema_decay": 0.0,
    "max_steps": None,
}


def search_lr(parts: Parts, take_step: TakeStep) -> float:
    """Returns the best peak rate, and leaves the model as it was. All workers call it together and get the same."""
    components, team = parts.components, parts.worker.team
    run = team.each(lambda: _plan_of_run(parts))
    budget, start = Budget.of(run), ladder.nearest_rung(_usual_rate(parts))
    plans = trial_plans(run, budget)
    losses: dict[int, float] = {}
    if team.is_leader:
        say(f"lr auto  up to {budget.trials} trials of {budget.steps} steps, scored on {budget.scored:,} images")
    with contextlib.closing(Prefetcher(components.hardware, team.cluster.local_size)) as prefetcher:
        team.each(lambda: prefetcher.start(components.data.splits.values(), must=False))
        while len(losses) < budget.trials and (rung := ladder.next_rung(start, losses)) is not None:
            losses[rung] = _try(parts, ladder.rate_of(rung), plans, prefetcher, take_step)
            if team.is_leader:
                outcome = "diverged" if math.isinf(losses[rung]) else f"loss {losses[rung]:.4g}"
                say(f"         {ladder.rate_of(rung):<7g} {outcome}")
    if math.isinf(min(losses.values())):
        team.fail_together(
            f"--lr auto found no rate with a finite loss, down to {ladder.rate_of(min(losses)):g}. "
            "Check the data and the loss, or use --precision bf16 or fp32.",
            HvdtrainError,
        )
    return ladder.rate_of(ladder.chosen_rung(start, losses))


def announce_search(parts: Parts) -> float:
    """Stands in for the search in a dry run. It says what the search would cost, and returns the first rate to try."""
    budget = Budget.of(parts.worker.team.each(lambda: _plan_of_run(parts)))
    parts.notices.add(
        f"--lr auto would first take up to {budget.trials} trials of {budget.steps} steps, which the forecast leaves "
        "out. The rate above is only the first that it would try."
    )
    return ladder.rate_of(ladder.nearest_rung(_usual_rate(parts)))


def _usual_rate(parts: Parts) -> float:
    """Returns the peak that the run would have without --lr."""
    found = peak_lr(part(parts.components.config, ScheduleSettings))
    assert found
    return found[0]


def _plan_of_run(parts: Parts) -> Plan:
    """Returns the run's plan, or refuses a run for which no trials can be made."""
    components, overrides = parts.components, parts.overrides
    train = components.data.train
    assert train is not None
    if overrides.optimizer or overrides.scheduler:
        raise InputError(
            "lr='auto' builds a new optimizer and schedule for each trial, so it rules out optimizer= and "
            "scheduler=. Choose them with the settings, or give a rate."
        )
    if isinstance(train, Stream):
        raise InputError("lr='auto' sets some samples aside by their numbers, and a stream has none. Give a rate.")
    if len(train) < LEAST_IMAGES:
        raise InputError(f"--lr auto needs {LEAST_IMAGES} training images or more, and has {len(train)}. Give a rate.")
    return Stepper(components.config, train, components.prefetcher, parts.worker.team, None).plan


def _try(parts: Parts, rate: float, plans: tuple[Plan, Plan], prefetcher: Prefetcher, take_step: TakeStep) -> float:
    """Returns the loss after a trial with this peak rate."""
    components = parts.components
    with rolled_back([components.model, *components.task.modules]), contextlib.ExitStack() as cleanup:
        training = _throwaway_training(parts, rate, prefetcher, cleanup)
        trial = Trial(training, take_step)
        training.session.checkpointer.restore(training, Notices())  # only rank 0 has the starting weights
        try:
            training.use_cached_features()
        except Interrupted:
            trial.stop()
        return trial.loss(plans[1]) if trial.train(plans[0]) else math.inf


def _throwaway_training(parts: Parts, rate: float, prefetcher: Prefetcher, cleanup: contextlib.ExitStack) -> Training:
    components = parts.components
    task = copy.copy(components.task)
    task.watch = ModelWatch()
    for_trial = dataclasses.replace(
        components,
        config=with_peak(components.config, rate).model_copy(update=_OFF_IN_TRIALS),
        prefetcher=prefetcher,
        task=task,
        modes=copy.copy(components.modes),
    )
    return parts._replace(
        worker=dataclasses.replace(parts.worker, is_dry_run=True),
        start=dataclasses.replace(parts.start, folder=None),
        components=for_trial,
        notices=Notices(),
    ).build((), cleanup)
