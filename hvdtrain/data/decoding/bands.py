"""Reads an image as the bands that it stores, such as a satellite's 13, with no conversion to colours.

Bands of 8 bits stay uint8. All others become float32 with their full precision.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hvdtrain.data.decoding import arrays, high_bit_depth, tiff
from hvdtrain.data.decoding.files import OtherBands, as_unreadable, opened, require_within_limit
from hvdtrain.data.decoding.pixel_range import Range

_LARGEST = 1e30  # rasters mark missing values by the ends of float32's range
_STORED_MODES = ("L", "LA", "RGB", "RGBA", "CMYK", "I", "F")


class Stored(NamedTuple):
    values: NDArray[Any]  # height x width x bands
    nodata: float | None = None  # the value that marks a missing one


class Format(NamedTuple):
    """How many bands the images of a data set store, and of what type. As text it is --stored-bands."""

    bands: int | None  # None for any number
    dtype: str

    @classmethod
    def of(cls, values: NDArray[Any]) -> Self:
        return cls(values.shape[2], values.dtype.name)

    @classmethod
    def parse(cls, text: str) -> Self:
        count, _, dtype = text.rpartition("x")
        return cls(int(count) if count else None, dtype)

    def __str__(self) -> str:
        return f"{self.bands}x{self.dtype}" if self.bands else self.dtype

    @property
    def scale(self) -> str:
        """Types of one scale can be mixed, as float32 and float64 can. Bytes, wider integers and floats cannot."""
        return self.dtype if self.dtype == "uint8" else "float" if self.dtype.startswith("float") else "integer"

    def admits(self, other: "Format") -> bool:
        return self.bands in (None, other.bands) and self.scale == other.scale


class Bands(NamedTuple):
    """The bands that a run reads from each image."""

    channels: int
    picked: tuple[int, ...] = ()  # counted from 1, or none for all
    format: Format | None = None
    fill: tuple[float, ...] | None = None  # for each channel, what replaces a missing value. Without it they are NaN

    def pixels(self, stored: Stored, pixel_range: Range | None) -> NDArray[Any]:
        found = Format.of(stored.values)
        if self.format and not self.format.admits(found):
            raise OtherBands(f"its bands are {found}, and the run's are {self.format}")
        if max(self.picked, default=0) > stored.values.shape[2]:
            raise OtherBands(f"its bands are {found}, so it has no band {max(self.picked)}")
        if not self.picked and found.bands != self.channels:
            raise OtherBands(f"its bands are {found}, and the model takes {self.channels}")
        values = stored.values[..., [band - 1 for band in self.picked]] if self.picked else stored.values
        values, is_masked = np.ma.getdata(values), np.ma.getmask(values)  # as rasterio marks missing values
        if values.dtype == np.uint8 and not pixel_range:
            return np.ascontiguousarray(values)
        with np.errstate(over="ignore"):
            floats = values.astype(np.float32, order="C")
            is_missing = ~(np.abs(floats) < _LARGEST) | is_masked
            if stored.nodata and values.dtype != np.uint8:  # a missing value of 0 or of 8 bits distorts no scale
                is_missing |= floats == np.float32(stored.nodata)
            if pixel_range:
                black, white = map(np.float32, pixel_range)
                floats = ((floats - black) / (white - black)).clip(0, 1)
        if is_missing.any():
            np.copyto(floats, np.array(self.fill or np.nan, np.float32), where=is_missing)
        return floats


def stored(data: bytes) -> Stored:
    """Decodes any image file to the values that it stores, or raises `Unreadable`. It applies no orientation."""
    if data.startswith(arrays.SIGNATURE):
        return Stored(arrays.read(data))
    with as_unreadable(data):
        if data.startswith(tiff.SIGNATURES) and not tiff.stores_colours(data):
            return Stored(tiff.values(data), tiff.nodata(tiff.first_page(data)))
        if header := high_bit_depth.header(data):
            require_within_limit(header.size)
            colour, alpha = high_bit_depth.values(data, header)
            return Stored(colour if alpha is None else np.dstack([colour, alpha]))
    with opened(data) as image:
        return of_image(image)


def of_image(image: Image.Image) -> Stored:
    if not image.mode.startswith(_STORED_MODES) or image.mode == "LAB":
        image = image.convert("L" if image.mode == "1" else "RGBA" if image.has_transparency_data else "RGB")
    return Stored(np.atleast_3d(np.asarray(image)), tiff.nodata(getattr(image, "tag_v2", {})))
