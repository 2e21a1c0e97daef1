"""The run's own records. metrics.jsonl has each step once, however often the run was resumed."""

import dataclasses
import json
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hvdtrain.reporting import classes
from hvdtrain.reporting.events import Reporter, Started, Trained, Validated
from hvdtrain.system import files

METRICS, STARTS = "metrics.jsonl", "starts.jsonl"


class Records(Reporter):
    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / METRICS

    def started(self, event: Started) -> None:
        lines = self._path.read_bytes().splitlines(keepends=True) if self._path.exists() else []
        kept = [line for line in lines if _still_holds(line, event)]
        if kept != lines:
            with files.replacing(self._path) as file:
                file.writelines(kept)
        _append(self._folder / STARTS, {"step": event.step, "world_size": event.world_size})

    def trained(self, event: Trained) -> None:
        values = dataclasses.asdict(event)
        _append(self._path, {"event": "step"} | values.pop("more") | values)

    def logged(self, step: int, values: Mapping[str, float]) -> None:
        _append(self._path, {"event": "log", "step": step, "values": _finite(values)})

    def validated(self, event: Validated) -> None:
        place = {"event": event.kind, "step": event.step, "epoch": event.epoch}
        values = dataclasses.asdict(event.result) | event.result.metrics
        del values["custom"]
        _append(self._path, place | values | place | {"command": event.command})
        if event.confusion and (event.is_best or event.command == "eval"):
            classes.write(self._folder, event.confusion, event.classes, event.step)


def _finite(record: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}


def _append(path: Path, record: dict[str, Any]) -> None:
    with path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        after_torn_line = b"" if file.read(1) in (b"", b"\n") else b"\n"
        file.write(after_torn_line + json.dumps(_finite(record) | {"time": round(time.time(), 3)}).encode() + b"\n")


def parsed(line: bytes) -> dict[str, Any]:
    """Empty for a line that was torn by a kill."""
    try:
        return dict(json.loads(line))
    except (ValueError, TypeError):
        return {}


def _still_holds(line: bytes, start: Started) -> bool:
    if (record := parsed(line)).get("command") == "eval":
        return True
    lasts = {"validation": start.validated_step, "validation_ema": start.validated_step, "test": start.tested_step}
    return bool(record) and record.get("step", 0) <= lasts.get(record.get("event", ""), start.step)
