import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain import TrainConfig
from hvdtrain.config.resolve import resolve
from hvdtrain.config.schema import part
from hvdtrain.plan import Plan, Progress
from hvdtrain.schedule import Schedule, ScheduleSettings, peak_lr


def schedule(workers, **settings):
    given = part(resolve(TrainConfig(**settings), {}, workers, own_lr=False), ScheduleSettings)
    return Schedule.of(given, peak_lr(given)[0])


def test_goyal_et_al_at_batch_8192():
    goyal, plan = schedule(256, warmup_start_lr=0.1), Plan(1_281_167, 8192, 8192, epochs=90)
    by_epoch = [[] for _ in range(90)]
    for step in plan.steps(Progress()):
        by_epoch[step.before.epoch].append(goyal.lr(plan.epochs_done(step.before)))
    for epoch in range(5):
        assert by_epoch[epoch] == pytest.approx([0.1 + 0.62 * (epoch + i * 8192 / 1_281_167) for i in range(157)])
    for first, end, rate in ((5, 30, 3.2), (30, 60, 0.32), (60, 80, 0.032), (80, 90, 0.0032)):
        assert sorted({each for epoch in by_epoch[first:end] for each in epoch}) == pytest.approx([rate])


@pytest.mark.parametrize(
    ("settings", "peak", "start", "warmup"),
    [
        ({}, 0.05, 0.0125, 5),
        ({"lr_per_256": 0.2, "epochs": 20}, 0.1, 0.025, 2),
        ({"base_lr": 0.0125, "batches_per_allreduce": 2}, 0.1, 0.0125, 5),
        ({"lr": 0.3, "warmup_start_factor": 0.01, "warmup_epochs": 0.5}, 0.3, 0.003, 0.5),
        ({"lr": 0.3, "global_batch_size": 16}, 0.3, 0.3, 5),
    ],
)
def test_each_way_to_give_the_learning_rate_on_four_workers(settings, peak, start, warmup):
    found = schedule(4, **settings)
    assert (found.peak, found.start, found.warmup) == pytest.approx((peak, start, warmup))


def test_cosine_runs_from_the_peak_to_zero_and_constant_stays():
    cosine, constant = (schedule(1, lr=2, epochs=12, warmup_epochs=2, schedule=name) for name in ("cosine", "constant"))
    assert [cosine.lr(t) for t in (2, 7, 12)] == pytest.approx([2, 1, 0])
    assert constant.lr(11.9) == 2


@given(st.sampled_from(["step", "cosine", "constant"]), st.floats(0, 100), st.floats(0, 89.99), st.floats(0, 89.99))
def test_the_learning_rate_rises_in_warmup_and_never_afterwards(decay, warmup, one, other):
    found, (early, late) = schedule(8, schedule=decay, warmup_epochs=warmup), sorted([one, other])
    assert 0 <= found.lr(early) <= found.peak * (1 + 1e-12)
    if late < warmup:
        assert found.lr(early) <= found.lr(late)
    if early >= warmup:
        assert found.lr(early) >= found.lr(late)
