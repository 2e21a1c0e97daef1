"""`--lr auto` beside a grid of eight rates, on three real tasks with two pretrained models.

    pip install scikit-learn
    python -m benchmarks.lr_auto CIFAR_FOLDER FASHION_FOLDER WORK_FOLDER [--only grid|auto]

CIFAR_FOLDER has train/ and test/ with a folder for each class, and FASHION_FOLDER has Fashion-MNIST's IDX files. Each
run is `--recipe finetune` on a small subset at a small size, and its last weights are scored. WORK_FOLDER keeps the
subsets and the results, so that a finished run is not repeated.
"""

import argparse
import contextlib
import io
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import yaml
from PIL import Image
from sklearn.datasets import load_digits

from hvdtrain import TrainConfig, Trainer
from hvdtrain.data.layouts import idx
from hvdtrain.storage.tree import local

EACH_CLASS = {"train": 24, "val": 40}
RUN = {"recipe": "finetune", "image_size": 56, "epochs": 4, "validate_every": 4, "batch_size": 16, "hflip": 0}
MODELS = {"ResNet-18": "timm:resnet18.a1_in1k", "DINOv2-small": "hf:facebook/dinov2-small"}
GRIDS = {
    "ResNet-18": (1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 1e-2, 2e-2),
    "DINOv2-small": (2e-6, 5e-6, 1e-5, 2e-5, 5e-5, 1e-4, 2e-4, 5e-4),
}
# The recipe gives a new head on a transformer 25 times the backbone's rate, and so must the grid.
OF_GRID = {"ResNet-18": {}, "DINOv2-small": {"head_lr_factor": 25}}


def cifar(folder, split, label):
    classes = sorted((folder / {"train": "train", "val": "test"}[split]).iterdir())
    return [Image.open(path) for path in sorted(classes[label].iterdir())[: EACH_CLASS[split]]]


def fashion(folder, split, label):
    arrays = idx.read(local(str(folder)), split)
    rows = np.flatnonzero(np.asarray(arrays.labels()) == label)[: EACH_CLASS[split]]
    return [Image.fromarray(arrays.images[row]) for row in rows]


def digits(_folder, split, label):
    all_digits = load_digits()
    images = all_digits.images[all_digits.target == label]
    images = images[: EACH_CLASS[split]] if split == "train" else images[-EACH_CLASS[split] :]
    return [Image.fromarray((image * 15).astype(np.uint8)) for image in images]


def write_subset(read, source, target):
    for split in EACH_CLASS:
        for label in range(10):
            folder = target / split / str(label)
            folder.mkdir(parents=True)
            for number, image in enumerate(read(source, split, label)):
                image.save(folder / f"{number}.png")


def fit(data, arch, **settings):
    """Returns a run's rate, its accuracy, and the CPU seconds of all of it, with any search."""
    with tempfile.TemporaryDirectory() as run, contextlib.redirect_stdout(io.StringIO()):
        quiet = {"threads": 1, "loader_workers": 0, "tensorboard": False}
        config = TrainConfig(data=str(data), arch=arch, output=run, **RUN, **quiet, **settings)
        began = time.process_time()
        accuracy = Trainer(config).fit().validation.metrics["acc1"]
        seconds = time.process_time() - began
        lr = yaml.safe_load(Path(run, "config.yaml").read_text())["lr"]
    return {"lr": lr, "acc1": accuracy, "seconds": seconds}


def kept(work, task, model, lr):
    path = work / f"{task} {model} {lr}.json"
    if not path.exists():
        settings = {} if lr == "auto" else OF_GRID[model]
        path.write_text(json.dumps(fit(work / task, MODELS[model], lr=lr, **settings)))
    return json.loads(path.read_text())


def print_table(work, cases):
    print(
        "| Task | Model | Best of the grid | `--lr auto` | Points lost | Search, in runs |\n|---|---|--:|--:|--:|--:|"
    )
    lost, costs = [], []
    for task, model in cases:
        grid, auto = [kept(work, task, model, lr) for lr in GRIDS[model]], kept(work, task, model, "auto")
        best = max(grid, key=lambda run: run["acc1"])
        lost.append(best["acc1"] - auto["acc1"])
        costs.append(auto["seconds"] / statistics.median(run["seconds"] for run in grid) - 1)
        scores = " | ".join(f"{run['acc1']:.1f}% at {run['lr']:g}" for run in (best, auto))
        print(f"| {task} | {model} | {scores} | {lost[-1]:.1f} | {costs[-1]:.2f} |")
    print(f"| mean | | | | {statistics.mean(lost):.1f} | {statistics.mean(costs):.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("cifar", "fashion", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--only", choices=["grid", "auto"])
    asked = parser.parse_args()
    torch.set_num_threads(1)
    tasks = {"CIFAR-10": (cifar, asked.cifar), "Fashion-MNIST": (fashion, asked.fashion), "digits": (digits, None)}
    for task, (read, source) in tasks.items():
        if not (asked.work / task).exists():
            write_subset(read, source, asked.work / task)
    cases = [(task, model) for task in tasks for model in MODELS]
    for task, model in cases:
        for lr in {"grid": GRIDS[model], "auto": ["auto"], None: [*GRIDS[model], "auto"]}[asked.only]:
            print(task, model, kept(asked.work, task, model, lr), flush=True)
    if not asked.only:
        print_table(asked.work, cases)
