"""A fine-tune of ELPV's defect probability with --regression, beside a plain timm loop on the same split.

    pip install elpv-dataset
    python -m benchmarks.regression [--seeds 3] [--epochs 3] [--side 64]

Every fifth of the 2,624 solar cells is for validation. Both sides train a pretrained ResNet-18 on whole images with
flips, by AdamW and a cosine, on the mean squared error of standardised targets. The last weights are scored.
"""

import argparse
import contextlib
import importlib.resources
import io
import statistics
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error

from hvdtrain import TrainConfig, Trainer

MODEL, BATCH, LR, DECAY = "resnet18.a1_in1k", 32, 1e-3, 0.01
METRICS = {"mae": mean_absolute_error, "rmse": root_mean_squared_error, "r2": r2_score}


def cells():
    """Returns each image's path and its defect probability, and whether it is for validation."""
    folder = Path(str(importlib.resources.files("elpv_dataset"))) / "data"
    rows = [line.split() for line in (folder / "labels.csv").read_text().splitlines()]
    is_val = np.arange(len(rows)) % 5 == 0
    return [folder / row[0] for row in rows], np.array([float(row[1]) for row in rows]), is_val


def ours(paths, values, is_val, seed, epochs, side):
    lines = [
        f"{path},{value},{'val' if held else 'train'}" for path, value, held in zip(paths, values, is_val, strict=True)
    ]
    Path("cells.csv").write_text("\n".join(["file,label,split", *lines]))
    data = {"data": "cells.csv", "regression": True, "arch": f"timm:{MODEL}", "pretrained": True}
    images = {"image_size": side, "resize_size": side, "interpolation": "bilinear", "hflip": 0.5, "vflip": 0.5}
    images["min_crop_area"] = 1
    optimizer = {"optimizer": "adamw", "lr": LR, "weight_decay": DECAY, "schedule": "cosine", "warmup_epochs": 0}
    run = {"epochs": epochs, "validate_every": epochs, "batch_size": BATCH, "seed": seed, "threads": 1}
    config = TrainConfig(**data, **images, **optimizer, **run, loader_workers=0, tensorboard=False)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return Trainer(config).fit().validation.metrics


def plain(paths, values, is_val, seed, epochs, side):
    torch.manual_seed(seed)
    model = timm.create_model(MODEL, pretrained=True, num_classes=1)
    pixels = np.stack([Image.open(path).convert("RGB").resize((side, side), Image.BILINEAR) for path in paths])
    mean, std = (torch.tensor(model.pretrained_cfg[name]) for name in ("mean", "std"))
    images = ((torch.from_numpy(pixels) / 255 - mean) / std).permute(0, 3, 1, 2)
    train, centre, spread = images[~is_val], values[~is_val].mean(), values[~is_val].std()
    targets = torch.tensor((values[~is_val] - centre) / spread, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=DECAY)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * -(-len(train) // BATCH))
    for _ in range(epochs):
        for rows in torch.randperm(len(train)).split(BATCH):
            batch = train[rows]
            for axis in (2, 3):
                batch = torch.where(torch.rand(len(rows), 1, 1, 1) < 0.5, batch.flip(axis), batch)
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(batch)[:, 0], targets[rows]).backward()
            optimizer.step()
            schedule.step()
    with torch.no_grad():
        answers = torch.cat([model.eval()(batch)[:, 0] for batch in images[is_val].split(BATCH)]).numpy()
    return {name: metric(values[is_val], answers * spread + centre) for name, metric in METRICS.items()}


def always_the_mean(_paths, values, is_val, *_):
    answers = np.full(is_val.sum(), values[~is_val].mean())
    return {name: metric(values[is_val], answers) for name, metric in METRICS.items()}


def summary(numbers):
    return f"{statistics.mean(numbers):.3f} ({min(numbers):.3f}-{max(numbers):.3f})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--side", type=int, default=64)
    asked = parser.parse_args()
    torch.set_num_threads(1)
    print("| | mae (range) | rmse (range) | r2 (range) |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for title, way in {"`--regression`": ours, "a plain timm loop": plain, "the mean": always_the_mean}.items():
            runs = [way(*cells(), seed, asked.epochs, asked.side) for seed in range(asked.seeds)]
            print(f"| {title} | {' | '.join(summary([run[name] for run in runs]) for name in METRICS)} |", flush=True)
