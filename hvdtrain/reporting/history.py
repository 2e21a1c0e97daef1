"""What a run's folder says about it, read back for the report."""

import contextlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from hvdtrain.errors import InputError
from hvdtrain.reporting import classes
from hvdtrain.reporting.records import METRICS, STARTS, parsed
from hvdtrain.system import files

Record = dict[str, Any]
_DAMAGED = (OSError, ValueError, TypeError, KeyError, yaml.YAMLError)


@dataclass
class History:
    name: str
    records: list[Record]
    starts: list[Record]
    settings: Record = field(default_factory=dict)
    state: str = ""
    confusion: classes.Confusion = field(default_factory=dict)
    classes: list[str] = field(default_factory=list)
    confusion_step: int = 0

    def of(self, event: str) -> list[Record]:
        """A run's own records, or if it has only been evaluated, those of `eval`."""
        found = [record for record in self.records if record.get("event") == event]
        return [record for record in found if record.get("command") != "eval"] or found

    def series(self, event: str, name: str) -> tuple[list[float], list[float]]:
        """Epochs and values."""
        epochs = {record["step"]: record.get("epochs_done") for record in self.of("step")}
        points = [
            (record.get("epochs_done") or epochs.get(record["step"]) or record.get("epoch", 0) + 1, record[name])
            for record in self.of(event)
            if isinstance(record.get(name), int | float)
        ]
        return [epoch for epoch, _ in points], [value for _, value in points]

    def changes(self) -> list[tuple[int, str]]:
        """Each restart's step, and what happened."""
        return [
            (now["step"], "restarted" if was == new else f"resized from {was} to {new} workers")
            for before, now in zip(self.starts, self.starts[1:], strict=False)
            for was, new in [(before["world_size"], now["world_size"])]
        ]


def _lines(path: Path) -> list[Record]:
    records = map(parsed, path.read_bytes().splitlines() if path.exists() else [])
    return [dict(record.get("values", {})) | record for record in records if isinstance(record.get("step"), int)]


def read(folder: Path) -> History:
    if not folder.exists():
        raise files.missing(folder, "The run")
    try:
        history = History(str(folder), _lines(folder / METRICS), _lines(folder / STARTS))
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}. Check its permissions.") from None
    if not history.records:
        raise InputError(f"{folder} has no records in a {METRICS}. Name the folder that --output was given.")
    # The page can do without any of these.
    with contextlib.suppress(*_DAMAGED):
        history.settings = dict(yaml.safe_load((folder / "config.yaml").read_bytes()))
    with contextlib.suppress(*_DAMAGED):
        history.state = json.loads((folder / "status.json").read_bytes())["state"]
    with contextlib.suppress(*_DAMAGED):
        history.confusion, history.classes, history.confusion_step = classes.read(folder)
    return history
