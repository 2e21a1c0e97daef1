"""Estimates the gradient's signal and variance from the squared norms of micro-batch gradients and of their mean."""

import math
from dataclasses import dataclass
from typing import NamedTuple

# The estimates average over about 500 starting batches of samples, but over at least 10 measurements.
_HORIZON, _FEWEST = 500, 10


class Measurement(NamedTuple):
    """The squared gradient norms of one step, from which gradient noise is estimated.

    Its micro-batches may differ in size.
    """

    parts: int  # the number of micro-batches
    samples: int
    of_parts: float  # the mean of their gradients' squared norms, weighted by their samples
    of_whole: float  # the squared norm of the step's mean gradient


@dataclass
class Noise:
    """Moving averages of the true gradient's squared norm (the signal) and of its variance.

    Checkpoints store the fields.
    """

    start: int  # the starting batch size, to which the variance refers
    signals: float = 0.0  # this and the next two are decaying sums
    variances: float = 0.0
    weight: float = 0.0
    count: int = 0

    def add(self, measurement: Measurement, stands_for: int) -> None:
        """Updates the averages with one measured step, which stands for `stands_for` samples, unmeasured steps
        included.
        """
        parts, samples, of_parts, of_whole = measurement
        if parts < 2 or not math.isfinite(of_parts + of_whole):
            return
        # A single estimate of the signal is often negative. Clipping it here would bias the mean.
        signal = (parts * of_whole - of_parts) / (parts - 1)
        variance = (of_parts - of_whole) / (parts - 1) * samples / self.start
        share = min(1 / _FEWEST, stands_for / (_HORIZON * self.start))
        self.signals += share * (signal - self.signals)
        self.variances += share * (variance - self.variances)
        self.weight += share * (1 - self.weight)
        self.count += 1

    @property
    def is_known(self) -> bool:
        return self.count >= _FEWEST

    @property
    def signal(self) -> float:
        return max(0.0, self.signals / self.weight) if self.weight else 0.0

    @property
    def variance(self) -> float:
        return max(0.0, self.variances / self.weight) if self.weight else 0.0


def gain(signal: float, variance: float, multiple: float) -> float:
    """Returns AdaScale's gain: how many steps at the starting batch size one step at a `multiple` of it is worth."""
    return (variance + signal) / (variance / multiple + signal) if variance else 1.0
