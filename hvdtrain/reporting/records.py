"""Writes and reads metrics.jsonl, which has each step once, however often the run was resumed."""

import dataclasses
import functools
import itertools
import json
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from pydantic_core import from_json

from hvdtrain.reporting import classes, estimates, mistakes, outcomes
from hvdtrain.reporting.events import Reporter, Started, Trained, Validated
from hvdtrain.system import files, heartbeat, limits

METRICS, STARTS, STATUS = "metrics.jsonl", "starts.jsonl", "status.json"


class Records(Reporter):
    """Appends a run's events to its logs. The tables of classes and mistakes go into `tables`, or else beside them."""

    def __init__(self, folder: Path, tables: Path | None = None) -> None:
        self._folder, self._path, self._tables = folder, folder / METRICS, tables or folder
        self._keys: Callable[[Any], Any] = functools.lru_cache(1)(outcomes.keys_of)

    @heartbeat.doing("working", "reading the records")
    def started(self, event: Started) -> None:
        self._drop_lost_work(event)
        _append(self._folder / STARTS, {"step": event.step, "world_size": event.world_size})

    def _drop_lost_work(self, start: Started) -> None:
        """Removes the records of steps after the checkpoint, which the resumed run will take again."""
        end, has_more = None, False  # where the first line to drop begins, and whether any after it is to stay
        position = 0
        for line, record in itertools.chain.from_iterable(batches(self._path)):
            if _still_holds(record, start):
                has_more = end is not None
            elif end is None:
                end = position
            position += len(line)
        if has_more:
            with files.replacing(self._path) as file:
                for batch in batches(self._path):
                    file.writelines(line for line, record in batch if _still_holds(record, start))
        elif end is not None:
            os.truncate(self._path, end)  # which needs no room on the disk

    def trained(self, event: Trained) -> None:
        values = dataclasses.asdict(event)
        _append(self._path, {"event": "step"} | values.pop("more") | values)

    def logged(self, step: int, values: Mapping[str, float]) -> None:
        _append(self._path, {"event": "log", "step": step, "values": _finite(values)})

    def validated(self, event: Validated) -> None:
        place = {"event": event.kind, "step": event.step, "epoch": event.epoch}
        values = dataclasses.asdict(event.result) | event.result.metrics
        del values["custom"], values["class_metrics"], values["regression_metrics"]
        if not values["flip_tta"]:
            del values["flip_tta"]
        if not values["twins"]:
            del values["twins"], values["without_twins"]
        _append(self._path, place | values | place | {"command": event.command, "model_digest": event.model_digest})
        if not (event.is_best or event.command == "eval"):
            return
        if event.outcomes and event.images:
            self._tables.mkdir(exist_ok=True)
            named = outcomes.by_class_names(event.outcomes, event.classes)
            outcomes.write(self._tables, named, self._keys(event.images)[event.outcomes.rows], event.twins)
        if event.estimates and event.images:
            self._tables.mkdir(exist_ok=True)
            estimates.write(self._tables, event.estimates, event.images, list(event.classes), event.step)
        elif event.classes and (event.confusion or event.labels):
            self._tables.mkdir(exist_ok=True)
            if event.labels:
                classes.write_labels(self._tables, event.labels, event.classes, event.step)
            else:
                classes.write(self._tables, event.confusion, event.classes, event.step)
            if event.images:
                mistakes.write(self._tables, event.mistakes, event.images, event.classes)


def _finite(record: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces NaN and the infinities in a record by None, since JSON cannot hold them."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}


def _append(path: Path, record: dict[str, Any]) -> None:
    with path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        after_torn_line = b"" if file.read(1) in (b"", b"\n") else b"\n"
        file.write(after_torn_line + json.dumps(_finite(record) | {"time": round(time.time(), 3)}).encode() + b"\n")


def batches(path: Path) -> Iterator[list[tuple[bytes, dict[str, Any]]]]:
    """Yields the lines of a JSON Lines file, each with its parsed record, some thousands at a time."""
    if not path.exists():
        return
    with path.open("rb") as file:
        while lines := _some_lines(file):
            try:
                records = from_json(b"[" + b",".join(lines) + b"]")  # several times as fast as json, line by line
            except (ValueError, RecursionError):
                records = []
            if len(records) != len(lines) or set(map(type, records)) != {dict}:
                records = list(map(_parsed, lines))
            yield list(zip(lines, records, strict=True))


def _some_lines(file: BinaryIO) -> list[bytes]:
    """Reads the next lines of a file, but only so many bytes: a crash can leave gigabytes of zeros with no newline."""
    return (file.read(limits.LINE_CHARACTERS) + file.readline(limits.LINE_CHARACTERS)).splitlines(keepends=True)


def _parsed(line: bytes) -> dict[str, Any]:
    """Parses one line of the log, or returns an empty record if a kill has cut the line short."""
    try:
        return dict(json.loads(line))
    except (ValueError, TypeError, RecursionError):
        return {}


def _still_holds(record: dict[str, Any], start: Started) -> bool:
    if record.get("event") == "step":
        return record.get("step", 0) <= start.step
    if record.get("command") == "eval":
        return True
    lasts = {"validation": start.validated_step, "validation_ema": start.validated_step, "test": start.tested_step}
    return bool(record) and record.get("step", 0) <= lasts.get(record.get("event", ""), start.step)
