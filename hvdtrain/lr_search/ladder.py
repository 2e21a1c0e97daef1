"""Decides which rates to try and which to take, from the trials' losses. It is pure, so all workers decide alike.

Rates are the rungs of a ladder, 1, 2, 5, 10 and so on, which is about even on a logarithmic scale. Rung 0 is 1.
"""

import math
from collections.abc import Mapping

Losses = Mapping[int, float]  # by rung, and infinite for a trial that has diverged

_STRIDE = 2  # rungs between trials until the best has a worse one on each side
_CLEAR_GAIN = 0.98  # two rates that both learn nothing differ by less than this factor in their loss


def rate_of(rung: int) -> float:
    power, place = divmod(rung, 3)
    return float(f"{(1, 2, 5)[place]}e{power}")


def nearest_rung(rate: float) -> int:
    return round(3 * math.log10(rate))


def _best(losses: Losses) -> int:
    """Returns the rung with the least loss, and the lowest of several."""
    return min(sorted(losses), key=losses.__getitem__)


def next_rung(start: int, losses: Losses) -> int | None:
    """Returns the rung to try next, or None if the best rung's neighbours have both been tried."""
    if not losses:
        return start
    best = _best(losses)
    if math.isinf(losses[best]):
        return best - 2 * _STRIDE
    if len(losses) == 1:
        return start + _STRIDE
    has_risen_clearly = losses[best] < _CLEAR_GAIN * losses[start]
    if best == min(losses) or (start == min(losses) and not has_risen_clearly):
        return min(losses) - _STRIDE
    if best == max(losses):
        return best + _STRIDE
    untried = [rung for rung in (best + 1, best - 1) if rung not in losses]
    return untried[0] if untried else None


def chosen_rung(start: int, losses: Losses) -> int:
    """Returns the run's rung: that of the best trial, or one less if that is above the start.

    A short trial gains more from a high rate than the longer run will. The start is already meant for whole runs.
    """
    best = _best(losses)
    return best - 1 if best > start else best
