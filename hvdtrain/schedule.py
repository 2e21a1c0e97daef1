"""The learning rate of Goyal et al. (arXiv 1706.02677): linear scaling, gradual warmup, then decay."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

# Goyal et al.'s; DeiT's 5e-4 at 512; SimCLR's; and timm's 5e-3 at 2,048.
LR_PER_256 = {"sgd": 0.1, "adamw": 2.5e-4, "lars": 0.3, "lamb": 6.25e-4}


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


def peak_lr(given: ScheduleSettings) -> tuple[float, str] | None:
    """The linear scaling rule: k times the batch takes k times the learning rate. Also says how it was derived."""
    if given.lr is not None:
        return given.lr, "as given"
    for lr, per_batch in ((given.base_lr, given.batch_size), (given.lr_per_256, 256)):
        if lr is not None:
            return lr * given.global_batch_size / per_batch, f"{lr:g} x {given.global_batch_size} / {per_batch}"
    return None


@dataclass(frozen=True)
class Schedule:
    peak: float
    start: float
    warmup: float
    epochs: int
    decay: str
    milestones: tuple[float, ...]

    @classmethod
    def of(cls, given: ScheduleSettings, peak: float) -> Self:
        if given.warmup_start_lr is not None:
            start = min(peak, given.warmup_start_lr)  # a small batch needs no warmup
        elif given.warmup_start_factor is not None:
            start = peak * given.warmup_start_factor
        else:
            start = peak * min(1, given.batch_size / given.global_batch_size)  # one worker's learning rate
        return cls(peak, start, given.warmup_epochs, given.epochs, given.schedule, given.milestones)

    def lr(self, t: float) -> float:
        """The learning rate of a step that begins after `t` epochs, a fraction."""
        if t < self.warmup:
            return self.start + (self.peak - self.start) * t / self.warmup
        if self.decay == "step":
            return self.peak / 10 ** sum(t >= milestone for milestone in self.milestones)
        decayed = (t - self.warmup) / (self.epochs - self.warmup)
        if self.decay == "cosine":
            return self.peak * (1 + math.cos(math.pi * decayed)) / 2
        return self.peak * (1 - decayed) if self.decay == "linear" else self.peak
