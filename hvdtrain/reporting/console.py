"""Shows a run on the screen, in lines that read well under a launcher's prefixes, or as a bar on a terminal."""

import dataclasses
import time
from collections.abc import Mapping

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from hvdtrain.reporting.events import Reporter, Started, Trained, Validated
from hvdtrain.reporting.outcomes import TITLES, worded
from hvdtrain.results import ValidationResult
from hvdtrain.system.terminal import duration, is_live, note, say


def errors(metrics: Mapping[str, float]) -> str:
    """Words the three metrics of a regression."""
    return f"mae {metrics['mae']:.6g}  rmse {metrics['rmse']:.6g}  r2 {metrics['r2']:.4f}"


def scores(result: ValidationResult) -> str:
    """Words a validation's result in one line, with the metrics that it has."""
    left_out = f"  {result.skipped:,} unreadable left out" if result.skipped else ""
    own = "".join(f"  {name} {value:.6g}" for name, value in result.custom.items())
    shares = "".join(f"{name} {value:.2f}%  " for name, value in result.class_metrics.items())
    if result.regression_metrics:
        return f"{errors(result.regression_metrics)}  loss {result.loss:.4f}{own} ({result.total:,} images){left_out}"
    if "mAP" in result.class_metrics:
        return f"{shares}loss {result.loss:.4f}{own} ({result.total:,} images){left_out}"
    if not (result.correct_top5 or result.class_metrics):  # there are no classes
        return f"loss {result.loss:.4f}{own} ({result.total:,} samples)"
    metrics = result.metrics
    return (
        f"top-1 {metrics['acc1']:.2f}% ({result.correct_top1:,} of {result.total - result.unlabelled:,})  "
        f"top-5 {metrics['acc5']:.2f}% ({result.correct_top5:,})  {shares}loss {result.loss:.4f}{own}{left_out}"
    )


def uncertainty(result: ValidationResult, title: str = "The ") -> list[str]:
    """Words the interval of a validation's score, and the score without the images that have a twin in training."""
    metric = "mae" if result.regression_metrics else "micro_f1" if "micro_f1" in result.class_metrics else "acc1"
    name, lines = f"{title}{TITLES[metric]}", []
    if result.interval:
        low, high = (worded(metric, end) for end in result.interval)
        lines.append(f"{name} is {worded(metric, result.metrics[metric])}, with a 95% interval of {low} to {high}")
    if result.twins:
        line = f"{result.twins:,} of {result.total:,} validation images have a near-duplicate in training"
        rest = "" if result.without_twins is None else f"; without them, {worded(metric, result.without_twins)}"
        lines.append(line + rest)
    return lines


class Console(Reporter):
    def __init__(self, *, has_bar: bool) -> None:
        self._has_bar = has_bar and is_live()
        self._bar: Progress | None = None
        self._first: tuple[int, float] | None = None  # a step and its time, once start-up is over

    def started(self, event: Started) -> None:
        self._start = event
        say("\n".join(event.header))
        if self._has_bar:
            self._bar = Progress(BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), transient=True)
            self._task = self._bar.add_task("", total=event.last_step, completed=event.step)
            self._bar.start()

    def notice(self, text: str) -> None:
        note(text)

    def stepped(self, step: int) -> None:
        self._first = self._first or (step, time.monotonic())
        if self._bar:
            self._bar.update(self._task, completed=step)

    def replanned(self, last_step: int | None) -> None:
        self._start, self._first = dataclasses.replace(self._start, last_step=last_step), None
        if self._bar:
            self._bar.update(self._task, total=last_step)

    def trained(self, event: Trained) -> None:
        parts = [f"epoch {event.epoch + 1}/{self._start.epochs}", f"loss {event.loss:.4f}"]
        if event.acc1 is not None:
            parts.append(f"top-1 {event.acc1:.1f}%")
        parts += [
            f"lr {event.lr:.4g}",
            f"{event.images_per_s:,.0f} images/s",
            f"(data {event.data_wait:.0%}, compute {event.compute:.0%}, comm {event.communication_wait:.0%})",
        ]
        if event.more:
            parts.append(f"batch {event.global_batch:,} on {event.world_size}")
            parts += [f"{name} {value:.4g}" for name, value in event.more.items() if name != "batch_size"]
        if self._start.last_step and self._first and event.step > self._first[0]:
            # Validation and saving are in this pace too.
            pace = (time.monotonic() - self._first[1]) / (event.step - self._first[0])
            parts.append(f"{duration(pace * (self._start.last_step - event.step))} left")
        if self._bar:
            self._bar.update(self._task, description="  ".join(parts))
        else:
            of_all = f"/{self._start.last_step:,}" if self._start.last_step else ""
            say("  ".join([parts[0], f"step {event.step:,}{of_all}", *parts[1:]]))

    def validated(self, event: Validated) -> None:
        best = "  (best so far)" if event.is_best else ""
        if event.kind != "test":  # that is in the summary
            title = "validation" if event.kind == "validation" else "averaged  "
            say(f"epoch {event.epoch + 1}/{self._start.epochs}  {title}  {scores(event.result)}{best}")

    def ended(self, summary: list[str], exit_code: int) -> None:
        if self._bar:
            self._bar.stop()
        say("\n".join(summary))
