"""What each ingredient of `--recipe speedrun` is worth: two epochs with all of them, and with one changed.

    python -m benchmarks.ingredients PHOTOS

PHOTOS is any data set of small photos that has a validation split. Finished runs are kept in --output.
"""

import argparse
from pathlib import Path
from statistics import mean

from hvdtrain import TrainConfig, Trainer

ALL = {"recipe": "speedrun", "epochs": 2, "validate_every": 2, "hflip": 0.5, "global_batch_size": 128}
MODEL = ("width=24", "depth=3")  # smaller than the recipe's, so that twelve runs take minutes
CHANGES = {
    "all": {},
    "adamw": {"optimizer": "adamw", "momentum": 0.9},
    "no-whitening": {"whiten": False},
    "random-flips": {"alternate_flips": False},
}


def scores(data: str, output: Path, name: str, seed: int) -> tuple[float, float]:
    """Returns a run's top-1, and that of the same weights with --flip-tta."""
    config = TrainConfig(**ALL | CHANGES[name], model_kwargs=MODEL, data=data, seed=seed, log_every=1000)
    result = Trainer(config.replace(output=output / f"{name}-{seed}")).fit()
    flipped = Trainer(TrainConfig(data=data, weights=result.output, flip_tta=True, batch_size=128)).validate()
    assert result.validation
    return result.validation.metrics["acc1"], flipped.metrics["acc1"]


def row(name: str, values: list[float]) -> str:
    return f"| {name} | {mean(values):.2f}% | {', '.join(f'{value:.2f}' for value in values)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--output", type=Path, default=Path("runs/ingredients"))
    options = parser.parse_args()
    found = {name: [scores(options.data, options.output, name, seed) for seed in range(3)] for name in CHANGES}
    print("| Run | Top-1 | Each seed |\n|---|--:|---|")
    for name, seeds in found.items():
        print(row(name, [plain for plain, _ in seeds]))
    print(row("all, with --flip-tta", [flipped for _, flipped in found["all"]]))
