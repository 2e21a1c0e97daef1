import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from hvdtrain import Callback, InputError, TrainConfig, Trainer
from tests.support import jobs, toy


@pytest.mark.launch
def test_importing_starts_and_changes_nothing():
    program = (
        "import os, signal, sys, threading, torch\n"
        "state = lambda: (dict(os.environ), signal.getsignal(15), sys.excepthook, threading.active_count())\n"
        "before = state()\n"
        "from hvdtrain import *\n"
        "assert state() == before and 'horovod' not in sys.modules and not os.listdir()"
    )
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0


def test_fit_trains_the_model_in_place_and_fills_the_folder():
    net = toy.model()
    trainer = toy.trainer(net=net, log_every=5)
    result = trainer.fit()
    assert (result.step, result.epoch, result.output.parent) == (21, 3, Path("runs"))
    assert trainer.validate() == result.validation
    last, best = (jobs.load(result.output / name) for name in ("last.pt", "best.pt"))
    toy.assert_same_state(last["state_dict"], net.state_dict(), parameters=0, statistics=0)
    validations = jobs.records(result.output, "validation")
    assert [(record["step"], record["epoch"], record["total"]) for record in validations] == [
        (7, 0, 45),
        (14, 1, 45),
        (21, 2, 45),
    ]
    assert best["best_acc1"] == last["best_acc1"] == max(record["acc1"] for record in validations)
    steps = jobs.records(result.output, "step")
    assert [record["step"] for record in steps] == [1, 5, 7, 10, 14, 15, 20, 21]
    assert sum(record["images"] for record in steps) == 3 * toy.SIZE
    assert jobs.status(result.output)["state"] == "finished"
    assert (net[1].momentum, net[4].momentum) == (0.1, None)


def test_best_pt_keeps_the_best_epoch_when_a_later_one_is_worse():
    class Ruin(Callback):
        def on_step(self, trainer):
            if trainer.step == 21:
                trainer.model[7].weight.data.neg_()

    result = toy.trainer("run", callbacks=[Ruin()]).fit()
    assert result.best.correct_top1 > result.validation.correct_top1
    assert toy.trainer(weights="run/best.pt").validate() == result.best


def test_a_users_optimizer_keeps_its_groups_rates_as_peaks():
    torch.manual_seed(0)
    net, x = nn.Linear(1, 1), torch.randn(64, 1)
    data = TensorDataset(x, 3 * x + 4)
    trainer = Trainer(
        TrainConfig(epochs=20, batch_size=16, schedule="constant", device="cpu"),
        model=net,
        train_data=data,
        val_data=data,
        loss=F.mse_loss,
        optimizer=lambda _: torch.optim.SGD([{"params": net.weight, "lr": 0.1}, {"params": net.bias, "lr": 0.2}]),
    )
    result = trainer.fit()
    assert [group["lr"] for group in trainer.optimizer.param_groups] == pytest.approx([0.1, 0.2])
    assert (net.weight.item(), net.bias.item()) == pytest.approx((3, 4), abs=1e-3)
    assert result.best.loss < 1e-5


def test_a_frozen_batchnorm_stays_frozen():
    net = toy.model()
    net[1].eval().running_mean.fill_(0.3)
    toy.trainer(net=net).fit()
    assert torch.equal(net[1].running_mean, torch.full([6], 0.3))
    assert (net[1].num_batches_tracked, net[4].num_batches_tracked) == (0, 21)


def test_a_lazy_model_trains_in_bf16():
    net = nn.Sequential(nn.Flatten(), nn.LazyLinear(7))
    toy.trainer("run", net=net, precision="bf16", lr=0.01).fit()
    first, *_, last = jobs.records("run", "validation")
    assert last["loss"] < first["loss"]


def test_a_step_neither_reads_the_device_nor_sums_metrics(monkeypatch):
    reads = []
    for name in ("item", "tolist", "cpu"):
        real = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda x, real=real: reads.append(x.shape) or real(x))

    class Count(Callback):
        def on_step(self, trainer):
            by_step[trainer.step] = reads.copy()
            reads.clear()

    by_step = {}
    toy.trainer(log_every=100, max_steps=6, callbacks=[Count()]).fit()
    assert [len(by_step[step]) for step in range(2, 7)] == [0] * 5


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"train_data": DataLoader(toy.Images())}, "pass its .dataset"),
        ({"train_data": []}, "train_data is empty"),
        ({"val_data": toy.Images()}, "nothing to train on"),
        ({"train_data": toy.Images(), "model": None}, "has no .classes"),
        ({"train_data": toy.Images(), "optimizer": torch.optim.SGD(toy.model().parameters())}, "takes a function"),
    ],
)
def test_wrong_parts_are_named_and_leave_no_folder(parts, message):
    with pytest.raises(InputError, match=message):
        Trainer(TrainConfig(arch="small_cnn"), **{"model": toy.model()} | parts).fit()
    assert not Path("runs").exists()


def test_ema_without_weights_points_to_the_setting_that_averages():
    with pytest.raises(InputError, match="give --ema-decay"):
        toy.trainer("run", ema=True).fit()
