"""Exact runs with all of speedrun's ingredients, and with those of `fast`. Its arguments are a prefix and a step."""

import sys

from hvdtrain.cli import main

RUNS = {
    "speedrun": "--recipe speedrun --epochs 3 --hflip 0.5 --shift 2 --flip-tta --schedule poly",
    "fast": "--recipe fast --epochs 3 --arch timm:test_resnet --image-size 48 --optimizer muon --hflip 0.5",
}

if __name__ == "__main__":
    prefix, steps = sys.argv[1:]
    for name, flags in RUNS.items():
        usual = "--data data --exact -b 4 --global-batch-size 12 --loader-workers 0 --no-tensorboard"
        assert main([*flags.split(), *usual.split(), "--max-steps", steps, "--output", f"{prefix}/{name}"]) == 0
