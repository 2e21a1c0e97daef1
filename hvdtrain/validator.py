"""Exact validation: fixed batches dealt out with no padding, counted in integers, and summed once."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvdtrain.cluster import rows
from hvdtrain.cluster.team import Team, Votes
from hvdtrain.data.split import Batch, Split
from hvdtrain.errors import InputError
from hvdtrain.metrics import Sum, are_class_scores, total_and_count
from hvdtrain.models.modes import evaluating
from hvdtrain.results import ValidationResult
from hvdtrain.run.assembly import Job
from hvdtrain.system.device import on_host


class Interrupted(Exception):
    """Raised on all workers when one of them was asked to stop during a pass."""


class Scores(NamedTuple):
    result: ValidationResult
    confusion: Counter[tuple[int, int]]  # by true class and answer


def validate(job: Job, split: Split, team: Team, should_stop: Callable[[], bool] = lambda: False) -> Scores:
    device, cluster = job.hardware.device, team.cluster
    additive = {name: metric for name, metric in job.metrics.items() if isinstance(metric, Sum)}
    counts = torch.zeros(4 + len(additive), dtype=torch.int64, device=device)  # total, top-1, top-5, skipped, values
    sums = torch.zeros(1 + len(additive), dtype=torch.float64, device=device)  # loss, values
    answers: list[Tensor] = []
    whole: list[Any] = []

    def score(batch: Batch) -> None:
        counts[3] += len(batch.skipped)
        if not batch.size:
            return
        loss, outputs = job.task.loss(job.model, batch, training=False)
        counts[0] += batch.size
        sums[0] += loss.double() * batch.size
        if are_class_scores(outputs, batch.targets) and len(outputs) == batch.size:
            best = outputs.topk(min(5, outputs.shape[1])).indices
            hits = best == batch.targets[:, None]
            counts[1] += hits[:, 0].sum()
            counts[2] += hits.sum()
            answers.append(torch.stack([batch.targets.long(), best[:, 0]], 1))
        for place, metric in enumerate(additive.values()):
            value, count = total_and_count(metric.values(outputs, batch.targets), device)
            sums[1 + place] += value
            counts[4 + place] += count
        if len(additive) < len(job.metrics):
            whole.append(on_host((outputs, batch.targets)))

    each_batch(job, split, team, score, should_stop)
    total, top1, top5, skipped, *values = cluster.sum(counts.cpu(), "validation.counts").tolist()
    loss_sum, *value_sums = cluster.sum(sums.cpu(), "validation.sums").tolist()
    if not total:
        team.fail_together(InputError("There is no readable sample to validate on. `hvdtrain check-data` says why."))
    own = _own_metrics(job, team, dict(zip(additive, zip(value_sums, values, strict=True), strict=True)), whole)
    result = ValidationResult(
        total=total, correct_top1=top1, correct_top5=top5, loss=loss_sum / total, skipped=skipped, custom=own
    )
    mine = Counter(map(tuple, torch.cat(answers).tolist() if answers and job.data.classes else ()))
    confusion: Counter[Any] = Counter()
    for theirs in team.gather(mine):
        confusion.update(theirs)
    return Scores(result, confusion)


def _own_metrics(job: Job, team: Team, sums: dict[str, tuple[float, int]], mine: list[Any]) -> dict[str, float]:
    """Rank 0 alone computes them, so that all workers agree on the best model to the last bit."""
    batches = rows.in_order(mine, team.cluster) if len(sums) < len(job.metrics) else []

    def compute() -> dict[str, float]:
        everything = [rows.joined(side) for side in zip(*batches, strict=True)]
        return {
            name: metric._finish(*sums[name]) if name in sums else float(metric(*everything))
            for name, metric in job.metrics.items()
        }

    return team.lead(compute) if job.metrics else {}


def each_batch(
    job: Job, split: Split, team: Team, use: Callable[[Batch], None], should_stop: Callable[[], bool] = lambda: False
) -> None:
    """Goes through this worker's shard, in evaluation mode. Returns when all workers have finished theirs."""
    cluster = team.cluster
    batch_size = job.config.val_batch_size or job.config.batch_size
    batches, is_done = job.supply.shard(split, batch_size, cluster), False
    with torch.no_grad(), evaluating(job.model):
        while True:
            # Workers go at their own pace, with one vote always under way to spread a stop or an error.
            ballot = team.vote(Votes(done=is_done, stop=should_stop()))
            while not is_done and not team.has_failed:
                with team.guard():
                    if (batch := next(batches, None)) is None:
                        is_done = True
                    else:
                        with job.hardware.computing(training=False, is_usual=batch.size == batch_size):
                            use(batch)
                if ballot.is_ready():
                    break
            votes = ballot.result()
            if votes.done == cluster.size:
                return
            if votes.stop:
                raise Interrupted
