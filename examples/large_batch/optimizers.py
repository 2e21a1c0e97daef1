"""32 times the batch on Fashion-MNIST, in the same epochs: what SGD, LARS and Muon lose.

    horovodrun -np 2 python examples/large_batch/optimizers.py

If it is stopped, the same command goes on.
"""

from statistics import mean

from study import command_line, train

from hvdtrain import Trainer

LARS = {"optimizer": "lars", "weight_decay_on": "matrices", "opt_kwargs": ["trust_coeff=0.02"]}
MUON = {"optimizer": "muon", "weight_decay_on": "matrices", "weight_decay": 0.1, "momentum": 0.7, "head_lr_factor": 0.1}
# The global batch, the peak learning rate, and all else that differs.
VARIANTS = {
    "SGD at 128": (128, 0.05, {}),
    "SGD at 4,096": (4096, 0.15, {}),
    "LARS at 4,096": (4096, 2.0, LARS),
    "Muon at 4,096": (4096, 0.06, MUON | {"schedule": "linear", "warmup_epochs": 0.5}),
}


def final_top1(options, batch, lr, optimizer, seed):
    name = f"{optimizer.get('optimizer', 'sgd')}-batch{batch}-lr{lr}"
    settings = {"global_batch_size": batch, "lr": lr, "warmup_epochs": 0 if batch == 128 else options.epochs / 4}
    result = train(options, name, seed, validate_every=options.epochs, **settings | optimizer)
    return result.validation.metrics["acc1"]


if __name__ == "__main__":
    options = command_line(__doc__, "runs/large-batch-optimizers")
    rows = ["| Optimizer and batch | Final top-1, mean | Each seed |", "|---|--:|---|"]
    for name, variant in VARIANTS.items():
        scores = [final_top1(options, *variant, seed) for seed in range(options.seeds)]
        rows.append(f"| {name} | {mean(scores):.2f}% | {', '.join(f'{score:.2f}' for score in scores)} |")
    if Trainer().rank == 0:
        print("\n".join(rows))
