"""Sums a step's gradients under --exact.

Each micro-batch's gradient is a separate term, whichever worker computes it.
"""

from collections.abc import Iterable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from hvdtrain.cluster.gradients import BeforeSending, Gradients, NamedParameters
from hvdtrain.cluster.send_order import SendOrder
from hvdtrain.cluster.team import Team, Votes
from hvdtrain.exact.sums import ExactSums


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


class ExactGradients(Gradients):
    """Sums gradients in fixed point, overlapped with the backward pass.

    A step without buckets, such as the first, sums each tensor by itself and records the order of the gradients.
    """

    def __init__(self, parameters: NamedParameters, team: Team, sums: ExactSums) -> None:
        super().__init__(parameters, team)
        self._sums, self._order = sums, SendOrder(team)
        self._named = parameters()  # as they were when the buckets were made
        self._converted: dict[str, tuple[Tensor, int, Tensor]] = {}  # a gradient, its version, and its term

    def arm(self, before_sending: BeforeSending | None = None) -> None:
        self._order.is_armed = True
        if not self._sums.has_buckets:
            self._order.watch(self._parameters())

    def _terms(self, named: Mapping[str, nn.Parameter], names: Iterable[str]) -> dict[str, Tensor]:
        """Returns these parameters' gradients as terms of the sum.

        They stay in `.grad`, in case autograd adds to one.
        """
        gradients = ((name, named[name].grad) for name in names)
        return {name: self._term(name, gradient) for name, gradient in gradients if gradient is not None}

    def _term(self, name: str, gradient: Tensor) -> Tensor:
        """Returns a gradient as a dense, real tensor, which is the same object for as long as the gradient is
        unchanged.
        """
        if not (gradient.is_sparse or gradient.is_complex()):
            return gradient
        source, version, term = self._converted.get(name, (None, 0, gradient))
        if source is not gradient or version != gradient._version:
            term = _real(gradient.to_dense())
            self._converted[name] = gradient, gradient._version, term
        return term

    @torch.no_grad()
    def _send(self, count: int) -> None:
        self._sums.send(count, partial(self._terms, self._named))

    @torch.no_grad()
    def end_pass(self) -> None:
        is_last, self._order.is_armed = self._order.is_armed, False
        named = self._parameters()
        if terms := self._terms(named, named):
            self._sums.add(terms, is_last=is_last)
        for name in terms:
            named[name].grad = None
        self._converted.clear()

    @torch.no_grad()
    def wait(self, votes: Votes) -> Votes:
        self.end_pass()  # in case a pass has failed halfway
        named = self._parameters()
        likes = {name: _real(parameter) for name, parameter in named.items()}
        summed = self._sums.finish(likes, [named is not self._named, *self._team.cast(votes)])
        has_changed, votes = summed.counts[0], self._team.count(summed.counts[1:])
        for name, total in summed.tensors.items():
            total = total.to(likes[name].dtype)
            named[name].grad = torch.view_as_complex(total) if named[name].is_complex() else total
        if not self._sums.has_buckets:
            self._make_buckets(likes)
            return votes
        self._order.count_idle(summed.uses)
        late = summed.unbucketed.intersection(self._order.members)
        if self._order.forget_idle() or summed.unbucketed or has_changed:
            self._order.irregular |= late
            self._order.members += sorted(summed.unbucketed - late)
            self.close()
        return votes

    def _make_buckets(self, likes: dict[str, Tensor]) -> None:
        self._named = self._parameters()
        groups = self._order.agree(self._named)
        self._sums.arrange([{name: likes[name] for name in names} for names, _ in groups])
        for number, (names, leaves_early) in enumerate(groups, 1):
            if leaves_early:
                self._order.after_gradient(self._named[names[-1]], partial(self._send, number))

    def close(self) -> None:
        self._order.close()
        self._sums.arrange([])
