"""The arithmetic of --lr auto: which rates are tried, which is taken, and what the trials may cost and see."""

import math

import numpy as np
import pytest

from hvdtrain.lr_search import ladder
from hvdtrain.lr_search.budget import Budget, trial_plans
from hvdtrain.plan.sampling import Balanced
from hvdtrain.plan.steps import Plan, Progress


def searched(loss_of, start, trials):
    losses = {}
    while len(losses) < trials and (rung := ladder.next_rung(start, losses)) is not None:
        assert rung not in losses
        losses[rung] = loss_of(rung)
    return ladder.chosen_rung(start, losses)


def indices(plan):
    return np.concatenate([request.indices for request in plan.requests(Progress(), 0, 1)])


def test_rates_are_round_numbers():
    assert [ladder.rate_of(rung) for rung in range(-10, -5)] == [5e-4, 1e-3, 2e-3, 5e-3, 1e-2]
    assert all(ladder.nearest_rung(ladder.rate_of(rung)) == rung for rung in range(-30, 10))


@pytest.mark.parametrize("best", range(-18, -1))
def test_six_trials_come_within_a_rung_of_the_best_rate(best):
    chosen = searched(lambda rung: 1 + (rung - best) ** 2, -10, 6)
    assert abs(chosen + (best > -10) - best) <= 1


@pytest.mark.parametrize(("best", "chosen"), [(-2, -2), (0, 0), (2, 1)])
def test_the_run_takes_a_rung_less_than_a_best_trial_above_the_start(best, chosen):
    assert ladder.chosen_rung(0, dict.fromkeys((-2, 0, 2), 2.0) | {best: 1.0}) == chosen


def test_the_search_leaves_rates_that_diverge():
    assert searched(lambda rung: math.inf if rung > -7 else 1 + (rung + 8) ** 2, 0, 6) == -8


def test_a_lower_rate_is_tried_when_the_first_two_learn_nothing():
    assert searched(lambda rung: 1.0 if rung == -2 else 2.3 - rung / 1000, 0, 4) == -2


@pytest.mark.parametrize(("size", "batch", "epochs"), [(240, 16, 4), (5000, 64, 1), (50, 64, 90), (10**6, 256, 90)])
def test_the_trials_cost_less_than_the_run_and_never_train_on_what_scores_them(size, batch, epochs):
    run = Plan(size, 8, batch, epochs)
    budget = Budget.of(run)
    trained, scored = map(indices, trial_plans(run, budget))
    assert budget.trials * (len(trained) + len(scored) / 3) <= epochs * size
    assert len(scored) and not np.isin(scored, trained).any()


def test_balanced_trials_keep_a_rare_class():
    classes = np.array([0] * 392 + [1] * 8)
    run = Plan(400, 8, 16, 10, sampler=Balanced(classes))
    trained, _ = trial_plans(run, Budget.of(run))
    assert classes[indices(trained)].mean() > 0.3
