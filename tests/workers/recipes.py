"""Trains every recipe in one launch. Its arguments are a folder of real images, a prefix for the runs, and a step."""

import sys

from hvdtrain.cli import main
from tests.support.timm_parts import SMALL_MODELS


def _shrunk(family):
    return ["--image-size", "64", "--model-kwargs", *(f"{name}={x}" for name, x in SMALL_MODELS[family].items())]


# Only as much is overridden as a CPU needs.
SMALL = {
    "goyal": ["--image-size", "32"],
    "torchvision-v1": ["--image-size", "32"],
    "torchvision-v2": ["--image-size", "56"],
    "mobilevit": ["--image-size", "64"],
    "fast": ["--image-size", "64"],
    "lars-32k": ["--image-size", "32", "--arch", "small_cnn"],
    "speedrun": ["--epochs", "2"],
    "finetune": ["--image-size", "64", "--arch", "timm:resnet18.a1_in1k", "--freeze-backbone"],
    **{name: _shrunk(name.partition("-")[0]) for name in ("rsb-a1", "rsb-a2", "rsb-a3", "deit-small", "convnext-tiny")},
    "deit-base": [*_shrunk("deit"), "--teacher", "small_cnn", "--teacher-weights", "teacher.safetensors"],
    "finetune-vit": [*_shrunk("deit"), "--no-pretrained"],
}
# With --exact, each of a step's sums costs by the parameter.
SMALLER = {name: ["--arch", "small_cnn"] for name in ("goyal", "torchvision-v1", "torchvision-v2", "fast")}

if __name__ == "__main__":
    data, prefix, steps = sys.argv[1:]
    for recipe, flags in SMALL.items():
        words = ["--recipe", recipe, "--data", data, "-b", "2", "--global-batch-size", "6", "--log-every", "1", *flags]
        if prefix == "plain" and recipe not in SMALLER:
            continue
        words += [] if prefix == "plain" else ["--exact", *SMALLER.get(recipe, ())]
        assert main([*words, "--max-steps", steps, "--no-tensorboard", "--output", f"{prefix}/{recipe}"]) == 0
