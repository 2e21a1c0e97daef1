"""Reads a run's folder back into the curves and tables that the report shows."""

import contextlib
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray

from hvdtrain.data.targets.findings import LabelResult
from hvdtrain.errors import InputError
from hvdtrain.reporting import classes, estimates, mistakes, outcomes, suspects
from hvdtrain.reporting.estimates import TargetPoints
from hvdtrain.reporting.records import METRICS, STARTS, STATUS, batches
from hvdtrain.reporting.series import Series
from hvdtrain.system import files, limits

Record = dict[str, Any]
_DAMAGED = (OSError, ValueError, TypeError, KeyError, RecursionError, yaml.YAMLError)
_WAY_OF_SCORING = ("total", "flip_tta", "class_subset")

SHARES = ("data_wait", "compute", "communication_wait")


class Events:
    """Sums up the records of one kind in metrics.jsonl in bounded memory: their curves, the best and the last."""

    def __init__(self) -> None:
        self.curves: defaultdict[str, Series] = defaultdict(Series)
        self.last: Record | None = None  # that has a loss or a speed
        self.best_acc1: float | None = None
        self.best_map: float | None = None
        self.best_r2: float | None = None
        self.least_loss: float | None = None
        self._first, self._sums = np.zeros(2 + len(SHARES)), np.zeros(2 + len(SHARES))

    def add(self, records: list[Record]) -> None:
        columns = {name: _column(records, name) for name in dict.fromkeys(itertools.chain(*records))}

        def column(name: str) -> NDArray[np.float64]:
            return columns.get(name, np.full(len(records), np.nan))

        epochs = np.where(column("epochs_done") > 0, column("epochs_done"), np.nan_to_num(column("epoch")) + 1)
        for name, values in columns.items():
            self.curves[name].extend(epochs, values)
        is_timed, is_scored = column("images_per_s") > 0, np.isfinite(column("loss"))
        if is_timed.any():
            images, speed, *shares = (np.nan_to_num(column(x)[is_timed]) for x in ("images", "images_per_s", *SHARES))
            terms = np.array([images, images / speed, *(share * images / speed for share in shares)])
            self._first = self._first if self._sums.any() else terms[:, 0]
            self._sums += terms.sum(1)
        if len(rows := np.flatnonzero(is_timed if is_timed.any() else is_scored)):
            self.last = records[rows[-1]]
        accuracies = column("acc1")[is_scored & (column("correct_top5") > 0)].tolist()
        self.best_acc1 = extreme(max, [self.best_acc1, *accuracies])
        self.best_map = extreme(max, [self.best_map, *column("mAP")[np.isfinite(column("mAP"))].tolist()])
        self.best_r2 = extreme(max, [self.best_r2, *column("r2")[np.isfinite(column("r2"))].tolist()])
        self.least_loss = extreme(min, [self.least_loss, *column("loss")[is_scored].tolist()])

    @property
    def seconds(self) -> float:
        return self._sums[1]

    def steady(self) -> list[float] | None:
        """Returns the images a second and each share of the time, leaving out the first record with its start-up."""
        images, seconds, *shares = self._sums - self._first if self._sums[1] > self._first[1] else self._sums
        return [value / seconds for value in (images, *shares)] if seconds else None


def extreme(which: Callable[..., Any], values: Iterable[float | None]) -> float | None:
    return which((value for value in values if value is not None), default=None)


def _column(records: list[Record], name: str) -> NDArray[np.float64]:
    values = [record.get(name) for record in records]
    if not set(map(type, values)) <= {int, float, type(None)}:
        values = [value if isinstance(value, int | float) else None for value in values]
    return np.array(values, np.float64)


@dataclass
class History:
    """Everything that the report shows about one run."""

    name: str
    events: dict[tuple[str, bool], Events]  # by their kind, and whether they are of `eval`
    starts: list[Record]
    settings: Record = field(default_factory=dict)
    state: str = ""
    confusion: classes.Confusion = field(default_factory=dict)
    labels: list[LabelResult] = field(default_factory=list)
    targets: list[TargetPoints] = field(default_factory=list)  # of a regression
    mistakes: tuple[int, list[Record]] = (0, [])  # their number, and the worst
    classes: list[str] = field(default_factory=list)
    confusion_step: int = 0
    scored: outcomes.Stored | None = None
    suspects: list[Record] = field(default_factory=list)

    @property
    def has_trained(self) -> bool:
        """Whether the folder has records of training, and not only those of `eval` or of pooled folds."""
        return any(not is_of_eval for _, is_of_eval in self.events)

    @property
    def _last_score(self) -> Record:
        return self.of("validation").last or self.of("test").last or {}

    @property
    def flip_tta(self) -> bool:
        """Whether the run was scored on mirror images too."""
        return bool(self._last_score.get("flip_tta"))

    @property
    def class_subset(self) -> str:
        """Words for the classes among which the model could choose, if --class-subset has left out the others."""
        count = self._last_score.get("class_subset")
        return f"among {count} classes" if count else ""

    @property
    def scored_name(self) -> str:
        """The run's name as it stands beside a score."""
        marks = [self.flip_tta and outcomes.FLIP_TTA_MARK, self.class_subset and f"({self.class_subset})"]
        return " ".join([self.name, *(mark for mark in marks if mark)])

    def of(self, event: str) -> Events:
        """Returns the run's records of one kind. Those that `eval` has written are used only if training wrote none."""
        return self.events.get((event, False)) or self.events.get((event, True)) or Events()

    def series(self, event: str, name: str) -> tuple[list[float], list[float]]:
        """Returns the curve of one value in one kind of record, as a list of epochs and a list of values."""
        return self.of(event).curves.get(name, Series()).points()

    def changes(self) -> list[tuple[int, str]]:
        """Lists the step of each restart of the run, with words that say whether the number of workers changed."""
        changes = []
        for before, now in itertools.pairwise(self.starts):
            was, new = before["world_size"], now["world_size"]
            resized = f"resized from {was} to {new} {'worker' if new == 1 else 'workers'}"
            changes.append((now["step"], "restarted" if was == new else resized))
        return changes


def _records(path: Path) -> Iterator[list[Record]]:
    for batch in batches(path):
        yield [record for _, record in batch if isinstance(record.get("step"), int)]


def _events(path: Path) -> dict[tuple[str, bool], Events]:
    events, trained = defaultdict[tuple[str, bool], Events](Events), dict[str, Any]()
    evals = defaultdict[str, list[Record]](list)
    for records in _records(path):
        kinds = defaultdict(list)
        for record in records:
            if (event := record.get("event")) == "step":
                trained = record
            else:
                at = {"epochs_done": trained.get("epochs_done")} if trained.get("step") == record["step"] else {}
                record = at | (record["values"] if isinstance(record.get("values"), dict) else {}) | record
            kinds[str(event), record.get("command") == "eval"].append(record)
        for (kind, is_of_eval), alike in kinds.items():
            if is_of_eval:
                evals[kind] += alike
            else:
                events[kind, False].add(alike)
    for kind, alike in evals.items():
        events[kind, True].add(_scored_like_the_last(alike))
    return dict(events)


def _scored_like_the_last(evals: list[Record]) -> list[Record]:
    """Returns the last record of `eval` and those that compare with it, since the report describes them as one."""
    return [one for one in evals if all(one.get(name) == evals[-1].get(name) for name in _WAY_OF_SCORING)]


def read(folder: Path) -> History:
    if not folder.exists():
        raise files.missing(folder, "The run")
    if not folder.is_dir():
        raise InputError(f"{folder} is a file. Name the run's folder, which --output was given.")
    try:
        history = History(str(folder), _events(folder / METRICS), [*itertools.chain(*_records(folder / STARTS))])
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}. Check its permissions.") from None
    if not history.events:
        raise InputError(f"{folder} has no records in a {METRICS}. Name the folder that --output was given.")
    # The page can do without any of these.
    with contextlib.suppress(*_DAMAGED):
        history.settings = dict(yaml.safe_load(files.read_text(folder / "config.yaml", "", limits.CONFIG_BYTES)))
    with contextlib.suppress(*_DAMAGED):
        history.state = json.loads((folder / STATUS).read_bytes())["state"]
    with contextlib.suppress(*_DAMAGED):
        history.confusion, history.labels, history.classes, history.confusion_step = classes.read(folder)
    with contextlib.suppress(*_DAMAGED):
        history.mistakes = mistakes.read(folder)
    with contextlib.suppress(*_DAMAGED):
        history.targets = estimates.read(folder)
    with contextlib.suppress(*_DAMAGED):
        history.suspects = suspects.read(folder)
    history.scored = outcomes.read(folder)
    return history
