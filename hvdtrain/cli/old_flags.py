"""Flags of the scripts that people come from. Mere spellings are declared with their setting."""

import argparse
from collections.abc import Sequence
from typing import Any

from hvdtrain.cluster import launcher
from hvdtrain.system.terminal import note


def with_dashes(words: Sequence[str]) -> list[str]:
    """Any flag may be written with underscores."""
    parts = (word.partition("=") for word in words)
    return [(name.replace("_", "-") if name.startswith("--") else name) + sign + value for name, sign, value in parts]


def add(parser: argparse.ArgumentParser, names: Sequence[str]) -> None:
    hidden: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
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
        note("--learning-rate is the peak itself. If your script multiplied it by the workers, use --base-lr.")
