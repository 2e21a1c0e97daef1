"""Intervals cover the true score 95 times in 100, and the paired test errs 5 times in 100 at most."""

import numpy as np
import pytest
from scipy import stats

from hvdtrain.data.targets.outcomes import Outcomes
from hvdtrain.reporting.outcomes import Stored, chance_of, comparison

TRIALS = 2000


def outcomes(gained, groups=None, metric="acc1", possible=None):
    rows = np.arange(len(gained))
    return Outcomes(metric, rows, rows % 3, gained * 1.0, np.ones(len(rows)) if possible is None else possible, groups)


def stored(*arguments, **options):
    return Stored(found := outcomes(*arguments, **options), np.zeros(len(found.rows), bool))


def coverage(draw, truth):
    chance = np.random.default_rng(0)
    return 100 * np.mean([low <= truth <= high for low, high in (draw(chance).interval() for _ in range(TRIALS))])


def in_groups(chance, count, accuracy):
    """Groups of 1 to 12 images, each with an accuracy of its own."""
    groups = np.repeat(np.arange(count), chance.integers(1, 13, count))
    return chance.random(len(groups)) < chance.beta(2 * accuracy, 2 * (1 - accuracy), count)[groups], groups


def test_without_groups_it_is_wilsons_interval():
    expected = stats.binomtest(35, 42).proportion_ci(method="wilson")
    assert outcomes(np.arange(42) < 35).interval() == pytest.approx((100 * expected.low, 100 * expected.high))
    assert outcomes(np.ones(1)).interval() is None


@pytest.mark.parametrize(("images", "accuracy"), [(42, 0.83), (200, 0.6), (1000, 0.97)])
def test_intervals_cover_the_true_accuracy(images, accuracy):
    assert 94 <= coverage(lambda chance: outcomes(chance.random(images) < accuracy), 100 * accuracy) <= 97


@pytest.mark.parametrize(("count", "accuracy"), [(15, 0.7), (40, 0.85), (200, 0.9)])
def test_they_do_so_with_groups_where_the_plain_interval_does_not(count, accuracy):
    assert 94 <= coverage(lambda chance: outcomes(*in_groups(chance, count, accuracy)), 100 * accuracy) <= 97
    assert coverage(lambda chance: outcomes(in_groups(chance, count, accuracy)[0]), 100 * accuracy) < 80


def test_they_cover_a_regressions_error_and_micro_f1():
    errors = coverage(lambda chance: outcomes(abs(chance.normal(size=300)), metric="mae"), (2 / np.pi) ** 0.5)

    def tags(chance):
        truths = chance.random((300, 5)) < 0.3
        answers = truths ^ (chance.random(truths.shape) < 0.1)
        return outcomes(2 * (truths & answers).sum(1), metric="micro_f1", possible=truths.sum(1) + answers.sum(1))

    assert 94 <= errors <= 97 and 94 <= coverage(tags, 100 * 2 * 0.27 / (0.3 + 0.34)) <= 97


@pytest.mark.parametrize(("wins", "losses"), [(0, 0), (6, 0), (12, 5), (30, 50)])
def test_on_lone_images_the_paired_test_is_mcnemars(wins, losses):
    expected = stats.binomtest(wins, wins + losses).pvalue if wins else 1
    assert chance_of(np.repeat([1.0, -1.0, 0.0], [wins, losses, 20])) == pytest.approx(expected)


def test_groups_that_two_equal_models_get_right_by_luck_are_no_difference():
    chance, verdicts = np.random.default_rng(0), []
    for _ in range(200):
        groups = np.repeat(np.arange(20), chance.integers(5, 15, 20))
        first, second = ((chance.random(20) < 0.7)[groups] for _ in range(2))
        verdicts.append(["beyond" in comparison(stored(first, g), stored(second, g), "a", "b") for g in (groups, None)])
    with_groups, without = np.mean(verdicts, 0)
    assert with_groups <= 0.07 and without > 0.3


def test_the_better_run_is_named_and_other_images_are_not_compared():
    worse, better = stored(np.arange(100) < 60), stored(np.arange(100) < 80)
    assert "60.00% and 80.00%. The difference is beyond chance, in favour of b" in comparison(worse, better, "a", "b")
    errors = [stored(np.arange(100) / scale, metric="mae") for scale in (2, 1)]
    assert "in favour of a" in comparison(*errors, "a", "b")
    for other in ({"rows": np.arange(100) + 70}, {"truths": np.arange(100) + 1}):
        assert "cannot be compared" in comparison(worse, Stored(better.outcomes._replace(**other), None), "a", "b")
