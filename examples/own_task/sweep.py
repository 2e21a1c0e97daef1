"""Tries a learning rate on each pair of workers, all at once.

mpirun -np 4 python examples/own_task/sweep.py
"""

import numpy as np
import torch
from mpi4py import MPI
from torch import nn
from torch.utils.data import TensorDataset

from hvdtrain import TrainConfig, Trainer

world = MPI.COMM_WORLD
pair = world.rank // 2
rate = 0.001 * 10**pair

torch.manual_seed(0)
x = torch.randn(1200, 10)
y = (x @ torch.randn(10, 3)).argmax(1)
trainer = Trainer(
    TrainConfig(epochs=2, lr=rate, output=f"runs/sweep/lr{rate:g}"),
    model=nn.Linear(10, 3),
    train_data=TensorDataset(x[:1000], y[:1000]),
    val_data=TensorDataset(x[1000:], y[1000:]),
    comm=world.Split(pair),
)
everyones = np.empty((world.size, 2))
world.Allgather(np.array([rate, trainer.fit().best.loss]), everyones)  # lower-case allgather would send pickles
losses = dict(everyones.tolist())
if world.rank == 0:
    print(f"The best rate is {min(losses, key=losses.get):g}, of {losses}")
