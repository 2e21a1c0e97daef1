"""Reads the bands and pages of TIFF files, and detects those that hold more than an RGB image can."""

import contextlib
import io
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from hvdtrain.data.decoding import arrays
from hvdtrain.data.decoding.files import Unreadable
from hvdtrain.errors import extra
from hvdtrain.system import limits

Tag = ExifTags.Base

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0")
_COLOUR_BANDS = {2: 3, 5: 4, 6: 3, 8: 3, 9: 3, 10: 3}  # by PhotometricInterpretation; the others have one
_ALPHAS = (1, 2)  # values of ExtraSamples
_PREVIEW_OR_MASK = 0b101  # bits of NewSubfileType
_GDAL_NODATA = 42113
_PLANES = 2  # the value of PlanarConfiguration for one band after another
_STORES_VALUES = (0, 1, 2, 5)  # PhotometricInterpretations; the others are palettes or colour spaces


def _pages(data: bytes) -> Iterator[ImageFileDirectory_v2]:
    file, start = io.BytesIO(data), data[: 16 if data[2:3] == b"+" else 8]
    offset = ImageFileDirectory_v2(start).next
    seen: set[int] = set()
    while 0 < offset < len(data) and offset not in seen:
        if len(seen) == limits.IMAGE_SIDE:
            raise Unreadable(f"it has more pages than the limit of {limits.IMAGE_SIDE:,}")
        seen.add(offset)
        file.seek(offset)
        (page := ImageFileDirectory_v2(start)).load(file)
        yield page
        offset = getattr(page, "next", 0)


def _size(page: ImageFileDirectory_v2) -> tuple[int, int]:
    return page.get(Tag.ImageWidth, 0), page.get(Tag.ImageLength, 0)


def _full_pages(data: bytes) -> dict[int, ImageFileDirectory_v2]:
    """Returns the pages by their numbers, without smaller ones, which are previews or the levels of a pyramid."""
    first, *others = _pages(data)
    pictures = ((n, page) for n, page in enumerate(others, 1) if not page.get(Tag.NewSubfileType, 0) & _PREVIEW_OR_MASK)
    return {0: first} | {number: page for number, page in pictures if _size(page) >= _size(first)}


def size(data: bytes) -> tuple[int, int]:
    """Returns the width and the height of the image."""
    first = next(_pages(data))
    if shape := _shape_of_array(first):
        return (shape[2], shape[1]) if arrays.has_bands_first(shape) else (shape[1], shape[0])
    return _size(first)


def orientation(data: bytes) -> object:
    return next(_pages(data)).get(Tag.Orientation)


def _shape_of_array(first: ImageFileDirectory_v2) -> tuple[int, ...] | None:
    """Returns the shape that tifffile has noted, if it has spread an array's first axis over grey pages.

    It does so even for height x width x bands, whose pages are then the image's rows.
    """
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        shape = tuple(json.loads(first.get(Tag.ImageDescription, ""))["shape"])
        if len(shape) == 3 and shape[:0:-1] == _size(first) and first.get(Tag.SamplesPerPixel, 1) == 1:
            return shape
    return None


def nodata(data: bytes) -> float | None:
    """Returns the value that GDAL's tag states for missing pixels."""
    with contextlib.suppress(ValueError):
        return float(next(_pages(data)).get(_GDAL_NODATA, ""))
    return None


def values(data: bytes) -> NDArray[Any]:
    """Decodes all bands of all pages, in the order in which they are stored, to height x width x bands."""
    pages = _full_pages(data)
    first, width, height = pages[0], *size(data)
    if any(_size(page) != _size(first) for page in pages.values()):
        raise Unreadable("its pages differ in size")
    count = math.prod(_size(first)) * sum(page.get(Tag.SamplesPerPixel, 1) for page in pages.values())
    arrays.require_modest_shape(height, width, count // (height * width))
    decoded = [_page_values(data, number, page) for number, page in pages.items()]
    if len({page.dtype for page in decoded}) > 1:
        raise Unreadable("its pages differ in their type")
    shape = _shape_of_array(first)
    if shape and not arrays.has_bands_first(shape):
        return np.stack(decoded)[..., 0]
    return decoded[0] if len(decoded) == 1 else np.concatenate(decoded, 2)


def _page_values(data: bytes, number: int, page: ImageFileDirectory_v2) -> NDArray[Any]:
    decode = extra("imagecodecs", "imagecodecs", "Reading the bands of TIFF images").tiff_decode
    if page.get(Tag.PhotometricInterpretation, 1) not in _STORES_VALUES:
        return decode(data, number, asrgb=True)[..., :3]
    (width, height), stored = _size(page), decode(data, number)
    if page.get(Tag.PlanarConfiguration) == _PLANES:
        return np.moveaxis(stored.reshape(-1, height, width), 0, 2)
    return stored.reshape(height, width, -1)


def dropped_content(data: bytes) -> str | None:
    """Returns a reason if a TIFF file's header shows bands or pages that would be dropped, and otherwise None."""
    if not data.startswith(SIGNATURES) or next(_pages(data), None) is None:
        return None
    first, *others = _full_pages(data).values()
    bands, colours = (
        first.get(Tag.SamplesPerPixel, 1),
        _COLOUR_BANDS.get(first.get(Tag.PhotometricInterpretation, 1), 1),
    )
    has_alpha = bands == colours + 1 and np.ravel(first.get(Tag.ExtraSamples, 0))[0] in _ALPHAS
    if bands > colours + has_alpha:
        return f"it has {bands} bands, and only {colours} would be used"
    if others:
        return "it has several pages, and only the first would be used"
    return None


def is_measurement(alpha: NDArray[Any]) -> bool:
    """Returns whether a band that is marked as alpha looks like a measurement, such as infrared.

    Real transparency leaves most pixels fully opaque or fully clear.
    """
    opaque = 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max
    return bool(np.count_nonzero((alpha == 0) | (alpha == opaque)) < alpha.size / 2)
