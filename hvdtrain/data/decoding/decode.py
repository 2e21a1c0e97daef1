"""Decodes an image file to RGB pixels. The decoder is chosen by the file's content, not by its extension."""

import contextlib
import functools
import io
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hvdtrain.data.decoding import bands, high_bit_depth, orientation
from hvdtrain.data.decoding.jpeg import Jpeg
from hvdtrain.data.decoding.orientation import AS_STORED, TURNS, Box, Turn
from hvdtrain.data.decoding.pixel_range import Range, as_bytes
from hvdtrain.errors import InputError, extra

Pixels = NDArray[np.uint8]  # height x width x RGB

MOST_PIXELS = 120_000_000
# Pillow's other formats are left out, because some of their readers start external programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF", "HEIF")
_HEIF = re.compile(rb"(?s).{4}ftyp(hei[cxms]|hev[cxms]|m[is]f1(?!.{0,40}avi[fs]))")
# PPM has no tags, so a raw pack states an orientation in a comment.
_RAW = re.compile(rb"P6\n(?:# orientation (?P<orientation>[1-8])\n)?(?P<width>[1-9]\d*) (?P<height>[1-9]\d*)\n255\n")


class Unreadable(Exception):
    """An image file cannot be decoded or used. The message gives the reason, without the file's name."""


class MoreThanRgb(Unreadable):
    """The image file is intact, but some of its bands or pages would be dropped, or mistaken for transparency."""


class Decoding(NamedTuple):
    """The options that decide which pixels an image file is decoded to."""

    rotate: bool = False
    pixel_range: Range | None = None
    shrinks_turned: bool = True  # a JPEG that must be rotated may be decoded at a reduced size, as others are


class Picture:
    """A decoded RGB image, from which crops can be cut. A subclass puts off decoding a JPEG until the crop is known."""

    file: bytes | None = None  # the bytes that it was read from
    jpeg: Jpeg | None = None  # set if the file is a plain JPEG, which the GPU can decode too
    turn = Turn()  # takes the JPEG's stored pixels to this upright image

    def __init__(self, pixels: Pixels) -> None:
        self._pixels = pixels
        self.size = pixels.shape[1], pixels.shape[0]

    def image(self) -> Image.Image:
        return Image.fromarray(self._pixels)

    def crop(self, box: Box, needed: int) -> Pixels:
        """Returns the pixels inside a box. A JPEG may come back downscaled, but never to sides below `needed`."""
        return _cut(self._pixels, box)


class _JpegPicture(Picture):
    jpeg: Jpeg

    def __init__(self, jpeg: Jpeg, turn: Turn) -> None:
        self.jpeg, self.turn = jpeg, turn
        self.size = turn.size(jpeg.width, jpeg.height)
        _require_within_limit(self.size)

    def image(self) -> Image.Image:
        return _with_pillow(self.jpeg.data, Decoding(rotate=any(self.turn)))

    def crop(self, box: Box, needed: int) -> Pixels:
        shrink = next(factor for factor in (8, 4, 2, 1) if min(box.width, box.height) >= needed * factor or factor == 1)
        stored = self.turn.stored_box(box, self.jpeg.width, self.jpeg.height)
        try:
            return self.turn.applied(self.jpeg.crop(stored, shrink))
        except ValueError:  # Pillow decides what is readable, so that training and validation agree
            return _cut(np.asarray(self.image()), box)


def _cut(pixels: Pixels, box: Box) -> Pixels:
    return pixels[box.top : box.top + box.height, box.left : box.left + box.width]


def _require_within_limit(size: tuple[int, int]) -> None:
    if size[0] * size[1] > MOST_PIXELS:
        raise Unreadable(f"it has {size[0]} x {size[1]} pixels, and the limit is {MOST_PIXELS:,}")


def open_picture(
    data: bytes, *, rotate: bool, pixel_range: Range | None = None, shrinks_turned: bool = True
) -> Picture:
    """Opens the bytes of an image file as a `Picture`, or raises `Unreadable`.

    With `rotate` the EXIF orientation is applied. Without it the tag is ignored, as torchvision ignores it.
    """
    picture = _picture(data, Decoding(rotate, pixel_range, shrinks_turned))
    picture.file = data
    return picture


def _picture(data: bytes, decoding: Decoding) -> Picture:
    def turn() -> Turn:
        return TURNS[orientation_of(data) if decoding.rotate else AS_STORED]

    if (raw := _RAW.match(data)) and len(data) - raw.end() == int(raw["width"]) * int(raw["height"]) * 3:
        _require_within_limit(size := (int(raw["width"]), int(raw["height"])))
        return Picture(turn().applied(np.frombuffer(data, np.uint8, offset=raw.end()).reshape(size[1], size[0], 3)))
    if jpeg := Jpeg.parse(data):
        of_jpeg = turn() if jpeg.has_metadata else Turn()
        if decoding.shrinks_turned or not any(of_jpeg):
            return _JpegPicture(jpeg, of_jpeg)
    require_plain_picture(data)
    if stored := _high_bit_depth_values(data):
        if stored.alpha is not None and data.startswith(bands.SIGNATURES):
            _require_transparency(stored.alpha)
        return Picture(turn().applied(_scaled(stored, decoding.pixel_range)))
    return Picture(np.asarray(_with_pillow(data, decoding)))


def require_plain_picture(data: bytes) -> None:
    """Raises `MoreThanRgb` for a TIFF file whose header shows extra bands or pages."""
    with _as_unreadable(data):
        if dropped_content := bands.dropped_content(data):
            raise MoreThanRgb(dropped_content)


def _require_transparency(alpha: NDArray[Any]) -> None:
    if bands.is_measurement(alpha):
        raise MoreThanRgb("its last band is marked as transparency, but looks like a measurement such as infrared")


def raw_file(image: Image.Image, tag: int) -> bytes:
    """Returns an RGB image as a PPM file, which `open_picture` reads as having that EXIF orientation."""
    comment = "" if tag == AS_STORED else f"# orientation {tag}\n"
    return f"P6\n{comment}{image.width} {image.height}\n255\n".encode() + image.tobytes()


def stored_size(data: bytes) -> tuple[int, int]:
    """Returns an image's width and height from the file's header, without decoding it or applying its orientation."""
    with _as_unreadable(data):
        if header := high_bit_depth.header(data):
            return header.size
    with _opened(data) as image:
        return image.size


def usual_extension(data: bytes) -> str:
    """Returns the file extension, without the dot, for the image format that the bytes are in."""
    with _as_unreadable(data):
        header = high_bit_depth.header(data)
        if header and header.orientation is not None:  # a high-bit-depth TIFF, which Pillow often cannot open
            return "tiff"
    with _opened(data) as image:
        kind = str(image.format)
    return {"JPEG": "jpg", "MPO": "jpg", "JPEG2000": "jp2"}.get(kind, kind.lower())


def is_heif(data: bytes) -> bool:
    return bool(_HEIF.match(data))


@functools.cache
def register_heif() -> None:
    extra("pillow_heif", "heic", "Reading HEIC images").register_heif_opener()


def deep_values(data: bytes) -> high_bit_depth.Values | None:
    """Returns the stored values of an image of more than 8 bits, or None for an 8-bit image."""
    require_plain_picture(data)
    if stored := _high_bit_depth_values(data):
        return stored
    with _opened(data) as image:
        return _high_bit_depth_grey(image)


def _high_bit_depth_values(data: bytes) -> high_bit_depth.Values | None:
    """Decodes the high-bit-depth files that Pillow would cut to 8 bits or fail on. Returns None for other files."""
    with _as_unreadable(data):
        if header := high_bit_depth.header(data):
            _require_within_limit(header.size)
            return high_bit_depth.values(data, header)
    return None


def _high_bit_depth_grey(image: Image.Image) -> high_bit_depth.Values | None:
    return high_bit_depth.Values(np.asarray(image)[..., None]) if image.mode.startswith(("I", "F")) else None


def _scaled(stored: high_bit_depth.Values, pixel_range: Range | None) -> Pixels:
    try:
        return as_bytes(stored, pixel_range)
    except ValueError as reason:
        raise Unreadable(reason) from None


def is_turned(data: bytes) -> bool:
    return orientation_of(data) != AS_STORED


def orientation_of(data: bytes) -> int:
    """Returns the file's EXIF orientation, from 1 to 8."""
    if raw := _RAW.match(data):
        return int(raw["orientation"] or AS_STORED)
    with _as_unreadable(data):
        if (header := high_bit_depth.header(data)) and header.orientation is not None:
            return orientation.known(header.orientation)
    with _opened(data) as image:
        return orientation.of_image(image)


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    Image.init()
    if is_heif(data):
        register_heif()
    with _as_unreadable(data):
        image = Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])
        _require_within_limit(image.size)
        yield image


@contextlib.contextmanager
def _as_unreadable(data: bytes) -> Iterator[None]:
    """Turns whatever a decoder raises for a bad file into `Unreadable`, and hides its warnings."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (Unreadable, MemoryError, ImportError, InputError):  # a missing library is not the image's fault
        raise
    except Image.UnidentifiedImageError:
        raise Unreadable("it is not an image of a known format" if data else "it is empty") from None
    except Image.DecompressionBombError:
        raise Unreadable(f"it has more pixels than the limit of {MOST_PIXELS:,}") from None
    except Exception as error:  # Pillow's readers raise many kinds
        raise Unreadable(f"it is damaged: {error}") from None


def _with_pillow(data: bytes, decoding: Decoding) -> Image.Image:
    with _opened(data) as image:
        return _loaded(image, decoding)


def picture_of(image: Image.Image, decoding: Decoding) -> Picture:
    """Converts a Pillow image from the user's code to a `Picture`, by the same rules as an image file."""
    return Picture(np.asarray(_loaded(image, decoding)))


def _loaded(image: Image.Image, decoding: Decoding) -> Image.Image:
    # Pillow turns a TIFF file upright as it loads it, and then deletes the tag. It turns no other format.
    is_tiff = image.format == "TIFF"
    tag = orientation.of_image(image) if decoding.rotate != is_tiff else AS_STORED
    image.load()
    if is_tiff and image.mode in ("RGBA", "LA"):
        _require_transparency(np.asarray(image.getchannel("A")))
    image = _in_rgb(image, decoding.pixel_range)
    if tag == AS_STORED:
        return image
    turn = orientation.inverse(tag) if is_tiff else TURNS[tag]
    return Image.fromarray(turn.applied(np.asarray(image)))


def _in_rgb(image: Image.Image, pixel_range: Range | None) -> Image.Image:
    stored = _high_bit_depth_grey(image)  # convert() would clip these values at 255
    return Image.fromarray(_scaled(stored, pixel_range)) if stored else _as_rgb(image)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:  # the colour of a transparent pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
