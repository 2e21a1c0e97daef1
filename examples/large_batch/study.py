"""Goyal et al.'s finding on Fashion-MNIST: a large batch matches a small one, if its scaled rate is warmed up.

    horovodrun -np 2 python examples/large_batch/study.py

If it is stopped, the same command goes on.
"""

import argparse
import json
from pathlib import Path
from statistics import mean

import torch
from matplotlib.figure import Figure
from torch import nn

from hvdtrain import TrainConfig, Trainer

# Global batch, and the share of the run that warms up. The learning rate is always 0.1 x batch / 256.
VARIANTS = {
    "128": (128, 0),
    "1,024 with warmup": (1024, 0.25),
    "1,024 without warmup": (1024, 0),
}


def network(num_classes=10):
    layers = []
    for before, width in ((3, 16), (16, 32), (32, 64)):
        convolution = nn.Conv2d(before, width, 3, padding=1, bias=False)
        layers += [convolution, nn.MaxPool2d(2, ceil_mode=True), nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4 * 4, num_classes))


def train(options, name, seed, **settings):
    """Trains the network in micro-batches of 64, by default with a cosine, and returns the run's result."""
    torch.manual_seed(seed)
    config = TrainConfig(
        data=options.data,
        output=options.output / f"{name}-seed{seed}",
        batch_size=64,
        epochs=options.epochs,
        schedule="cosine",
        seed=seed,
        log_every=1000,
    )
    return Trainer(config.replace(**settings), model=None if "arch" in settings else network()).fit()


def command_line(description, output):
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--data", default="fashion-mnist", help="or a folder of its IDX files")
    parser.add_argument("--output", type=Path, default=Path(output))
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--seeds", type=int, default=3)
    return parser.parse_args()


def accuracies(folder):
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [record["acc1"] for record in records if record["event"] == "validation"]


def show(curves, path):
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    print("| Batch | Final top-1, mean | Each seed |\n|---|--:|---|")
    for name, seeds in curves.items():
        by_epoch = list(zip(*seeds, strict=True))
        epochs, final = range(1, len(by_epoch) + 1), by_epoch[-1]
        axes.plot(epochs, [mean(values) for values in by_epoch], "o-", label=f"batch {name}: {mean(final):.2f}%")
        axes.fill_between(
            epochs, [min(values) for values in by_epoch], [max(values) for values in by_epoch], alpha=0.15
        )
        print(f"| {name} | {mean(final):.2f}% | {', '.join(f'{value:.2f}' for value in final)} |")
    axes.set(xlabel="epoch", ylabel="top-1 on the test images, %", title=f"Mean and range of {len(final)} seeds")
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)
    print(f"The plot is {path}")


if __name__ == "__main__":
    options = command_line(__doc__, "runs/large-batch")
    folders = {name: [] for name in VARIANTS}
    for seed in range(options.seeds):
        for name, (batch, share) in VARIANTS.items():
            warmup = {"warmup_epochs": share * options.epochs, "warmup_start_lr": 0.05}  # from the small batch's rate
            result = train(options, f"batch{batch}-warmup{share}", seed, global_batch_size=batch, **warmup)
            folders[name].append(result.output)
    if Trainer().rank == 0:
        show({name: list(map(accuracies, runs)) for name, runs in folders.items()}, options.output / "accuracy.png")
