"""Adaptive runs on a problem whose gradient noise is known. Each rank saves what it has seen in rank<R>.pt.

A sample's loss is |w - x|^2 / 2, so its gradient is w - x: the signal is |w - mean x|^2, and the variance that of x.
"""

import sys
import time

import torch
from torch import nn

from hvdtrain import Callback, Loop, TrainConfig, Trainer

ROWS = 0.5 + 4 * torch.randn(6000, 200, generator=torch.Generator().manual_seed(0))
SETTINGS = {"batch_size": 16, "epochs": 2, "schedule": "constant", "warmup_epochs": 0, "log_every": 1, "device": "cpu"}
GROWING = SETTINGS | {"global_batch_size": 32, "adaptive_batch": 192, "max_batch_size": 64, "epochs": 3, "lr": 0.01}


class Point(nn.Module):
    def __init__(self):
        super().__init__()
        self.halves = nn.ParameterList(torch.zeros(100) for _ in range(2))
        self.witness = nn.BatchNorm1d(1, affine=False)

    def forward(self, rows):
        self.witness(torch.ones(len(rows), 1))
        return (torch.cat(list(self.halves)) - rows).square().sum(1).mean() / 2


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.arange(len(ROWS)))


class SlowUpdate(torch.optim.SGD):
    """A step's fixed cost, so high that larger batches always pay."""

    def step(self):
        time.sleep(0.015)
        super().step()


class SlowAdam(torch.optim.Adam):
    def step(self):
        time.sleep(0.015)
        super().step()


def train(name, settings, *, optimizer=torch.optim.SGD, data=None, room=None):
    """`room` is the largest micro-batch that the last worker has memory for."""
    seen, pending, model = {}, [], Point()

    def step(model, indices):
        loss = model(ROWS[indices])
        if room and len(indices) > room + 1 and trainer.rank == trainer.world_size - 1:
            # In the middle of the backward pass, where some gradients may be on their way already.
            hook = model.halves[0].register_hook(lambda _: hook.remove() or torch.empty(2**45))
        if not room or len(indices) <= room + 1:
            pending.append(indices)
        return loss

    class Keep(Callback):
        def on_step(self, trainer):
            seen[trainer.step] = pending.copy()
            pending.clear()

    data = torch.arange(len(ROWS)) if data is None else data
    config = TrainConfig(**settings, output=name)
    trainer = Trainer(config, model=model, train_data=data, step=step, optimizer=optimizer, callbacks=[Keep()])
    trainer.fit()
    return trainer, {"seen": seen, "state": model.state_dict()}


def own_loop():
    model, seen = Point(), {}
    for steps in (130, None):
        with Loop(TrainConfig(**GROWING, max_steps=steps, output="loop"), torch.arange(len(ROWS))) as loop:
            optimizer = loop.optimizer(model, SlowUpdate(model.parameters(), lr=0.01))
            for _ in loop.epochs():
                for step in loop.steps():
                    seen[loop.step] = list(step)
                    for indices in step:
                        optimizer.backward(model(ROWS[indices]))
                    optimizer.step()
    return {"seen": seen, "state": model.state_dict()}


def only_cramped():
    trainer, found = train("cramped", GROWING, optimizer=SlowUpdate, room=32)
    torch.save({"cramped": found}, f"rank{trainer.rank}.pt")


def every_run():
    # Parts of 16, 16 and 8: unequal, and assigned unevenly to two workers. The weights stay where they are.
    still = SETTINGS | {"global_batch_size": 40, "adaptive_batch": 40, "lr": 0, "epochs": 3}
    trainer, _ = train("still", still)
    found = {}
    if trainer.world_size == 1:
        train("one part", still | {"batch_size": 40})
        train("fp16", still | {"precision": "fp16"})
    else:
        found["grown"] = train("grown", GROWING, optimizer=SlowUpdate)[1]
        found["cramped"] = train("cramped", GROWING, optimizer=SlowUpdate, room=32)[1]
    if trainer.world_size == 2:
        found["stream"] = train("stream", GROWING, optimizer=SlowUpdate, data=Stream(), room=32)[1]
        train("adam", GROWING | {"max_steps": 140}, optimizer=SlowAdam)
        found["loop"] = own_loop()
    torch.save(found, f"rank{trainer.rank}.pt")


if __name__ == "__main__":
    if sys.argv[1:] == ["only cramped"]:
        only_cramped()
    else:
        every_run()
