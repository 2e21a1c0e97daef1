"""Stores a regression model's answers in one validation: by target, by image, and as points for the report."""

import itertools
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hvdtrain.data.targets.findings import Estimates, TargetResult
from hvdtrain.data.targets.regression_names import PREDICTED
from hvdtrain.reporting import classes, mistakes
from hvdtrain.reporting.mistakes import Images
from hvdtrain.system import files, heartbeat
from hvdtrain.system.csv_files import write_csv

_MOST_POINTS = 1000  # of each target


class TargetPoints(NamedTuple):
    """One target's errors over the whole split, and the true value and the answer for some or all of its images."""

    name: str
    result: TargetResult
    truths: list[float]
    answers: list[float]


@heartbeat.doing("working", "writing the mistakes")
def write(folder: Path, found: Estimates, images: Images, names: list[str], step: int) -> None:
    """Writes the same four files as a classifier's validation does."""
    by_target = [(name, len(found.rows), *result) for name, result in zip(names, found.results, strict=True)]
    write_csv(folder / classes.TABLE, [("target", "total", *TargetResult._fields), *by_target])
    shown = np.linspace(0, len(found.rows) - 1, min(len(found.rows), _MOST_POINTS)).round().astype(int)
    points = zip(found.results, found.truths[shown].T.tolist(), found.answers[shown].T.tolist(), strict=True)
    targets = [result._asdict() | {"truths": truths, "answers": answers} for result, truths, answers in points]
    content = {"format_version": 1, "step": step, "classes": names, "counts": [], "targets": targets}
    files.write_text(folder / classes.CONFUSION, json.dumps(content))
    _write_images(folder, found, images, names)


def _write_images(folder: Path, found: Estimates, images: Images, names: list[str]) -> None:
    """Lists every image, the worst first. An error counts in units of its target's rmse, so that targets compare."""
    rmse = np.array([result.rmse or 1.0 for result in found.results])
    order = np.argsort(-np.abs((found.answers - found.truths) / rmse).max(1), kind="stable")
    rows, truths, answers = (values[order].tolist() for values in (found.rows, found.truths, found.answers))
    header = ["file", *(f"true_{name}" for name in names), *(PREDICTED + name for name in names)]
    lines = (
        [images.unique_name(row), *truth, *answer] for row, truth, answer in zip(rows, truths, answers, strict=True)
    )
    write_csv(folder / mistakes.TABLE, itertools.chain([header], lines))
    worst = [
        {
            "file": images.unique_name(row),
            "class": _in_words(truth),
            "answer": _in_words(answer),
            "confidence": None,
            "thumbnail": mistakes.thumbnail(images, row),
        }
        for row, truth, answer in zip(rows[: mistakes.THUMBNAILS], truths, answers, strict=False)
    ]
    files.write_text(folder / mistakes.WORST, json.dumps({"format_version": 1, "count": len(rows), "worst": worst}))


def _in_words(values: list[float]) -> str:
    return "|".join(f"{value:.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:.6g}" for value in values)


def read(folder: Path) -> list[TargetPoints]:
    """Returns what `write` has stored for each target, or nothing if the folder is a classifier's."""
    content: dict[str, Any] = json.loads((folder / classes.CONFUSION).read_bytes())
    return [
        TargetPoints(
            name=str(name),
            result=TargetResult(*(float(one[metric]) for metric in TargetResult._fields)),
            truths=list(map(float, one["truths"])),
            answers=list(map(float, one["answers"])),
        )
        for name, one in zip(content["classes"], content.get("targets", ()), strict=False)
    ]
