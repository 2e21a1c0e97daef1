"""Validates exactly: every sample counts once, and the sums are the same for any number of workers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hvdtrain.cluster import rows
from hvdtrain.cluster.stopping import StopRequests
from hvdtrain.data.formats.groups import NO_GROUP
from hvdtrain.data.images import ImageSplit
from hvdtrain.data.own.streams import Stream
from hvdtrain.data.split import Batch, Data, Split
from hvdtrain.data.targets.findings import Findings
from hvdtrain.data.targets.outcomes import Integers
from hvdtrain.evaluation.loop import EvaluationLoop
from hvdtrain.exact.total import digits, total
from hvdtrain.metrics import Sum
from hvdtrain.models.digest import EarlyDigest
from hvdtrain.models.outputs import as_rows
from hvdtrain.reporting.events import Validated
from hvdtrain.results import ValidationResult
from hvdtrain.step.divisors import ValidationDivisors
from hvdtrain.step.means import ScoredMeans
from hvdtrain.step.task import Task
from hvdtrain.system import heartbeat
from hvdtrain.system.device import on_host


class Scores(NamedTuple):
    """All that one validation has found, with the split and the digest of the model that it has scored."""

    result: ValidationResult
    findings: Findings
    model_digest: str
    split: Split
    twins: Integers | None = None

    def event(self, step: int, epoch: int, classes: list[str], **more: Any) -> Validated:
        """Returns the event that tells the reporters of this validation. `more` sets further fields of it."""
        return Validated(
            step=step,
            epoch=epoch,
            result=self.result,
            model_digest=self.model_digest,
            classes=classes,
            confusion=self.findings.confusion,
            labels=self.findings.labels,
            mistakes=self.findings.mistakes,
            estimates=self.findings.estimates,
            outcomes=self.findings.outcomes,
            twins=self.twins,
            images=None if isinstance(self.split, Stream) else self.split,  # a stream cannot look up a sample
            **more,
        )


def result_of(findings: Findings, twins: Integers | None = None, *, total: int, **counted: Any) -> ValidationResult:
    """Sums up a scorer's findings. `twins` are the rows that have a near-duplicate in training."""
    outcomes = findings.outcomes
    others = outcomes.only(~np.isin(outcomes.rows, twins)) if outcomes and twins is not None else None
    twin_count = len(outcomes.rows) - len(others.rows) if outcomes and others else 0
    return ValidationResult(
        total=total,
        correct_top1=findings.correct_top1,
        correct_top5=findings.correct_top5,
        unlabelled=total - findings.labelled,
        class_metrics=findings.metrics,
        regression_metrics=findings.regression_metrics,
        interval=outcomes.interval() if outcomes else None,
        twins=twin_count,
        without_twins=others.score if others and twin_count and len(others.rows) else None,
        **counted,
    )


@dataclass(frozen=True)
class Validator:
    """Scores a model on a split: its loss, the built-in metrics, and the user's own `metrics`."""

    loop: EvaluationLoop
    task: Task
    metrics: Mapping[str, Any]
    classes: Sequence[str] = ()  # the names of the model's outputs
    data: Data | None = None  # which says what validation images are alike

    def validate(self, split: Split, stop: StopRequests | None = None) -> Scores:
        """Scores the whole split. All workers must call it together, and all get the same result."""
        tally = self.new_tally()
        with self.loop.team.guard():
            digest = EarlyDigest(self.loop.model) if self.loop.team.is_leader else None
        self.loop.run(self.loop.my_share(split), tally.add, stop)
        twins = self.data.twins if self.data and split is self.data.val else None
        result, findings = tally.finish(split, self._groups(split), twins)
        return Scores(result, findings, self.loop.team.lead(lambda: digest.result() if digest else ""), split, twins)

    def _groups(self, split: Split) -> Integers | None:
        if self.data and split is self.data.val:
            return self.data.val_groups
        if not (isinstance(split, ImageSplit) and (groups := split.source.groups())):
            return None
        codes = (groups.of_images if split.rows is None else groups.of_images[split.rows]).astype(np.int64)
        return np.where(codes == NO_GROUP, -1 - np.arange(len(codes)), codes)

    def new_tally(self) -> "Tally":
        return Tally(self.loop, self.task, self.metrics, self.classes)


class Tally:
    """Adds up one worker's batches during a validation, without waiting for the GPU, and in the end all workers'."""

    def __init__(self, loop: EvaluationLoop, task: Task, metrics: Mapping[str, Any], classes: Sequence[str]) -> None:
        self._loop, self._task, self._metrics = loop, task, metrics
        self._device = loop.prefetcher.hardware.device
        self._scorer = task.form.scorer(classes)
        self._divisors = ValidationDivisors()
        self._samples = self._skipped = 0
        self._losses: list[Tensor] = []  # each batch's sum
        # A Sum or a Mean is added up batch by batch. Any other metric needs all outputs and targets at once.
        self._summed = {name: metric for name, metric in metrics.items() if isinstance(metric, Sum)}
        self._sums: dict[str, list[Tensor]] = {name: [] for name in self._summed}
        self._counts = dict.fromkeys(self._summed, 0)
        self._needs_outputs = len(self._summed) < len(metrics)
        self._outputs: list[Any] = []

    def add(self, batch: Batch, number: int) -> None:
        """Runs the model on one batch, and records its loss and its answers."""
        self._skipped += len(batch.skipped)
        if not batch.size:
            return
        means = ScoredMeans(batch)
        loss, outputs = self._task.loss(self._loop.model, batch, training=False, means=means)
        outputs = self._task.in_own_units(outputs)
        self._divisors.add(means, loss, batch.size)
        self._samples += batch.size
        self._losses.append(loss.double() * batch.size)
        self._scorer.add(self._readable_rows(batch, number), self._task.scores(outputs), batch.targets)
        for name, metric in self._summed.items():
            values = torch.as_tensor(metric.values(outputs, batch.targets), dtype=torch.float64, device=self._device)
            self._sums[name].append(values.sum())
            self._counts[name] += values.numel()
        if self._needs_outputs:
            self._outputs.append(on_host((as_rows(outputs), batch.targets)))

    def _readable_rows(self, batch: Batch, number: int) -> list[int]:
        first = number * self._loop.batch_size
        return [first + place for place in range(batch.size + len(batch.skipped)) if place not in batch.gaps]

    def finish(
        self, split: Split, groups: Integers | None = None, twins: Integers | None = None
    ) -> tuple[ValidationResult, Findings]:
        """Sums the tallies of all workers into the validation's result. All workers must call it together."""
        team = self._loop.team
        counts = torch.tensor([self._samples, self._skipped, *self._counts.values()], dtype=torch.int64, device="cpu")
        samples, skipped, *value_counts = team.cluster.sum(counts, "validation.counts").tolist()
        # The sums travel as exact digits, so that the order of adding them cannot change the result.
        exact = [digits(torch.stack(sums).tolist() if sums else ()) for sums in (self._losses, *self._sums.values())]
        summed = team.cluster.sum(torch.tensor(exact, dtype=torch.float64, device="cpu"), "validation.sums")
        loss_sum, *value_sums = map(total, summed.tolist())
        if not samples:
            team.fail_together("There is no readable sample to validate on. `hvdtrain check-data` says why.")
        totals = dict(zip(self._summed, zip(value_sums, value_counts, strict=True), strict=True))
        custom = self._users_metrics(totals, split)
        findings = self._scorer.finish(team).with_groups(groups)
        loss = (loss_sum + self._divisors.correction(team)) / samples
        result = result_of(
            findings, twins, total=samples, loss=loss, skipped=skipped, custom=custom, flip_tta=self._task.flip_tta
        )
        return result, findings

    def _users_metrics(self, totals: dict[str, tuple[float, int]], split: Split) -> dict[str, float]:
        """Computes the user's metrics on rank 0 alone, so that all workers agree on the best model to the last bit."""
        if not self._metrics:
            return {}
        batches = self._loop.in_order(self._outputs, split) if self._needs_outputs else []

        @heartbeat.doing("users", "in a metric of yours")
        def compute() -> dict[str, float]:
            outputs_and_targets = [rows.joined(side) for side in zip(*batches, strict=True)]
            return {
                name: metric._finish(*totals[name]) if name in totals else float(metric(*outputs_and_targets))
                for name, metric in self._metrics.items()
            }

        return self._loop.team.lead(compute)
