"""Times whole jobs on 2 workers to an accuracy: `--recipe speedrun` and Muon against their peers.

    python -m benchmarks.time_to_accuracy fashion FASHION_MNIST --release CHECKOUT_OF_0.2.0
    python -m benchmarks.time_to_accuracy cifar CIFAR10
    python -m benchmarks.time_to_accuracy vit FASHION_MNIST

CIFAR10 has the class folders train/ and test/. Finished jobs are kept in --output, so a stopped comparison goes on.
"""

import argparse
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

from hvdtrain.recipes.speedrun import for_length
from hvdtrain.system.keywords import keywords

KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": "4000000000", "MALLOC_MMAP_MAX_": "0"}  # as hvdtrain does for itself
SEEDS = (0, 1, 2)
SHORT, LONG, ON_CIFAR = 1, 13, 4  # the epochs of speedrun
SGD_RATES = (0.05, 0.1, 0.2, 0.4, 0.8)
VIT_RATES = (0.002, 0.005, 0.0125)
VIT_EPOCHS = {"adamw": 4, "muon": 2}
VIT = (
    "--arch timm:vit_tiny_patch16_224 --model-kwargs patch_size=7 embed_dim=64 depth=4 num_heads=4 mlp_ratio=2 "
    "--batch-size 128 --val-batch-size 256 --schedule linear --weight-decay 0.05 --weight-decay-on matrices --shift 0"
)


class Result(NamedTuple):
    top1: float  # of the last weights
    seconds: float


class Jobs:
    def __init__(self, data: Path, output: Path) -> None:
        self.data, self.output = data.resolve(), output.resolve()
        self.output.mkdir(parents=True, exist_ok=True)

    def timed(self, command: str, checkout: Path | None = None, **environment: str) -> Result:
        kept = self.output / f"{hashlib.sha256(command.encode()).hexdigest()[:12]}.json"
        if not kept.exists():
            shutil.rmtree(self.output / "run", ignore_errors=True)
            settings = os.environ | {"OMP_NUM_THREADS": "1"} | environment
            began = time.monotonic()
            printed = subprocess.check_output(command.split(), cwd=checkout, env=settings, text=True, timeout=3600)
            seconds = time.monotonic() - began
            top1 = float(re.findall(r"(?:^|validation  )top-1 ([\d.]+)", printed, re.MULTILINE)[-1])
            kept.write_text(json.dumps({"command": command, "top1": top1, "seconds": seconds}))
            print(f"{top1:.2f}% in {seconds:.1f} s: {command}", file=sys.stderr, flush=True)
        saved = json.loads(kept.read_text())
        return Result(saved["top1"], saved["seconds"])

    def ours(self, flags: str, seed: int, checkout: Path | None = None) -> Result:
        places = f"--data {self.data} --output {self.output / 'run'}"
        return self.timed(f"horovodrun -np 2 {sys.executable} -m hvdtrain {places} {flags} --seed {seed}", checkout)

    def ddp(self, lr: float, seed: int) -> Result:
        model = keywords(for_length(ON_CIFAR)["model_kwargs"])
        launcher = "torchrun --master-addr 127.0.0.1 --nproc-per-node 2 -m benchmarks.peers.small_images_ddp"
        return self.timed(f"{launcher} {self.data} 10 {lr} {seed} {model['width']} {model['depth']}", **KEEP_MEMORY)


def fashion(jobs: Jobs, release: Path) -> list[dict[str, Result]]:
    def one_round(seed: int) -> dict[str, Result]:
        found = {"0.2.0, 5 epochs": jobs.ours("--arch small_cnn --epochs 5", seed, release)}
        return found | {
            f"speedrun --epochs {n}": jobs.ours(f"--recipe speedrun --epochs {n}", seed) for n in (SHORT, LONG)
        }

    return [one_round(seed) for seed in SEEDS]


def cifar(jobs: Jobs, rates: Sequence[float]) -> list[dict[str, Result]]:
    lr = max(rates, key=lambda lr: jobs.ddp(lr, SEEDS[0]).top1)
    flags = f"--recipe speedrun --epochs {ON_CIFAR} --hflip 0.5"

    def one_round(seed: int) -> dict[str, Result]:
        return {
            f"DDP at {lr}": jobs.ddp(lr, seed),
            "speedrun": jobs.ours(flags, seed),
            "speedrun with --flip-tta": jobs.ours(f"{flags} --flip-tta", seed),
        }

    return [one_round(seed) for seed in SEEDS]


def vit(jobs: Jobs) -> list[dict[str, Result]]:
    def run(optimizer: str, lr: float, seed: int) -> Result:
        return jobs.ours(f"{VIT} --optimizer {optimizer} --epochs {VIT_EPOCHS[optimizer]} --lr {lr}", seed)

    def best_rate(optimizer: str) -> float:
        return max(VIT_RATES, key=lambda lr: run(optimizer, lr, SEEDS[0]).top1)

    rates = {optimizer: best_rate(optimizer) for optimizer in VIT_EPOCHS}
    return [{f"{name} at {lr}": run(name, lr, seed) for name, lr in rates.items()} for seed in SEEDS]


def show(rounds: list[dict[str, Result]]) -> None:
    """Prints a row for each side, with its time as a share of the first side's in the same round."""
    print("| | Top-1 | Each seed | Seconds | Share of the time |\n|---|--:|---|--:|--:|")
    first = next(iter(rounds[0]))
    for name in rounds[0]:
        scores, seconds = zip(*(one[name] for one in rounds), strict=True)
        shares = [one[name].seconds / one[first].seconds for one in rounds]
        each = ", ".join(f"{score:.2f}" for score in scores)
        share = f"{median(shares):.2f} ({min(shares):.2f}-{max(shares):.2f})"
        print(f"| {name} | {mean(scores):.2f}% | {each} | {median(seconds):.0f} | {share} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("comparison", choices=["fashion", "cifar", "vit"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--release", type=Path, help="a checkout of 0.2.0, for fashion")
    parser.add_argument("--rates", type=float, nargs="+", default=SGD_RATES, help="what the peer tries, for cifar")
    parser.add_argument("--output", type=Path, default=Path("runs/time-to-accuracy"))
    options = parser.parse_args()
    jobs = Jobs(options.data, options.output)
    if options.comparison != "fashion":
        show(cifar(jobs, options.rates) if options.comparison == "cifar" else vit(jobs))
    elif options.release:
        show(fashion(jobs, options.release))
    else:
        parser.error("fashion needs --release")
