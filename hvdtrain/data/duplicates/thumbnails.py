"""Reduces each image to a small grey square, whatever the run's own preprocessing is."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hvdtrain.data.decoding.bands import Bands, Stored
from hvdtrain.data.decoding.decode import Decoding, Picture, as_image
from hvdtrain.data.decoding.files import Unreadable
from hvdtrain.data.decoding.orientation import Box
from hvdtrain.data.decoding.pixel_range import Range
from hvdtrain.data.formats.source import Reader, Source
from hvdtrain.system import heartbeat

SIDE = 32
Thumbnails = NDArray[np.uint8]  # images x SIDE x SIDE

_DARK = 64  # a darker image may have 12 bits stored in 16, of which 8-bit grey would keep too few


class _AllBands(Bands):
    """Reads any bands as one: their sum, stretched over the range of a byte."""

    def pixels(self, stored: Stored, pixel_range: Range | None) -> NDArray[Any]:
        bands = Bands(stored.values.shape[2]).pixels(stored, None)
        total = functools.reduce(np.add, (band.astype(np.float64) for band in np.moveaxis(bands, 2, 0)))
        known = total[~np.isnan(total)]
        low, high = (known.min(), known.max()) if known.size else (0, 0)
        return np.atleast_3d(np.nan_to_num((total - low) / ((high - low) or 1) * 255).astype(np.uint8))


_AS_GREY, _AS_BANDS = Decoding(rotate=True, grey=True), Decoding(rotate=True, bands=_AllBands(1))


def of_picture(picture: Picture) -> NDArray[np.uint8]:
    """Returns the thumbnail of a grey picture. A large JPEG is decoded at a reduced size."""
    pixels = picture.crop(Box(0, 0, *picture.size), 2 * SIDE)
    return np.asarray(as_image(pixels).resize((SIDE, SIDE), Image.Resampling.HAMMING))


def of_rows(source: Source, rows: Sequence[int]) -> Thumbnails:
    """Returns the thumbnails of a source's rows. That of an unreadable image is black, and so has no duplicates."""
    thumbnails = np.zeros((len(rows), SIDE, SIDE), np.uint8)
    for place, (row, read) in enumerate(zip(rows, source.readers(rows, _AS_GREY), strict=True)):
        thumbnail, is_jpeg = _read(read)
        if thumbnail.max() < _DARK and not is_jpeg:
            thumbnail, _ = _read(next(source.readers([row], _AS_BANDS)))
        thumbnails[place] = thumbnail
        heartbeat.beat()
    return thumbnails


def _read(read: Reader) -> tuple[NDArray[np.uint8], bool]:
    """Returns an image's thumbnail, and whether the image is a plain JPEG."""
    try:
        picture = read()[0]
        return of_picture(picture), picture.jpeg is not None
    except Unreadable:
        return np.zeros((SIDE, SIDE), np.uint8), False
