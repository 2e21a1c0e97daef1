"""Makes the means of several micro-batches add up to the mean of the whole batch, whatever the loss divides by.

If the loss is one such mean, each micro-batch is weighed by its own divisor, and the summed gradient is divided by the
divisors' sum. That costs no extra pass. A loss with further terms needs the divisors before its backward passes, so
its steps begin with forward passes that only measure them.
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
    """A `Mean` in plain numbers."""

    site: str
    weight: float
    rows: int
    value: float
    slope: float


class Pass(NamedTuple):
    """What the loss did with one batch."""

    samples: int
    calls: list[Call]
    is_one_mean: bool = False
    is_weighed: bool = False  # by its divisor already


def step_weights(passes: Sequence[Pass]) -> StepWeights:
    """Returns the whole batch's divisor for each sample, for the calls whose passes differ in it."""
    by_site: defaultdict[str, list[tuple[int, list[Call]]]] = defaultdict(list)
    for one in passes:
        for site in {call.site for call in one.calls}:
            by_site[site].append((one.samples, [call for call in one.calls if call.site == site]))
    every_sample = sum(one.samples for one in passes)
    found = {site: _site_weights(seen, every_sample) for site, seen in by_site.items() if not _is_loop(seen)}
    return {site: weights for site, weights in found.items() if any(weights)}


def _is_for_each(samples: int, calls: Sequence[Call | Mean]) -> bool:
    """Returns whether there may be a call for each sample."""
    return len(calls) == samples > 1 and any(call.rows != samples for call in calls)


def _is_loop(seen: Sequence[tuple[int, Sequence[Call]]]) -> bool:
    """Tells a line that runs for each sample or each group in a batch. Its means are the user's to combine.

    The heads of one model may happen to be as many as the samples, but they share their divisor.
    """
    if len({len(calls) for _, calls in seen}) > 1:
        return True
    return all(_is_for_each(*one) for one in seen) and any(len({x.weight for x in calls}) > 1 for _, calls in seen)


def _is_rescaled(calls: Sequence[Call]) -> bool:
    """Tells a mean that the user multiplies by its own divisor, as in `loss(x[mask]) * mask.float().mean()`."""
    factors = {call.weight: call.slope / call.weight for call in calls if call.weight and not math.isnan(call.slope)}
    return len(factors) > 1 and math.isclose(min(factors.values()), max(factors.values()), rel_tol=1e-4)


def _site_weights(seen: list[tuple[int, list[Call]]], every_sample: int) -> list[float | None]:
    sizes, weights = [samples for samples, _ in seen], list[float | None]()
    for calls in zip(*(calls for _, calls in seen), strict=True):
        # A loss over selected rows is commonly skipped where there are none. Other calls may be in a branch.
        selects = any(call.rows < samples for samples, call in zip(sizes, calls, strict=True))
        samples = every_sample if selects else sum(sizes)
        is_even = len({call.weight for call in calls}) == 1 and samples == sum(sizes)
        divisor = math.fsum(size * call.weight for size, call in zip(sizes, calls, strict=True))
        weights.append(None if is_even or _is_rescaled(calls) or not divisor else divisor / samples)
    return weights


def _everyones(mine: list[tuple[Pass, list[Mean]]], team: Team) -> list[Pass]:
    """Returns all workers' passes with their calls. It reads the device once. All workers call it together."""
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
    """One worker's account of a training step's means."""

    def __init__(self, team: Team, *, can_rescale: bool) -> None:
        """A gradient in fp16 cannot be rescaled, since it could overflow before that."""
        self._team, self._can_rescale = team, can_rescale
        self.must_measure = False
        self.factor = 1.0  # for the step's summed gradient and loss
        self._weights: StepWeights = {}
        self._passes: list[tuple[Pass, list[Mean]]] = []

    def watch(self, batch: Batch) -> Means:
        return Means(batch, self._weights)

    def note(self, means: Means, loss: Tensor, samples: int) -> None:
        """Takes a pass that only measures."""
        self._passes.append((Pass(samples, []), means.with_slopes(loss)))

    def end_measuring(self) -> None:
        """All workers call it together."""
        self._weights = step_weights(self._gathered())

    def weighed(self, loss: Tensor, means: Means, samples: int) -> Tensor:
        """Returns the loss that a micro-batch is to run its backward pass on."""
        if self.must_measure:
            return loss
        found = means.with_slopes(loss)
        is_one_mean = self._can_rescale and means.make_up(loss) and not _is_for_each(samples, found)
        is_weighed = is_one_mean and not found[0].is_per_sample
        self._passes.append((Pass(samples, [], is_one_mean, is_weighed), found))
        return loss.float() * found[0].weight if is_weighed else loss

    @property
    def may_be_uneven(self) -> bool:
        return not all(mean.is_per_sample for _, found in self._passes for mean in found)

    def settle(self, *, may_be_uneven: bool) -> bool:
        """Sets `factor` after the passes, or returns False if the step must be measured and taken again.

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
        return _everyones(passes, self._team)


class ValidationDivisors:
    """One worker's account of a validation's means."""

    def __init__(self) -> None:
        self._passes: list[tuple[Pass, list[Mean]]] = []

    def add(self, means: ScoredMeans, loss: Tensor, samples: int) -> None:
        self._passes.append((Pass(samples, []), means.with_slopes(loss)))

    def correction(self, team: Team) -> float:
        """Returns what the sum of the batches' losses, each times its samples, lacks. All workers call it together."""
        if not any(team.gather(not all(mean.is_per_sample for _, found in self._passes for mean in found))):
            return 0.0
        passes, lacking = _everyones(self._passes, team), []
        for site, weights in step_weights(passes).items():
            for one in passes:
                calls = zip((call for call in one.calls if call.site == site), weights, strict=False)
                lacking += [
                    one.samples * call.slope * call.value * (call.weight / weight - 1)
                    for call, weight in calls
                    if weight
                ]
        return math.fsum(lacking) if all(map(math.isfinite, lacking)) else math.nan
