"""Draws the report's charts as SVG. The legend is in the page, so no chart holds any text of the user's."""

import io
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from hvdtrain.data.targets.regression_names import metrics_of_targets
from hvdtrain.reporting.estimates import TargetPoints
from hvdtrain.reporting.history import History

# Okabe and Ito's, which people with colour blindness can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c6d31")
_STYLES: dict[str, dict[str, Any]] = {
    "step": {"linewidth": 1.3},
    "log": {"linewidth": 1.3},
    "validation": {"marker": "o"},
    "validation_ema": {"marker": "s", "linestyle": "--"},
}
_LEGEND = {"step": "thin: training", "validation": "dots: validation", "validation_ema": "squares: averaged weights"}
_CHARTS = (
    ("Loss", "loss", ""),
    ("Top-1 accuracy, %", "acc1", ""),
    ("Balanced accuracy, %", "balanced_acc", ""),
    ("Mean average precision, %", "mAP", ""),
    ("Macro F1, %", "macro_f1", ""),
    ("Micro F1, %", "micro_f1", ""),
    ("Mean absolute error", "mae", ""),
    ("Root mean squared error", "rmse", ""),
    ("R squared", "r2", ""),
    ("Learning rate", "lr", ""),
    ("Images a second", "images_per_s", ""),
    ("Global batch", "global_batch", ""),
    ("Workers", "world_size", ""),
    ("Micro-batch", "batch_size", ""),
    ("Gradient's signal", "signal", "the squared norm of the true gradient"),
    ("Gradient's variance", "variance", "at the starting batch"),
    ("Gain", "gain", "steps at the starting batch that one step is worth"),
    ("Goodput", "goodput", "images a second, counted at their worth in the starting batch"),
)
_ONLY_IF_CHANGING = ("global_batch", "world_size")
_SHOWN_ELSEWHERE = {
    *("step", "epoch", "epochs_done", "time", "images", "data_wait", "compute", "communication_wait"),
    *("interval", "twins", "without_twins", "flip_tta"),
    *("total", "correct_top1", "correct_top5", "skipped", "unlabelled", "acc5", *(name for _, name, _ in _CHARTS)),
}


class Chart(NamedTuple):
    title: str
    caption: str
    svg: str


def colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def _restart_epochs(run: History) -> list[float]:
    epochs, steps = run.series("step", "step")
    if not steps:
        return []
    return [float(np.interp(step, steps, epochs)) for step, _ in run.changes()]


def charts(runs: Sequence[History]) -> Iterator[Chart]:
    in_tables = {name for run in runs if run.targets for names in metrics_of_targets(run.classes) for name in names}
    own = {
        name: None
        for run in runs
        for events in run.events.values()
        for name in events.curves
        if name not in _SHOWN_ELSEWHERE and name not in in_tables
    }
    trained = [(number, run) for number, run in enumerate(runs) if run.has_trained]
    for title, name, caption in (*_CHARTS, *((name, name, "") for name in own)):
        lines = [(n, event, *run.series(event, name)) for n, run in trained for event in _STYLES]
        lines = [line for line in lines if line[2]]
        if not lines or (name in _ONLY_IF_CHANGING and all(len(set(values)) == 1 for *_, values in lines)):
            continue
        figure = Figure((5.2, 3.1), layout="constrained")
        axes = figure.subplots()
        is_compared = any(event != "step" for _, event, _, _ in lines)
        for number, event, *points in lines:
            style: dict[str, Any] = {"marker": "o" if len(points[0]) == 1 else "", **_STYLES[event]}
            style |= {"alpha": 0.45, "linewidth": 1} if is_compared and event == "step" else {}
            axes.plot(*points, color=colour(number), markersize=3.5, **style)
        legend = [words for kind, words in _LEGEND.items() if any(event == kind for _, event, _, _ in lines)]
        if len(legend) > 1:
            caption = "; ".join(legend)
        if name == "images_per_s":
            for number, run in trained:
                for epoch in _restart_epochs(run):
                    axes.axvline(epoch, color=colour(number), linestyle=":", linewidth=1)
                    caption = "dotted lines: restarts and resizes"
        scored = {number for number, event, _, _ in lines if event.startswith("validation")}
        if flipped := [run.scored_name for number, run in trained if number in scored and run.flip_tta]:
            caption = "; ".join(filter(None, [caption, f"validation of {', '.join(flipped)}"]))
        if (
            name not in ("loss", "acc1", "balanced_acc", "mAP", "macro_f1", "micro_f1")
            and min(min(values) for *_, values in lines) >= 0
        ):
            axes.set_ylim(bottom=0)
        axes.set_xlabel("epochs")
        axes.set_xlim(left=0)
        yield Chart(title, caption, _svg(figure))


def answers_against_targets(target: TargetPoints, number: int) -> Chart:
    """Plots one target of the run with this number. A perfect model's points lie on the diagonal."""
    figure = Figure((5.2, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(target.truths, target.answers, "o", color=colour(number), markersize=3, alpha=0.5, markeredgewidth=0)
    ends = [min(target.truths, default=0), max(target.truths, default=0)]
    axes.plot(ends, ends, color="#58626c", linestyle="--", linewidth=1)
    axes.set(xlabel="target", ylabel="answer")
    return Chart(f"Answers against targets: {target.name}", f"{len(target.truths):,} images", _svg(figure))


def _svg(figure: Figure) -> str:
    axes = figure.axes[0]
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
