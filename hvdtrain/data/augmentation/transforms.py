"""The crops and flips that turn a decoded image into the model's input, before it is normalised.

A random transform has no generator. It is given `draws`, a row of uniform numbers in [0, 1) from the sample's seed.
The last of them decides the flips.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
from PIL import Image

from hvdtrain.data.decoding.decode import Picture, Pixels, as_pixels
from hvdtrain.data.decoding.files import MOST_PIXELS
from hvdtrain.data.decoding.orientation import Box
from hvdtrain.data.decoding.resizing import resize_into
from hvdtrain.data.decoding.sizes import Size, scaled, sides

Fill = tuple[float, ...]  # a decoded value for each channel

_CROP_ATTEMPTS = 10
_WIDEST = 4 / 3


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
    shift: int | None
    alternate_flips: bool

    def crop_side(self, epoch: int, last: int) -> int:
        """Returns the short side of the training crop in this epoch, as it grows from --start-size to the side `last`.

        It grows in steps of 16 pixels, because each new size costs a kernel search or a compilation.
        """
        first, (begin, end) = self.start_size, (share * self.epochs for share in self.grow_between)
        if not first or epoch >= end:
            return last
        return first + 16 * int((last - first) * (epoch - begin) / (end - begin) / 16) if epoch > begin else first


class Transform(Protocol):
    """Writes a crop of an image into `out`, and uses `draws` random numbers to choose it."""

    draws: ClassVar[int]

    @property
    def size(self) -> Size: ...

    def __call__(self, picture: Picture, draws: Sequence[float], out: Pixels) -> None: ...


def random_box(width: int, height: int, min_area: float, draws: Sequence[float], shape: float = 1.0) -> Box:
    """Chooses a random resized crop as Szegedy et al. do: at least `min_area` of the image, and from 3:4 to 4:3.

    That range is multiplied by `shape`, the usual crop's width over its height.
    """
    for attempt in range(_CROP_ATTEMPTS):
        area = width * height * (min_area + (1 - min_area) * draws[2 + 2 * attempt])
        aspect = shape * _WIDEST ** (2 * draws[3 + 2 * attempt] - 1)
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            return Box(int(draws[0] * (width - across + 1)), int(draws[1] * (height - down + 1)), across, down)
    across, down = min(width, round(height * _WIDEST * shape)), min(height, round(width * _WIDEST / shape))
    across, down = max(1, across), max(1, down)
    return Box((width - across) // 2, (height - down) // 2, across, down)


def _padded(out: Pixels, size: tuple[int, int], fill: Fill | None) -> Pixels:
    """Fills `out`, and returns the largest part in its middle that has the shape of this width and height."""
    if fill is None:
        return out
    (width, height), (rows, columns, _) = size, out.shape
    factor = min(rows / height, columns / width)
    down, across = max(1, round(height * factor)), max(1, round(width * factor))
    top, left = (rows - down) // 2, (columns - across) // 2
    out[0] = fill
    out[1:] = out[0]
    return out[top : top + down, left : left + across]


def _write(out: Pixels, planes: list[Image.Image]) -> None:
    out[:] = as_pixels(planes[0]) if len(planes) == 1 else np.dstack([np.asarray(plane) for plane in planes])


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
    """ImageNet's standard augmentation: a random resized crop, and random flips.

    With `keeps_shape` the crops have about the image's own shape, and are squashed, or with a `fill` padded.
    """

    size: Size
    min_area: float
    interpolation: str = "bilinear"
    hflip: float = 0.5
    vflip: float = 0.0
    keeps_shape: bool = False
    fill: Fill | None = None
    draws: ClassVar[int] = 3 + 2 * _CROP_ATTEMPTS

    def choose(self, picture: Picture, draws: Sequence[float]) -> Crop:
        mode = self.interpolation
        if mode == "random":
            mode = "bilinear" if _later_bits(draws[-1], 32) < 0.5 else "bicubic"
        across, down = picture.size if self.keeps_shape else sides(self.size)[::-1]
        box = random_box(*picture.size, self.min_area, draws, across / down)
        if self.keeps_shape and self.min_area == 1:  # rounding could still shave off a row or a column
            box = Box(0, 0, *picture.size)
        return Crop(box, mode, draws[-1] < self.hflip, _later_bits(draws[-1], 16) < self.vflip)

    def __call__(self, picture: Picture, draws: Sequence[float], out: Pixels) -> None:
        box, mode, across, down = self.choose(picture, draws)
        out = _padded(out, (box.width, box.height), self.fill)
        resize_into(picture.crop(box, out.shape[:2]), out, mode, across=across, down=down)


def with_short_side(size: tuple[int, int], short: int) -> tuple[int, int]:
    """Returns the width and height after resizing the shorter side to `short`, rounded as torchvision's Resize does."""
    return int(short * size[0] / min(size)), int(short * size[1] / min(size))


def covering(size: tuple[int, int], rows: int, columns: int) -> tuple[int, int]:
    """Returns the least width and height of an image's shape that cover a box, rounded down as torchvision does."""
    width, height = size
    if width * rows <= height * columns:
        return columns, int(columns * height / width)
    return int(rows * width / height), rows


@dataclass(frozen=True)
class CentreCrop:
    """The validation crop. It equals torchvision's Resize and CenterCrop bit for bit, so published accuracies hold."""

    size: Size
    resize: int  # the short side of a box of the crop's shape, which the resized image covers
    interpolation: str = "bilinear"
    squash: bool = False
    draws: ClassVar[int] = 0

    def __call__(self, picture: Picture, draws: Sequence[float], out: Pixels) -> None:
        (rows, columns), covered = sides(self.size), sides(scaled(self.size, self.resize))
        width, height = covered[::-1] if self.squash else covering(picture.size, *covered)
        resampling = Image.Resampling[self.interpolation.upper()]
        left, top = round((width - columns) / 2), round((height - rows) / 2)
        box = (left, top, left + columns, top + rows)
        if picture.size == (width, height) == (columns, rows):  # as small images are, for which Pillow is slow
            out[:] = picture.pixels()
        elif width * height <= MOST_PIXELS:
            _write(out, [plane.resize((width, height), resampling).crop(box) for plane in picture.planes()])
        else:  # a long thin strip, which would be enlarged past the limit
            x0, y0, x1, y1 = (edge * min(picture.size) / min(width, height) for edge in box)
            inside = (x0, y0, min(x1, picture.size[0]), min(y1, picture.size[1]))
            _write(out, [plane.resize((columns, rows), resampling, inside) for plane in picture.planes()])


@dataclass(frozen=True)
class WholeImage:
    """Validation without a crop: the image is squashed to the input, or with a `fill` keeps its shape and is padded."""

    size: Size
    interpolation: str = "bilinear"
    fill: Fill | None = None
    draws: ClassVar[int] = 0

    def __call__(self, picture: Picture, draws: Sequence[float], out: Pixels) -> None:
        out = _padded(out, picture.size, self.fill)
        resampling = Image.Resampling[self.interpolation.upper()]
        _write(out, [plane.resize((out.shape[1], out.shape[0]), resampling) for plane in picture.planes()])


@dataclass(frozen=True)
class RandomShift:
    """The augmentation for small images, which a random crop would ruin: a shift by a few pixels."""

    size: Size
    reach: int
    flips: float  # the probability of a horizontal flip
    vflip: float = 0.0
    keeps_shape: bool = False  # an image of another shape is squashed, or with a `fill` padded, and not cropped
    fill: Fill | None = None
    border: Fill | None = None  # what is shifted in, if not black
    draws: ClassVar[int] = 3

    def __call__(self, picture: Picture, draws: Sequence[float], out: Pixels) -> None:
        (rows, columns, channels), reach = out.shape, self.reach
        padded = np.zeros((rows + 2 * reach, columns + 2 * reach, channels), out.dtype)
        if self.border:
            padded[:] = self.border
        middle = padded[reach : reach + rows, reach : reach + columns]
        if picture.size == (columns, rows):
            middle[:] = picture.crop(Box(0, 0, columns, rows), self.size)
        elif self.keeps_shape:
            WholeImage(self.size, fill=self.fill)(picture, (), middle)
        else:
            CentreCrop(self.size, min(rows, columns))(picture, (), middle)
        left, top = (int(draw * (2 * reach + 1)) for draw in draws[:2])
        shifted = padded[top : top + rows, left : left + columns]
        shifted = shifted[::-1] if _later_bits(draws[2], 16) < self.vflip else shifted
        out[:] = shifted[:, ::-1] if draws[2] < self.flips else shifted
