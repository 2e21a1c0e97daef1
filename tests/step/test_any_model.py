"""Any model that plain PyTorch trains, trains the same here."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from hvdtrain import Callback, InputError, Loop, TrainConfig, Trainer
from tests.support import jobs
from tests.support.tiers import extended
from tests.workers import any_model
from tests.workers.any_model import CASES, DATA, SETTINGS, STEPS, X, Y, with_trainer

LAUNCHES = {"alone": (1, "any"), "MPI": (3, "mpirun"), "Gloo": (2, "gloo"), "torchrun": (3, "torchrun")}
SEVERAL = [extended("MPI"), extended("Gloo"), extended("torchrun")]
ALL = ["alone", *SEVERAL]


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """For a launch's name: its folder, and what each rank has ended with."""

    def launch(name):
        folder, (workers, how) = tmp_path_factory.mktemp(name), LAUNCHES[name]
        jobs.run([*jobs.launcher(workers, how), *jobs.python("tests.workers.any_model")], cwd=folder)
        return folder, [jobs.load(folder / f"rank{rank}.pt") for rank in range(workers)]

    return jobs.SharedLaunches(launch)


def plain_loop(case):
    """The state after each step."""
    model, states = case(), []
    optimizer = model.optimizer(model.parameters())
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        model.loss(model(X), Y).backward()
        optimizer.step()
        any_model.stepped(model, step, optimizer)
        states.append(copy.deepcopy(model.state_dict()))
    return states


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
@pytest.mark.parametrize("launch", ALL)
def test_trainer_and_loop_end_as_a_plain_loop_does_also_across_a_resume(launched, launch, case):
    expected = plain_loop(case)[-1]
    for rank in launched[launch][1]:
        runs = {key: state for key, state in rank.items() if key[0] == case.__name__}
        assert len(runs) == (1 + case.loops) * (1 + case.resumes)
        torch.testing.assert_close(runs, dict.fromkeys(runs, expected), rtol=0, atol=1e-5)


@pytest.mark.parametrize("launch", ALL)
def test_two_optimizers_buckets_may_be_under_way_at_once(launched, launch):
    for rank in launched[launch][1]:
        torch.testing.assert_close(rank["two optimizers"], plain_loop(any_model.Case)[-1], rtol=0, atol=1e-5)


@pytest.mark.parametrize("launch", ALL)
def test_the_average_follows_a_layer_that_is_unfrozen(launched, launch):
    first, *later = (state["first.weight"] for state in plain_loop(any_model.Unfrozen))
    for weight in later:
        first = first.lerp(weight, 0.2)
    saved = jobs.load(launched[launch][0] / "UnfrozenWithTheBuiltInOptimizer-with_trainer-True/last.pt")
    torch.testing.assert_close(saved["state_dict_ema"]["first.weight"], first, rtol=0, atol=1e-5)


@pytest.mark.parametrize("launch", SEVERAL)
def test_a_batchnorm_that_is_frozen_in_mid_run_has_all_workers_statistics(launched, launch):
    expected = launched["alone"][1][0]["batchnorm", False]
    assert expected["norm.num_batches_tracked"] == 3
    for rank in launched[launch][1]:
        for resumed in (False, True):
            torch.testing.assert_close(rank["batchnorm", resumed], expected, rtol=0, atol=1e-5)


def plain_loop_in_micro_batches(case):
    """Each starts from the step's statistics, which then become the mean of theirs."""
    model = case()
    optimizer = model.optimizer(model.parameters())
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        start, ends = {name: x.clone() for name, x in model.named_buffers()}, []
        for x, y in zip(X.split(8), Y.split(8), strict=True):
            model.load_state_dict(start, strict=False)
            (model.loss(model(x), y) / 3).backward()
            ends.append({name: x.double().clone() for name, x in model.named_buffers()})
        for name, buffer in model.named_buffers():
            mean = sum(end[name] for end in ends) / 3
            buffer.copy_(mean if buffer.is_floating_point() else mean.ceil())
        optimizer.step()
        any_model.stepped(model, step, optimizer)
    return model.state_dict()


@pytest.mark.parametrize("launch", ALL)
def test_a_batchnorm_that_is_called_twice_or_never_keeps_a_plain_loops_statistics(launched, launch):
    cases = any_model.CallsBatchNormTwiceOrNever, any_model.CallsBatchNormByTheData
    expected = {case.__name__: plain_loop_in_micro_batches(case) for case in cases} | {
        "whole": plain_loop(cases[0])[-1]
    }
    assert [expected["whole"][f"{name}.num_batches_tracked"] for name in ("shared", "rare", "never")] == [20, 6, 0]
    for rank in launched[launch][1]:
        torch.testing.assert_close({name: rank["calls", name] for name in expected}, expected, rtol=0, atol=1e-5)


def test_calls_inside_the_owners_compiled_model_count_too():
    class Twice(any_model.CallsBatchNormTwiceOrNever):
        def body(self, x, is_marked):
            return self.shared(self.shared(self.first(x)).tanh())

    (model := Twice()).compile(backend="eager", fullgraph=True)
    with_trainer(model, "run", batch_size=8)
    torch.testing.assert_close(model.state_dict(), plain_loop_in_micro_batches(Twice), rtol=0, atol=1e-5)


@pytest.mark.parametrize("launch", ALL)
def test_the_reported_score_is_that_of_the_saved_buffers(launched, launch):
    folder, ranks = launched[launch]
    saved, model, losses = jobs.load(folder / "own buffers/last.pt"), any_model.HasBuffersOfItsOwn().eval(), []
    for x, y in zip(X.split(4), Y.split(4), strict=True):
        model.load_state_dict(saved["state_dict"])
        losses.append(model.loss(model(x), y).item())
    for rank in ranks:
        assert rank["own buffers"] == pytest.approx(sum(losses) / 6, abs=1e-6)
        torch.testing.assert_close(rank["own buffers in a loop"], ranks[0]["own buffers in a loop"], rtol=0, atol=0)


def test_a_batchnorms_momentum_and_mode_may_change_as_in_a_plain_loop():
    with_trainer(model := any_model.BatchNormFrozen(), "run", batch_size=24)
    torch.testing.assert_close(model.state_dict(), plain_loop(any_model.BatchNormFrozen)[-1], rtol=0, atol=1e-5)
    assert model.norm.momentum == 0.6


@pytest.mark.parametrize("launch", SEVERAL)
def test_the_first_bucket_is_summed_before_the_backward_pass_ends(launched, launch):
    assert [rank["overlaps"] for rank in launched[launch][1]] == [[True, True]] * LAUNCHES[launch][0]


@pytest.mark.parametrize("launch", SEVERAL)
def test_the_buckets_settle_although_a_gradient_keeps_coming_twice(launched, launch):
    rank = launched[launch][1][0]
    assert 0 < rank["buckets made in 10 steps"] == rank["buckets made in 30 steps"]


@pytest.mark.parametrize("launch", SEVERAL)
def test_a_parameter_that_only_one_worker_adds_is_refused(launched, launch):
    assert all("Add a parameter on every worker" in rank["lopsided"] for rank in launched[launch][1])


def test_a_callback_sees_the_models_own_momentum_although_micro_batches_accumulate():
    with_trainer(model := any_model.BatchNormFrozen(), "run", batch_size=4)
    assert model.norm.momentum == 0.6


def unfreezing_under_a_scheduler(model, action, **settings):
    class Unfreeze(Callback):
        def on_step(self, trainer):
            if trainer.step == 2:
                action(trainer.model.requires_grad_(True), trainer.optimizer)

    config = TrainConfig(**SETTINGS | settings, lr=0.01, scheduler_interval="step")
    halving = functools.partial(torch.optim.lr_scheduler.StepLR, step_size=1, gamma=0.5)
    trainer = Trainer(config, model=model, train_data=any_model.Again(), scheduler=halving, callbacks=[Unfreeze()])
    trainer.fit()
    return [group["lr"] for group in trainer.optimizer.param_groups]


def test_a_group_that_is_added_without_a_learning_rate_follows_the_scheduler():
    def add(model, optimizer):
        optimizer.add_param_group({"params": model.first.parameters()})

    assert unfreezing_under_a_scheduler(any_model.Unfrozen(), add) == pytest.approx([0.01 / 2**STEPS] * 2)


def test_unfreezing_that_needs_a_group_which_the_scheduler_lacks_is_refused():
    model = any_model.BatchNormFrozen()
    model.norm.requires_grad_(False)
    with pytest.raises(InputError, match="Pass an optimizer= that holds all"):
        unfreezing_under_a_scheduler(model, lambda *_: None, norm_weight_decay=0)


def test_a_model_that_its_owner_has_compiled_stays_one_graph():
    model = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3))
    config = TrainConfig(**SETTINGS | {"batch_size": 24, "max_steps": 2})
    Trainer(config, model=torch.compile(model, backend="eager", fullgraph=True), train_data=any_model.Again()).fit()
    assert model[1].num_batches_tracked == 2


def test_what_the_run_has_not_frozen_itself_follows_the_script_on_a_resume():
    class Staged(any_model.Unfrozen):
        def after_step(self, step, optimizer): ...

    with_trainer(Staged(), "run", max_steps=3)
    with_trainer(model := Staged().requires_grad_(True), "run")
    torch.testing.assert_close(model.state_dict(), plain_loop(any_model.Unfrozen)[-1], rtol=0, atol=1e-5)


def test_a_resume_names_a_layer_that_the_run_has_added_and_the_script_lacks():
    with_trainer(any_model.GivenANewLayer(), "run", max_steps=5)
    with pytest.raises(InputError, match=r"does not fit this model.*middle\.0\.weight"):
        with_trainer(any_model.GivenANewLayer(), "run")


def test_a_loop_that_adds_a_group_as_an_epoch_begins_resumes_inside_that_epoch():
    def train(output, max_steps=None):
        model = any_model.Case()
        with Loop(
            TrainConfig(**SETTINGS | {"global_batch_size": 12, "epochs": 3, "max_steps": max_steps}, output=output),
            DATA,
        ) as loop:
            optimizer = loop.optimizer(model, model.optimizer(model.head.parameters()))
            for epoch in loop.epochs():
                if epoch == 1:
                    optimizer.optimizer.add_param_group({"params": model.first.parameters()})
                for step in loop.steps():
                    for x, y in step:
                        optimizer.backward(model.loss(model(x), y))
                    optimizer.step()
        return model.state_dict()

    train("run", max_steps=3)
    torch.testing.assert_close(train("run"), whole := train("whole"), rtol=0, atol=0)
    assert not torch.equal(whole["first.weight"], any_model.Case().first.weight)


def test_with_a_reentrant_checkpoint_a_loops_backward_still_leaves_the_other_optimizer_alone():
    model = any_model.RecomputedTwice()
    with Loop(TrainConfig(**SETTINGS | {"batch_size": 24}, output="run"), DATA) as loop:
        mine, _ = (loop.optimizer(model, model.optimizer(part.parameters())) for part in (model.middle, model.head))
        next(loop.epochs())
        for x, y in next(loop.steps()):
            mine.backward(model.loss(model(x), y))
        assert model.middle.weight.grad is not None
        assert (model.head.weight.grad, model.head.weight.requires_grad) == (None, True)


def test_a_checkpointed_block_computes_again_with_the_same_kernels():
    """On a CPU, this convolution trains as a matrix product."""

    class Recomputed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    torch.manual_seed(0)
    model = Recomputed(nn.Conv2d(256, 256, 3), nn.BatchNorm2d(256), nn.Flatten(), nn.Linear(1024, 3))
    images, plain = torch.randn(24, 256, 4, 4), copy.deepcopy(model)
    model.settings, model.loss, model.done = {"lr": 0.1}, nn.functional.cross_entropy, torch.zeros(())
    model.after_step = lambda *_: None
    with_trainer(model, "run", torch.utils.data.TensorDataset(images, Y), batch_size=24, max_steps=1, weight_decay=0)
    nn.functional.cross_entropy(plain(images), Y).backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    torch.testing.assert_close(list(model.parameters()), list(plain.parameters()), rtol=0, atol=1e-5)
