"""Accumulates the training loss, accuracy and speed between log records, without waiting for the device."""

import itertools
import time
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hvdtrain.cluster.base import Cluster
from hvdtrain.data.split import Batch
from hvdtrain.exact.total import DIGITS, digits, total
from hvdtrain.metrics import true_classes
from hvdtrain.system.timing import Stopwatch

_MOST_WAITING = 64  # micro-batches whose results are kept before they are scored together


class Reading(NamedTuple):
    """The training loss, accuracy and timings of all workers together, over the steps since the last log record."""

    images: int
    loss: float
    acc1: float | None
    seconds: float
    data_wait: float  # the fraction of the time spent waiting for data, averaged over the workers
    communication_wait: float
    paces: list[float]  # each worker's seconds per image, without its waiting for the others; 0 if it was idle
    skipped: list[str]


class _MicroBatch(NamedTuple):
    images: int
    loss: Tensor
    answers: Tensor | None
    truths: Tensor | None
    classes: int
    factor: float = 1.0  # for the loss

    def kind(self) -> tuple[float, ...]:
        """Returns a key that is equal for micro-batches whose results can be stacked into one tensor."""
        return self.images, 0 if self.answers is None else len(self.answers), self.classes, self.factor


class Meter:
    """Collects each micro-batch's loss and predictions on the device, and sums them over the workers when it
    is read.
    """

    def __init__(self, cluster: Cluster, device: torch.device) -> None:
        self._cluster = cluster
        self.carried: list[float] | None = None  # sums over all workers that the next reading must include
        self.waiting_for_data = Stopwatch("waiting for data", device)
        self.waiting_for_workers = Stopwatch("waiting for workers", device)
        self.restart()

    def restart(self) -> None:
        self._losses: list[Tensor] = []  # each micro-batch's sum
        self._correct: list[Tensor] = []
        self._labelled: list[Tensor] = []
        self._waiting: list[_MicroBatch] = []
        self._of_step: list[_MicroBatch] = []
        self._images = 0
        self.skipped: list[str] = []
        self._began = time.perf_counter()

    def begin_step(self) -> None:
        """Starts a step, and forgets the micro-batches of an earlier one that was discarded."""
        self._of_step = []

    def add(self, batch: Batch, scores: Any, loss: Tensor) -> None:
        truths = true_classes(scores, batch.targets)
        if truths is None:
            self._of_step.append(_MicroBatch(batch.size, loss, None, None, 0))
        else:
            self._of_step.append(_MicroBatch(batch.size, loss, scores.detach().argmax(1), truths, scores.shape[1]))

    def end_step(self, factor: float) -> None:
        """Adds the finished step's micro-batches to the logged totals, with their losses multiplied by `factor`."""
        self._images += sum(one.images for one in self._of_step)
        self._waiting += self._of_step if factor == 1 else [one._replace(factor=factor) for one in self._of_step]
        self._of_step = []
        if len(self._waiting) >= _MOST_WAITING:
            self._stack()

    def _stack(self) -> None:
        """Scores the waiting micro-batches together, which leaves the meter one GPU kernel per step in place
        of five.
        """
        waiting, self._waiting = self._waiting, []
        for (images, rows, classes, factor), alike in itertools.groupby(waiting, _MicroBatch.kind):
            _, losses, answers, targets, *_ = zip(*alike, strict=True)
            self._losses.append(torch.stack(losses).double() * (images * factor))
            if rows:
                truths = torch.stack(targets).long()
                self._correct.append((torch.stack(answers) == truths).sum(1, dtype=torch.float64) * (images / rows))
                is_class = (truths >= 0) & (truths < classes)
                self._labelled.append(is_class.sum(1, dtype=torch.float64) * (images / rows))

    def read(self, *, carries_on: bool = False) -> Reading:
        """Returns the loss, accuracy and timings over all workers, which must call it together, and resets the sums.

        With `carries_on`, the next reading includes these sums too.
        """
        self._stack()
        cluster = self._cluster
        exact = [x for some in (self._losses, self._correct) for x in digits(torch.cat(some).tolist() if some else ())]
        labelled = round(sum(torch.cat(self._labelled).tolist())) if self._labelled else 0
        data, communication = self.waiting_for_data.take_seconds(), self.waiting_for_workers.take_seconds()
        paces = [0.0] * cluster.size
        if self._images:
            paces[cluster.rank] = (time.perf_counter() - self._began - communication) / self._images
        sums = [*exact, self._images, labelled, data / cluster.size, communication / cluster.size]
        mine = torch.tensor([*sums, len(self.skipped), *paces], dtype=torch.float64, device="cpu")
        summed = cluster.sum(mine, "meter").tolist()
        any_skipped, *paces = summed[len(sums) :]
        skipped = [name for names in cluster.gather(self.skipped) for name in names] if any_skipped else []
        sums = np.add([*summed[: len(sums)], time.perf_counter() - self._began], self.carried or 0).tolist()
        self.carried = sums if carries_on else None
        self.restart()
        images, classified, data, communication, seconds = sums[2 * DIGITS :]
        loss = total(sums[:DIGITS]) / max(1, images)
        acc1 = 100 * total(sums[DIGITS : 2 * DIGITS]) / classified if classified else None
        data = min(1, data / seconds)
        return Reading(
            images=int(images),
            loss=loss,
            acc1=acc1,
            seconds=seconds,
            data_wait=data,
            communication_wait=min(1 - data, communication / seconds),
            paces=paces,
            skipped=skipped,
        )
