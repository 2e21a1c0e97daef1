"""Defines the events of a run, and the interface of the reporters that receive them on rank 0."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from hvdtrain.data.targets.findings import Estimates, LabelResult, Mistake
from hvdtrain.data.targets.outcomes import Integers, Outcomes
from hvdtrain.reporting.mistakes import Images
from hvdtrain.results import ValidationResult


@dataclass(frozen=True)
class Started:
    """Tells the reporters that a run begins or resumes, and at which step."""

    header: list[str]
    step: int
    validated_step: int
    tested_step: int  # records beyond these three are of work that was lost, and will be done again
    last_step: int | None  # unknown for a stream
    epochs: int
    world_size: int


@dataclass(frozen=True)
class Trained:
    """Tells the reporters the mean loss, accuracy and speed of the steps since the last such event."""

    step: int
    epoch: int
    epochs_done: float
    lr: float
    loss: float
    acc1: float | None
    images: int
    global_batch: int
    world_size: int
    images_per_s: float
    data_wait: float  # this and the next two are shares of the time
    compute: float
    communication_wait: float
    more: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Validated:
    """Tells the reporters the result of scoring the validation split or the test split."""

    step: int
    epoch: int
    result: ValidationResult
    model_digest: str
    is_best: bool = False
    command: Literal["train", "eval"] = "train"
    kind: Literal["validation", "validation_ema", "test"] = "validation"
    confusion: Mapping[tuple[int, int], int] = field(default_factory=dict)
    classes: Sequence[str] = ()
    labels: Sequence[LabelResult] = ()
    mistakes: Sequence[Mistake] = ()
    estimates: Estimates | None = None
    outcomes: Outcomes | None = None
    twins: Integers | None = None  # the rows that have a near-duplicate in training
    images: Images | None = None  # the split whose rows the mistakes name


class Reporter:
    """Receives the events of a run, to show or store them. A subclass overrides the methods that it needs."""

    def started(self, event: Started) -> None: ...

    def notice(self, text: str) -> None: ...

    def stepped(self, step: int) -> None:
        """Is called after every optimizer update, so it must be quick."""

    def replanned(self, last_step: int | None) -> None:
        """Is called when the batch size has changed, and with it the number of the run's last step."""

    def trained(self, event: Trained) -> None: ...

    def logged(self, step: int, values: Mapping[str, float]) -> None:
        """Receives named values to record at a step, such as those that a user passes to `Loop.log`."""

    def validated(self, event: Validated) -> None: ...

    def ended(self, summary: list[str], exit_code: int) -> None:
        """Is called once when the run ends, with its closing lines. After a failure there are none."""
