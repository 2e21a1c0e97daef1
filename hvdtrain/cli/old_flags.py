"""Accepts flags of the Horovod example scripts that need more than an alias. Aliases are declared with each setting."""

import argparse
from collections.abc import Sequence
from typing import Any

from hvdtrain.cluster import launcher
from hvdtrain.system.terminal import note


def with_dashes(words: Sequence[str]) -> list[str]:
    """Replaces the underscores in each long flag's name with dashes, so that either spelling works."""
    parts = (word.partition("=") for word in words)
    return [(name.replace("_", "-") if name.startswith("--") else name) + sign + value for name, sign, value in parts]


def add(parser: argparse.ArgumentParser, names: Sequence[str]) -> None:
    hidden: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
    if "device" in names:
        parser.add_argument("--no-cuda", dest="device", action="store_const", const="cpu", **hidden)
        parser.add_argument("--local-rank", **hidden)
        parser.add_argument("--gpu-device", **hidden)


def note_differences(words: Sequence[str]) -> None:
    """Prints a note, on rank 0, for each flag of another script that does not mean here what it meant there."""
    used = {word.partition("=")[0] for word in with_dashes(words)}
    if launcher.rank():
        return
    if "--gpu-device" in used:
        note("--gpu_device has no effect: each worker takes the GPU of its local rank. Set CUDA_VISIBLE_DEVICES.")
    if "--learning-rate" in used and launcher.size() > 1:
        note("--learning-rate is the peak itself. If your script multiplied it by the workers, use --base-lr.")
