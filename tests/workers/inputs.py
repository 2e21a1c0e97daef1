"""Exact runs on bands, oblong images and the user's transforms. With several workers, each is resumed in mid-epoch.

The argument is the folder that holds the data sets.
"""

import sys

import albumentations as A
import torch
from torchvision.transforms import v2

from hvdtrain import TrainConfig, Trainer

ROOT = sys.argv[1]
USUAL = {"arch": "small_cnn", "epochs": 2, "batch_size": 4, "global_batch_size": 12, "lr": 0.01, "data": f"{ROOT}/wide"}
FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
CASES = {
    "bands": ({"data": f"{ROOT}/bands", "min_crop_area": 0.3, "image_size": 12, "random_erase": 0.5}, {}),
    "padded": ({"image_size": "16x32", "resize_mode": "pad", "min_crop_area": 0.5, "channels": 1}, {}),
    "torchvision": (
        {},
        {
            "transform": v2.Compose([v2.RandomResizedCrop(16), *FLOATS, v2.GaussianNoise()]),
            "val_transform": v2.Compose([v2.RandomCrop(16), *FLOATS]),
        },
    ),
    "albumentations": (
        {"image_size": 16, "loader_workers": int(Trainer().world_size == 1)},
        {"transform": A.Compose([A.RandomCrop(16, 16), A.GaussNoise(), A.HorizontalFlip()])},
    ),
    "checkpointing": ({"arch": "timm:test_resnet", "image_size": 32, "drop_path": 0.2, "grad_checkpointing": True}, {}),
}

digests = {}
for name, (settings, parts) in CASES.items():
    config = TrainConfig(**USUAL | settings, exact=True, tensorboard=False, output=name)
    if Trainer().world_size > 1:
        Trainer(config.replace(max_steps=3), **parts).fit()
    result = Trainer(config, **parts).fit()
    digests[name] = result.model_digest, result.validation.loss
torch.save(digests, f"rank{Trainer().rank}.pt")
