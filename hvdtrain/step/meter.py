"""Loss, accuracy and speed between two log records. They add up on the device and are read only then."""

import itertools
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvdtrain.cluster.base import Cluster
from hvdtrain.data.split import Batch
from hvdtrain.metrics import are_class_scores
from hvdtrain.system.timing import Stopwatch

_MOST_WAITING = 64


class Reading(NamedTuple):
    images: int
    loss: float
    acc1: float | None
    seconds: float
    data_wait: float  # the workers' mean share of the time
    communication_wait: float
    paces: list[float]  # each worker's seconds for an image, without its waiting for the others; 0 if idle
    skipped: list[str]


class Meter:
    def __init__(self, cluster: Cluster, device: torch.device) -> None:
        self._cluster = cluster
        self._sums = torch.zeros(2, dtype=torch.float64, device=device)  # loss, correct
        self.waiting_for_data = Stopwatch("waiting for data", device)
        self.waiting_for_workers = Stopwatch("waiting for workers", device)
        self.restart()

    def restart(self) -> None:
        self._sums.zero_()
        self._waiting: list[tuple[int, Tensor, Tensor | None, Any]] = []  # images, loss, answers, targets
        self._images = self._classified = 0
        self.skipped: list[str] = []
        self._began = time.perf_counter()

    def add(self, batch: Batch, outputs: Any, loss: Tensor) -> None:
        self._images += batch.size
        answers = outputs.detach().argmax(1) if are_class_scores(outputs, batch.targets) else None
        self._waiting.append((batch.size, loss, answers, None if answers is None else batch.targets))
        if len(self._waiting) >= _MOST_WAITING:
            self._add_up()

    def _add_up(self) -> None:
        """Many micro-batches at once, which leaves a step one kernel of the meter's instead of five."""
        waiting, self._waiting = self._waiting, []
        for (images, rows), alike in itertools.groupby(waiting, lambda x: (x[0], 0 if x[2] is None else len(x[2]))):
            _, losses, answers, targets = zip(*alike, strict=True)
            self._sums[0].add_(torch.stack(losses).sum(dtype=torch.float64), alpha=images)
            if rows:
                self._classified += images * len(losses)
                self._sums[1].add_((torch.cat(answers) == torch.cat(targets)).sum(), alpha=images / rows)

    def read(self) -> Reading:
        """The sums over all workers since the last reading. All must call it together."""
        self._add_up()
        cluster, sums = self._cluster, self._sums.tolist()
        data, communication = self.waiting_for_data.take_seconds(), self.waiting_for_workers.take_seconds()
        paces = [0.0] * cluster.size
        paces[cluster.rank] = self._images and (time.perf_counter() - self._began - communication) / self._images
        mine = [*sums, self._images, self._classified, data, communication, len(self.skipped), *paces]
        summed = cluster.sum(torch.tensor(mine, dtype=torch.float64, device="cpu"), "meter")
        loss, correct, images, classified, data, communication, any_skipped, *paces = summed.tolist()
        skipped = [name for names in cluster.gather(self.skipped) for name in names] if any_skipped else []
        seconds = time.perf_counter() - self._began
        self.restart()
        acc1 = 100 * correct / classified if classified else None
        data = min(1, data / cluster.size / seconds)
        communication = min(1 - data, communication / cluster.size / seconds)
        return Reading(int(images), loss / max(1, images), acc1, seconds, data, communication, paces, skipped)
