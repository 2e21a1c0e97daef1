"""The one loop that runs a model over batches without training it: for validation, prediction and the dry run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from hvdtrain.cluster import rows
from hvdtrain.cluster.stopping import StopRequests
from hvdtrain.cluster.team import Team, Votes
from hvdtrain.data.loading.prefetch import Prefetcher
from hvdtrain.data.split import Batch, Split
from hvdtrain.models import buffers
from hvdtrain.models.modes import evaluating
from hvdtrain.plan import randomness
from hvdtrain.plan.steps import BatchRequest
from hvdtrain.system.terminal import with_progress


class Interrupted(Exception):
    """Raised on all workers when one of them has been asked to stop in the middle of an evaluation."""


class NumberedBatch(NamedTuple):
    batch: Batch
    number: int  # among all batches of the split, whichever worker has it


@dataclass(frozen=True)
class EvaluationLoop:
    """Runs a model in evaluation mode over a split, which is cut into the same batches for any number of workers."""

    model: nn.Module
    prefetcher: Prefetcher
    batch_size: int
    team: Team

    def batch_count(self, split: Split) -> int:
        return -(-len(split) // self.batch_size)

    def my_share(self, split: Split) -> Iterator[NumberedBatch]:
        """Loads this worker's share of the split's batches. No sample is repeated to make the shares equal."""
        cluster = self.team.cluster
        batches = self.prefetcher.shard(split, self.batch_size, cluster)
        numbered = map(NumberedBatch, batches, self.prefetcher.batch_numbers(split, self.batch_size, cluster))
        return self._with_progress(numbered, -(-self.batch_count(split) // cluster.size))

    def load(self, split: Split, numbers: Sequence[int]) -> Iterator[NumberedBatch]:
        """Loads those batches of the split that have the given numbers."""
        size = self.batch_size
        requests = (BatchRequest(np.arange(n * size, min((n + 1) * size, len(split)))) for n in numbers)
        return self._with_progress(map(NumberedBatch, self.prefetcher.batches(split, requests), numbers), len(numbers))

    def _with_progress(self, batches: Iterator[NumberedBatch], count: int) -> Iterator[NumberedBatch]:
        return with_progress("Evaluating", batches, count) if self.team.is_leader else batches

    def run(
        self, batches: Iterable[NumberedBatch], use: Callable[[Batch, int], None], stop: StopRequests | None = None
    ) -> None:
        """Calls `use` with each batch and its number, without gradients and in the precision of validation.

        All workers must call it together, each with its own batches. It returns when all have finished theirs.
        """
        team, waiting = self.team, iter(batches)
        is_done = False
        with torch.no_grad(), evaluating(self.model):
            own_buffers = buffers.OtherBuffers(self.model, with_attributes=True)
            while True:
                # Workers go at their own pace, with one vote always under way to spread a stop or an error.
                pending = team.vote(Votes(done=is_done, stop=bool(stop and stop.is_requested)))
                while not is_done and not team.has_failed:
                    with team.guard():
                        numbered = next(waiting, None)
                        if numbered is None:
                            is_done = True
                        else:
                            self._evaluate(numbered, use)
                            own_buffers.restore()  # so that every batch meets the same model
                    if pending.is_ready():
                        break
                votes = pending.result()
                if votes.done == team.cluster.size:
                    return
                if votes.stop:
                    raise Interrupted

    def _evaluate(self, numbered: NumberedBatch, use: Callable[[Batch, int], None]) -> None:
        batch, number = numbered
        hardware = self.prefetcher.hardware
        hardware.seed(randomness.derive("validation", number))  # for a model that draws random numbers
        with hardware.computing(training=False, is_usual=batch.size == self.batch_size):
            use(batch, number)

    def in_order(self, mine: list[Any], split: Split) -> list[Any]:
        """Gathers one result for each batch of `my_share` from all workers, and puts them in the split's order."""
        return rows.in_order(mine, self.team.cluster, adjacent=bool(split.cache))
