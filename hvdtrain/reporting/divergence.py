"""Finds the step at which two runs first differ, from their metrics.jsonl."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hvdtrain.reporting.records import METRICS, batches

Record = dict[str, Any]
_ORDER = {"step": 0, "validation": 1, "validation_ema": 2}  # within a step


def _placed(folder: Path) -> Iterator[tuple[tuple[int, int], Record]]:
    for _, record in itertools.chain.from_iterable(batches(folder / METRICS)):
        event = str(record.get("event"))
        if event in _ORDER and isinstance(record.get("step"), int) and record.get("command") != "eval":
            yield (record["step"], _ORDER[event]), record


def _pairs(first: Path, second: Path) -> Iterator[tuple[Record, Record]]:
    """Pairs the two runs' records of the same kind and step. Both files are in step order, so neither is read whole."""
    others = _placed(second)
    other = next(others, None)
    for place, record in _placed(first):
        while other and other[0] < place:
            other = next(others, None)
        if other and other[0] == place:
            yield record, other[1]


def divergence(first: Path, second: Path, first_name: str, second_name: str) -> str:
    """Says in a sentence or two at which step the runs in two folders first differ, in their weights or their loss."""
    same, differs, loss_differs = 0, 0, 0
    for mine, theirs in _pairs(first, second):
        if mine["event"] == "step":
            if mine.get("images") == theirs.get("images") and mine.get("loss") != theirs.get("loss"):
                loss_differs = loss_differs or mine["step"]
        elif mine.get("model_digest") and theirs.get("model_digest"):
            if mine["model_digest"] != theirs["model_digest"]:
                differs = mine["step"]
                break
            same = mine["step"]
    both = f"{first_name} and {second_name}"
    if differs:
        before = f"; at step {same:,} it was the same" if 0 < same < differs else ""
        models = f"{both} first differ in model_digest at step {differs:,}{before}."
    elif same:
        models = f"{both} have the same model_digest at every validation that both have, up to step {same:,}."
    else:
        models = f"{both} have no model_digest of the same step."
    if loss_differs:
        return f"{models} Their losses first differ in the record of step {loss_differs:,}."
    return models
