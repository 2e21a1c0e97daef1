"""Applies the eight EXIF orientations, which take an image from how it is stored to how it should be seen."""

from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

T = TypeVar("T", bound=np.generic)

AS_STORED = 1


class Box(NamedTuple):
    left: int
    top: int
    width: int
    height: int


class Turn(NamedTuple):
    """The flips and the transposition, applied in that order, that make a stored image upright."""

    flips_across: bool = False
    flips_down: bool = False
    transposes: bool = False

    def size(self, width: int, height: int) -> tuple[int, int]:
        """Returns the width and height that an image has once it is upright."""
        return (height, width) if self.transposes else (width, height)

    def applied(self, pixels: NDArray[T]) -> NDArray[T]:
        if not any(self):
            return pixels
        pixels = pixels[:: -1 if self.flips_down else 1, :: -1 if self.flips_across else 1]
        return np.ascontiguousarray(pixels.swapaxes(0, 1) if self.transposes else pixels)

    def stored_box(self, box: Box, stored_width: int, stored_height: int) -> Box:
        """Returns where a box of the upright image lies in the stored one."""
        left, top, width, height = Box(box.top, box.left, box.height, box.width) if self.transposes else box
        if self.flips_across:
            left = stored_width - left - width
        if self.flips_down:
            top = stored_height - top - height
        return Box(left, top, width, height)


TURNS = {
    AS_STORED: Turn(),
    2: Turn(flips_across=True),
    3: Turn(flips_across=True, flips_down=True),
    4: Turn(flips_down=True),
    5: Turn(transposes=True),
    6: Turn(flips_down=True, transposes=True),
    7: Turn(flips_across=True, flips_down=True, transposes=True),
    8: Turn(flips_across=True, transposes=True),
}


def known(tag: object) -> int:
    """Returns an EXIF orientation from 1 to 8. Invalid tags, such as the 0 that some cameras write, count as 1."""
    return next((orientation for orientation in TURNS if orientation == tag), AS_STORED)


def of_image(image: Image.Image) -> int:
    try:
        return known(image.getexif().get(ExifTags.Base.Orientation))
    except Exception:  # broken metadata does not spoil the pixels
        return AS_STORED


def inverse(orientation: int) -> Turn:
    """Returns the inverse of an EXIF orientation, which takes the upright image back to the stored one.

    Each orientation is its own inverse, except the two quarter turns.
    """
    return TURNS[{6: 8, 8: 6}.get(orientation, orientation)]
