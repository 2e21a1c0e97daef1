"""Stores each validation image's outcome, and tests whether two runs differ on the same images beyond chance."""

import hashlib
import math
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from hvdtrain.data.targets.outcomes import Floats, Outcomes
from hvdtrain.system import files

FILE = "outcomes.safetensors"
TITLES = {"acc1": "top-1", "micro_f1": "micro F1", "mae": "mae"}
FLIP_TTA_MARK = "(with --flip-tta)"  # stands beside each score or answer that was made that way
_CHANCE = 0.05
_MOST_ENUMERATED, _DRAWS = 200, 20_000  # with more groups that differ, their sum is close enough to normal


class Stored(NamedTuple):
    outcomes: Outcomes  # whose `rows` are hashes of the images' names
    is_twin: NDArray[np.bool_]


def write(folder: Path, outcomes: Outcomes, keys: NDArray[np.int64], twins: NDArray[np.int64] | None) -> None:
    """Writes the outcomes under the images' `keys`, which are in the same order. `twins` are rows of the split."""
    arrays = {
        name: part for name, part in outcomes._replace(rows=keys)._asdict().items() if isinstance(part, np.ndarray)
    }
    arrays["is_twin"] = np.isin(outcomes.rows, () if twins is None else twins)
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    with files.replacing(folder / FILE) as file:
        file.write(safetensors.numpy.save(contiguous, {"format_version": "1", "metric": outcomes.metric}))


def read(folder: Path) -> Stored | None:
    try:
        with safetensors.safe_open(os.fspath(folder / FILE), "np") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            is_twin = arrays.pop("is_twin")
            return Stored(Outcomes(file.metadata()["metric"], **arrays), is_twin)
    except (OSError, KeyError, TypeError, safetensors.SafetensorError):
        return None


def keys_of(split: Any) -> NDArray[np.int64]:
    """Returns a hash of each sample's key."""
    return np.frombuffer(b"".join(hashlib.blake2b(key, digest_size=8).digest() for key in split.keys()), "<i8")  # noqa: SIM118


def by_class_names(outcomes: Outcomes, classes: Sequence[str]) -> Outcomes:
    """Replaces each class index by a checksum of the class's name, which stays the same when classes are added."""
    if outcomes.metric != "acc1" or outcomes.truths.max() >= len(classes):
        return outcomes
    codes = np.array([zlib.crc32(name.encode(errors="backslashreplace")) for name in classes], np.int64)
    return outcomes._replace(truths=codes[outcomes.truths])


def worded(metric: str, value: float) -> str:
    return f"{value:.4g}" if metric == "mae" else f"{value:.2f}%"


def chance_of(differences: Floats) -> float:
    """Returns how often a sum at least this far from 0 would come if each difference had a random sign.

    For images that are right or wrong, that is McNemar's exact test.
    """
    differences = differences[abs(differences) > 1e-9 * abs(differences).max(initial=0)]
    count, total = len(differences), abs(differences.sum())
    if not count:
        return 1.0
    if count > _MOST_ENUMERATED:
        return math.erfc(total / math.sqrt(2 * np.square(differences).sum()))
    if np.allclose(abs(differences), abs(differences[0]), atol=0):
        fewer = min(int((differences > 0).sum()), int((differences < 0).sum()))
        return min(1.0, 2 * sum(math.comb(count, wins) for wins in range(fewer + 1)) / 2**count)
    sums = np.random.default_rng(0).choice([-1.0, 1.0], (_DRAWS, count)) @ differences
    return (1 + int((abs(sums) >= total * (1 - 1e-9)).sum())) / (1 + _DRAWS)


def comparison(first: Stored | None, second: Stored | None, first_name: str, second_name: str) -> str | None:
    """Says in a sentence or two whether the second run scores differently from the first, on the images of both."""
    if not (first and second):
        return None
    ours, theirs, both = first.outcomes, second.outcomes, f"{first_name} and {second_name}"
    _, in_ours, in_theirs = np.intersect1d(ours.rows, theirs.rows, return_indices=True)
    is_alike = ours.truths[in_ours] == theirs.truths[in_theirs]
    if ours.metric != theirs.metric or 2 * is_alike.sum() <= min(len(ours.rows), len(theirs.rows)):
        return f"{both} were validated on different images or labels, so their scores cannot be compared."
    left_out = max(len(ours.rows), len(theirs.rows)) - int(is_alike.sum())
    ours, theirs = ours.only(in_ours[is_alike]), theirs.only(in_theirs[is_alike])
    grouped = ours if ours.groups is not None else theirs
    gap = theirs.score - ours.score
    differences = grouped.by_group(theirs.influences() - ours.influences() + gap / len(ours.rows))
    chance = chance_of(differences)
    verdict = "could be chance"
    if chance < _CHANCE:
        verdict = f"is beyond chance, in favour of {second_name if (gap > 0) == ours.is_percentage else first_name}"
    images = f"the same {len(ours.rows):,} images"
    if grouped.groups is not None:
        images += f" in {len(differences):,} groups"
    if left_out:
        images += f" (not the {left_out:,} that differ in name or label)"
    scores = " and ".join(worded(ours.metric, one.score) for one in (ours, theirs))
    return f"On {images}, {both} have {TITLES[ours.metric]} {scores}. The difference {verdict} (p = {chance:.2g})."
