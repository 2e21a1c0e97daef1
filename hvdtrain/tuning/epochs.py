"""Reads a trial's scores and checkpoints for each epoch from its run folder, which is all that it needs to resume."""

import itertools
import math
from pathlib import Path
from typing import Any, NamedTuple

from hvdtrain import checkpoint
from hvdtrain.reporting.records import METRICS, batches
from hvdtrain.run.best import signed

_BOOKKEEPING = ("event", "command", "time", "epochs_done")


class Epoch(NamedTuple):
    number: int  # from 1
    is_whole: bool  # not cut short by max_steps
    values: dict[str, Any]


def pattern(folder: Path) -> str:
    return str(folder).replace("{", "{{").replace("}", "}}") + "/epoch-{epoch}.pt"


def file_of(folder: Path, epoch: Epoch) -> Path:
    return Path(pattern(folder).format(epoch=epoch.number)) if epoch.is_whole else folder / checkpoint.LAST


def scored(folder: Path, metric: str, mode: str) -> list[Epoch]:
    """Returns each epoch's score from a run's metrics.jsonl: its last validation, or the last values a Loop logged."""
    found: dict[int, Epoch] = {}
    done = 0.0
    for _, record in itertools.chain.from_iterable(batches(folder / METRICS)):
        values = {"step": record.get("step"), **record.get("values", record)}
        done = values.get("epochs_done", done)
        is_score = record.get("event") in ("validation", "validation_ema", "log") and record.get("command") != "eval"
        if not is_score or metric not in values:
            continue
        values = {name: math.nan if x is None else x for name, x in values.items() if name not in _BOOKKEEPING}
        number = math.ceil(done)
        # The averaged weights count only where they scored better, as in `hvdtrain eval`.
        if record["event"] == "validation_ema":
            is_better = signed(values[metric], mode) > signed(found[number].values[metric], mode)
            if not is_better:
                continue
        found[number] = Epoch(number, done == number, values | {"epoch": number})
    return list(found.values())
