"""Decodes an image file to RGB, grey or its bands. The decoder is chosen by the file's content, not its extension."""

import contextlib
import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hvdtrain.data.decoding import arrays, bands, high_bit_depth, orientation, tiff
from hvdtrain.data.decoding.bands import Bands, Stored
from hvdtrain.data.decoding.files import OtherBands, Unreadable, as_unreadable, opened, require_within_limit
from hvdtrain.data.decoding.jpeg import Jpeg
from hvdtrain.data.decoding.orientation import AS_STORED, TURNS, Box, Turn
from hvdtrain.data.decoding.pixel_range import Range, as_bytes
from hvdtrain.data.decoding.sizes import Size, sides

Pixels = NDArray[Any]  # height x width x channels: uint8, or for bands of more than 8 bits float32

# PPM has no tags, so a raw pack states an orientation in a comment.
_RAW = re.compile(rb"P6\n(?:# orientation (?P<orientation>[1-8])\n)?(?P<width>[1-9]\d*) (?P<height>[1-9]\d*)\n255\n")
_PNG_WITH_ALPHA = re.compile(rb"(?s)\x89PNG.{21}[\x04\x06]")


class Decoding(NamedTuple):
    """The options that decide which pixels an image file is decoded to."""

    rotate: bool = False
    pixel_range: Range | None = None
    shrinks_turned: bool = True  # a JPEG that must be rotated may be decoded at a reduced size, as others are
    grey: bool = False
    bands: Bands | None = None

    @property
    def is_8_bit(self) -> bool:
        if not self.bands:
            return True
        return not self.pixel_range and self.bands.format is not None and self.bands.format.dtype == "uint8"


class Picture:
    """A decoded image, from which crops can be cut. A subclass puts off decoding a JPEG until the crop is known."""

    file: bytes | None = None  # the bytes that it was read from
    jpeg: Jpeg | None = None  # set if the file is a plain JPEG, which the GPU can decode too
    turn = Turn()  # takes the JPEG's stored pixels to this upright image

    def __init__(self, pixels: Pixels) -> None:
        self._pixels = pixels
        self.size = pixels.shape[1], pixels.shape[0]

    def pixels(self) -> Pixels:
        return self._pixels

    def image(self) -> Image.Image:
        """Returns a grey or RGB picture as Pillow holds it."""
        return as_image(self._pixels)

    def planes(self) -> list[Image.Image]:
        """Returns Pillow images that together hold the channels: one for grey or RGB, and otherwise one for each."""
        if is_picture(self._pixels):
            return [self.image()]
        return [Image.fromarray(plane) for plane in np.moveaxis(self._pixels, 2, 0)]

    def crop(self, box: Box, needed: Size) -> Pixels:
        """Returns the pixels inside a box. A JPEG may come back downscaled, but never to sides below `needed`."""
        return _cut(self._pixels, box)


def is_picture(pixels: Pixels) -> bool:
    return pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3)


def as_image(pixels: Pixels) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def as_pixels(image: Image.Image) -> Pixels:
    return np.atleast_3d(np.asarray(image))


class _JpegPicture(Picture):
    jpeg: Jpeg

    def __init__(self, jpeg: Jpeg, turn: Turn, grey: bool) -> None:
        self.jpeg, self.turn, self._grey = jpeg, turn, grey
        self.size = turn.size(jpeg.width, jpeg.height)
        require_within_limit(self.size)

    def pixels(self) -> Pixels:
        return as_pixels(self.image())

    def image(self) -> Image.Image:
        return _with_pillow(self.jpeg.data, Decoding(rotate=any(self.turn), grey=self._grey))

    def planes(self) -> list[Image.Image]:
        return [self.image()]

    def crop(self, box: Box, needed: Size) -> Pixels:
        rows, columns = sides(needed)
        shrink = next(n for n in (8, 4, 2, 1) if (box.width >= columns * n and box.height >= rows * n) or n == 1)
        stored = self.turn.stored_box(box, self.jpeg.width, self.jpeg.height)
        try:
            return self.turn.applied(self.jpeg.crop(stored, shrink, grey=self._grey))
        except ValueError:  # Pillow decides what is readable, so that training and validation agree
            return _cut(self.pixels(), box)


def _cut(pixels: Pixels, box: Box) -> Pixels:
    return pixels[box.top : box.top + box.height, box.left : box.left + box.width]


def open_picture(data: bytes, *, rotate: bool, **options: Any) -> Picture:
    """Opens the bytes of an image file as a `Picture`, or raises `Unreadable`. The keywords are those of `Decoding`.

    With `rotate` the EXIF orientation is applied. Without it the tag is ignored, as torchvision ignores it.
    """
    return picture_of_file(data, Decoding(rotate, **options))


def picture_of_file(data: bytes, decoding: Decoding) -> Picture:
    picture = _picture(data, decoding)
    picture.file = data
    return picture


def _picture(data: bytes, decoding: Decoding) -> Picture:
    def turn() -> Turn:
        return TURNS[orientation_of(data) if decoding.rotate else AS_STORED]

    if decoding.bands:
        return Picture(turn().applied(decoding.bands.pixels(bands.stored(data), decoding.pixel_range)))
    if (raw := _RAW.match(data)) and len(data) - raw.end() == int(raw["width"]) * int(raw["height"]) * 3:
        require_within_limit(size := (int(raw["width"]), int(raw["height"])))
        pixels = np.frombuffer(data, np.uint8, offset=raw.end()).reshape(size[1], size[0], 3)
        return picture_of_array(turn().applied(pixels), decoding)
    if jpeg := Jpeg.parse(data):
        of_jpeg = turn() if jpeg.has_metadata else Turn()
        if decoding.shrinks_turned or not any(of_jpeg):
            return _JpegPicture(jpeg, of_jpeg, decoding.grey)
    if data.startswith(arrays.SIGNATURE):
        return picture_of_array(arrays.read(data), decoding)
    _require_plain_picture(data)
    if stored := _high_bit_depth_values(data):
        if stored.alpha is not None and data.startswith(tiff.SIGNATURES):
            _require_transparency(stored.alpha)
        return picture_of_array(turn().applied(_scaled(stored, decoding.pixel_range)), decoding)
    return Picture(as_pixels(_with_pillow(data, decoding)))


def picture_of_array(values: NDArray[Any], decoding: Decoding) -> Picture:
    """Converts an array of height x width x bands to the channels that `decoding` asks for."""
    if decoding.bands:
        return Picture(decoding.bands.pixels(Stored(values), decoding.pixel_range))
    if not is_picture(values):
        raise OtherBands(f"its bands are {bands.Format.of(values)}, which is no grey or RGB picture")
    if values.shape[2] == (1 if decoding.grey else 3):
        return Picture(values)
    return Picture(as_pixels(as_image(values).convert("L")) if decoding.grey else values.repeat(3, 2))


def _require_plain_picture(data: bytes) -> None:
    """Raises `OtherBands` for a TIFF file whose header shows extra bands or pages."""
    with as_unreadable(data):
        if dropped_content := tiff.dropped_content(data):
            raise OtherBands(dropped_content)


def _require_transparency(alpha: NDArray[Any]) -> None:
    if tiff.is_measurement(alpha):
        raise OtherBands("its last band is marked as transparency, but looks like a measurement such as infrared")


def is_more_than_a_picture(data: bytes) -> bool:
    """Returns whether decoding the file to RGB would lose a band, or an array's precision."""
    with contextlib.suppress(Unreadable):
        if _PNG_WITH_ALPHA.match(data):
            return tiff.is_measurement(bands.stored(data).values[..., -1])
        if data.startswith((arrays.SIGNATURE, *tiff.SIGNATURES)):
            try:
                _picture(data, Decoding())
            except OtherBands:
                return True
    return False


def raw_file(image: Image.Image, tag: int) -> bytes:
    """Returns an RGB image as a PPM file, which `open_picture` reads as having that EXIF orientation."""
    comment = "" if tag == AS_STORED else f"# orientation {tag}\n"
    return f"P6\n{comment}{image.width} {image.height}\n255\n".encode() + image.tobytes()


def shape_of(data: bytes, *, rotate: bool) -> tuple[int, int]:
    """Returns an image's height and width from the file's header, without decoding it."""
    width, height = TURNS[orientation_of(data) if rotate else AS_STORED].size(*_stored_size(data))
    return height, width


def _stored_size(data: bytes) -> tuple[int, int]:
    if data.startswith(arrays.SIGNATURE):
        height, width, _ = arrays.read(data).shape
        return width, height
    with as_unreadable(data):
        if data.startswith(tiff.SIGNATURES):
            arrays.require_modest_shape(*(size := tiff.size(data)), 1)
            return size
        if header := high_bit_depth.header(data):
            return header.size
    with opened(data) as image:
        return image.size


def usual_extension(data: bytes) -> str:
    """Returns the file extension, without the dot, for the image format that the bytes are in."""
    if data.startswith(arrays.SIGNATURE):
        return "npy"
    if data.startswith(tiff.SIGNATURES):  # which Pillow often cannot open
        return "tiff"
    with opened(data) as image:
        kind = str(image.format)
    return {"JPEG": "jpg", "MPO": "jpg", "JPEG2000": "jp2"}.get(kind, kind.lower())


def deep_values(data: bytes) -> high_bit_depth.Values | None:
    """Returns the stored values of an image of more than 8 bits, or None for an 8-bit image."""
    _require_plain_picture(data)
    if stored := _high_bit_depth_values(data):
        return stored
    with opened(data) as image:
        return _high_bit_depth_grey(image)


def _high_bit_depth_values(data: bytes) -> high_bit_depth.Values | None:
    """Decodes the high-bit-depth files that Pillow would cut to 8 bits or fail on. Returns None for other files."""
    with as_unreadable(data):
        if header := high_bit_depth.header(data):
            require_within_limit(header.size)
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
    if data.startswith(arrays.SIGNATURE):
        return AS_STORED
    with as_unreadable(data):
        header = high_bit_depth.header(data)
        if (header and header.orientation is not None) or tiff.dropped_content(data):  # Pillow may not open these
            return orientation.known(tiff.first_page(data).get(tiff.Tag.Orientation))
    with opened(data) as image:
        return orientation.of_image(image)


def _with_pillow(data: bytes, decoding: Decoding) -> Image.Image:
    with opened(data) as image:
        return _loaded(image, decoding)


def picture_of(image: Image.Image, decoding: Decoding) -> Picture:
    """Converts a Pillow image from the user's code to a `Picture`, by the same rules as an image file."""
    if not decoding.bands:
        return Picture(as_pixels(_loaded(image, decoding)))
    tag = orientation.of_image(image) if decoding.rotate and image.format != "TIFF" else AS_STORED
    return Picture(TURNS[tag].applied(decoding.bands.pixels(bands.of_image(image), decoding.pixel_range)))


def _loaded(image: Image.Image, decoding: Decoding) -> Image.Image:
    # Pillow turns a TIFF file upright as it loads it, and then deletes the tag. It turns no other format.
    is_tiff = image.format == "TIFF"
    tag = orientation.of_image(image) if decoding.rotate != is_tiff else AS_STORED
    image.load()
    if is_tiff and image.mode in ("RGBA", "LA"):
        _require_transparency(np.asarray(image.getchannel("A")))
    if not (decoding.grey and image.mode == "L" and not image.has_transparency_data):
        image = _in_rgb(image, decoding.pixel_range)
        image = image.convert("L") if decoding.grey else image
    if tag == AS_STORED:
        return image
    turn = orientation.inverse(tag) if is_tiff else TURNS[tag]
    return as_image(turn.applied(as_pixels(image)))


def _in_rgb(image: Image.Image, pixel_range: Range | None) -> Image.Image:
    stored = _high_bit_depth_grey(image)  # convert() would clip these values at 255
    return Image.fromarray(_scaled(stored, pixel_range)) if stored else _as_rgb(image)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:  # the colour of a transparent pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
