"""Tells whether a finished run has learnt anything, so that its summary can point out a failure."""

import math
from collections import deque
from typing import NamedTuple

from hvdtrain.data.images import ImageSplit
from hvdtrain.results import FitResult, ValidationResult
from hvdtrain.run.assembly import Components
from hvdtrain.step.meter import Reading

_JUDGED_IMAGES = 512  # without a validation set, at least so many of the last training images are judged


class Score(NamedTuple):
    """An accuracy or an r2 that a run has reached, beside what guessing would reach on the same images."""

    name: str
    value: float  # at most 1
    chance: float  # what a model gets that does not look at the images
    images: int
    least_gain: float = 0.0
    number_format: str = ".1%"

    @property
    def is_near_chance(self) -> bool:
        """Whether luck could explain the score, or it is both less than twice chance and far from perfect."""
        gain, room = self.value - self.chance, 1 - self.chance
        luck = 2 * math.sqrt(self.chance * room / self.images)
        return gain < max(min(luck, room / 2), min(self.chance, room / 5), self.least_gain)


def _of_validation(components: Components, result: ValidationResult) -> Score | None:
    classes, val = len(components.data.classes), components.data.val
    counts = val.class_counts(classes)[:classes] if isinstance(val, ImageSplit) else None
    metrics = result.class_metrics | result.regression_metrics
    baseline = components.task.form.baseline(metrics, counts, len(val or ()), classes)
    if not baseline:
        return None
    return Score(images=result.total, **baseline._replace(name=f"best {baseline.name}")._asdict())


class LearningCheck:
    """Judges a run by its best validation or, if it has no validation set, by its last training accuracies."""

    def __init__(self) -> None:
        self._latest: deque[tuple[int, float]] = deque()  # images, and their top-1 as a percentage

    def add(self, reading: Reading) -> None:
        if reading.acc1 is not None and reading.images:
            self._latest.append((reading.images, reading.acc1))
            while sum(images for images, _ in self._latest) - self._latest[0][0] >= _JUDGED_IMAGES:
                self._latest.popleft()

    def _of_training(self, classes: int) -> Score | None:
        if not self._latest or classes < 2:
            return None
        total = sum(images for images, _ in self._latest)
        accuracy = sum(images * percentage for images, percentage in self._latest) / total / 100
        return Score("last training top-1", accuracy, 1 / classes, total)

    def verdict(self, components: Components, result: FitResult) -> list[str]:
        """Returns a warning if the model is no better than guessing. A run cut short by --max-steps is not judged."""
        if result.step == components.config.max_steps and result.epoch < components.config.epochs:
            return []
        score = (
            _of_validation(components, result.best) if result.best else self._of_training(len(components.data.classes))
        )
        if not (score and score.is_near_chance):
            return []
        value, chance = (format(number, score.number_format) for number in (score.value, score.chance))
        return [
            f"This run has not learnt: its {score.name} is {value}, and guessing gives {chance}. "
            "Check the images and their labels with `hvdtrain check-data`. Then try a tenth of the --lr, or more "
            "--epochs."
        ]
