"""The flags of the scripts that people come from. They work, and stay out of --help."""

import argparse
from collections.abc import Sequence
from typing import Any

from hvdtrain.cluster import launcher
from hvdtrain.system.terminal import note

SPELLINGS = {
    "lr": ("--learning-rate",),
    "warmup_epochs": ("--num-warmup-epochs", "-we"),
    "loader_workers": ("--num-loader-threads",),
    "num_classes": ("--num-class",),
    "log_every": ("--print-freq", "-p"),
    "seed": ("--seed-num", "-seed"),
    "weight_decay": ("--wd",),
}


def with_dashes(words: Sequence[str]) -> list[str]:
    """Any flag may be written with underscores."""
    parts = (word.partition("=") for word in words)
    return [(name.replace("_", "-") if name.startswith("--") else name) + sign + value for name, sign, value in parts]


def add(parser: argparse.ArgumentParser, names: Sequence[str]) -> None:
    hidden: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
    for name in SPELLINGS.keys() & names:
        parser.add_argument(*SPELLINGS[name], dest=name, **hidden)
    if "device" in names:
        parser.add_argument("--no-cuda", dest="device", action="store_const", const="cpu", **hidden)
        parser.add_argument("--local-rank", **hidden)
        parser.add_argument("--gpu-device", **hidden)


def remark(words: Sequence[str]) -> None:
    used = {word.partition("=")[0] for word in with_dashes(words)}
    if launcher.rank():
        return
    if "--gpu-device" in used:
        note("--gpu_device has no effect: each worker takes the GPU of its local rank. Set CUDA_VISIBLE_DEVICES.")
    if "--learning-rate" in used and launcher.size() > 1:
        note("--learning-rate is the peak rate itself. If your script multiplied it by the workers, use --base-lr.")
