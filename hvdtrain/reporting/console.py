"""Shows a run on the screen, in lines that read well under a launcher's prefixes, or as a bar on a terminal."""

import dataclasses
import time
from collections.abc import Mapping, Sequence

from rich.progress import MofNCompleteColumn

from hvdtrain.reporting.events import Reporter, Started, Trained, Validated
from hvdtrain.reporting.outcomes import FLIP_TTA_MARK, TITLES, worded
from hvdtrain.results import ValidationResult
from hvdtrain.system import terminal
from hvdtrain.system.terminal import Bar, duration, is_live, note, say, say_lines


def errors(metrics: Mapping[str, float]) -> str:
    """Words the three metrics of a regression."""
    return f"mae {metrics['mae']:.6g}  rmse {metrics['rmse']:.6g}  r2 {metrics['r2']:.4f}"


def scores(result: ValidationResult, classes: Sequence[str] = ()) -> str:
    """Words a validation's result in one line, with the metrics that it has. `classes` is empty if they are unknown."""
    remarks = f"  {result.skipped:,} unreadable left out" if result.skipped else ""
    remarks += f"  {FLIP_TTA_MARK}" if result.flip_tta else ""
    own = "".join(f"  {name} {value:.6g}" for name, value in result.custom.items())
    shares = "".join(f"{name} {value:.2f}%  " for name, value in result.class_metrics.items())
    if result.regression_metrics:
        return f"{errors(result.regression_metrics)}  loss {result.loss:.4f}{own} ({result.total:,} images){remarks}"
    if "mAP" in result.class_metrics:
        return f"{shares}loss {result.loss:.4f}{own} ({result.total:,} images){remarks}"
    if not (result.correct_top5 or result.class_metrics):  # there are no classes
        return f"loss {result.loss:.4f}{own} ({result.total:,} samples){remarks}"
    metrics, labelled = result.metrics, result.total - result.unlabelled
    # Among five classes or fewer, top-5 is always 100%.
    has_top5 = len(classes) > 5 or result.correct_top5 < labelled
    top5 = f"top-5 {metrics['acc5']:.2f}% ({result.correct_top5:,})  " if has_top5 else ""
    return (
        f"top-1 {metrics['acc1']:.2f}% ({result.correct_top1:,} of {labelled:,})  "
        f"{top5}{shares}loss {result.loss:.4f}{own}{remarks}"
    )


def uncertainty(result: ValidationResult, title: str = "The ") -> list[str]:
    """Words the interval of a validation's score, and the score without the images that have a twin in training."""
    metric = "mae" if result.regression_metrics else "micro_f1" if "micro_f1" in result.class_metrics else "acc1"
    name, lines = f"{title}{TITLES[metric]}", []
    if result.flip_tta:
        name += f" {FLIP_TTA_MARK}"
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
        self._bar: Bar | None = None
        self._first: tuple[int, float] | None = None  # a step and its time, once start-up is over
        self._said = time.monotonic()  # when the last line on the run's progress was printed

    def started(self, event: Started) -> None:
        self._start = event
        say_lines(event.header)
        if self._has_bar:
            self._bar = Bar(MofNCompleteColumn())
            self._task = self._bar.add_task("", total=event.last_step, completed=event.step)
            self._bar.start()

    def notice(self, text: str) -> None:
        note(text)

    def stepped(self, step: int) -> None:
        now = time.monotonic()
        if self._first is None:
            self._first, self._said = (step, now), now
        if self._bar:
            self._bar.update(self._task, completed=step)
        elif now - self._said >= terminal.SECONDS_OF_SILENCE:
            self._say([self._step_of_all(step), *self._time_left(step)])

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
        parts += self._time_left(event.step)
        if self._bar:
            self._bar.caption = "  ".join(parts)
        else:
            self._say([parts[0], self._step_of_all(event.step), *parts[1:]])

    def _step_of_all(self, step: int) -> str:
        return f"step {step:,}/{self._start.last_step:,}" if self._start.last_step else f"step {step:,}"

    def _time_left(self, step: int) -> list[str]:
        if not (self._start.last_step and self._first and step > self._first[0]):
            return []
        pace = (time.monotonic() - self._first[1]) / (step - self._first[0])  # with validation and saving
        return [f"{duration(pace * (self._start.last_step - step))} left"]

    def _say(self, fields: list[str]) -> None:
        self._said = time.monotonic()
        say("  ".join(fields))

    def validated(self, event: Validated) -> None:
        best = "  (best so far)" if event.is_best else ""
        if event.kind != "test":  # that is in the summary
            title = "validation" if event.kind == "validation" else "averaged  "
            epoch = f"epoch {event.epoch + 1}/{self._start.epochs}"
            self._say([epoch, title, scores(event.result, event.classes) + best])

    def ended(self, summary: list[str], exit_code: int) -> None:
        if self._bar:
            self._bar.stop()
        say_lines(summary)
