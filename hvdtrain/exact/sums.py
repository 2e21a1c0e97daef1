"""Sums named tensors in fixed point over all micro-batches of all workers, with one allreduce for each bucket.

`fixed_point.py` defines the arithmetic. A bucket adds its terms at level 0 without looking at them, so that a backward
pass never waits for the device. After the pass their magnitudes are read, and a term that was too large, or has changed
since, is taken back. Whatever is not in the buckets then is *extra*, and costs the step a second allreduce. So the
buckets affect the speed and never the result.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hvdtrain.cluster.buckets import flat_views
from hvdtrain.cluster.reduction import Reduction
from hvdtrain.cluster.send_order import DIFFERENT_PARAMETERS
from hvdtrain.cluster.team import Team
from hvdtrain.exact.fixed_point import ZERO, Scale, bits_for, working_type

Tensors = Mapping[str, Tensor]


class Summed(NamedTuple):
    """The result of one step's exact sums over all workers."""

    tensors: dict[str, Tensor]  # those with a term on any worker; valid until the next term is added
    counts: list[int]
    uses: NDArray[np.int64]  # for each tensor in the buckets, how many workers had a term
    unbucketed: set[str]  # the tensors that were in no bucket, or arrived after theirs was sent


def _peaks(terms: Tensors) -> dict[str, float]:
    """Returns the largest absolute value of each tensor, with only one read from each device."""
    by_device: defaultdict[torch.device, dict[str, Tensor]] = defaultdict(dict)
    for name, term in terms.items():
        if term.numel():
            by_device[term.device][name] = term
    peaks = dict.fromkeys(terms, 0.0)
    for device, some in by_device.items():
        if device.type == "cpu":  # the CPU's infinity norm is not vectorised
            found = (
                torch.stack([x for term in some.values() for x in (term.amin(), term.amax())]).abs().view(-1, 2).amax(1)
            )
        else:
            found = torch.stack(torch._foreach_norm(list(some.values()), math.inf))
        peaks.update(zip(some, found.tolist(), strict=True))
    return peaks


class _Bucket:
    """Accumulates several tensors' terms as integers in one flat buffer, which one allreduce sums over the workers."""

    def __init__(self, likes: Tensors, team: Team, name: str) -> None:
        tensors, self.names = list(likes.values()), list(likes)
        self._floats, self._views = flat_views(tensors, working_type(tensors[0]))
        self._integers, integers = flat_views(tensors, torch.int64)
        self.floats, self.integers = (dict(zip(likes, x, strict=True)) for x in (self._views, integers))
        self.channel = team.cluster.channel(self._integers, name, self.names[-1], Reduction())
        self.taken: dict[str, tuple[Tensor, int]] = {}  # this pass's terms, with their versions
        self._is_empty = True

    def fits(self, name: str, tensor: Tensor) -> bool:
        """Returns whether a tensor has the shape of this name's place in the bucket.

        The user may have replaced a layer.
        """
        return tensor.shape == self.floats[name].shape

    def add(self, terms: Tensors, scales: Mapping[str, Scale]) -> None:
        self.taken = {
            name: (terms[name], terms[name]._version)
            for name in self.names
            if name in terms and self.fits(name, terms[name])
        }
        if len(self.taken) < len(self.names):
            self._floats.zero_()
        if self.taken:
            views, limit = [self.floats[name] for name in self.taken], 2.0 ** scales[self.names[0]].bits
            torch._foreach_copy_(views, [term for term, _ in self.taken.values()])
            torch._foreach_mul_(views, [scales[name].factor(0) for name in self.taken])
            self._floats.clamp_(-limit, limit)
            if self._is_empty:
                self._integers.copy_(self._floats)
            else:
                self._integers.add_(self._floats.long())
            self._is_empty = False

    def send(self) -> None:
        if self._is_empty:
            self._integers.zero_()
        self.channel.start()

    def receive(self, scales: Mapping[str, Scale]) -> None:
        """Waits for the bucket's allreduce, and converts the integer sums at level 0 back into `floats`."""
        self.channel.finish()
        self._floats.copy_(self._integers)
        torch._foreach_mul_(self._views, [1 / scales[name].factor(0) for name in self.names])
        self._is_empty = True


class ExactSums:
    """Sums named tensors over passes and workers, with a result that does not depend on which worker had which term.

    `tops` holds each tensor's scale, which checkpoints must keep. It is changed in place, equally on all workers.
    """

    def __init__(self, team: Team, name: str, most_terms: int, tops: dict[str, int]) -> None:
        self._team, self._name, self._most_terms, self._tops = team, name, most_terms, tops
        self._scales: dict[str, Scale] = {}
        self.arrange([])
        self._begin()

    def _begin(self) -> None:
        self._highest: dict[str, float] = {}  # the highest exponent of each tensor that has had a term
        self._extra: defaultdict[str, dict[int, Tensor]] = defaultdict(dict)  # integers, by level
        self._unbucketed: set[str] = set()
        self._passes = self._sent = 0

    def arrange(self, groups: Sequence[Tensors]) -> None:
        """Replaces the buckets with one for each group of tensors. All workers must do the same, between steps."""
        self._buckets = [_Bucket(likes, self._team, self._name) for likes in groups]
        self._bucket_of = {name: bucket for bucket in self._buckets for name in bucket.names}
        self._scales = {name: self._scale(name, like) for likes in groups for name, like in likes.items()}

    @property
    def has_buckets(self) -> bool:
        return bool(self._buckets)

    def _scale(self, name: str, like: Tensor) -> Scale:
        first = Scale.first(bits_for(self._most_terms), working_type(like))
        return first._replace(top=self._tops.get(name, first.top))

    def send(self, count: int, terms: Callable[[list[str]], Tensors]) -> None:
        """Adds the last pass's terms to the first `count` buckets, as far as they are ready, and starts
        sending those.
        """
        for bucket in self._buckets[self._sent : count]:
            bucket.add(terms(bucket.names), self._scales)
            bucket.send()
            self._sent += 1

    def add(self, terms: Tensors, *, is_last: bool = False) -> None:
        """Adds all the terms of one finished pass to the sums. With `is_last`, the buckets are sent too."""
        if is_last:
            self.send(len(self._buckets), lambda _: terms)
        for bucket in self._buckets[self._sent :]:
            bucket.add(terms, self._scales)
        self._passes += 1
        for name, peak in _peaks(terms).items():
            self._check_term(name, terms[name], peak)
        for bucket in self._buckets:
            bucket.taken = {}

    def _check_term(self, name: str, term: Tensor, peak: float) -> None:
        """Checks a term after its pass, and moves it to the extra sums if its bucket could not take it as it is."""
        bucket, scale = self._bucket_of.get(name), self._scales.get(name) or self._scale(name, term)
        exponent = scale.exponent(peak)
        self._highest[name], levels = max(exponent, self._highest.get(name, ZERO)), scale.levels(exponent)
        taken, version = bucket.taken.get(name, (None, 0)) if bucket else (None, 0)
        is_unbucketed = taken is not term or version != term._version
        if is_unbucketed:
            self._unbucketed.add(name)
        if not is_unbucketed and exponent <= scale.top:
            levels = [level for level in levels if level]
        elif bucket and taken is not None:
            self._add_extra(name, 0, bucket.floats[name].long().neg_())
        for level in levels:
            self._add_extra(name, level, scale.integers(term, level))

    def _add_extra(self, name: str, level: int, integers: Tensor) -> None:
        levels = self._extra[name]
        levels[level] = levels[level].add_(integers) if level in levels else integers.contiguous()

    def finish(self, likes: Tensors, counts: Sequence[int] = ()) -> Summed:
        """Waits for the step's sums and returns them. All workers call it together. `counts` are summed on the way."""
        self.send(len(self._buckets), lambda _: {})
        highest = [(self._scales[name], self._highest.get(name, ZERO)) for name in self._bucket_of]
        needs_extras = bool(self._unbucketed) or any(exponent > scale.top for scale, exponent in highest)
        tally = [*counts, self._passes, needs_extras, *(name in self._highest for name in self._bucket_of)]
        tally += [*(x > ZERO for _, x in highest), *(scale.is_reached(x) for scale, x in highest)]
        pending = self._team.cluster.start_sum(torch.tensor(tally, dtype=torch.int64, device="cpu"), self._name)
        for bucket in self._buckets:
            bucket.receive(self._scales)
        summed, (passes, any_needs_extras), rest = np.split(pending.result().numpy(), [len(counts), len(counts) + 2])
        uses, is_not_zero, is_reached = rest.reshape(3, -1)
        if passes > self._most_terms:
            self._team.fail_together(
                f"A step has had {passes} passes, and --exact has room for {self._most_terms}. "
                "Add up a micro-batch's losses and call backward() once."
            )
        tensors = {
            name: bucket.floats[name] for (name, bucket), n in zip(self._bucket_of.items(), uses, strict=True) if n
        }
        unbucketed: set[str] = set()
        if any_needs_extras or (is_not_zero * (is_reached == 0)).any():
            reached = {name for name, n in zip(self._bucket_of, is_reached, strict=True) if n}
            unbucketed = self._sum_extras(likes, reached, tensors)
        self._begin()
        return Summed(tensors, summed.tolist(), uses, unbucketed)

    def _sum_extras(self, likes: Tensors, reached: set[str], tensors: dict[str, Tensor]) -> set[str]:
        """Sums the terms that the buckets could not take, and corrects `tensors` and their scales.

        It returns the names of the tensors that were late or had no bucket on any worker.
        """
        highest, levels, unbucketed = self._agree_on_extras(likes, reached)
        channels = []
        for name in highest:
            for level in levels[name]:
                if level not in self._extra[name]:
                    self._extra[name][level] = likes[name].new_zeros(likes[name].shape, dtype=torch.int64)
                flat = self._extra[name][level].view(-1)
                channels.append(self._team.cluster.channel(flat, self._name, f"{name}.level{level}", Reduction()))
                channels[-1].start()
        while channels:
            channels.pop().finish()
        for name, exponent in highest.items():
            scale, bucket = self._scale(name, likes[name]), self._bucket_of.get(name)
            if bucket and bucket.fits(name, likes[name]):
                self._add_extra(name, 0, bucket.integers[name])
            tensors[name] = scale.value(self._extra.pop(name, {}), exponent, likes[name])
            following = scale.following(exponent)
            self._tops[name] = following.top
            if bucket:
                self._scales[name] = following
        return unbucketed

    def _agree_on_extras(
        self, likes: Tensors, reached: set[str]
    ) -> tuple[dict[str, float], dict[str, list[int]], set[str]]:
        """Agrees with the other workers on which tensors need a second allreduce.

        It returns each one's highest exponent, the levels to sum for each, and the names that were late or had no
        bucket.
        """
        mine = {
            name: (exponent, list(self._extra[name]))
            for name, exponent in self._highest.items()
            if name in self._unbucketed
            or exponent > self._scales[name].top
            or (exponent > ZERO and name not in reached)
        }
        outline = zlib.crc32(repr([(name, like.shape) for name, like in likes.items()]).encode())
        outlines, everyones, unbucketed = zip(*self._team.gather((outline, mine, self._unbucketed)), strict=True)
        if len(set(outlines)) > 1:
            self._team.fail_together(DIFFERENT_PARAMETERS)
        highest, levels = {}, {}
        for name in sorted(set().union(*everyones)):
            scale, reports = self._scale(name, likes[name]), [theirs[name] for theirs in everyones if name in theirs]
            highest[name] = max(scale.top if name in reached else ZERO, *(exponent for exponent, _ in reports))
            levels[name] = sorted({x for _, theirs in reports for x in theirs if scale.counts(x, highest[name])})
        return highest, levels, set().union(*unbucketed)
