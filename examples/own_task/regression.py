"""Finds y = 3x + 4 in a stream, with a learning rate each for the weight and the bias, and a torch scheduler.

horovodrun -np 2 python examples/own_task/regression.py
"""

import torch
from torch import nn
from torch.optim.lr_scheduler import MultiStepLR
from torch.utils.data import IterableDataset

from hvdtrain import TrainConfig, Trainer


class Points(IterableDataset):
    """An IterableDataset of noisy points. It needs no sharding: hvdtrain deals its batches out to the workers."""

    def __iter__(self):
        for _ in range(500):
            x = torch.randn(1)
            yield x, 3 * x + 4 + 0.1 * torch.randn(1)


line = nn.Linear(1, 1)
trainer = Trainer(
    TrainConfig(epochs=6, batch_size=16, output="runs/regression"),
    model=line,
    train_data=Points(),
    val_data=Points(),
    loss=nn.MSELoss(),
    optimizer=lambda _: torch.optim.SGD([{"params": line.weight, "lr": 0.1}, {"params": line.bias, "lr": 0.2}]),
    scheduler=lambda optimizer: MultiStepLR(optimizer, [3, 5]),
)
trainer.fit()
if trainer.rank == 0:
    print(f"y = {line.weight.item():.3f} x + {line.bias.item():.3f}")
