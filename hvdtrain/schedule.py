"""The learning rate schedule of Goyal et al. (arXiv 1706.02677): linear scaling, gradual warmup, then decay."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

# In order: Goyal et al.'s rate, DeiT's 5e-4 at batch 512, SimCLR's, timm's 5e-3 at batch 2,048, and torch's.
LR_PER_256 = {"sgd": 0.1, "adamw": 2.5e-4, "lars": 0.3, "lamb": 6.25e-4, "muon": 1e-3}
GOYAL_EPOCHS = 90  # the length of the run whose milestones are at epochs 30, 60 and 80
_LONGEST_WARMUP = 1 / 8  # as a share of a run with --fit-schedule; no recipe's warmup is longer
_LAST_STEP = 0.01  # with --fit-schedule, the most of a smooth decay that remains at the last step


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
    lr_searched: bool | None = None
    poly_power: float = 2.0


def peak_lr(settings: ScheduleSettings) -> tuple[float, str] | None:
    """Returns the peak learning rate and words that say how it was derived, or None if the settings give none.

    This is the linear scaling rule: k times the batch takes k times the rate, or with sqrt scaling the root of k.
    """
    if settings.lr is not None:
        return settings.lr, "chosen by --lr auto" if settings.lr_searched else "not scaled with the batch"
    for lr, per_batch in ((settings.base_lr, settings.batch_size), (settings.lr_per_256, 256)):
        if lr is not None and settings.lr_scaling == "sqrt":
            ratio = f"{settings.global_batch_size} / {per_batch}"
            return lr * math.sqrt(settings.global_batch_size / per_batch), f"{lr:g} x the root of {ratio}"
        if lr is not None:
            return lr * settings.global_batch_size / per_batch, f"{lr:g} x {settings.global_batch_size} / {per_batch}"
    return None


def _moved_milestones(settings: ScheduleSettings, warmup: float) -> tuple[float, ...]:
    """Rescales the decay milestones to this run's length: epoch 30 of 90 becomes epoch 3 of 9.

    If the first would then fall inside the warmup, they are spread over the time after the warmup instead.
    """
    if settings.milestones_of in (None, settings.epochs) or not settings.milestones:
        return settings.milestones
    assert settings.milestones_of
    first = min(settings.milestones) * settings.epochs / settings.milestones_of
    begin = warmup if first <= warmup < settings.epochs else 0
    return tuple(begin + epoch * (settings.epochs - begin) / settings.milestones_of for epoch in settings.milestones)


@dataclass(frozen=True)
class Schedule:
    """The learning rate as a function of the epochs done: a linear warmup from `start` to `peak`, and then a decay."""

    peak: float
    start: float
    warmup: float
    epochs: int
    decay: str
    milestones: tuple[float, ...]
    decay_rate: float = 0.1
    floor: float = 0.0
    power: float = 1.0  # of a polynomial decay, of which the linear one is a case
    decays_after_warmup: bool = True  # otherwise the decay starts at epoch 0, and the warmup replaces its beginning
    changes_every_step: bool = True  # otherwise the rate changes once an epoch
    is_fitted: bool = False  # it may be adjusted to a short run
    has_moving_milestones: bool = False
    last_step: float = math.inf  # the epochs done when the run's last step begins

    @classmethod
    def of(cls, settings: ScheduleSettings, peak: float) -> Self:
        if settings.warmup_start_lr is not None:
            start = min(peak, settings.warmup_start_lr)  # a small batch needs no warmup
        elif settings.warmup_start_factor is not None:
            start = peak * settings.warmup_start_factor
        else:
            start = peak * min(1, settings.batch_size / settings.global_batch_size)  # one worker's learning rate
        warmup = settings.warmup_epochs
        if settings.fit_schedule:
            warmup = min(warmup, settings.epochs * _LONGEST_WARMUP)
        # A run that is too short for a recipe's warmup is too short for a rate that changes once an epoch, too.
        is_shortened = warmup < settings.warmup_epochs
        return cls(
            peak=peak,
            start=start,
            warmup=warmup,
            epochs=settings.epochs,
            decay=settings.schedule,
            milestones=_moved_milestones(settings, warmup),
            decay_rate=settings.decay_rate,
            floor=min(settings.min_lr, peak),
            power=settings.poly_power if settings.schedule == "poly" else 1.0,
            decays_after_warmup=settings.warmup_prefix or is_shortened,
            changes_every_step=settings.sched_on_updates or is_shortened,
            is_fitted=bool(settings.fit_schedule),
            has_moving_milestones=settings.milestones_of is not None,
        )

    def for_steps(self, global_batch: int, epoch_images: int, steps_per_epoch: int) -> Self:
        """Returns the schedule aligned with a run's steps, so that even a short run reaches the peak and ends decayed.

        For a stream of unknown length `epoch_images` is 0, and progress is known in whole epochs only.
        """
        if not epoch_images:
            return replace(self, warmup=math.floor(self.warmup)) if self.is_fitted else self
        warmup = self.warmup
        if self.is_fitted:  # round the warmup down to the start of a step
            epoch, fraction = divmod(warmup, 1)
            steps = min(math.floor(fraction * epoch_images / global_batch), steps_per_epoch - 1)
            warmup = epoch + steps * global_batch / epoch_images
        last_step = self.epochs - 1 + (steps_per_epoch - 1) * global_batch / epoch_images
        return replace(self, warmup=warmup, last_step=last_step if last_step > warmup else math.inf)

    def lr(self, t: float) -> float:
        """Returns the learning rate of a step that begins after `t` epochs, where `t` may be fractional."""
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
        left = (1 + math.cos(math.pi * decayed)) / 2 if self.decay == "cosine" else max(0, 1 - decayed) ** self.power
        if is_last and self.is_fitted:
            left = min(left, _LAST_STEP)
        return self.floor + (self.peak - self.floor) * left
