"""Reads the bands and pages of TIFF files, and detects those that hold more than an RGB image can."""

import contextlib
import io
import math
import re
from collections.abc import Iterator, Mapping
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
_NARROW = 32  # pixels. More pages than that many columns are the rows of an image
_HIDDEN_PAGES = re.compile(r'"truncated": true|(?m:^images=(?!1$))')  # as tifffile and ImageJ note pages without tags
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


def first_page(data: bytes) -> ImageFileDirectory_v2:
    return next(_pages(data))


def size(data: bytes) -> tuple[int, int]:
    """Returns the width and the height of the image."""
    if not dropped_content(data):
        return _size(first_page(data))
    with _stacks(data) as stacks:
        height, width, _ = _with_bands_last(stacks[0], np.broadcast_to(0, stacks[0].shape)).shape
    return width, height


def nodata(tags: Mapping[int, Any]) -> float | None:
    """Returns the value that GDAL's tag states for missing pixels."""
    with contextlib.suppress(ValueError):
        return float(tags.get(_GDAL_NODATA, ""))
    return None


def stores_colours(data: bytes) -> bool:
    """Returns whether the file is one picture with a palette or in another colour space than RGB."""
    return first_page(data).get(Tag.PhotometricInterpretation, 1) not in _STORES_VALUES and not dropped_content(data)


@contextlib.contextmanager
def _stacks(data: bytes) -> Iterator[list[Any]]:
    """Yields tifffile's series of pages, without previews and masks."""
    tifffile = extra("tifffile", "imagecodecs", "Reading the bands of TIFF images")
    with tifffile.TiffFile(io.BytesIO(data), _multifile=False) as file:  # OME's metadata may name other files
        first, *others = file.series
        pictures = (x for x in others if not x.keyframe.subfiletype & _PREVIEW_OR_MASK)
        yield [first, *(x for x in pictures if x.keyframe.imagewidth >= first.keyframe.imagewidth)]


def _with_bands_last(stack: Any, stored: NDArray[Any]) -> NDArray[Any]:
    """Turns all axes but the height and the width into bands.

    Given an array of height x width x bands, tifffile writes each of its rows as a narrow page.
    """
    pages = np.moveaxis(stored, [stack.axes.index("Y"), stack.axes.index("X")], [-2, -1])
    pages = pages.reshape(-1, *pages.shape[-2:])
    may_be_rows = "S" not in stack.axes and (stack.kind == "shaped" or pages.shape[2] <= _NARROW)
    return (
        pages
        if may_be_rows and len(pages) > 1 and not arrays.has_bands_first(pages.shape)
        else np.moveaxis(pages, 0, 2)
    )


def values(data: bytes) -> NDArray[Any]:
    """Decodes all bands of all pages, in the order in which they are stored, to height x width x bands."""
    with _stacks(data) as stacks:
        if (count := sum(math.prod(stack.shape) for stack in stacks)) > limits.IMAGE_VALUES:
            raise Unreadable(f"it has {count:,} values, and the limit is {limits.IMAGE_VALUES:,}")
        decoded = [_with_bands_last(stack, stack.asarray(maxworkers=1)) for stack in stacks]
    if len({(part.shape[:2], part.dtype) for part in decoded}) > 1:
        raise Unreadable("its pages differ in size or type")
    whole = decoded[0] if len(decoded) == 1 else np.concatenate(decoded, 2)
    arrays.require_modest_shape(*whole.shape)
    return whole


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
    if others or _HIDDEN_PAGES.search(str(first.get(Tag.ImageDescription, ""))):
        return "it has several pages, and only the first would be used"
    return None


def is_measurement(alpha: NDArray[Any]) -> bool:
    """Returns whether a band that is marked as alpha looks like a measurement, such as infrared.

    Real transparency leaves most pixels fully opaque or fully clear.
    """
    opaque = 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max
    return bool(np.count_nonzero((alpha == 0) | (alpha == opaque)) < alpha.size / 2)
