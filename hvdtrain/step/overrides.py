"""The objects that a user passes to `Trainer` in place of those that it would build from the settings."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from hvdtrain.data.augmentation.preprocessing import Preprocessing
from hvdtrain.data.classes import Known
from hvdtrain.data.split import Data
from hvdtrain.errors import InputError
from hvdtrain.metrics import Sum
from hvdtrain.models.outputs import Loss

OptimizerFactory = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
SchedulerFactory = Callable[[torch.optim.Optimizer], Any]
StepFunction = Callable[[Any, Any], Any]

_FACTORIES = {
    "transform": "v2.Compose([...])",
    "val_transform": "v2.Compose([...])",
    "optimizer": "lambda parameters: torch.optim.AdamW(parameters)",
    "scheduler": "lambda optimizer: MultiStepLR(optimizer, [10, 20])",
}
_RESERVED = ("event", "step", "epoch", "time", "command", "total", "correct_top1", "correct_top5", "skipped", "loss")


@dataclass
class Overrides:
    """The user's own model, data, loss, metrics and optimizer. Whatever is None is built from the settings."""

    model: nn.Module | None = None
    train_data: Any = None
    val_data: Any = None
    test_data: Any = None
    transform: Callable[..., Any] | None = None
    val_transform: Callable[..., Any] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    loss: Loss | None = None
    step: StepFunction | None = None
    metrics: Mapping[str, Any] = field(default_factory=dict)
    optimizer: OptimizerFactory | None = None
    scheduler: SchedulerFactory | None = None
    # For commands that have no labelled data. It gets the model's preprocessing and classes.
    open_data: Callable[[Preprocessing, list[str], Known], Data] | None = None

    def __post_init__(self) -> None:
        for name, example in _FACTORIES.items():
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise InputError(f"{name}= takes a function, such as {example}.")
        if self.has_own_data and self.has_own_transforms:
            raise InputError("transform= and val_transform= are for the config's data. Give them to your data set.")
        if self.loss is not None and self.step is not None:
            raise InputError("step= computes the loss itself, so loss= would not be used. Pass one of them.")
        for name, metric in self.metrics.items():
            if name in _RESERVED:
                raise InputError(f"A metric cannot be called {name}, which is a field of each record. Rename it.")
            if not callable(metric) and not isinstance(metric, Sum):
                raise InputError(
                    f"The metric {name} should be a Mean, a Sum, or a function of all outputs and targets."
                )

    @property
    def has_own_data(self) -> bool:
        """Whether the user has passed in a data set from Python."""
        return any(data is not None for data in (self.train_data, self.val_data, self.test_data))

    @property
    def has_own_transforms(self) -> bool:
        return self.transform is not None or self.val_transform is not None

    @property
    def has_data(self) -> bool:
        """Whether the data comes from the user or from a command such as predict, and not from the settings."""
        return self.has_own_data or self.open_data is not None
