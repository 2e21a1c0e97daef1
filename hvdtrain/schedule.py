"""The learning rate of Goyal et al. (arXiv 1706.02677): linear scaling, gradual warmup, then decay."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

# Goyal et al.'s; DeiT's 5e-4 at 512; SimCLR's; and timm's 5e-3 at 2,048.
LR_PER_256 = {"sgd": 0.1, "adamw": 2.5e-4, "lars": 0.3, "lamb": 6.25e-4}
GOYAL_EPOCHS = 90  # the run that has its milestones at epochs 30, 60 and 80
_LONGEST_WARMUP = 1 / 8  # of a fitted run. No recipe's is longer.
_LAST_STEP = 0.01  # the most that is left of a fitted cosine or line at the last step


class ScheduleSettings(NamedTuple):
    lr: float | None
    base_lr: float | None
    lr_per_256: float | None
    batch_size: int
    global_batch_size: int
    warmup_epochs: float
    warmup_start_lr: float | None
    warmup_start_factor: float | None
    epochs: int
    schedule: str
    milestones: tuple[float, ...]
    lr_scaling: str = "linear"
    decay_rate: float = 0.1
    min_lr: float = 0.0
    warmup_prefix: bool = True
    sched_on_updates: bool = True
    milestones_of: int | None = None
    fit_schedule: bool | None = None


def peak_lr(given: ScheduleSettings) -> tuple[float, str] | None:
    """The linear scaling rule: k times the batch takes k times the learning rate. Also says how it was derived."""
    if given.lr is not None:
        return given.lr, "as given"
    for lr, per_batch in ((given.base_lr, given.batch_size), (given.lr_per_256, 256)):
        if lr is not None and given.lr_scaling == "sqrt":
            ratio = f"{given.global_batch_size} / {per_batch}"
            return lr * math.sqrt(given.global_batch_size / per_batch), f"{lr:g} x the root of {ratio}"
        if lr is not None:
            return lr * given.global_batch_size / per_batch, f"{lr:g} x {given.global_batch_size} / {per_batch}"
    return None


def _moved_milestones(given: ScheduleSettings, warmup: float) -> tuple[float, ...]:
    """Milestones that are meant for a run of another length keep their share of it: of 9 epochs, 30 of 90 is 3.

    If a long warmup would swallow the first, they share out the time after the warmup.
    """
    if given.milestones_of in (None, given.epochs) or not given.milestones:
        return given.milestones
    assert given.milestones_of
    begin = warmup if min(given.milestones) * given.epochs / given.milestones_of <= warmup < given.epochs else 0
    return tuple(begin + epoch * (given.epochs - begin) / given.milestones_of for epoch in given.milestones)


@dataclass(frozen=True)
class Schedule:
    peak: float
    start: float
    warmup: float
    epochs: int
    decay: str
    milestones: tuple[float, ...]
    decay_rate: float = 0.1
    floor: float = 0.0
    decays_after_warmup: bool = True  # or from epoch 0, with the warmup in place of its beginning
    changes_every_step: bool = True  # or every epoch
    is_fitted: bool = False  # it may be adjusted to a short run
    has_moving_milestones: bool = False
    last_step: float = math.inf  # the epochs that are done when that step begins

    @classmethod
    def of(cls, given: ScheduleSettings, peak: float) -> Self:
        if given.warmup_start_lr is not None:
            start = min(peak, given.warmup_start_lr)  # a small batch needs no warmup
        elif given.warmup_start_factor is not None:
            start = peak * given.warmup_start_factor
        else:
            start = peak * min(1, given.batch_size / given.global_batch_size)  # one worker's learning rate
        warmup = given.warmup_epochs
        if given.fit_schedule:
            warmup = min(warmup, given.epochs * _LONGEST_WARMUP)
        # A run that is too short for a recipe's warmup is too short for a rate that changes once an epoch, too.
        is_shortened = warmup < given.warmup_epochs
        return cls(
            peak=peak,
            start=start,
            warmup=warmup,
            epochs=given.epochs,
            decay=given.schedule,
            milestones=_moved_milestones(given, warmup),
            decay_rate=given.decay_rate,
            floor=min(given.min_lr, peak),
            decays_after_warmup=given.warmup_prefix or is_shortened,
            changes_every_step=given.sched_on_updates or is_shortened,
            is_fitted=bool(given.fit_schedule),
            has_moving_milestones=given.milestones_of is not None,
        )

    def for_steps(self, global_batch: int, epoch_images: int, steps_per_epoch: int) -> Self:
        """Makes sure that one step takes the peak and that the last has decayed, however few steps there are.

        A stream of unknown length has no `epoch_images`. Its progress is known in whole epochs only.
        """
        if not epoch_images:
            return replace(self, warmup=math.floor(self.warmup)) if self.is_fitted else self
        warmup = self.warmup
        if self.is_fitted:  # it ends where a step begins
            epoch, fraction = divmod(warmup, 1)
            steps = min(math.floor(fraction * epoch_images / global_batch), steps_per_epoch - 1)
            warmup = epoch + steps * global_batch / epoch_images
        last_step = self.epochs - 1 + (steps_per_epoch - 1) * global_batch / epoch_images
        return replace(self, warmup=warmup, last_step=last_step if last_step > warmup else math.inf)

    def lr(self, t: float) -> float:
        """The learning rate of a step that begins after `t` epochs, a fraction."""
        is_last = t >= self.last_step
        t = t if self.changes_every_step else math.floor(t)
        if t < self.warmup:
            return self.start + (self.peak - self.start) * t / self.warmup
        if self.decay == "constant":
            return self.peak
        if self.decay == "step":
            reached = self.epochs if is_last and self.has_moving_milestones else t
            passed = sum(reached >= milestone for milestone in self.milestones)
            return max(self.floor, self.peak / (1 / self.decay_rate) ** passed)
        begin = self.warmup if self.decays_after_warmup else 0
        decayed = (t - begin) / (self.epochs - begin)
        left = (1 + math.cos(math.pi * decayed)) / 2 if self.decay == "cosine" else 1 - decayed
        if is_last and self.is_fitted:
            left = min(left, _LAST_STEP)
        return self.floor + (self.peak - self.floor) * left
