import io
import struct
import zlib

import imagecodecs
import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from hvdtrain.data.decoding.decode import Decoding, open_picture, picture_of, raw_file
from hvdtrain.data.decoding.files import Unreadable
from hvdtrain.data.decoding.orientation import Box
from tests.support.pictures import encoded, heic, photo, tagged

PHOTO = photo(96, 64)
GREY = PHOTO.convert("L")
DEEP = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
DEEP_COLOUR = np.asarray(PHOTO).astype(np.uint16) * 257
BEST = {"quality": 98, "subsampling": 0}


def both_paths(content, rotate=False):
    """The whole image as validation and packing see it, and as training does."""
    picture = open_picture(content, rotate=rotate)
    return np.asarray(picture.image()), picture.crop(Box(0, 0, *picture.size), max(picture.size))


def half_transparent(mode):
    image = PHOTO.convert(mode)
    image.putalpha(Image.fromarray(np.repeat([[0] * 48 + [255] * 48], 64, 0).astype(np.uint8)))
    expected = image.convert("RGB")
    expected.paste("white", (0, 0, 48, 64))
    return encoded(image, "PNG"), expected


def palette_with_a_hole():
    image = Image.new("P", (96, 64), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    image.paste(0, (0, 0, 48, 64))
    expected = image.convert("RGB")
    expected.paste("white", (0, 0, 48, 64))
    return encoded(image, "PNG", transparency=0), expected


KINDS = {
    "CMYK": (encoded(PHOTO.convert("CMYK"), **BEST), PHOTO),
    "RGB-coded JPEG": (encoded(PHOTO, keep_rgb=True, **BEST), PHOTO),
    "grey": (encoded(GREY, **BEST), GREY),
    "progressive": (encoded(PHOTO, progressive=True, **BEST), PHOTO),
    "trailing bytes": (encoded(PHOTO, **BEST) + b"more", PHOTO),
    "palette": (encoded(PHOTO.quantize(), "PNG"), PHOTO.quantize()),
    "transparent palette": palette_with_a_hole(),
    "alpha": half_transparent("RGBA"),
    "grey alpha": half_transparent("LA"),
    "1-bit": (encoded(GREY.convert("1"), "PNG"), GREY.convert("1")),
    "16-bit PNG": (encoded(DEEP, "PNG"), GREY),
    "16-bit TIFF": (encoded(DEEP, "TIFF"), GREY),
    "float TIFF": (encoded(Image.fromarray(np.asarray(GREY, np.float32) / 255), "TIFF"), GREY),
    "16-bit colour PNG": (imagecodecs.png_encode(DEEP_COLOUR), PHOTO),
    "16-bit colour TIFF": (imagecodecs.tiff_encode(DEEP_COLOUR, photometric="rgb", compression="lzw"), PHOTO),
    "planes of doubles": (
        imagecodecs.tiff_encode(DEEP_COLOUR.transpose(2, 0, 1) / 65535, photometric="rgb", planarconfig="separate"),
        PHOTO,
    ),
    "16-bit alpha": (
        imagecodecs.png_encode(np.asarray(Image.open(io.BytesIO(half_transparent("RGBA")[0])), np.uint16) * 257),
        half_transparent("RGBA")[1],
    ),
    "MPO": (encoded(PHOTO, "MPO", save_all=True, append_images=[GREY.convert("RGB")], **BEST), PHOTO),
    "HEIC": (heic(PHOTO), PHOTO),
    "GIF": (encoded(PHOTO.quantize(), "GIF"), PHOTO.quantize()),
    "WebP": (encoded(PHOTO, "WEBP", lossless=True), PHOTO),
    **{kind: (encoded(PHOTO, kind), PHOTO) for kind in ("PNG", "BMP", "TIFF", "PPM")},
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_image_becomes_the_right_rgb(kind):
    content, expected = KINDS[kind]
    for pixels in both_paths(content):
        assert (pixels.shape, pixels.dtype) == ((64, 96, 3), np.uint8)
        assert abs(pixels.astype(int) - np.asarray(expected.convert("RGB"))).mean() < 1.5


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_exif_rotation_is_applied_or_ignored_alike_on_every_path(kind, orientation):
    marked = PHOTO.copy()
    marked.getexif()[0x0112] = orientation
    content = encoded(PHOTO, kind, exif=marked.getexif(), **{"JPEG": BEST, "WEBP": {"lossless": True}}.get(kind, {}))
    for rotate, expected in ((False, PHOTO), (True, ImageOps.exif_transpose(marked))):
        for pixels in both_paths(content, rotate):
            assert abs(pixels.astype(int) - np.asarray(expected)).mean() < 1.5
        opened_by_the_user = picture_of(Image.open(io.BytesIO(content)), Decoding(rotate)).image()
        assert abs(np.asarray(opened_by_the_user).astype(int) - np.asarray(expected)).mean() < 1.5


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_other_format_that_has_a_tag_is_turned_upright(orientation):
    stored = Image.open(io.BytesIO(tagged(PHOTO, orientation, "PNG")))
    tags, stored = stored.getexif(), Image.fromarray(np.asarray(stored))
    deep = Image.fromarray(np.asarray(stored.convert("L")).astype(np.uint16) * 257)
    xmp = f'<x:xmpmeta><rdf:Description tiff:Orientation="{orientation}"/></x:xmpmeta>'.encode()
    pillow_heif.from_pillow(stored).save(heif := io.BytesIO(), quality=-1, chroma=444, exif=tags.tobytes())
    files = {
        "progressive": (encoded(stored, exif=tags, progressive=True, **BEST), PHOTO),
        "CMYK": (encoded(stored.convert("CMYK"), exif=tags, **BEST), PHOTO),
        "XMP": (encoded(stored, xmp=xmp, **BEST), PHOTO),
        "MPO": (encoded(stored, "MPO", exif=tags, save_all=True, append_images=[stored], **BEST), PHOTO),
        "AVIF": (encoded(stored, "AVIF", exif=tags.tobytes(), quality=100, subsampling="4:4:4"), PHOTO),
        "HEIC": (heif.getvalue(), PHOTO),
        "16-bit PNG": (encoded(deep, "PNG", exif=tags), GREY),
        "16-bit TIFF": (encoded(deep, "TIFF", exif=tags), GREY),
        "compressed TIFF": (encoded(stored, "TIFF", exif=tags, compression="tiff_lzw"), PHOTO),
        "raw pack": (raw_file(stored, orientation), PHOTO),
    }
    for name, (content, expected) in files.items():
        for pixels in both_paths(content, rotate=True):
            assert pixels.shape == (64, 96, 3), name
            assert abs(pixels.astype(int) - np.asarray(expected.convert("RGB"))).mean() < 1.5, name


@given(st.data(), st.integers(1, 8))
def test_a_crop_of_a_turned_jpeg_is_that_crop_of_the_upright_photo(data, orientation):
    content = tagged(PHOTO, orientation)
    left, top = data.draw(st.integers(0, 95)), data.draw(st.integers(0, 63))
    width, height = data.draw(st.integers(1, 96 - left)), data.draw(st.integers(1, 64 - top))
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
    crop = open_picture(content, rotate=True).crop(Box(left, top, width, height), needed=100)
    assert np.array_equal(crop, upright[top : top + height, left : left + width])


@given(st.data(), st.sampled_from([0, 1, 2]), st.booleans(), st.sampled_from([0, 1]))
def test_a_partly_decoded_jpeg_has_the_pixels_of_a_whole_one(data, subsampling, progressive, restart_rows):
    width, height = data.draw(st.integers(9, 70)), data.draw(st.integers(1, 70))
    options = {"subsampling": subsampling, "progressive": progressive, "restart_marker_rows": restart_rows}
    content = encoded(photo(width, height), **options)
    left, right = sorted(data.draw(st.sets(st.integers(0, width), min_size=2, max_size=2)))
    top, bottom = sorted(data.draw(st.sets(st.integers(0, height), min_size=2, max_size=2)))
    crop = open_picture(content, rotate=False).crop(Box(left, top, right - left, bottom - top), needed=100)
    assert np.array_equal(crop, np.asarray(Image.open(io.BytesIO(content)))[top:bottom, left:right])


@pytest.mark.parametrize("shrink", [2, 4, 8])
def test_a_large_jpeg_is_shrunk_while_it_is_decoded(shrink):
    image = photo(1001, 903)
    crop = open_picture(encoded(image, quality=95), rotate=False).crop(Box(80, 160, 640, 560), 560 // shrink)
    assert abs(crop.astype(int) - np.asarray(image.crop((80, 160, 720, 720)).reduce(shrink))).mean() < 2.5


def claiming(side, kind):
    """A small file whose header claims to be huge."""
    content = bytearray(encoded(PHOTO, kind))
    if kind == "JPEG":
        struct.pack_into(">HH", content, content.index(b"\xff\xc0") + 5, side, side)
    else:
        struct.pack_into(">II", content, 16, side, side)
        struct.pack_into(">I", content, 29, zlib.crc32(content[12:29]))
    return bytes(content)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "it is empty"),
        (b"<html>404</html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (encoded(PHOTO)[:-300], "damaged"),
        (encoded(PHOTO, "PNG")[:-300], "damaged"),
        (encoded(PHOTO, "PPM")[:-300], "damaged"),
        (claiming(11_000, "JPEG"), "limit"),
        (claiming(11_000, "PNG"), "limit"),
        (claiming(60_000, "PNG"), "limit"),
    ],
    ids=range(9),
)
def test_an_unreadable_image_is_refused_even_if_the_crop_lies_in_its_good_part(content, reason):
    with pytest.raises(Unreadable, match=reason):
        open_picture(content, rotate=False).crop(Box(0, 0, 4, 4), 4)


@given(st.sampled_from(sorted(KINDS)), st.lists(st.tuples(st.integers(0, 700), st.integers(0, 255)), max_size=3))
def test_damage_raises_nothing_but_unreadable(kind, changes):
    content = bytearray(KINDS[kind][0])
    for place, value in changes:
        content[place % len(content)] = value
    try:
        picture = open_picture(bytes(content), rotate=True)
        crop = picture.crop(Box(0, 0, 1, 1), 1)
    except Unreadable:
        assert changes
    else:
        assert crop.shape == (1, 1, 3)
