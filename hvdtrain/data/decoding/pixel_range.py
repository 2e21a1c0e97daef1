"""Decides which stored values are black and white in images of more than 8 bits, and scales them to 8 bits.

One scale holds for the whole data set. Scaling each image by its own maximum would make dark images bright.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hvdtrain.data.decoding.high_bit_depth import Values
from hvdtrain.errors import InputError

Range = tuple[float, ...]  # black, white

_WHITES = (255, 1023, 4095, 16383, 65535)
_BRIGHT = 0.9  # the share of white that the brightest value must reach, or the bit depth counts as unclear
_OVERSHOOT = 1.25  # resampling and sharpening leave floats beyond black and white
ASK = "Say which values are black and white, as in --pixel-range 0 4095 for 12 bits."


class Extent(NamedTuple):
    """The lowest and highest stored value of an image or of several. The range always includes 0."""

    low: float
    high: float
    is_float: bool

    @classmethod
    def of(cls, stored: NDArray[Any]) -> "Extent":
        is_float = stored.dtype.kind == "f"
        finite = stored[np.isfinite(stored)] if is_float else stored
        return cls(float(finite.min(initial=0)), float(finite.max(initial=0)), is_float)

    def fits(self, black: float, white: float) -> bool:
        margin = (white - black) * (_OVERSHOOT - 1)
        return black - margin <= self.low and self.high <= white + margin


def _usual(is_float: bool) -> Range:
    return (0, 1) if is_float else (0, 65535)


def whole(extents: Iterable[Extent]) -> Extent:
    lows, highs, kinds = zip(*extents, strict=True)
    return Extent(min(lows), max(highs), any(kinds))


def infer(extents: list[Extent]) -> Range | None:
    """Infers the values of black and white from a sample of a data set's images, or raises an InputError.

    It returns None for a mix of floats from 0 to 1 and 16-bit integers, where each image keeps its type's range.
    """
    kinds = [[one for one in extents if one.is_float == is_float] for is_float in (False, True)]
    found = {_of_one_kind(kind) for kind in kinds if kind}
    if found == {_usual(False), _usual(True)}:
        return None
    if len(found) > 1:
        whites = " and ".join(f"{white:g}" for _, white in sorted(found))
        raise InputError(f"The images are of two scales, with white at {whites}. Convert them to one. {ASK}")
    return found.pop()


def _of_one_kind(extents: list[Extent]) -> Range:
    every = low, high, is_float = whole(extents)
    whites = (1, *_WHITES) if is_float else _WHITES
    margin = _OVERSHOOT if is_float else 1
    fitting = [white for white in whites if every.fits(0, white) and high <= white * margin and (is_float or low >= 0)]
    is_clear = fitting and (high >= _BRIGHT * fitting[0] or fitting[0] == 65535 or (fitting[0] == 1 and high > 0.25))
    if not is_clear:
        raise InputError(f"The images' values run from {low:g} to {high:g}, so their bit depth is unclear. {ASK}")
    # If a tenth of the images peak exactly at a lower white, the data set mixes bit depths.
    for white in (white for white in whites if white < fitting[0]):
        if 10 * sum(white <= one.high <= white * margin for one in extents) >= len(extents):
            raise InputError(
                f"Some images end at {white:g}, and others reach {high:g}. Convert them to one scale. {ASK}"
            )
    return 0, fitting[0]


def as_bytes(stored: Values, chosen: Range | None) -> NDArray[np.uint8]:
    """Scales a high-bit-depth image to 8-bit RGB, and lays transparency on white.

    It raises ValueError if the image's values plainly do not fit the pixel range.
    """
    is_float = stored.colour.dtype.kind == "f"
    black, white = chosen or _usual(is_float)
    values = np.nan_to_num(stored.colour.astype(np.float32), nan=black)
    shares = (values - np.float32(black)) / np.float32(white - black)
    if chosen:
        is_out_of_range = bool((shares > _OVERSHOOT).mean() > 0.5)
    else:
        is_out_of_range = not Extent.of(stored.colour).fits(black, white)
    if is_out_of_range:
        low, high, _ = Extent.of(stored.colour)
        raise ValueError(f"its values run from {low:g} to {high:g}, and --pixel-range is {black:g} {white:g}")
    shares = shares.clip(0, 1)
    if stored.alpha is not None:
        opaque = white if stored.alpha.max() <= white and not is_float else _usual(is_float)[1]
        shares = 1 - (1 - shares) * (stored.alpha / opaque).clip(0, 1)
    pixels = (shares * 255).round().astype(np.uint8)
    return pixels.repeat(3 // pixels.shape[2], 2)
