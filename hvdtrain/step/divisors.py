"""Makes the micro-batches' mean losses add up to the whole batch's mean loss, whatever the loss divides by.

A mean's *divisor* is not always the number of samples: cross-entropy leaves out ignored targets, for example. If the
loss is one such mean, each micro-batch is weighted by its own divisor, and the summed gradient is divided by the
divisors' sum. That costs no extra pass. A loss with further terms needs the divisors before its backward passes, so its
steps begin with forward passes that only measure them.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hvdtrain.cluster.team import Team
from hvdtrain.data.split import Batch
from hvdtrain.step.means import Mean, Means, ScoredMeans, StepWeights


class Call(NamedTuple):
    """One call of a mean-reducing torch loss, as plain numbers that can be sent to other workers. See `Mean`."""

    site: str
    weight: float
    rows: int
    value: float
    slope: float


class Pass(NamedTuple):
    """The calls of mean-reducing torch losses that the user's loss made for one batch."""

    samples: int
    calls: list[Call]
    is_one_mean: bool = False  # all of the gradient flows through those calls
    is_weighed: bool = False  # the loss has already been multiplied by its divisor


def step_weights(passes: Sequence[Pass]) -> StepWeights:
    """Returns the whole batch's divisor per sample, for each loss call whose divisor differs between micro-batches."""
    by_site: defaultdict[str, list[tuple[int, list[Call]]]] = defaultdict(list)
    for one in passes:
        for site in {call.site for call in one.calls}:
            by_site[site].append((one.samples, [call for call in one.calls if call.site == site]))
    every_sample = sum(one.samples for one in passes)
    found = {site: _site_weights(seen, every_sample) for site, seen in by_site.items() if not _is_loop(seen)}
    return {site: weights for site, weights in found.items() if any(weights)}


def _is_one_call_per_sample(samples: int, calls: Sequence[Call | Mean]) -> bool:
    """Returns whether one line's loss calls look like one call for each sample of the batch."""
    return len(calls) == samples > 1 and any(call.rows != samples for call in calls)


def _is_loop(seen: Sequence[tuple[int, Sequence[Call]]]) -> bool:
    """Returns whether a line calls a loss once for each sample or group. Combining such means is left to the user.

    A model may happen to have as many heads as the batch has samples, but its heads all have the same divisor.
    """
    if len({len(calls) for _, calls in seen}) > 1:
        return True
    return all(_is_one_call_per_sample(*one) for one in seen) and any(
        len({x.weight for x in calls}) > 1 for _, calls in seen
    )


def _is_rescaled(calls: Sequence[Call]) -> bool:
    """Returns whether the user multiplies a mean by its own divisor, as in `loss(x[mask]) * mask.float().mean()`."""
    factors = {call.weight: call.slope / call.weight for call in calls if call.weight and not math.isnan(call.slope)}
    return len(factors) > 1 and math.isclose(min(factors.values()), max(factors.values()), rel_tol=1e-4)


def _site_weights(seen: list[tuple[int, list[Call]]], every_sample: int) -> list[float | None]:
    """Returns the whole batch's divisor per sample for each loss call on one line, or None where none is needed."""
    sizes, weights = [samples for samples, _ in seen], list[float | None]()
    for calls in zip(*(calls for _, calls in seen), strict=True):
        # A loss over selected rows is commonly skipped where there are none. Other calls may be in a branch.
        selects = any(call.rows < samples for samples, call in zip(sizes, calls, strict=True))
        samples = every_sample if selects else sum(sizes)
        is_even = len({call.weight for call in calls}) == 1 and samples == sum(sizes)
        divisor = math.fsum(size * call.weight for size, call in zip(sizes, calls, strict=True))
        weights.append(None if is_even or _is_rescaled(calls) or not divisor else divisor / samples)
    return weights


def _gather_passes(mine: list[tuple[Pass, list[Mean]]], team: Team) -> list[Pass]:
    """Gathers the loss calls of all workers' passes, with one read from the device. All workers call it together."""
    means = [mean for _, found in mine for mean in found]
    tensors = [x.double() for mean in means for x in (mean.weight, mean.value, mean.slope) if isinstance(x, Tensor)]
    read = iter(torch.stack(tensors).tolist() if tensors else ())

    def as_call(mean: Mean) -> Call:
        weight, value, slope = (
            next(read) if isinstance(x, Tensor) else x for x in (mean.weight, mean.value, mean.slope)
        )
        return Call(mean.site, weight, mean.rows, value, slope)

    passes = [one._replace(calls=list(map(as_call, found))) for one, found in mine]
    return [one for theirs in team.gather(passes) for one in theirs]


class StepDivisors:
    """Tracks what the loss divides by in each of a worker's micro-batches, and corrects the step's gradient for it."""

    def __init__(self, team: Team, *, can_rescale: bool) -> None:
        """`can_rescale` says that the summed gradient may be multiplied afterwards.

        In fp16 it could overflow before that.
        """
        self._team, self._can_rescale = team, can_rescale
        self.must_measure = False  # whether each step needs forward passes first, to find the divisors
        self.factor = 1.0  # multiplies the step's summed gradient and its loss
        self._weights: StepWeights = {}
        self._passes: list[tuple[Pass, list[Mean]]] = []

    def watch(self, batch: Batch) -> Means:
        return Means(batch, self._weights)

    def note(self, means: Means, loss: Tensor, samples: int) -> None:
        """Records the loss calls of a forward pass that runs only to measure the divisors."""
        self._passes.append((Pass(samples, []), means.with_slopes(loss)))

    def end_measuring(self) -> None:
        """Computes the whole step's divisors from all workers' measuring passes. All workers call it together."""
        self._weights = step_weights(self._gathered())

    def weighed(self, loss: Tensor, means: Means, samples: int) -> Tensor:
        """Records a micro-batch's loss calls, and returns the loss to run backward on, times its divisor if need be."""
        if self.must_measure:
            return loss
        found = means.with_slopes(loss)
        is_one_mean = self._can_rescale and means.explains(loss) and not _is_one_call_per_sample(samples, found)
        is_weighed = is_one_mean and not found[0].is_per_sample
        self._passes.append((Pass(samples, [], is_one_mean, is_weighed), found))
        return loss.float() * found[0].weight if is_weighed else loss

    @property
    def may_be_uneven(self) -> bool:
        """Whether any loss call in this worker's step may have divided by something other than the number of
        samples.
        """
        return not all(mean.is_per_sample for _, found in self._passes for mean in found)

    def settle(self, *, may_be_uneven: bool) -> bool:
        """Sets the `factor` that corrects the step's gradient, or returns False if the step must be measured and
        redone.

        With `may_be_uneven`, all workers must call it together.
        """
        self.factor, self._weights = 1.0, {}
        passes = self._gathered() if may_be_uneven else []
        self._passes = []
        if not any(one.is_weighed for one in passes):
            self.must_measure |= bool(step_weights(passes))
            return not step_weights(passes)
        is_one_mean = all(one.is_one_mean and len({call.weight for call in one.calls}) == 1 for one in passes)
        if not is_one_mean or _is_rescaled([one.calls[0] for one in passes]):
            self.must_measure = True
            return False
        divisor = math.fsum(one.samples * one.calls[0].weight for one in passes)
        self.factor = sum(one.samples for one in passes) / divisor if divisor else 1.0
        return True

    def _gathered(self) -> list[Pass]:
        passes, self._passes = self._passes, []
        return _gather_passes(passes, self._team)


class ValidationDivisors:
    """Tracks what the loss divides by in each validation batch, so that the total does not depend on the batch size."""

    def __init__(self) -> None:
        self._passes: list[tuple[Pass, list[Mean]]] = []

    def add(self, means: ScoredMeans, loss: Tensor, samples: int) -> None:
        self._passes.append((Pass(samples, []), means.with_slopes(loss)))

    def correction(self, team: Team) -> float:
        """Returns the correction to sum(batch loss x batch size) for losses whose divisor is not the batch size.

        All workers call it together.
        """
        if not any(team.gather(not all(mean.is_per_sample for _, found in self._passes for mean in found))):
            return 0.0
        passes, lacking = _gather_passes(self._passes, team), []
        for site, weights in step_weights(passes).items():
            for one in passes:
                calls = zip((call for call in one.calls if call.site == site), weights, strict=False)
                lacking += [
                    one.samples * call.slope * call.value * (call.weight / weight - 1)
                    for call, weight in calls
                    if weight
                ]
        return math.fsum(lacking) if all(map(math.isfinite, lacking)) else math.nan
