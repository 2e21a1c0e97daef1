"""32 times the batch on Fashion-MNIST, in the same epochs: what SGD, LARS and Muon lose.

    horovodrun -np 2 python examples/large_batch/optimizers.py

If it is stopped, the same command goes on.
"""

from statistics import mean

from study import command_line, train

from hvdtrain import Trainer

LARS = {"optimizer": "lars", "weight_decay_on": "matrices", "opt_kwargs": ["trust_coeff=0.02"]}
MUON = {
    "optimizer": "muon",
    "momentum": 0.8,
    "opt_betas": (0.8, 0.95),
    "weight_decay": 0.3,
    "weight_decay_on": "matrices",
    "head_lr_factor": 0.2,
    "schedule": "linear",
    "warmup_start_lr": 0,
}
WHITENED = {"whiten": True, "arch": "study:network"}  # hvdtrain whitens only a model that it builds itself
# The global batch, the peak learning rate, the share of the run that warms up, and all else that differs.
VARIANTS = {
    "SGD at 128": (128, 0.05, 0, {}),
    "SGD at 4,096": (4096, 0.15, 0.25, {}),
    "LARS at 4,096": (4096, 2.0, 0.25, LARS),
    "Muon at 4,096": (4096, 0.08, 0.2, MUON),
    "SGD at 128, whitened": (128, 0.05, 0, WHITENED),
    "Muon at 4,096, whitened": (4096, 0.08, 0.2, MUON | WHITENED),
}


def final_top1(options, batch, lr, warmup, others, seed):
    name = f"{others.get('optimizer', 'sgd')}-batch{batch}-lr{lr}{'-whitened' if 'whiten' in others else ''}"
    settings = {"global_batch_size": batch, "lr": lr, "warmup_epochs": warmup * options.epochs}
    result = train(options, name, seed, validate_every=options.epochs, **settings | others)
    return result.validation.metrics["acc1"]


if __name__ == "__main__":
    options = command_line(__doc__, "runs/large-batch-optimizers")
    rows = ["| Optimizer and batch | Final top-1, mean | Each seed |", "|---|--:|---|"]
    for name, variant in VARIANTS.items():
        scores = [final_top1(options, *variant, seed) for seed in range(options.seeds)]
        rows.append(f"| {name} | {mean(scores):.2f}% | {', '.join(f'{score:.2f}' for score in scores)} |")
    if Trainer().rank == 0:
        print("\n".join(rows))
