"""Sums Python floats, such as losses, with a single rounding, so that the result does not depend on their order."""

import math
from collections.abc import Iterable, Sequence

_SMALLEST = 1074  # every float is a whole multiple of 2^-1074
_DIGIT_BITS = 32  # so that float64 adds two million digits without rounding
DIGITS = 68


def digits(values: Iterable[float]) -> list[float]:
    """Returns the exact sum of some floats as a list of 32-bit digits, which an allreduce can add without rounding.

    The first entry holds the sum of the values that are not finite.
    """
    whole, not_finite = 0, 0.0
    for value in values:
        if math.isfinite(value):
            numerator, denominator = value.as_integer_ratio()
            whole += numerator << (_SMALLEST + 1 - denominator.bit_length())
        else:
            not_finite += value
    lower = [(whole >> _DIGIT_BITS * place) % (1 << _DIGIT_BITS) for place in range(DIGITS - 2)]
    return [not_finite, *lower, whole >> _DIGIT_BITS * (DIGITS - 2)]


def total(summed: Sequence[float]) -> float:
    """Converts a list of digits, as `digits` returns or an allreduce has summed, to the nearest float."""
    whole = sum(int(digit) << _DIGIT_BITS * place for place, digit in enumerate(summed[1:]))
    try:
        return summed[0] or whole / (1 << _SMALLEST)
    except OverflowError:
        return math.inf if whole > 0 else -math.inf
