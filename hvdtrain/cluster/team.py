"""Keeps the workers in agreement. One that fails stays in step just long enough to tell the others."""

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

# How long a failed worker waits to be heard. The others may be stuck in a collective that it will never
# reach, such as one inside a user's model.
_PATIENCE = 12.0


class Votes(NamedTuple):
    """One worker's answers or, added up, how many workers said yes."""

    stop: int = 0
    save: int = 0
    commit: int = 0
    regroup: int = 0
    out_of_memory: int = 0
    merge: int = 0
    batchnorm: int = 0  # its layers were called in a new way
    divisors: int = 0  # its loss may not have divided by the number of samples
    done: int = 0
    failed: int = 0

    @property
    def repeats_step(self) -> bool:
        """Whether the step must be dropped, and begun again."""
        return bool(self.out_of_memory or self.merge)


class PendingVotes:
    def __init__(self, team: "Team", pending: PendingSum) -> None:
        self._team, self._pending = team, pending

    def is_ready(self) -> bool:
        return self._pending.is_ready()

    def result(self) -> Votes:
        return self._team.count(self._pending.result().tolist())


class Team:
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
        """Holds back an error of this worker's until the next `vote` or `check`. No communication."""
        try:
            yield
        except Exception as error:
            if self.cluster.is_peer_loss(error):
                raise
            if self._error is None:
                self._error = error
                if self.cluster.size > 1:
                    self._deadline = threading.Timer(_PATIENCE, ending.abort, [error])
                    self._deadline.daemon = True
                    self._deadline.start()

    def vote(self, votes: Votes, name: str = "votes") -> PendingVotes:
        """Starts a count, which travels beside other traffic and never touches a GPU."""
        mine = torch.tensor(self.cast(votes), dtype=torch.float32, device="cpu")
        return PendingVotes(self, self.cluster.start_sum(mine, name))

    def cast(self, votes: Votes) -> Votes:
        """This worker's votes, as they are to be summed."""
        return votes._replace(failed=self.has_failed)

    def count(self, sums: Iterable[float]) -> Votes:
        """All workers' votes. If a worker has failed, raises its error on all of them."""
        votes = Votes(*map(int, sums))
        if votes.failed:
            self.check()
        return votes

    def check(self) -> None:
        """Waits for all workers, and raises on all of them if one has failed."""
        self.gather(None)

    def gather(self, value: T) -> list[T]:
        """`check`, which also collects a small value from each worker."""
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
        """Raises an error that all workers have found at once."""
        with self.guard():
            raise kind(message)
        self.check()

    def each(self, work: Callable[[], T]) -> T:
        """Does the work on every worker. All get their own result, or all raise."""
        with self.guard():
            result = work()
        self.check()
        return result

    def lead(self, work: Callable[[], T]) -> T:
        """Does the work on rank 0 alone. All get its result, or all raise."""
        return self.cluster.broadcast(self.each(lambda: work() if self.is_leader else None))
