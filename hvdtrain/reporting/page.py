"""Writes the page of `hvdtrain report`: one HTML file, with no script and nothing to fetch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from hvdtrain.reporting import charts, classes, history, outcomes, overview
from hvdtrain.reporting.divergence import divergence
from hvdtrain.reporting.history import History
from hvdtrain.system.outputs import Output, beginning
from hvdtrain.system.text import printable

_MOST_ROWS, _FEW_CLASSES = 10, 25


def write(folders: Sequence[Path], path: Path, addresses: Mapping[Path, str] | None = None) -> list[str]:
    """Writes the report on some runs, and returns for each run after the first lines on how it differs from that.

    `addresses` names the folders that are local copies of runs in a bucket.
    """
    runs = [history.read(folder) for folder in folders]
    output = Output(path, "--output", "a report", _is_report)
    output.require_free()
    names = dict.fromkeys(name for run in runs for name in run.settings if name != "format_version")
    settings = {name: [run.settings.get(name, "") for run in runs] for name in names}
    differing = {name: values for name, values in settings.items() if any(value != values[0] for value in values)}
    for folder, address in (addresses or {}).items():
        runs[folders.index(folder)].name = address
    divergences = [
        divergence(folders[0], folder, runs[0].name, run.name)
        for folder, run in zip(folders[1:], runs[1:], strict=True)
    ]
    compared = (
        outcomes.comparison(runs[0].scored, run.scored, runs[0].scored_name, run.scored_name) for run in runs[1:]
    )
    comparisons = list(filter(None, compared))
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    renderer = jinja2.Environment(
        autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined, finalize=_as_text
    )
    page = renderer.from_string(template).render(
        scores=overview.scores(runs),
        training=overview.training(runs),
        runs=[
            _facts(run) | _drawn(run, number) | {"origin": overview.origin(run, runs)}
            for number, run in enumerate(runs)
        ],
        charts=list(charts.charts(runs)),
        settings=settings,
        differing=differing,
        divergences=divergences if sum(run.has_trained for run in runs) > 1 else [],
        comparisons=comparisons,
    )
    output.write_text(page)
    return comparisons + divergences


def _is_report(path: Path) -> bool:
    text = beginning(path)
    return text.lstrip().startswith(b"<!doctype html>") and b" - hvdtrain</title>" in text


def _drawn(run: History, number: int) -> dict[str, Any]:
    plots = [charts.answers_against_targets(target, number) for target in run.targets[:_MOST_ROWS]]
    return {"colour": charts.colour(number), "plots": plots}


def _as_text(value: object) -> object:
    """Escapes the control characters in a name. The template's own markup passes unchanged."""
    return printable(value) if type(value) is str else value


def _facts(run: History) -> dict[str, Any]:
    _, *shares = run.of("step").steady() or [0.0]
    by_precision = sorted(zip(run.classes, run.labels, strict=False), key=lambda pair: pair[1].average_precision)
    has_matrix = run.confusion and len(run.classes) <= _FEW_CLASSES
    return {
        "name": run.name,
        "targets": run.targets,
        "shares": [100 * share for share in shares] or None,
        "changes": run.changes(),
        "confusion_step": run.confusion_step,
        "worst": classes.worst(run.confusion, run.classes, _MOST_ROWS),
        "labels": by_precision[:_FEW_CLASSES],
        "classes": run.classes,
        "matrix": classes.matrix(run.confusion, run.classes) if has_matrix else [],
        "suspects": run.suspects,
        "mistakes": run.mistakes[0],
        "worst_images": run.mistakes[1],
        "confused": classes.most_confused(run.confusion, run.classes, _MOST_ROWS),
    }
