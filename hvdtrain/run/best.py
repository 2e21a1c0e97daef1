"""Keeps a run's latest and best validation results, and decides which of two results is better."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np

from hvdtrain.checkpoint import Checkpoint
from hvdtrain.config import TrainConfig
from hvdtrain.data.targets.forms import target_form
from hvdtrain.errors import InputError
from hvdtrain.plan.steps import Progress
from hvdtrain.results import ValidationResult

_RESULTS = ("validation", "best", "test")


def standard_metrics(config: TrainConfig) -> tuple[str, ...]:
    """Lists the built-in metrics that can pick the best model. The first is the default."""
    return *target_form(config).metrics, "loss"


def standard_mode(config: TrainConfig, name: str) -> str | None:
    """Says whether the "min" or the "max" of a built-in metric is best, or returns None for any other metric."""
    return "min" if name == "loss" else target_form(config).best_mode(name)


def criterion(config: TrainConfig) -> tuple[str, str]:
    """Returns the name of the metric that picks the best model, and whether its "min" or its "max" is best."""
    name = config.best_metric or standard_metrics(config)[0]
    mode = config.best_mode or standard_mode(config, name)
    if not mode:
        raise InputError(f"Is more {name} better, or less? Set best_mode to 'max' or 'min'.")
    return name, mode


def signed(value: float, mode: str) -> float:
    """Negates a metric's value if less is better, so that a larger result is always the better one."""
    return value if mode == "max" else -value


def merit(result: ValidationResult, criterion: tuple[str, str]) -> tuple[float, float]:
    """Returns a key by which better validation results sort later. The lower loss breaks a tie."""
    name, mode = criterion
    value = signed(result.metrics.get(name, 0.0), mode)  # as with accuracy where there are no classes
    return (value, -result.loss) if math.isfinite(value + result.loss) else (-math.inf, -math.inf)


def is_same_score(one: ValidationResult, other: ValidationResult) -> bool:
    """Tells whether two results differ only by rounding, in the loss and the other metrics that both have."""
    shared = one.metrics.keys() & other.metrics.keys()
    first, second = ([result.metrics[name] for name in shared] for result in (one, other))
    return one.total == other.total and np.allclose(first, second, rtol=1e-5, atol=1e-7, equal_nan=True)


@dataclass
class BestTracker:
    """A run's latest validation, its best one and its test result. Each field is also a key of the checkpoint."""

    validated_step: int = 0
    validation: ValidationResult | None = None
    ema_is_better: bool = False  # at that validation
    best_step: int = 0
    best_epoch: int = 0
    best: ValidationResult | None = None
    tested_step: int = 0
    test: ValidationResult | None = None

    def record(self, plain: ValidationResult, ema: ValidationResult | None, at: Progress, by: tuple[str, str]) -> None:
        """Notes a validation, and makes the model or its moving average the best so far if either has earned that."""
        self.validation, self.validated_step = plain, at.step
        better = max(filter(None, (plain, ema)), key=lambda result: merit(result, by))
        self.ema_is_better = better is not plain
        if merit(better, by) > (merit(self.best, by) if self.best else (-math.inf, -math.inf)):
            self.best, self.best_step, self.best_epoch = better, at.step, at.epoch

    def record_test(self, result: ValidationResult | None, step: int) -> None:
        self.test, self.tested_step = result, step

    def is_out_of_patience(self, at: Progress, patience: int | None) -> bool:
        """Tells whether the epoch that was just validated is at least --patience epochs after the best one."""
        is_judged = self.validated_step == at.step > 0 and not at.consumed
        return bool(patience and is_judged and at.epoch - self.best_epoch >= patience)

    def state_dict(self) -> Checkpoint:
        return cast(
            Checkpoint,
            dataclasses.asdict(self) | {"best_acc1": self.best.metrics.get("acc1", 0.0) if self.best else 0.0},
        )

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> Self:
        state = {field.name: saved[field.name] for field in dataclasses.fields(cls)}
        state |= {name: ValidationResult(**saved[name]) for name in _RESULTS if saved[name]}
        return cls(**state)
