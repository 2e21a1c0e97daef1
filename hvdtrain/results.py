"""The results that `Trainer.fit` and validation return. Every worker gets the same values."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class ValidationResult:
    """The outcome of one pass over the validation set: exact counts of correct answers, the mean loss and other
    metrics.
    """

    total: int
    correct_top1: int
    correct_top5: int
    loss: float
    skipped: int = 0  # unreadable images, which are not in `total`
    custom: dict[str, float] = field(default_factory=dict)  # of Trainer(metrics=...)
    class_metrics: dict[str, float] = field(default_factory=dict)  # percentages, such as balanced_acc or mAP
    unlabelled: int = 0  # samples in `total` whose target is no class, which the accuracies leave out
    regression_metrics: dict[str, float] = field(default_factory=dict)  # mae, rmse and r2, and those of each target
    flip_tta: bool = False  # whether each answer is the mean for an image and its mirror image
    # The 95% interval of acc1, or with several labels of micro_f1, or of a regression's mae.
    interval: tuple[float, float] | None = field(default=None, compare=False)
    twins: int = field(default=0, compare=False)  # images that have a near-duplicate in training
    without_twins: float | None = field(default=None, compare=False)  # the same metric, on the other images

    @property
    def metrics(self) -> dict[str, float]:
        """The loss, the accuracies as percentages or the errors of a regression, and your own metrics."""
        found, labelled = {"loss": self.loss}, self.total - self.unlabelled
        if labelled and "mAP" not in self.class_metrics and not self.regression_metrics:
            found |= {"acc1": 100 * self.correct_top1 / labelled, "acc5": 100 * self.correct_top5 / labelled}
        return found | self.class_metrics | self.regression_metrics | self.custom


@dataclass(frozen=True, kw_only=True)
class FitResult:
    """The outcome of a training run: where it was saved, how far it got, and how its final and best weights score."""

    output: Path  # for a bucket, an address: a string that also joins with /
    step: int  # completed updates
    epoch: int  # completed epochs
    validation: ValidationResult | None  # of the final weights
    best: ValidationResult | None  # of best.pt
    test: ValidationResult | None = None  # of best.pt, on the test split
    model_digest: str = ""  # a hash of the final weights and buffers
