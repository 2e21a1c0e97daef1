"""The forecast's arithmetic, against sums worked out by hand and against the plan walked step by step."""

import argparse

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain.cli.dry_run import _bandwidth
from hvdtrain.forecast.calibrate import slowdowns
from hvdtrain.forecast.scaling import Network, Pace, SentBucket, communication, remainder
from hvdtrain.plan.steps import Plan, Progress

plans = st.builds(
    Plan,
    st.integers(2, 200),
    st.integers(1, 9),
    st.integers(1, 40),
    st.integers(1, 5),
    max_steps=st.none() | st.integers(1, 30),
)


def test_buckets_queue_behind_each_other():
    network = Network(bandwidth=150, latency=0.5)  # on 4 workers, 100 bytes take 1 + 1 s
    buckets = [SentBucket(100, 10), SentBucket(300, 3), SentBucket(100, 0)]
    assert communication(buckets, 0, network, 4) == (8, 3)
    assert communication(buckets, 2, network, 4) == (10, 5)
    assert communication(buckets, 0, network._replace(copy_rate=125), 4) == (8, 6)


@given(plans, st.integers(1, 12))
def test_an_epoch_takes_as_long_as_its_busiest_workers(plan, workers):
    plan, pace = Plan(plan.size, plan.batch_size, plan.global_batch, 1), Pace(2, 3, 5)
    loads = [
        max(sum(len(x.positions) for x in plan.micro_batches(step, rank, workers)) for rank in range(workers))
        for step in plan.steps(Progress())
    ]
    assert pace.epoch(plan, workers) == sum(2 * images + 8 for images in loads)
    assert Pace(1, 0).efficiency(plan, workers) == pytest.approx(plan.utilisation(workers))


@given(plans, st.integers(1, 3), st.data())
def test_what_remains_is_what_the_loop_would_do(plan, validate_every, data):
    start = data.draw(st.sampled_from([step.before for step in plan.steps(Progress())]))
    ends = [step.after for step in plan.steps(start) if step.ends_epoch or plan.is_over(step.after)]
    left = remainder(plan, start, validate_every)
    assert left.checkpoints == len(ends)
    assert left.validations == sum(x.epoch % validate_every == 0 or x == ends[-1] for x in ends)
    assert left.epochs * plan.steps_per_epoch == pytest.approx(plan.steps_left(start))


def test_smaller_crops_count_by_their_area():
    assert remainder(Plan(8, 2, 4, 3), Progress(0, 4, 1), 1, [10, 10, 20]).epochs == 0.5 / 4 + 1 / 4 + 1


def test_a_straggler_is_behind_in_round_after_round():
    usual, stumbling, slow = [10] * 7, [2, 2, 2, 10, 10, 10, 10], [5, 5, 5, 10, 5, 5, 5]
    assert slowdowns([usual, stumbling, slow, usual, usual]) == [None, None, 2, None, None]
    assert (slowdowns([slow, usual]), slowdowns([slow])) == ([2, None], [None])


def test_a_bandwidth_as_people_type_it():
    assert {_bandwidth(x) for x in ("8", "8G", "8gbit", "8 Gbit/s", "8Gbps", "8GbE", "1GB/s", "8000Mb/s")} == {1e9}
    for text in ("0", "fast", "-1", "8GiB", "nan", "1gb/s"):
        with pytest.raises(argparse.ArgumentTypeError):
            _bandwidth(text)
