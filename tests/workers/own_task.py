"""Users' own tasks and loops. `results` runs them all, and returns what this worker ends with."""

import os
import signal
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, MultiStepLR
from torch.utils.data import IterableDataset

import hvdtrain
from hvdtrain import Accumulator, Callback, Loop, Mean, Sum, TrainConfig, Trainer
from tests.support import toy

X = torch.randn(37, 3, generator=torch.Generator().manual_seed(0))
Y = X.sum(1, keepdim=True) + X[:, :1] ** 2
SETTINGS = {
    "batch_size": 3,
    "global_batch_size": 9,
    "epochs": 3,
    "lr": 0.05,
    "warmup_epochs": 0,
    "milestones": (30, 60, 80),
    "fit_schedule": False,
    "device": "cpu",
    "log_every": 1,
}
LENGTHS = (23, 0, 7)  # of the workers' own streams


class Rows(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return ((X[row], Y[row]) for row in self.rows)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.line, self.offsets, self.seen = nn.Linear(3, 1), nn.Embedding(9, 1, sparse=True), []

    def forward(self, x, kind=None):
        self.seen += x[:, 0].tolist() if self.training else []
        return self.line(x) + (0 if kind is None else self.offsets(kind))


class Stop(Callback):
    def on_step(self, trainer):
        if trainer.step == 1:
            signal.raise_signal(signal.SIGTERM)


def fit(name, data, *, parts=(), **settings):
    net = Net()
    config = TrainConfig(**SETTINGS | settings, output=name)
    trainer = Trainer(config, model=net, train_data=data, val_data=data, **{"loss": F.mse_loss} | dict(parts))
    try:
        result = trainer.fit()
    except SystemExit:
        return {"seen": net.seen}
    return {
        "state": net.state_dict(),
        "seen": net.seen,
        "metrics": result.validation.metrics,
        "total": result.validation.total,
        "rows": trainer.predict(data),
    }


def tasks(rank):
    dicts = [{"x": X[row], "kind": row % 9, "target": Y[row]} for row in range(37)]
    metrics = {
        "rmse": Mean(lambda outputs, targets: (outputs - targets) ** 2, then=lambda mean: mean**0.5),
        "above": Sum(lambda outputs, targets: outputs > targets),
        "positive": Mean(lambda outputs, targets: outputs[targets > 0]),
        "in order": lambda outputs, targets: torch.equal(targets, Y),
    }
    by_epoch = {"scheduler": lambda optimizer: MultiStepLR(optimizer, [1, 2], 0.5)}
    by_step = {"metrics": metrics, "scheduler": lambda optimizer: CosineAnnealingLR(optimizer, 12)}
    own = range(sum(LENGTHS[:rank]), sum(LENGTHS[: rank + 1]))
    ended = {
        "dicts": fit("dicts", dicts, parts=by_step, scheduler_interval="step"),
        "shared": fit("shared", Rows(range(37)), parts=by_epoch),
        "own": fit("own", Rows(own)),
        "own, stopped": fit("own again", Rows(own), parts={"callbacks": [Stop()]}),
        "own, resumed": fit("own again", Rows(own)),
    }
    fit("shared again", Rows(range(37)), parts=by_epoch, max_steps=6)
    return ended | {"shared, resumed": fit("shared again", Rows(range(37)), parts=by_epoch)}


def two_models():
    torch.manual_seed(0)
    return nn.Linear(3, 2), nn.Linear(2, 1)


def own_loop(name, stop_at=None):
    """Two optimizers in turn, whose losses each pass through both models."""
    with Loop(TrainConfig(**SETTINGS | {"schedule": "linear"}, output=name), list(zip(X, Y, strict=True))) as loop:
        first, second = two_models()
        first.bias.data += loop.rank
        optimizers = [
            loop.optimizer(first, torch.optim.SGD(first.parameters(), 1, momentum=0.5), schedule=True),
            loop.optimizer(second, torch.optim.Adam(second.parameters(), 0.01)),
        ]
        loop.keep(losses=(losses := Accumulator()))
        for _ in loop.epochs():
            for step in loop.steps():
                for optimizer in optimizers:
                    for x, y in step:
                        optimizer.backward(loss := F.mse_loss(second(first(x)), y))
                        losses.add(len(x), loss=loss)
                    optimizer.synchronize()
                    nn.utils.clip_grad_norm_(optimizer.optimizer.param_groups[0]["params"], 1)
                    optimizer.step()
                if loop.step + 1 == stop_at and loop.rank == loop.world_size - 1:
                    signal.raise_signal(signal.SIGTERM)
            loop.log(**losses.means())
            losses.reset()
        with torch.no_grad():
            rows = [hvdtrain.gather([second(first(x)) for x in loop.shard(X[:size])]) for size in (37, 2)]
    return {"state": nn.Sequential(first, second).state_dict(), "rows": rows}


OVERFLOWS_AT = 3


def tiny_gradients():
    torch.manual_seed(0)
    return nn.Linear(3, 1)


def half_loop(name, **settings):
    """Each step sees all rows. Without a loss scale, its gradients would be zero in fp16."""
    net = tiny_gradients()
    sizes = {"batch_size": 4, "global_batch_size": 37, "epochs": 6, "precision": "fp16"}
    with Loop(TrainConfig(**SETTINGS | sizes | settings, output=name), list(zip(X, Y, strict=True))) as loop:
        optimizer = loop.optimizer(net, torch.optim.SGD(net.parameters(), 1e6, momentum=0.5))
        for _ in loop.epochs():
            for step in loop.steps():
                for x, y in step:
                    with loop.autocast():
                        outputs = net(x)
                    assert outputs.dtype == torch.float16
                    overflows = loop.step == OVERFLOWS_AT and loop.rank == loop.world_size - 1
                    optimizer.backward(F.mse_loss(outputs.float(), y) * (1e7 if overflows else 1e-7))
                optimizer.synchronize()
                nn.utils.clip_grad_norm_(net.parameters(), 1)
                optimizer.step()
    return net.state_dict()


def collectives(rank):
    with hvdtrain.rank_zero_first():
        time.sleep(0.2 * (rank == 0))
        with open("order", "a") as file:
            file.write(str(rank))
    try:
        with hvdtrain.rank_zero_first():
            os.listdir("." if rank else "nowhere")
    except Exception as error:
        failure = str(error)
    count = LENGTHS[rank]
    return {
        "first": Path("order").read_text()[0],
        "failure": failure,
        "tensor": hvdtrain.gather(torch.full((count, 2), rank) if count else torch.tensor([])),
        "dict": hvdtrain.gather({"x": X[:count].bfloat16(), "names": [f"r{rank}"] * count} if count else None),
        "plain": hvdtrain.gather([(rank, "a")] * count),
        "nothing": hvdtrain.gather([]),
    }


def results():
    rank = toy.trainer().rank
    for stop_at in (3, 8):  # inside an epoch, and after an epoch's last step but before its log
        try:
            own_loop("loop again", stop_at)
            raise AssertionError("it did not stop")
        except SystemExit:
            pass
    loops = {"loop": own_loop("loop"), "loop, resumed": own_loop("loop again"), "half loop": half_loop("half")}
    return tasks(rank) | loops | collectives(rank)
