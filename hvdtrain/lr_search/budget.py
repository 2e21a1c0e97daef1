"""Decides how many trials there are, how long they are, and which images they train on and are scored on."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from hvdtrain.plan import randomness
from hvdtrain.plan.steps import Plan

LEAST_IMAGES = 8

_SHARE_OF_RUN = 0.9  # for all trials together; the rest is for setting each one up
_LEAST_TRIALS, _MOST_TRIALS = 4, 6
_STEPS_FOR_A_TRIAL = 100  # each so many steps of the run pay for one trial
_LEAST_STEPS, _MOST_STEPS = 4, 500
_MOST_SCORED = 4096
_SCORED_FOR_ONE_TRAINED = 3  # a backward pass costs about two forward passes


class Budget(NamedTuple):
    """The most trials of a search, the steps of each, and the training images that are set aside to score them."""

    trials: int
    steps: int
    scored: int

    @classmethod
    def of(cls, run: Plan) -> "Budget":
        """Shares out the work of one run. It ignores --max-steps, with which a run must begin as it would without."""
        trials = min(max(run.epochs * run.steps_per_epoch // _STEPS_FOR_A_TRIAL, _LEAST_TRIALS), _MOST_TRIALS)
        images = _SHARE_OF_RUN * run.epochs * run.epoch_images / trials
        scored = max(2, min(run.size // 4, int(images / 2), _MOST_SCORED))
        steps = int((images - scored / _SCORED_FOR_ONE_TRAINED) / min(run.global_batch, run.size))
        return cls(trials, min(max(steps, _LEAST_STEPS), _MOST_STEPS), scored)


@dataclass(frozen=True, eq=False)
class _FixedOrder:
    """A sampler that gives the same indices for any seed and epoch."""

    indices: NDArray[np.int64]

    def order(self, _seed: int, _epoch: int) -> NDArray[np.int64]:
        return self.indices


def trial_plans(run: Plan, budget: Budget) -> tuple[Plan, Plan]:
    """Returns the plan that each trial trains by, and the plan of the images that it is scored on and never sees.

    Both stay within a few shards at a time if the run does. Only the training follows its balanced sampling, since
    a balanced draw would set aside all the images of a rare class.
    """
    wanted = budget.steps * min(run.global_batch, run.size)
    scored = _order(dataclasses.replace(run, sampler=None), 0)[: budget.scored]
    passes: list[NDArray[np.int64]] = []
    while sum(map(len, passes)) < wanted:
        order = _order(run, len(passes))
        passes.append(order[~np.isin(order, scored)])
    return _plan_of(run, np.concatenate(passes)[:wanted]), _plan_of(run, scored)


def _order(run: Plan, epoch: int) -> NDArray[np.int64]:
    if own := run.sampler or run.lanes:
        return own.order(run.seed, epoch)
    return randomness.permutation(randomness.derive("trial order", run.seed, epoch), run.size)


def _plan_of(run: Plan, indices: NDArray[np.int64]) -> Plan:
    return dataclasses.replace(
        run,
        size=len(indices),
        global_batch=min(run.global_batch, run.size),
        epochs=1,
        drop_last=False,
        max_steps=None,
        repeats=1,
        sampler=cast(Any, _FixedOrder(indices)),
    )
