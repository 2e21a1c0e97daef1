"""An exact run with wrong labels under mixup, and one in folds. With several workers, each is stopped and resumed.

The argument is the data's folder.
"""

import sys
from unittest import mock

import torch

from hvdtrain import TrainConfig, Trainer
from hvdtrain.step import margins

SEVERAL = Trainer().world_size > 1
USUAL = {"data": sys.argv[1], "batch_size": 4, "global_batch_size": 12, "lr": 0.03, "exact": True, "image_size": 8}
CASES = {
    "mixed": {"epochs": 6, "mixup_alpha": 0.4, "cutmix_alpha": 1, "hold_out": 0},
    "folds": {"epochs": 2, "folds": 3},
}

results = {}
with mock.patch.object(margins, "_IMAGES_BETWEEN_EXCHANGES", 30 if SEVERAL else 1000):
    for name, settings in CASES.items():
        config = TrainConfig(**USUAL | settings, tensorboard=False, output=name)
        if SEVERAL:
            Trainer(config.replace(max_steps=3)).fit()
        result = Trainer(config).fit()
        results[name] = (
            result.model_digest,
            result.validation and (result.validation.metrics, result.validation.interval),
        )
torch.save(results, f"rank{Trainer().rank}.pt")
