"""Users' own tasks, metrics, streams and loops, on both engines, against plain PyTorch."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, MultiStepLR, ReduceLROnPlateau

from hvdtrain import InputError, Loop, TrainConfig, Trainer
from hvdtrain.cli import main
from hvdtrain.plan.steps import Plan, Progress
from tests.support import jobs, toy
from tests.workers import own_task
from tests.workers.own_task import LENGTHS, SETTINGS, Net, Rows, X, Y


@pytest.fixture(params=["1", "2", "3", "3 under torchrun"])
def ranks(request, ended):
    folder, found = ended[request.param]
    return [rank["own task"] | {"folder": folder} for rank in found]


def shuffled_steps():
    """37 rows in steps of 9, where the lone last one joins the step before."""
    requests = Plan(37, 37, 37, epochs=3).requests(Progress(), 0, 1)
    return [torch.from_numpy(order.indices).split([9, 9, 9, 10]) for order in requests]


def plain_fit(epochs, scheduler=None, *, each_step=False, with_kind=False):
    net = Net()
    net.offsets.sparse = False
    optimizer = torch.optim.SGD(net.parameters(), 0.05, momentum=0.9, weight_decay=1e-4)
    scheduler = scheduler and scheduler(optimizer)
    for steps in epochs:
        for number, rows in enumerate(steps, 1):
            optimizer.zero_grad()
            loss = F.mse_loss(net(X[rows], rows % 9 if with_kind else None), Y[rows], reduction="sum") / 9
            loss.backward()
            optimizer.step()
            if scheduler and (each_step or number == len(steps)):
                scheduler.step()
    return net.eval().requires_grad_(False)


def test_dict_samples_a_scheduler_and_every_kind_of_metric(ranks):
    net = plain_fit(
        shuffled_steps(), lambda optimizer: CosineAnnealingLR(optimizer, 12), each_step=True, with_kind=True
    )
    outputs = net(X, torch.arange(37) % 9)
    expected = {
        "rmse": F.mse_loss(outputs, Y).sqrt().item(),
        "above": (outputs > Y).sum().item(),
        "positive": outputs[Y > 0].mean().item(),
        "in order": 1,
    }
    for rank in ranks:
        toy.assert_same_state(rank["dicts"]["state"], net.state_dict())
        assert {name: rank["dicts"]["metrics"][name] for name in expected} == pytest.approx(expected, abs=1e-5)
        torch.testing.assert_close(rank["dicts"]["rows"], outputs)


def test_a_shared_stream_is_shared_out_and_resumes_exactly(ranks):
    net = plain_fit([torch.arange(37).split([9, 9, 9, 10])] * 3, lambda optimizer: MultiStepLR(optimizer, [1, 2], 0.5))
    assert sorted(x for rank in ranks for x in rank["shared"]["seen"]) == sorted(X[:, 0].tolist() * 3)
    for rank in ranks:
        toy.assert_same_state(rank["shared"]["state"], net.state_dict())
        toy.assert_same_state(rank["shared, resumed"]["state"], rank["shared"]["state"], parameters=0)
        torch.testing.assert_close(rank["shared"]["rows"], net(X))


def test_own_streams_of_unequal_length_give_each_sample_once_and_resume_exactly(ranks):
    rows = X[: sum(LENGTHS[: len(ranks)]), 0].tolist()
    assert sorted(x for rank in ranks for x in rank["own"]["seen"]) == sorted(rows * 3)
    for rank in ranks:
        assert rank["own"]["total"] == len(rank["own"]["rows"]) == len(rows)
        assert rank["own, stopped"]["seen"] + rank["own, resumed"]["seen"] == rank["own"]["seen"]
        toy.assert_same_state(rank["own, resumed"]["state"], ranks[0]["own"]["state"], parameters=0)
    if len(ranks) == 3:
        first, last = torch.arange(23).split(3), torch.arange(23, 30).split([3, 4])
        steps = [torch.cat([rows, *last[number : number + 1]]) for number, rows in enumerate(first)]
        toy.assert_same_state(ranks[0]["own"]["state"], plain_fit([steps] * 3).state_dict())


def test_an_own_loop_is_the_plain_loop_and_resumes_exactly(ranks):
    net = nn.Sequential(*own_task.two_models())
    optimizers = [torch.optim.SGD(net[0].parameters(), 1, momentum=0.5), torch.optim.Adam(net[1].parameters(), 0.01)]
    losses = [0.0] * 3
    for epoch, steps in enumerate(shuffled_steps()):
        for number, rows in enumerate(steps):
            optimizers[0].param_groups[0]["lr"] = 0.05 * (1 - (epoch + 9 * number / 37) / 3)
            for layer, optimizer in zip(net, optimizers, strict=True):
                net.zero_grad()
                ((loss := F.mse_loss(net(X[rows]), Y[rows], reduction="sum")) / 9).backward()
                nn.utils.clip_grad_norm_(layer.parameters(), 1)
                optimizer.step()
                losses[epoch] += loss.item() / 2 / 37
    for rank in ranks:
        toy.assert_same_state(rank["loop"]["state"], net.state_dict())
        toy.assert_same_state(rank["loop, resumed"]["state"], rank["loop"]["state"], parameters=0)
        torch.testing.assert_close(rank["loop"]["rows"], [net(X).detach(), net(X[:2]).detach()])
    for name in ("loop", "loop again"):
        logged = [
            (record["step"], record["values"]["loss"]) for record in jobs.records(ranks[0]["folder"] / name, "log")
        ]
        assert logged == [(step, pytest.approx(loss, abs=1e-5)) for step, loss in zip((4, 8, 12), losses, strict=True)]


def test_gather_takes_shards_of_any_size_and_rank_zero_goes_first(ranks):
    owners = [rank for rank, count in enumerate(LENGTHS[: len(ranks)]) for _ in range(count)]
    for rank in ranks:
        assert rank["tensor"].tolist() == [[owner, owner] for owner in owners]
        assert rank["tensor"].dtype == torch.int64
        assert rank["dict"]["names"] == [f"r{owner}" for owner in owners]
        assert rank["dict"]["x"].shape == (len(owners), 3)
        assert rank["plain"] == [(owner, "a") for owner in owners]
        assert (len(rank["nothing"]), rank["first"]) == (0, "0")
        assert "nowhere" in rank["failure"]


def test_own_streams_begin_the_epoch_again_on_another_worker_count(ended, capsys):
    saved = jobs.load(ended["3"][0] / "own/last.pt") | {
        "epoch": 2,
        "consumed": 6,
        "step": 17,
        "stream_positions": [3, 0, 3],
    }
    Path("run").mkdir()
    torch.save(saved | {"validated_step": 16}, "run/last.pt")
    assert own_task.fit("run", Rows(range(30)))["seen"] == X[:30, 0].tolist()
    assert "this epoch begins again" in capsys.readouterr().err


def test_a_scheduler_runs_behind_a_warmup_or_on_the_validation_loss():
    own_task.fit(
        "warm",
        Rows(range(18)),
        parts={"scheduler": lambda o: MultiStepLR(o, [1], 0.5)},
        warmup_epochs=2,
        warmup_start_factor=0,
    )
    assert [record["lr"] for record in jobs.records("warm", "step")] == pytest.approx(
        [0, 0, 0.0125, 0.0125, 0.025, 0.025]
    )
    plateau = {"scheduler": lambda optimizer: ReduceLROnPlateau(optimizer, patience=0, threshold=1)}
    own_task.fit("plateau", Rows(range(9)), parts=plateau, max_steps=2)
    own_task.fit("plateau", Rows(range(9)), parts=plateau)
    assert [record["lr"] for record in jobs.records("plateau", "step")] == pytest.approx([0.05, 0.005, 0.0005])


def test_training_leaves_the_global_generator_as_it_was():
    trainer, before = toy.trainer(), torch.get_rng_state()
    trainer.fit()
    trainer.validate()
    assert torch.equal(torch.get_rng_state(), before)


class Once(Rows):
    def __init__(self):
        super().__init__(iter(range(20)))


@pytest.mark.parametrize(
    ("parts", "settings", "message"),
    [
        ({"train_data": Once()}, {}, "must start from the beginning"),
        ({"train_data": X}, {}, "have no target"),
        ({"loss": nn.MSELoss(reduction="none")}, {}, r"must return a mean, but the loss is a tensor of shape \[3, 1\]"),
        ({"loss": None, "step": lambda model, batch: {}}, {}, "step= must return the mean loss"),
        ({"step": print}, {}, "Pass one of them"),
        ({"metrics": {"loss": max}}, {}, "cannot be called loss"),
        ({"metrics": {"mine": max}}, {"best_metric": "mine"}, "Set best_mode"),
        ({"scheduler": lambda optimizer: None}, {}, "must return a torch scheduler"),
        ({"comm": 3}, {}, "takes an mpi4py communicator"),
    ],
)
def test_wrong_parts_are_named(parts, settings, message):
    with pytest.raises(InputError, match=message):
        Trainer(
            TrainConfig(**SETTINGS | settings),
            **{"model": Net(), "train_data": Rows(range(9)), "loss": F.mse_loss} | parts,
        ).fit()


@pytest.mark.parametrize(
    ("inside", "after", "message"),
    [
        (lambda optimizer, loss: loss.backward(), lambda loop: None, r"not loss.backward\(\)"),
        (lambda optimizer, loss: optimizer.step(), lambda loop: None, "belongs after"),
        (lambda optimizer, loss: [optimizer.backward(loss), optimizer.backward(loss)], lambda loop: None, "once"),
        (lambda optimizer, loss: optimizer.backward(loss), lambda loop: loop.keep(), "comes too late"),
    ],
)
def test_a_loop_that_would_train_wrongly_is_refused(inside, after, message):
    with pytest.raises(InputError, match=message), Loop(TrainConfig(output="run", device="cpu"), X) as loop:
        net = nn.Linear(3, 1)
        optimizer = loop.optimizer(net, torch.optim.SGD(net.parameters()))
        for _ in loop.epochs():
            for step in loop.steps():
                for x in step:
                    inside(optimizer, net(x).mean())
                optimizer.step()
                after(loop)
    assert jobs.status("run")["state"] == "failed"


def test_a_loop_may_leave_an_epoch_early_and_its_run_is_not_a_trainers():
    def run():
        with Loop(TrainConfig(**SETTINGS, output="run"), X) as loop:
            for epoch in loop.epochs():
                for _ in loop.steps():
                    yield epoch, loop.step
                    break
                loop.log(mine=epoch)

    assert (list(run()), list(run())) == ([(0, 1), (1, 2), (2, 3)], [])
    assert main(["report", "run"]) == 0
    assert "<h3>mine</h3>" in Path("run/report.html").read_text()
    with pytest.raises(InputError, match="holds a run with other"):
        Trainer(TrainConfig(**SETTINGS, output="run"), model=Net(), train_data=X).fit()


def test_a_loop_that_is_left_early_keeps_its_last_epoch():
    for expected in (0, 1):
        with Loop(TrainConfig(**SETTINGS, output="run"), X) as loop:
            assert next(loop.epochs()) == expected
            assert len(list(loop.steps())) == 4


def test_a_loop_names_the_settings_that_it_ignores(capsys):
    with Loop(TrainConfig(**SETTINGS, clip_grad_norm=1, output="run"), X) as loop:
        next(loop.epochs())
    assert "--clip-grad-norm has no effect" in capsys.readouterr().err
