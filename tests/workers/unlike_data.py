"""Gives each worker other data of several kinds, and data that only looks different."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import Subset

from hvdtrain import InputError, TrainConfig, Trainer
from hvdtrain.cluster import launcher


class Made:
    def __init__(self, sample, count=200):
        self.sample, self.count = sample, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.sample(index)


def ramp(start):
    return torch.linspace(start, start + 1, 300)


def main():
    rank, ended = launcher.rank(), {}
    same = Made(lambda n: (ramp(n), 0.5), 201)
    cases = {
        "floats": (Made(lambda n: (ramp(n), 0.37 * (n + 1) + 3.1 * rank)), None),
        "text": (Made(lambda n: (ramp(n), f"label {n + rank}")), None),
        "no targets": (Made(lambda n: ((n + rank) * ramp(0)).sin()[None]), None),
        "one index": (Subset(same, [*range(199), 199 + rank]), None),
        "validation": (same, Made(lambda n: (ramp(n), [0.1 + rank, 0.2]))),
        "last bits": (Made(lambda n: (ramp(n) * (1 + 1e-6 * rank), 0.3 + 1e-7 * rank)), None),
        "paths": (Made(lambda n: (ramp(n), f"/host{rank}/{n}.jpg", 1)), None),
        "unseeded noise": (Made(lambda n: (ramp(n) + np.random.default_rng().random(), 1)), None),
    }
    for name, (train, val) in cases.items():
        config = TrainConfig(max_steps=1, loader_workers=0, tensorboard=False, output=name)
        try:
            Trainer(config, model=nn.Linear(1, 1), train_data=train, val_data=val, step=lambda m, _: m.bias.sum()).fit()
            ended[name] = "trained"
        except InputError as error:
            ended[name] = str(error)
    torch.save(ended, f"rank{rank}.pt")


if __name__ == "__main__":
    main()
