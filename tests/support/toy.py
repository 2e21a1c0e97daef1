"""A model and data small enough for hundreds of steps a second, with all that makes training hard to repeat."""

import random

import numpy as np
import torch
from torch import nn

from hvdtrain import TrainConfig, Trainer

SETTINGS = {
    "batch_size": 8,
    "global_batch_size": 32,
    "epochs": 3,
    "lr": 0.05,
    "warmup_epochs": 1,
    "schedule": "cosine",
    "weight_decay": 0.01,
    "log_every": 1,
    "device": "cpu",
}
SIZE = 203  # seven steps an epoch, of which the last has one whole and one short micro-batch


class Images(torch.utils.data.Dataset):
    def __init__(self, size=SIZE, augment=True, seed=0):
        generator = torch.Generator().manual_seed(seed)
        self.labels = torch.randint(7, (size,), generator=generator)
        self.images = torch.randn(size, 3, 6, 6, generator=generator) + self.labels.view(-1, 1, 1, 1) / 3
        self.augment = augment

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.images[index]
        if self.augment:
            image = image + 0.1 * (torch.randn_like(image) + random.random() + np.random.rand())
        return image, self.labels[index]


def model(dropout=0.25, seed=0):
    """Smooth throughout, since a ReLU at zero can turn a rounding error into a visible one."""
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Conv2d(3, 6, 3),
        nn.BatchNorm2d(6),
        nn.Tanh(),
        nn.Conv2d(6, 4, 3),
        nn.BatchNorm2d(4, momentum=None),
        nn.Dropout(dropout),
        nn.Flatten(),
        nn.Linear(16, 7),
    )


def pooling_model(pooling=nn.AdaptiveAvgPool2d):
    """Has a pooling layer whose windows overlap, as VGG's can."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.Tanh(), pooling(2), nn.Flatten(), nn.Linear(16, 7))


def trainer(output=None, *, net=None, train=None, val=None, callbacks=(), optimizer=None, **settings):
    return Trainer(
        TrainConfig(**SETTINGS | settings, output=output),
        model=model() if net is None else net,
        train_data=train or Images(),
        val_data=val or Images(45, augment=False, seed=1),
        callbacks=callbacks,
        optimizer=optimizer,
    )


def assert_same_state(actual, expected, *, parameters=1e-5, statistics=1e-5):
    assert actual.keys() == expected.keys()
    for name in expected:
        tolerance = statistics if "running" in name else parameters
        torch.testing.assert_close(actual[name], expected[name], rtol=0, atol=tolerance, msg=f"{name}: {{}}".format)
