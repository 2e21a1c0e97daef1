"""The crops and flips that turn a decoded image into the model's input, in uint8.

A random transform has no generator. It is given `draws`, a row of uniform numbers in [0, 1) from the sample's seed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
from PIL import Image

from hvdtrain.data.decoding.decode import MOST_PIXELS, Picture, Pixels
from hvdtrain.data.decoding.orientation import Box
from hvdtrain.data.decoding.resizing import resize_into

_CROP_ATTEMPTS = 10
_WIDEST = 4 / 3


class Preprocessing(NamedTuple):
    """How an image is resized and normalised for a model. Checkpoints and exports store these values."""

    image_size: int
    resize_size: int
    squash: bool
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    exif_rotate: bool
    pixel_range: tuple[float, ...] | None


class Augmentation(NamedTuple):
    """The settings of the training augmentation, which are filled in from the config by name."""

    min_crop_area: float
    train_size: int | None
    start_size: int | None
    grow_between: tuple[float, ...]
    epochs: int
    auto_augment: str
    rand_magnitude: int
    random_erase: float
    erase_mode: str
    train_interpolation: str | None
    hflip: float | None
    vflip: float
    color_jitter: float
    small_images: bool | None
    shrink_turned_jpegs: bool

    def crop_side(self, epoch: int, last: int) -> int:
        """Returns the side of the training crop in this epoch, as it grows from --start-size to the side `last`.

        It grows in steps of 16 pixels, because each new size costs a kernel search or a compilation.
        """
        first, (begin, end) = self.start_size, (share * self.epochs for share in self.grow_between)
        if not first or epoch >= end:
            return last
        return first + 16 * int((last - first) * (epoch - begin) / (end - begin) / 16) if epoch > begin else first


class Transform(Protocol):
    """Writes a square crop of an image into `out`, and uses `draws` random numbers to choose it."""

    draws: ClassVar[int]

    @property
    def size(self) -> int: ...

    def __call__(self, picture: Picture, draws: Sequence[float], out: Pixels) -> None: ...


def random_box(width: int, height: int, min_area: float, draws: Sequence[float]) -> Box:
    """Chooses a random resized crop as Szegedy et al. do: at least `min_area` of the image, and from 3:4 to 4:3."""
    for attempt in range(_CROP_ATTEMPTS):
        area = width * height * (min_area + (1 - min_area) * draws[2 + 2 * attempt])
        aspect = _WIDEST ** (2 * draws[3 + 2 * attempt] - 1)
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            return Box(int(draws[0] * (width - across + 1)), int(draws[1] * (height - down + 1)), across, down)
    across, down = min(width, round(height * _WIDEST)), min(height, round(width * _WIDEST))
    return Box((width - across) // 2, (height - down) // 2, across, down)


def _later_bits(draw: float, skipped: int) -> float:
    """Derives another uniform number from the low bits of a draw, which has 53 bits where a coin flip needs few."""
    return draw * 2**skipped % 1


class Crop(NamedTuple):
    box: Box
    interpolation: str
    flips_across: bool
    flips_down: bool


@dataclass(frozen=True)
class RandomCropAndFlip:
    """ImageNet's standard augmentation: a random resized crop, and random flips."""

    size: int
    min_area: float
    interpolation: str = "bilinear"
    hflip: float = 0.5
    vflip: float = 0.0
    draws: ClassVar[int] = 3 + 2 * _CROP_ATTEMPTS

    def choose(self, picture: Picture, draws: Sequence[float]) -> Crop:
        mode = self.interpolation
        if mode == "random":
            mode = "bilinear" if _later_bits(draws[-1], 32) < 0.5 else "bicubic"
        box = random_box(*picture.size, self.min_area, draws)
        return Crop(box, mode, draws[-1] < self.hflip, _later_bits(draws[-1], 16) < self.vflip)

    def __call__(self, picture: Picture, draws: Sequence[float], out: Pixels) -> None:
        box, mode, across, down = self.choose(picture, draws)
        resize_into(picture.crop(box, self.size), out, mode, across=across, down=down)


def with_short_side(size: tuple[int, int], short: int) -> tuple[int, int]:
    """Returns the width and height after resizing the shorter side to `short`, rounded as torchvision's Resize does."""
    return int(short * size[0] / min(size)), int(short * size[1] / min(size))


@dataclass(frozen=True)
class CentreCrop:
    """The validation crop. It equals torchvision's Resize and CenterCrop bit for bit, so published accuracies hold."""

    size: int
    resize: int
    interpolation: str = "bilinear"
    squash: bool = False
    draws: ClassVar[int] = 0

    def __call__(self, picture: Picture, draws: Sequence[float], out: Pixels) -> None:
        image = picture.image()
        width, height = with_short_side((1, 1) if self.squash else image.size, self.resize)
        resampling = Image.Resampling[self.interpolation.upper()]
        left, top = (round((side - self.size) / 2) for side in (width, height))
        box = (left, top, left + self.size, top + self.size)
        if width * height <= MOST_PIXELS:
            image = image.resize((width, height), resampling).crop(box)
        else:  # a long thin strip, which would be enlarged past the limit
            x0, y0, x1, y1 = (edge * min(image.size) / self.resize for edge in box)
            inside = (x0, y0, min(x1, image.width), min(y1, image.height))
            image = image.resize((self.size, self.size), resampling, inside)
        out[:] = np.asarray(image)


@dataclass(frozen=True)
class RandomShift:
    """The augmentation for small images, which a random crop would ruin: a shift by a few pixels, padded with black."""

    size: int
    reach: int
    flips: float  # the probability of a horizontal flip
    vflip: float = 0.0
    squash: bool = False  # an oblong image is resized whole, and not cropped
    draws: ClassVar[int] = 3

    def __call__(self, picture: Picture, draws: Sequence[float], out: Pixels) -> None:
        side, reach = self.size, self.reach
        padded = np.zeros((side + 2 * reach, side + 2 * reach, 3), np.uint8)
        middle = padded[reach : reach + side, reach : reach + side]
        if picture.size == (side, side):
            middle[:] = picture.crop(Box(0, 0, side, side), side)
        else:
            CentreCrop(side, side, squash=self.squash)(picture, (), middle)
        left, top = (int(draw * (2 * reach + 1)) for draw in draws[:2])
        shifted = padded[top : top + side, left : left + side]
        shifted = shifted[::-1] if _later_bits(draws[2], 16) < self.vflip else shifted
        out[:] = shifted[:, ::-1] if draws[2] < self.flips else shifted
