"""Detects TIFF files that hold more than an RGB image can: extra bands, or extra pages."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags
from PIL.TiffImagePlugin import ImageFileDirectory_v2

Tag = ExifTags.Base

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0")
_COLOUR_BANDS = {2: 3, 5: 4, 6: 3, 8: 3, 9: 3, 10: 3}  # by PhotometricInterpretation; the others have one
_ALPHAS = (1, 2)  # values of ExtraSamples
_PREVIEW_OR_MASK = 0b101  # bits of NewSubfileType
_MOST_PAGES = 32  # that are looked at


def _pages(data: bytes) -> Iterator[ImageFileDirectory_v2]:
    file, start = io.BytesIO(data), data[: 16 if data[2:3] == b"+" else 8]
    offset = ImageFileDirectory_v2(start).next
    for _ in range(_MOST_PAGES):
        if not 0 < offset < len(data):
            return
        file.seek(offset)
        (page := ImageFileDirectory_v2(start)).load(file)
        yield page
        offset = getattr(page, "next", 0)


def _size(page: ImageFileDirectory_v2) -> tuple[int, int]:
    return page.get(Tag.ImageWidth, 0), page.get(Tag.ImageLength, 0)


def dropped_content(data: bytes) -> str | None:
    """Returns a reason if a TIFF file's header shows bands or pages that would be dropped, and otherwise None.

    A smaller page does not count, since it is a preview or a level of a pyramid.
    """
    if not data.startswith(SIGNATURES) or not (pages := list(_pages(data))):
        return None
    first, *others = pages
    bands, colours = (
        first.get(Tag.SamplesPerPixel, 1),
        _COLOUR_BANDS.get(first.get(Tag.PhotometricInterpretation, 1), 1),
    )
    has_alpha = bands == colours + 1 and np.ravel(first.get(Tag.ExtraSamples, 0))[0] in _ALPHAS
    if bands > colours + has_alpha:
        return f"it has {bands} bands, and only {colours} would be used"
    pictures = (page for page in others if not page.get(Tag.NewSubfileType, 0) & _PREVIEW_OR_MASK)
    if any(_size(page) >= _size(first) for page in pictures):
        return "it has several pages, and only the first would be used"
    return None


def is_measurement(alpha: NDArray[Any]) -> bool:
    """Returns whether a band that is marked as alpha looks like a measurement, such as infrared.

    Real transparency leaves most pixels fully opaque or fully clear.
    """
    opaque = 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max
    return bool(np.count_nonzero((alpha == 0) | (alpha == opaque)) < alpha.size / 2)
