"""Sums a step's gradients over the workers, a bucket at a time, while the last backward pass still runs.

The buckets assume that gradients appear in the same order as when the buckets were made. That affects only the speed.
With its last bucket each worker sends a *tally*: its votes, which parameters had gradients, and whether any gradient
came after its bucket was sent or belongs to no bucket. If one did, the workers sum once more and make new buckets.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from hvdtrain.cluster.base import Channel
from hvdtrain.cluster.buckets import Bucket
from hvdtrain.cluster.reduction import Reduction
from hvdtrain.cluster.send_order import SendOrder
from hvdtrain.cluster.team import Team, Votes

# It must return the same dict object for as long as the parameters have not changed.
NamedParameters = Callable[[], Mapping[str, nn.Parameter]]
BeforeSending = Callable[[list[nn.Parameter]], None]

_VOTES = len(Votes._fields)


def summed_gradients(parameters: NamedParameters, team: Team, reduction: Reduction, name: str) -> "Gradients":
    """Returns the object that sums these parameters' gradients over the workers in each step.

    `name` keeps them apart from other gradients that are sent at the same time, such as a second optimizer's.
    """
    team.cluster.prepare(name, reduction, next(iter(parameters().values())).device)
    if team.cluster.size == 1:
        return Gradients(parameters, team)
    return BucketedGradients(parameters, team, reduction, name)


def _adopt(bucket: Bucket) -> None:
    # Grad mode is on in a backward pass with create_graph, whose gradients must keep their graph.
    if not torch.is_grad_enabled():
        bucket.adopt()


class Gradients:
    """The interface for summing gradients over the workers, implemented for one worker, which has nothing to send."""

    def __init__(self, parameters: NamedParameters, team: Team) -> None:
        self._parameters, self._team = parameters, team

    def arm(self, before_sending: BeforeSending | None = None) -> None:
        """Announces that the next backward pass is this worker's last of the step, so buckets can be sent during it.

        Without this call, `wait` sends everything.
        """

    def end_pass(self) -> None:
        """Must be called after each backward pass, so that a subclass can collect that pass's gradients."""

    def wait(self, votes: Votes) -> Votes:
        """Waits until each `.grad` is the sum over all workers, and returns their summed votes.

        A parameter's `.grad` is None if no worker had a gradient for it.
        """
        for parameter in self._parameters().values():
            if parameter.grad is not None and parameter.grad.is_sparse:  # several workers would also make it dense
                parameter.grad = parameter.grad.to_dense()
        return self._team.count(self._team.cast(votes))

    def close(self) -> None:
        """Removes the hooks from the model, so that backward passes outside training send nothing."""


class BucketedGradients(Gradients):
    """Sums gradients over the workers in buckets, overlapped with the backward pass.

    A step without buckets, such as the first, records the order of the gradients and builds the buckets from it.
    """

    def __init__(self, parameters: NamedParameters, team: Team, reduction: Reduction, name: str) -> None:
        super().__init__(parameters, team)
        self._cluster, self._reduction, self._name = team.cluster, reduction, name
        self._named: Mapping[str, nn.Parameter] = {}  # as they were when the buckets were made
        self._order = SendOrder(team)
        self._buckets: list[Bucket] = []
        self._channels: list[Channel] = []
        self._outside_last: list[nn.Parameter] = []  # a gradient on one of these at the end is late or has no bucket
        self._tally_in_bucket: Any = None
        self._sent = 0
        self._before_sending: BeforeSending | None = None

    def arm(self, before_sending: BeforeSending | None = None) -> None:
        self._order.is_armed, self._before_sending = True, before_sending
        if not self._buckets:
            self._order.watch(self._parameters())

    def wait(self, votes: Votes) -> Votes:
        self._order.is_armed, self._before_sending = False, None
        has_buckets = bool(self._buckets)
        if has_buckets:
            votes, is_complete = self._finish(votes)
        else:
            votes, is_complete = self._team.vote(votes, self._name).result(), False
        if is_complete or votes.repeats_step:
            if not is_complete or self._order.forget_idle():
                self.close()
            return votes
        self._make_buckets()
        self._finish(Votes())
        if has_buckets:  # this step did not record the gradients' order, so the next one must
            self.close()
        return votes

    def close(self) -> None:
        self._order.close()
        self._buckets, self._channels, self._tally_in_bucket, self._sent = [], [], None, 0

    def _send(self, count: int) -> None:
        """Starts sending the first `count` buckets, in order, because torch.distributed matches collectives
        by order.
        """
        while self._sent < count:
            bucket = self._buckets[self._sent]
            if self._before_sending:
                self._before_sending(bucket.parameters)
            bucket.fill()
            bucket.release()
            self._channels[self._sent].start()
            self._sent += 1

    def _finish(self, votes: Votes) -> tuple[Votes, bool]:
        """Sends the remaining buckets and waits for all. Returns the summed votes, and whether the sums are complete.

        If a gradient came late they are not, and each worker is left with `.grad`s whose sum over the workers is right.
        """
        last = self._buckets[-1]
        self._send(len(self._buckets) - 1)
        last.fill()
        has_late = self._parameters() is not self._named or any(p.grad is not None for p in self._outside_last)
        tally = [*self._team.cast(votes), has_late]
        for bucket in self._buckets:
            tally += bucket.is_present
        counts = self._exchange(tally)
        votes, has_late = self._team.count(counts[:_VOTES].tolist()), counts[_VOTES]
        self._order.count_idle(counts[_VOTES + 1 :])
        if has_late:
            last.release()
            self._order.irregular.update(name for name in self._order.members if self._named[name].grad is not None)
            if self._cluster.rank:
                return votes, False
            for bucket in self._buckets:
                bucket.add_late()
        is_used, start = counts[_VOTES + 1 :].tolist(), 0
        for bucket in self._buckets:
            stop = start + len(bucket.parameters)
            bucket.hand_out(is_used[start:stop])
            start = stop
        return votes, not has_late

    def _exchange(self, tally: list[int]) -> NDArray[np.float32]:
        """Sends the last bucket with this worker's tally, waits for all buckets, and returns the sum of the tallies."""
        separate, mine = None, np.frombuffer(bytes(tally), np.uint8)
        # It is sent separately, since reading it back from a GPU would wait for the device.
        if self._tally_in_bucket is None:
            separate = self._cluster.start_sum(torch.from_numpy(mine.astype(np.float32)), f"{self._name}.tally")
        else:
            self._tally_in_bucket[:] = mine
        self._channels[-1].start()
        for channel in self._channels:
            channel.finish()
        self._sent = 0
        return separate.result().numpy() if separate else self._tally_in_bucket

    def _make_buckets(self) -> None:
        named = self._named = self._parameters()
        self._buckets, self._channels = [], []
        groups = self._order.agree(named, by_tensor=self._reduction.by_tensor)
        for number, (names, leaves_early) in enumerate(groups, 1):
            is_last, final = number == len(groups), named[names[-1]]
            holds_tally = is_last and final.is_cpu and final.dtype == torch.float32 and self._reduction.can_carry_tally
            tally_size = _VOTES + 1 + len(self._order.members) if holds_tally else 0
            bucket = Bucket([named[name] for name in names], spare=tally_size)
            bucket.adopt()
            self._buckets.append(bucket)
            self._channels.append(self._cluster.channel(bucket.flat, self._name, names[-1], self._reduction))
            if leaves_early:
                self._order.after_gradient(final, partial(self._send, number), otherwise=partial(_adopt, bucket))
        last = self._buckets[-1]
        self._outside_last = list(set(named.values()) - set(last.parameters))
        self._tally_in_bucket = last.spare.numpy() if len(last.spare) else None
