"""What happens in a run, as reporters hear of it. They run on rank 0 only."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from hvdtrain.data.targets.findings import LabelResult, Mistake
from hvdtrain.reporting.mistakes import Images
from hvdtrain.results import ValidationResult


@dataclass(frozen=True)
class Started:
    header: list[str]
    step: int
    validated_step: int
    tested_step: int  # records beyond these three are of work that was lost, and will be done again
    last_step: int | None  # unknown for a stream
    epochs: int
    world_size: int


@dataclass(frozen=True)
class Trained:
    """Means over the steps since the last such event."""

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
    images: Images | None = None  # the split whose rows the mistakes name


class Reporter:
    def started(self, event: Started) -> None: ...

    def notice(self, text: str) -> None: ...

    def stepped(self, step: int) -> None:
        """After every update, so it must be quick."""

    def replanned(self, last_step: int | None) -> None:
        """The batch size has changed, and with it the number of steps."""

    def trained(self, event: Trained) -> None: ...

    def logged(self, step: int, values: Mapping[str, float]) -> None:
        """The user's own values."""

    def validated(self, event: Validated) -> None: ...

    def ended(self, summary: list[str], exit_code: int) -> None:
        """Also after a failure, with no summary."""
