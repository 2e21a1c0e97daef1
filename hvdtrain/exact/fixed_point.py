"""Sums tensors as 64-bit integers, so that the result does not depend on the order or grouping of the terms.

A term's *exponent* is that of its largest element. A tensor's scale expects exponents in a band of 12 bits below `top`,
which is *level* 0. A larger or smaller term goes to another level, where it keeps the same precision, and each level is
summed by itself. What a term adds depends only on the term and the scale, and the next step's scale only on the highest
exponent.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple, Self

import torch
from torch import Tensor

BAND = 12  # bits; a term may be 64 times as large or as small as the one that set the scale
ZERO, NOT_FINITE = -math.inf, math.inf  # the exponents of a term that is all zeros, and of one with inf or NaN
_RANGE = {torch.float32: 128, torch.float64: 1024}


def working_type(like: Tensor) -> torch.dtype:
    return torch.promote_types(like.dtype, torch.float32)


def bits_for(terms: int) -> int:
    """Returns how many bits each term may have so that int64 cannot overflow, even if all are taken back and
    re-added.
    """
    return 62 - terms.bit_length()


class Scale(NamedTuple):
    """How one tensor's floating-point terms are converted to integers for an exact sum, and back."""

    top: int  # a term at level 0 is below 2^top
    bits: int  # and as an integer below 2^bits
    dtype: torch.dtype

    @classmethod
    def first(cls, bits: int, dtype: torch.dtype) -> Self:
        """Returns the scale for a tensor's first step. It lies above every finite term, so none loses precision."""
        return cls(_RANGE[dtype], bits, dtype)

    def exponent(self, peak: float) -> float:
        """Returns the binary exponent of a term's largest magnitude, raised if needed so that one unit is a normal
        float.
        """
        if not math.isfinite(peak):
            return NOT_FINITE
        return max(math.frexp(peak)[1], self.bits + 2 - _RANGE[self.dtype]) if peak else ZERO

    def level(self, exponent: float) -> int:
        return math.ceil((exponent - self.top) / BAND)

    def is_reached(self, exponent: float) -> bool:
        """Returns whether a term with this exponent lies in the scale's expected band, or above it."""
        return exponent > self.top - BAND

    def levels(self, exponent: float) -> list[int]:
        """Returns the levels at which a term with this exponent is added.

        A small term goes both to level 0 and to its own level, which counts only if no other term reaches the band.
        """
        if not math.isfinite(exponent):
            return []
        level = self.level(exponent)
        return [level, 0] if level < 0 and exponent > self.top - self.bits else [level]

    def counts(self, level: int, highest: float) -> bool:
        """Returns whether a level's integers are part of the final sum, given the highest exponent of all terms."""
        return highest != NOT_FINITE and (level >= 0) == self.is_reached(highest)

    def factor(self, level: int) -> float:
        return 2.0 ** (self.bits - self.top - BAND * level)

    def integers(self, term: Tensor, level: int) -> Tensor:
        return (term.to(self.dtype) * self.factor(level)).long()

    def value(self, sums: Mapping[int, Tensor], highest: float, like: Tensor) -> Tensor:
        """Converts the integer sums of all levels back to one float tensor.

        If any term was not finite, it is all NaN.
        """
        total = torch.full_like(like, math.nan if highest == NOT_FINITE else 0, dtype=self.dtype)
        for level in sorted(sums):
            if self.counts(level, highest):
                total += sums[level].to(self.dtype).mul_(1 / self.factor(level))
        return total

    def following(self, highest: float) -> Self:
        """Returns the next step's scale: this one while the highest term stays in the band, or else one
        centred on it.
        """
        return self._replace(top=int(highest) + BAND // 2) if math.isfinite(highest) and self.level(highest) else self
