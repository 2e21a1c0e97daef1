"""32 times the batch on Fashion-MNIST, in the same epochs: what SGD, LARS and Muon lose.

    horovodrun -np 2 python examples/large_batch/optimizers.py

If it is stopped, the same command goes on.
"""

import argparse
from pathlib import Path
from statistics import mean

import torch
from study import network

from hvdtrain import TrainConfig, Trainer

LARS = {"optimizer": "lars", "weight_decay_on": "matrices", "opt_kwargs": ["trust_coeff=0.02"]}
MUON = {"optimizer": "muon", "weight_decay_on": "matrices", "weight_decay": 0.1, "momentum": 0.7, "head_lr_factor": 0.1}
# The global batch, the peak learning rate, and all else that differs.
VARIANTS = {
    "SGD at 128": (128, 0.05, {}),
    "SGD at 4,096": (4096, 0.15, {}),
    "LARS at 4,096": (4096, 2.0, LARS),
    "Muon at 4,096": (4096, 0.06, MUON | {"schedule": "linear", "warmup_epochs": 0.5}),
}


def train(options, batch, lr, optimizer, seed):
    torch.manual_seed(seed)
    config = TrainConfig(
        data=options.data,
        output=options.output / f"{optimizer.get('optimizer', 'sgd')}-batch{batch}-lr{lr}-seed{seed}",
        batch_size=64,
        global_batch_size=batch,
        epochs=options.epochs,
        validate_every=options.epochs,
        lr=lr,
        warmup_epochs=0 if batch == 128 else options.epochs / 4,
        schedule="cosine",
        seed=seed,
        log_every=1000,
    )
    return Trainer(config.replace(**optimizer), model=network()).fit().validation.metrics["acc1"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", default="fashion-mnist", help="or a folder of its IDX files")
    parser.add_argument("--output", type=Path, default=Path("runs/large-batch-optimizers"))
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    rows = ["| Optimizer and batch | Final top-1, mean | Each seed |", "|---|--:|---|"]
    for name, variant in VARIANTS.items():
        scores = [train(options, *variant, seed) for seed in range(options.seeds)]
        rows.append(f"| {name} | {mean(scores):.2f}% | {', '.join(f'{score:.2f}' for score in scores)} |")
    if Trainer().rank == 0:
        print("\n".join(rows))
