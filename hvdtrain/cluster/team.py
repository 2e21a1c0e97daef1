"""Keeps the workers in agreement. A worker that fails goes on to the next collective, and there tells the others."""

import contextlib
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import torch

from hvdtrain.cluster import ending
from hvdtrain.cluster.base import Cluster, PendingSum
from hvdtrain.cluster.ending import Failure
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.system import heartbeat

T = TypeVar("T")

# A failed worker waits this long for the next collective, and then aborts the job. The others may be stuck in a
# collective that it will never reach, such as one inside a user's model.
_SECONDS_BEFORE_ABORT = 12.0


class Votes(NamedTuple):
    """The yes-or-no flags that workers exchange in each step. Once summed, each counts the workers that said yes."""

    stop: int = 0
    save: int = 0
    commit: int = 0
    regroup: int = 0
    out_of_memory: int = 0
    merge: int = 0
    batchnorm: int = 0  # its BatchNorm layers were called in a new pattern
    divisors: int = 0  # its loss may not have divided by the number of samples
    done: int = 0
    failed: int = 0

    @property
    def repeats_step(self) -> bool:
        """Whether the step must be discarded and started again."""
        return bool(self.out_of_memory or self.merge)


class PendingVotes:
    """A sum of the workers' votes that has been started. `result` waits for it, and raises if a worker has failed."""

    def __init__(self, team: "Team", pending: PendingSum) -> None:
        self._team, self._pending = team, pending

    def is_ready(self) -> bool:
        return self._pending.is_ready()

    def result(self) -> Votes:
        return self._team.count(self._pending.result().tolist())


class Team:
    """Runs work on one worker or on all, so that an error on any of them is raised on all of them."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._error: Exception | None = None
        self._deadline: threading.Timer | None = None

    @property
    def is_leader(self) -> bool:
        return self.cluster.rank == 0

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Catches an error in the block, and raises it on all workers at the next `vote` or `check`.

        It communicates nothing itself, and the block must contain no collective.
        """
        try:
            yield
        except Exception as error:
            if self.cluster.is_peer_loss(error):
                raise
            if self._error is None:
                self._error = error
                if self.cluster.size > 1:
                    self._deadline = threading.Timer(_SECONDS_BEFORE_ABORT, ending.abort, [error])
                    self._deadline.daemon = True
                    self._deadline.start()

    def vote(self, votes: Votes, name: str = "votes") -> PendingVotes:
        """Starts summing the workers' votes on the CPU, without waiting for the result."""
        mine = torch.tensor(self.cast(votes), dtype=torch.float32, device="cpu")
        return PendingVotes(self, self.cluster.start_sum(mine, name))

    def cast(self, votes: Votes) -> Votes:
        """Returns this worker's votes with `failed` filled in, ready to be summed."""
        return votes._replace(failed=self.has_failed)

    def count(self, sums: Iterable[float]) -> Votes:
        """Turns the summed votes into `Votes`. If a worker has failed, it raises that error on all workers instead."""
        votes = Votes(*map(int, sums))
        if votes.failed:
            self.check()
        return votes

    def check(self) -> None:
        """Waits for all workers, and raises on all of them if one has failed."""
        self.gather(None)

    def gather(self, value: T) -> list[T]:
        """Returns a small value from each worker, in rank order. If a worker has failed, it raises on all of them."""
        mine = self._error and Failure.of(self._error)
        answers = self.cluster.gather((mine, socket.gethostname(), value))
        heartbeat.beat()
        failures = [(rank, failure, host) for rank, (failure, host, _) in enumerate(answers) if failure]
        if not failures:
            return [answer for _, _, answer in answers]
        rank, failure, host = failures[0]
        is_everyones = len(failures) == len(answers) and len({f.message for _, f, _ in failures}) == 1
        if not is_everyones and (rank or failure.trace):
            failure = failure.on_worker(rank, host)
        error, self._error = self._error, None
        if self._deadline:
            self._deadline.cancel()
        if error is None:
            error = failure.as_error()
            error._hvdtrain_echo = True  # type: ignore[attr-defined]
        error._hvdtrain_failure = failure  # type: ignore[attr-defined]
        raise error

    def fail_together(self, message: str, kind: type[HvdtrainError] = InputError) -> None:
        """Raises an error on all workers. All must call it together, having found the same problem."""
        with self.guard():
            raise kind(message)
        self.check()

    def each(self, work: Callable[[], T]) -> T:
        """Calls `work` on every worker and returns its own result. If it raises on any worker, it raises on all."""
        with self.guard():
            result = work()
        self.check()
        return result

    def lead(self, work: Callable[[], T]) -> T:
        """Calls `work` on rank 0 only, and returns that result on every worker. If it raises, all workers raise."""
        return self.cluster.broadcast(self.each(lambda: work() if self.is_leader else None))
