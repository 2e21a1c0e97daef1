"""A cluster whose workers are threads of the test's process, for code that needs collectives but no launcher.

Workers must not save or restore the state of torch's global generator, as `checkpoint` does by default. torch holds the
generator's lock while it makes the state's tensor, so a garbage collection at that moment can deadlock two threads.
"""

import itertools
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import torch

from hvdtrain.cluster.base import Cluster

_TIMEOUT_SECONDS = 60


class _Exchange:
    """Pairs the workers' collectives by their order, as torch.distributed does, and checks that their names agree."""

    def __init__(self, workers):
        self.workers = workers
        self._changed = threading.Condition()
        self._posted = defaultdict(dict)  # for each collective's number, each rank's name for it and its tensor
        self._is_aborted = False

    def post(self, number, rank, name, tensor):
        with self._changed:
            self._posted[number][rank] = name, tensor.detach().clone()
            self._changed.notify_all()

    def collect(self, number):
        """Waits until all workers have posted to that collective, and returns their tensors in rank order."""
        with self._changed:
            posted = self._posted[number]
            self._changed.wait_for(lambda: len(posted) == self.workers or self._is_aborted, _TIMEOUT_SECONDS)
            if len(posted) < self.workers:
                raise ConnectionError(f"Only ranks {sorted(posted)} have come to collective {number}.")
        names, tensors = zip(*(posted[rank] for rank in range(self.workers)), strict=True)
        assert len(set(names)) == 1, f"The workers are in different collectives: {names}"
        return tensors

    def abort(self):
        with self._changed:
            self._is_aborted = True
            self._changed.notify_all()


class _PendingSum:
    def __init__(self, collect):
        self._collect = collect

    def result(self):
        return torch.stack(self._collect()).sum(0)


class _Channel:
    def __init__(self, cluster, flat, name):
        self._cluster, self._flat, self._name = cluster, flat, name

    def start(self):
        self._pending = self._cluster.start_sum(self._flat, self._name)

    def finish(self):
        self._flat.copy_(self._pending.result())


class ThreadCluster(Cluster):
    """One worker's view of the cluster. `sent` lists the name and the length of everything that it has sent."""

    def __init__(self, exchange, rank):
        self.rank, self.size = rank, exchange.workers
        self.sent = []
        self._exchange = exchange
        self._numbers = itertools.count()

    def _post(self, tensor, name):
        number = next(self._numbers)
        self.sent.append((name, tensor.numel()))
        self._exchange.post(number, self.rank, name, tensor)
        return lambda: self._exchange.collect(number)

    def start_sum(self, tensor, name):
        return _PendingSum(self._post(tensor, name))

    def channel(self, flat, name, bucket, reduction):
        return _Channel(self, flat, f"bucket {bucket}")

    def _gather_bytes(self, mine):
        collect = self._post(mine, "gather")
        return torch.cat(collect())


def on_workers(workers, work):
    """Calls `work(cluster)` on that many threads at once, and returns their results in rank order."""
    exchange = _Exchange(workers)
    errors = []

    def run(rank):
        try:
            return work(ThreadCluster(exchange, rank))
        except BaseException as error:
            errors.append(error)
            exchange.abort()

    with ThreadPoolExecutor(workers) as pool:
        results = list(pool.map(run, range(workers)))
    if errors:
        raise errors[0]  # the later ones only say that this worker is missing
    return results
