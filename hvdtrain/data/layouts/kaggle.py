"""Kaggle's copy of ImageNet, from any of the folders above its splits."""

from pathlib import Path

from hvdtrain.data.discovery.layout import Candidate


def recognise(candidate: Candidate) -> Path | None:
    ways = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC", "CLS-LOC")
    return next(filter(Path.is_dir, map(candidate.path.joinpath, ways)), None)
