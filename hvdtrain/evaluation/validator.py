"""Exact validation: fixed batches shared out with no padding, counted in integers, and summed once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hvdtrain.cluster import rows
from hvdtrain.cluster.stopping import StopRequests
from hvdtrain.cluster.team import Team, Votes
from hvdtrain.data.loading.prefetch import Prefetcher
from hvdtrain.data.own.streams import Stream
from hvdtrain.data.split import Batch, Split
from hvdtrain.data.targets.findings import Findings
from hvdtrain.exact.total import digits, total
from hvdtrain.metrics import Sum
from hvdtrain.models import buffers
from hvdtrain.models.digest import model_digest
from hvdtrain.models.modes import evaluating
from hvdtrain.models.outputs import as_rows
from hvdtrain.plan import randomness
from hvdtrain.reporting.events import Validated
from hvdtrain.results import ValidationResult
from hvdtrain.step.divisors import ValidationDivisors
from hvdtrain.step.means import ScoredMeans
from hvdtrain.step.task import Task
from hvdtrain.system import heartbeat
from hvdtrain.system.device import on_host


class Interrupted(Exception):
    """Raised on all workers when one of them was asked to stop during a pass."""


class Scores(NamedTuple):
    result: ValidationResult
    findings: Findings
    model_digest: str
    split: Split

    def event(self, step: int, epoch: int, classes: list[str], **more: Any) -> Validated:
        found, images = self.findings, None if isinstance(self.split, Stream) else self.split  # whose rows say nothing
        more |= {"confusion": found.confusion, "labels": found.labels, "wrong": found.mistakes, "images": images}
        return Validated(step, epoch, self.result, self.model_digest, classes=classes, **more)


@dataclass
class Validator:
    model: nn.Module
    task: Task
    metrics: Mapping[str, Any]
    prefetcher: Prefetcher
    batch_size: int
    team: Team

    def validate(self, split: Split, stop: StopRequests | None = None) -> Scores:
        device, cluster = self.prefetcher.hardware.device, self.team.cluster
        additive = {name: metric for name, metric in self.metrics.items() if isinstance(metric, Sum)}
        counts = torch.zeros(2 + len(additive), dtype=torch.int64, device=device)  # total, skipped, ...
        sums: list[list[Tensor]] = [[] for _ in range(1 + len(additive))]  # each batch's: of the loss, ...
        scorer = self.task.form.scorer()
        whole: list[Any] = []
        divisors = ValidationDivisors()

        def score(batch: Batch, number: int) -> None:
            counts[1] += len(batch.skipped)
            if not batch.size:
                return
            means = ScoredMeans(batch)
            loss, outputs = self.task.loss(self.model, batch, training=False, means=means)
            divisors.add(means, loss, batch.size)
            counts[0] += batch.size
            sums[0].append(loss.double() * batch.size)
            scorer.add(self._rows(batch, number), self.task.scores(outputs), batch.targets)
            for place, metric in enumerate(additive.values()):
                values = torch.as_tensor(metric.values(outputs, batch.targets), dtype=torch.float64, device=device)
                sums[1 + place].append(values.sum())
                counts[2 + place] += values.numel()
            if len(additive) < len(self.metrics):
                whole.append(on_host((as_rows(outputs), batch.targets)))

        self.each_batch(split, score, stop)
        images, skipped, *values = cluster.sum(counts.cpu(), "validation.counts").tolist()
        exact = [digits(torch.stack(some).tolist() if some else ()) for some in sums]
        summed = cluster.sum(torch.tensor(exact, dtype=torch.float64, device="cpu"), "validation.sums")
        loss_sum, *value_sums = map(total, summed.tolist())
        if not images:
            self.team.fail_together("There is no readable sample to validate on. `hvdtrain check-data` says why.")
        own = self._own_metrics(dict(zip(additive, zip(value_sums, values, strict=True), strict=True)), whole, split)
        found = scorer.finish(self.team)
        result = ValidationResult(
            total=images,
            correct_top1=found.correct_top1,
            correct_top5=found.correct_top5,
            loss=(loss_sum + divisors.correction(self.team)) / images,
            skipped=skipped,
            unlabelled=images - found.labelled,
            custom=own,
            class_metrics=found.metrics,
        )
        return Scores(result, found, self.team.lead(lambda: model_digest(self.model)), split)

    def _rows(self, batch: Batch, number: int) -> list[int]:
        """Of the samples that could be read."""
        first = number * self.batch_size
        return [first + place for place in range(batch.size + len(batch.skipped)) if place not in batch.gaps]

    def _own_metrics(self, sums: dict[str, tuple[float, int]], mine: list[Any], split: Split) -> dict[str, float]:
        """Rank 0 alone computes them, so that all workers agree on the best model to the last bit."""
        batches = self.in_order(mine, split) if len(sums) < len(self.metrics) else []

        @heartbeat.doing("users", "in a metric of yours")
        def compute() -> dict[str, float]:
            everything = [rows.joined(side) for side in zip(*batches, strict=True)]
            return {
                name: metric._finish(*sums[name]) if name in sums else float(metric(*everything))
                for name, metric in self.metrics.items()
            }

        return self.team.lead(compute) if self.metrics else {}

    def in_order(self, mine: list[Any], split: Split) -> list[Any]:
        """What all workers have made of their batches in `each_batch`."""
        return rows.in_order(mine, self.team.cluster, adjacent=bool(split.cache))

    def each_batch(self, split: Split, use: Callable[[Batch, int], None], stop: StopRequests | None = None) -> None:
        """Goes through this worker's shard, in evaluation mode. Returns when all workers have finished theirs.

        `use` gets each batch, and its number in the whole pass.
        """
        team, hardware = self.team, self.prefetcher.hardware
        batches, is_done = self.prefetcher.shard(split, self.batch_size, team.cluster), False
        with torch.no_grad(), evaluating(self.model):
            own_buffers, numbers = (
                buffers.Own(self.model, with_attributes=True),
                self.prefetcher.batch_numbers(split, self.batch_size, team.cluster),
            )
            while True:
                # Workers go at their own pace, with one vote always under way to spread a stop or an error.
                pending = team.vote(Votes(done=is_done, stop=bool(stop and stop.is_requested)))
                while not is_done and not team.has_failed:
                    with team.guard():
                        if (batch := next(batches, None)) is None:
                            is_done = True
                        else:
                            number = next(numbers)
                            hardware.seed(randomness.derive("validation", number))  # for a model that samples
                            with hardware.computing(training=False, is_usual=batch.size == self.batch_size):
                                use(batch, number)
                            own_buffers.restore()  # so that every batch meets one model
                    if pending.is_ready():
                        break
                votes = pending.result()
                if votes.done == team.cluster.size:
                    return
                if votes.stop:
                    raise Interrupted
