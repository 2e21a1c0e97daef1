"""Sums up each run for the report: its score, its training, and the weights that it began with."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from hvdtrain.reporting import history, outcomes
from hvdtrain.reporting.history import History
from hvdtrain.system.terminal import duration

Row = dict[str, str]  # the cells of one run, by their columns' titles

_CHECKPOINTS = ("best.pt", "last.pt", "previous.pt")
_TITLES = {"acc1": "top-1", "mAP": "mAP", "r2": "r2"}


class Table(NamedTuple):
    """A table with a row for each run, in which no row and no column is empty."""

    titles: list[str]
    rows: dict[int, list[str]]  # by the run's place in the report


def _table(rows: list[Row]) -> Table:
    all_titles = dict.fromkeys(title for row in sorted(rows, key=len, reverse=True) for title in row)
    titles = [title for title in all_titles if any(row.get(title) for row in rows)]
    cells = {place: [row.get(title, "") for title in titles] for place, row in enumerate(rows)}
    return Table(titles, {place: row for place, row in cells.items() if any(row)})


def _cell(value: object, form: str) -> str:
    return form.format(value) if isinstance(value, int | float) else ""


def _worded(metric: str, value: object) -> str:
    return _cell(value, "{:.4f}" if metric == "r2" else "{:.2f}%")


def _best(run: History) -> tuple[str, float] | None:
    """Returns the usual metric of the run's kind of task, with its best value in any validation."""
    scored = (run.of("validation"), run.of("validation_ema"))
    values = {
        "r2": history.extreme(max, (events.best_r2 for events in scored)),
        "mAP": history.extreme(max, (events.best_map for events in scored)),
        "acc1": history.extreme(max, (events.best_acc1 for events in scored)),
    }
    return next(((metric, value) for metric, value in values.items() if value is not None), None)


def _least_loss(run: History) -> float | None:
    return history.extreme(min, (run.of(kind).least_loss for kind in ("validation", "validation_ema")))


def scores(runs: Sequence[History]) -> Table:
    return _table([_scores_of(run) for run in runs])


def _scores_of(run: History) -> Row:
    row = _of_outcomes(run.scored) if run.scored else _of_records(run)
    row["Test-time augmentation"] = "flips" if run.flip_tta else ""
    row["Class subset"] = run.class_subset
    if run.confusion:
        row["Mistakes"] = f"{_wrong_answers(run):,}"
    elif run.labels and run.mistakes[0]:
        row["Mistakes"] = f"{run.mistakes[0]:,}"
    test = run.of("test").last or {}
    if test.get("step", 0) < (run.of("validation").last or {}).get("step", 0):  # the run has trained on since
        test = {}
    metric = next((name for name in ("r2", "mAP") if name in test), "acc1" if test.get("correct_top5") else None)
    if metric:
        row[f"Test {_TITLES[metric]}"] = _worded(metric, test.get(metric))
        row["Test images"] = _cell(test.get("total"), "{:,}")
    return row


def _wrong_answers(run: History) -> int:
    return sum(count for (truth, answer), count in run.confusion.items() if truth != answer)


def _of_outcomes(scored: outcomes.Stored) -> Row:
    found, others = scored.outcomes, scored.outcomes.only(~scored.is_twin)
    twins = len(found.rows) - len(others.rows)
    groups = "" if found.groups is None else f" in {len(set(found.groups.tolist())):,} groups"
    return {
        "Score": f"{outcomes.TITLES.get(found.metric, found.metric)} {outcomes.worded(found.metric, found.score)}",
        "95% interval": " to ".join(outcomes.worded(found.metric, end) for end in found.interval() or ()),
        "Validation images": f"{len(found.rows):,}{groups}",
        "With a twin in training": f"{twins:,}" if twins else "",
        "Score without them": outcomes.worded(found.metric, others.score) if twins and len(others.rows) else "",
    }


def _of_records(run: History) -> Row:
    """Takes the score from the other records, for a run that has stored no outcomes, such as one on a stream."""
    best, last = _best(run), run.of("validation").last or {}
    if run.confusion:  # It is that of best.pt, which another metric than top-1 may have picked.
        best = "acc1", 100 - 100 * _wrong_answers(run) / sum(run.confusion.values())
    return {
        "Score": f"{_TITLES[best[0]]} {_worded(*best)}" if best else _cell(_least_loss(run), "loss {:.4f}"),
        "Validation images": _cell(last.get("total"), "{:,}"),
    }


def training(runs: Sequence[History]) -> Table:
    return _table([_training_of(run) if run.has_trained else {} for run in runs])


def _training_of(run: History) -> Row:
    steps, best = run.of("step"), _best(run)
    speed, *_ = steps.steady() or [0.0]
    last = (steps.last if speed else None) or {}
    return {
        "Model": str(run.settings.get("arch") or ""),
        "State": str(run.state),
        "Epochs": _cell(last.get("epochs_done"), "{:.4g}"),
        "Global batch": _cell(last.get("global_batch"), "{:,}"),
        "Workers": _cell(last.get("world_size"), "{}"),
        **({f"Best {_TITLES[best[0]]}": _worded(*best)} if best else {}),
        "Test-time augmentation": "flips" if run.flip_tta else "",
        "Least loss": _cell(_least_loss(run), "{:.4f}"),
        "Images/s": _cell(speed or None, "{:,.0f}"),
        "Training time": duration(steps.seconds) if speed else "",
    }


def _name_among(runs: Sequence[History], folder: str) -> str | None:
    return next((run.name for run in runs if os.path.realpath(run.name) == os.path.realpath(folder)), None)


def origin(run: History, runs: Sequence[History]) -> str:
    """Names the weights that a run started from, or returns "" if it had none. A parent among `runs` keeps its name."""
    if weights := run.settings.get("weights"):
        folder, _, file = str(weights).rpartition("/")
        if folder and file in _CHECKPOINTS:
            return f"{file} of its parent run, {_name_among(runs, folder) or folder}"
        parent = _name_among(runs, str(weights))
        if parent or os.path.isdir(str(weights)):  # A folder that --weights takes is a run's.
            return f"its parent run, {parent or weights}"
        return f"the weights in {weights}"
    return f"the published weights of {run.settings.get('arch')}" if run.settings.get("pretrained") else ""
