import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain import InputError, Loop, TrainConfig, Trainer
from hvdtrain.config.resolve import note_ineffective_settings, resolve, resumed
from hvdtrain.config.schema import part
from hvdtrain.plan.steps import Plan, Progress
from hvdtrain.schedule import Schedule, ScheduleSettings, peak_lr
from hvdtrain.system.notices import Notices
from hvdtrain.upgrade import upgrade
from tests.support import jobs, toy
from tests.support.flags import parse_config
from tests.support.recipes import resolved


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


@pytest.mark.parametrize("power", [0.5, 1, 2])
def test_poly_is_torchs_polynomial_after_the_warmup(power):
    ours = schedule(1, lr=2, epochs=12, warmup_epochs=2, schedule="poly", poly_power=power)
    optimizer = torch.optim.SGD([torch.zeros(1)], 2)
    theirs = torch.optim.lr_scheduler.PolynomialLR(optimizer, 20, power)
    for step in range(21):
        assert ours.lr(2 + step / 2) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


@given(
    st.sampled_from(["step", "cosine", "poly", "constant"]), st.floats(0, 100), st.floats(0, 89.99), st.floats(0, 89.99)
)
def test_the_learning_rate_rises_in_warmup_and_never_afterwards(decay, warmup, one, other):
    found, (early, late) = schedule(8, schedule=decay, warmup_epochs=warmup), sorted([one, other])
    assert 0 <= found.lr(early) <= found.peak * (1 + 1e-12)
    if late < warmup:
        assert found.lr(early) <= found.lr(late)
    if early >= warmup:
        assert found.lr(early) >= found.lr(late)


def shares_of_peak(config, images):
    """Each step's learning rate, as a share of the way from the floor to the peak."""
    given, plan = part(config, ScheduleSettings), Plan(images, 32, config.global_batch_size, config.epochs)
    found = Schedule.of(given, peak_lr(given)[0]).for_steps(plan.global_batch, images, plan.steps_per_epoch)
    rates = [found.lr(plan.epochs_done(step.before)) for step in plan.steps(Progress())]
    return [(rate - found.floor) / (found.peak - found.floor) for rate in rates]


@given(st.integers(1, 130), st.integers(2, 1500), st.integers(1, 4), st.sampled_from([None, "cosine", "linear"]))
def test_a_run_of_any_length_takes_the_peak_and_ends_decayed(epochs, images, workers, decay):
    config = resolve(TrainConfig().replace(epochs=epochs, schedule=decay), {}, workers, own_lr=False)
    shares = shares_of_peak(config, images)
    assert max(shares) == pytest.approx(1)
    assert len(shares) == 1 or shares[-1] < 0.0101


@pytest.mark.parametrize(
    "recipe", ["goyal", "torchvision-v1", "torchvision-v2", "rsb-a2", "convnext-tiny", "fast", "finetune"]
)
@pytest.mark.parametrize("epochs", [1, 2, 5, 12, 30, 200])
def test_so_does_a_recipe_with_other_epochs(recipe, epochs):
    shares = shares_of_peak(resolved(recipe=recipe, epochs=epochs), 10_000)
    assert max(shares) > 0.99
    assert shares[-1] < 0.0101


def test_default_milestones_keep_their_share_of_the_run_and_given_ones_stay():
    assert schedule(1, epochs=9).milestones == (3, 6, 8)
    assert schedule(1, epochs=180).milestones == (60, 120, 160)
    assert schedule(1, epochs=14, warmup_epochs=5).milestones == (8, 11, 13)
    assert schedule(1, epochs=9, milestones=[30, 60, 80]).milestones == (30, 60, 80)
    assert resolved(recipe="goyal", epochs=9, milestones=[4]).milestones_of is None


def notices_about_settings(config):
    notices, shown = Notices(), []
    notices.show_with(shown.append)
    note_ineffective_settings(config, notices)
    return shown


def test_a_warmup_that_was_asked_for_is_kept_and_named_if_it_outlasts_the_run():
    assert schedule(4, epochs=3, warmup_epochs=5).warmup == 5
    assert "never reaches its peak" in notices_about_settings(resolved(epochs=3, warmup_epochs=5))[0]
    assert not notices_about_settings(resolved(recipe="goyal", epochs=3))


@pytest.mark.parametrize(
    ("flags", "warmup", "milestones"),
    [("--defaults-of torchvision", 0, (30,)), ("--defaults-of timm --sched step --decay-epochs 15", 5, (15, 30))],
)
def test_another_scripts_schedule_is_not_fitted(flags, warmup, milestones):
    config = parse_config("train", [*flags.split(), "--epochs", "35"])
    found = schedule(1, **config.model_dump(exclude_unset=True))
    assert (found.warmup, found.milestones, found.is_fitted) == (warmup, milestones, False)


def test_a_resume_with_other_epochs_stretches_the_default_schedule_but_not_an_earlier_releases():
    def resumed_schedule(saved, **asked):
        return schedule(1, **resumed(TrainConfig(**asked), saved, "run", Notices()).model_dump(exclude_none=True))

    saved = resolved(epochs=9).model_dump()
    assert resumed_schedule(saved, epochs=18).milestones == (6, 12, 16)
    assert resumed_schedule(saved, warmup_epochs=0.9) == resumed_schedule(saved)
    with pytest.raises(InputError, match="Leave out --milestones"):
        resumed_schedule(saved, milestones=[30, 60, 80])
    earlier = {name: x for name, x in saved.items() if name not in ("milestones_of", "fit_schedule", "small_images")}
    found = resumed_schedule(upgrade({"settings": earlier})["settings"], epochs=18)
    assert (found.milestones, found.warmup, found.is_fitted) == ((30, 60, 80), 0.9, False)


def test_trainer_and_loop_fit_the_schedule_to_a_run_of_three_steps():
    config, rates = TrainConfig(epochs=1, batch_size=4, global_batch_size=8, lr=0.5, log_every=1, device="cpu"), []
    Trainer(config.replace(output="run"), model=toy.model(), train_data=toy.Images(24)).fit()
    with Loop(config.replace(output="loop"), toy.Images(24)) as loop:
        model = toy.model()
        optimizer = loop.optimizer(model, torch.optim.SGD(model.parameters()), schedule=True)
        for _ in loop.epochs():
            for step in loop.steps():
                for images, _labels in step:
                    optimizer.backward(model(images).mean())
                optimizer.step()
                rates.append(optimizer.optimizer.param_groups[0]["lr"])
    assert rates == [record["lr"] for record in jobs.records("run", "step")] == pytest.approx([0.5, 0.05, 0.0005])
