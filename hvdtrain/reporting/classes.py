"""Works out and stores the results for each class, from the counts of (true class, answer) pairs."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from hvdtrain.data.targets.findings import LabelResult
from hvdtrain.system import files
from hvdtrain.system.csv_files import write_csv

CONFUSION, TABLE = "confusion.json", "per-class.csv"
Confusion = Mapping[tuple[int, int], int]


class ClassResult(NamedTuple):
    name: str
    total: int
    correct: int

    @property
    def acc1(self) -> float:
        return 100 * self.correct / self.total


def by_class(confusion: Confusion, classes: Sequence[str]) -> list[ClassResult]:
    """Returns the number of images and of right answers for each class that has images, in index order."""
    totals: Counter[int] = Counter()
    for (truth, _), count in confusion.items():
        totals[truth] += count
    return [ClassResult(name, totals[n], confusion.get((n, n), 0)) for n, name in enumerate(classes) if totals[n]]


def worst(confusion: Confusion, classes: Sequence[str], most: int) -> list[ClassResult]:
    flawed = [result for result in by_class(confusion, classes) if result.correct < result.total]
    return sorted(flawed, key=lambda result: (result.acc1, -result.total))[:most]


def most_confused(confusion: Confusion, classes: Sequence[str], most: int) -> list[tuple[str, str, int]]:
    names = dict(enumerate(classes))
    mistakes = sorted((-count, pair) for pair, count in confusion.items() if pair[0] != pair[1])[:most]
    return [
        (names.get(truth, str(truth)), names.get(answer, str(answer)), -count) for count, (truth, answer) in mistakes
    ]


def write(folder: Path, confusion: Confusion, classes: Sequence[str], step: int) -> None:
    counts = [[*pair, count] for pair, count in sorted(confusion.items())]
    files.write_text(
        folder / CONFUSION, json.dumps({"format_version": 1, "step": step, "classes": classes, "counts": counts})
    )
    rows = [(*result, round(result.acc1, 4)) for result in by_class(confusion, classes)]
    write_csv(folder / TABLE, [("class", "total", "correct", "acc1"), *rows])


def write_labels(folder: Path, labels: Sequence[LabelResult], classes: Sequence[str], step: int) -> None:
    content = {"format_version": 1, "step": step, "classes": classes, "counts": [], "labels": labels}
    files.write_text(folder / CONFUSION, json.dumps(content))
    rows = [
        (name, *x[:3], *(round(value, 4) for value in (x.precision, x.recall, x.f1, 100 * x.average_precision)))
        for name, x in zip(classes, labels, strict=False)
    ]
    write_csv(folder / TABLE, [("class", "total", "answered", "correct", "precision", "recall", "f1", "ap"), *rows])


def matrix(confusion: Confusion, classes: Sequence[str]) -> list[list[int]]:
    """Returns the confusion matrix, with a row for each true class and a column for each answer."""
    return [[confusion.get((truth, answer), 0) for answer in range(len(classes))] for truth in range(len(classes))]


def read(folder: Path) -> tuple[Confusion, list[LabelResult], list[str], int]:
    content = json.loads((folder / CONFUSION).read_bytes())
    confusion = {(truth, answer): count for truth, answer, count in content["counts"]}
    return confusion, [LabelResult(*x) for x in content.get("labels", ())], content["classes"], content["step"]
