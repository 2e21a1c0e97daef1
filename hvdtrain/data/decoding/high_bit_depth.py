"""Reads PNG, TIFF and PPM files of 16 bits or more, of which Pillow keeps only 8 bits or which it cannot open."""

import math
import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags

from hvdtrain.data.decoding import tiff
from hvdtrain.errors import extra

_PNG = b"\x89PNG\r\n\x1a\n"
_PPM = re.compile(rb"P6\s+(?:#.*\s+)*+(\d{1,9})\s+(\d{1,9})\s+65535\s")  # Pillow scales other maxima correctly
_GREY_OR_RGB = (1, 2)
_ALPHAS = (1, 2)
Tag = ExifTags.Base


class Header(NamedTuple):
    size: tuple[int, int]
    channels: int
    has_alpha: bool
    has_planes: bool = False
    orientation: int | None = None  # the EXIF orientation of a TIFF, and None for other formats


class Values(NamedTuple):
    colour: NDArray[Any]  # height x width x 1 or 3, as stored
    alpha: NDArray[Any] | None = None


def header(data: bytes) -> Header | None:
    """Parses the header of a high-bit-depth PNG, TIFF or PPM file, and returns None for any other file.

    A damaged header raises one of Pillow's errors.
    """
    if data.startswith(_PNG) and data[24:25] == b"\x10":
        has_alpha = bool(data[25] & 4)
        return Header(
            (int.from_bytes(data[16:20]), int.from_bytes(data[20:24])), 1 + (data[25] & 2) + has_alpha, has_alpha
        )
    if ppm := _PPM.match(data):
        return Header((int(ppm[1]), int(ppm[2])), 3, has_alpha=False)
    if not data.startswith(tiff.SIGNATURES):
        return None
    tags = tiff.first_page(data)
    bits, extra_sample = (np.ravel(tags.get(tag, 0))[0] for tag in (Tag.BitsPerSample, Tag.ExtraSamples))
    if bits not in (16, 32, 64) or tags.get(Tag.PhotometricInterpretation) not in _GREY_OR_RGB:
        return None
    size, channels = (tags[Tag.ImageWidth], tags[Tag.ImageLength]), tags.get(Tag.SamplesPerPixel, 1)
    has_planes = channels > 1 and tags.get(Tag.PlanarConfiguration) == 2
    return Header(size, channels, extra_sample in _ALPHAS, has_planes, tags.get(Tag.Orientation, 1))


def values(data: bytes, known: Header) -> Values:
    """Decodes a high-bit-depth file to its stored values. PNG and TIFF need the imagecodecs extra."""
    if ppm := _PPM.match(data):
        shape = (*known.size[::-1], 3)
        return Values(np.frombuffer(data, ">u2", math.prod(shape), ppm.end()).reshape(shape))
    imagecodecs = extra("imagecodecs", "imagecodecs", "Reading PNG and TIFF images of more than 8 bits")
    stored = imagecodecs.png_decode(data) if data.startswith(_PNG) else imagecodecs.tiff_decode(data)
    stored = np.atleast_3d(np.moveaxis(stored, 0, 2) if known.has_planes else stored)
    return Values(stored[..., : 3 if known.channels > 2 else 1], stored[..., -1:] if known.has_alpha else None)
