"""No band or page of a TIFF file is dropped, or taken for transparency, in silence."""

import io
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from hvdtrain.cli import main
from hvdtrain.data.decoding import arrays, bands
from hvdtrain.data.decoding.bands import Bands, Format
from hvdtrain.data.decoding.decode import open_picture, shape_of
from hvdtrain.data.decoding.files import OtherBands, Unreadable
from tests.support import planted
from tests.support.pictures import encoded, photo, tagged, write

PHOTO = photo(24, 16)
NOISE = np.random.default_rng(0).integers(1, 255, (16, 24, 13), np.uint8)
CUT_OUT = np.dstack([PHOTO, np.repeat([[0] * 11 + [128] + [255] * 12], 16, 0).astype(np.uint8)])


def tiff(values, **options):
    return imagecodecs.tiff_encode(np.ascontiguousarray(values), planarconfig="contig", **options)


SURPLUS = {
    "a fourth band": (encoded(Image.frombytes("RGBX", (24, 16), NOISE[..., :4].tobytes()), "TIFF"), "4 bands"),
    "thirteen deep bands": (tiff(NOISE.astype(np.uint16), photometric="minisblack", extrasample=0), "13 bands"),
    "three grey bands": (tiff(NOISE[..., :3], photometric="minisblack", extrasample=0), "3 bands"),
    "infrared as alpha": (encoded(Image.fromarray(NOISE[..., :4]), "TIFF"), "looks like a measurement"),
    "deep infrared as alpha": (
        tiff(NOISE[..., :4].astype(np.uint16) * 9, photometric="rgb", extrasample=2),
        "looks like",
    ),
    "pages": (encoded(PHOTO, "TIFF", save_all=True, append_images=[PHOTO.rotate(180)]), "several pages"),
    "pages of a BigTIFF": (imagecodecs.tiff_encode(NOISE[None, ..., :3].repeat(2, 0), bigtiff=True), "several pages"),
}


@pytest.mark.parametrize("kind", SURPLUS)
def test_further_pixels_are_named_and_not_called_damage(kind):
    content, reason = SURPLUS[kind]
    with pytest.raises(OtherBands, match=reason):
        open_picture(content, rotate=True)


def test_a_preview_and_real_transparency_are_no_further_pixels():
    with_preview = encoded(PHOTO, "TIFF", save_all=True, append_images=[PHOTO.resize((6, 4))])
    for content in (with_preview, encoded(Image.fromarray(CUT_OUT), "TIFF")):
        assert np.array_equal(np.asarray(open_picture(content, rotate=True).image())[:, 12:], CUT_OUT[:, 12:, :3])
    assert open_picture(encoded(PHOTO.convert("CMYK"), "TIFF"), rotate=True).size == PHOTO.size


@pytest.mark.parametrize("kind", ["a fourth band", "thirteen deep bands", "infrared as alpha", "pages"])
def test_a_data_set_of_them_is_refused_for_an_rgb_model_before_the_run_begins(kind, capsys):
    write("d", {f"{name}/{number}.tif": SURPLUS[kind][0] for name in "ab" for number in range(3)})
    assert main(["--data", "d", "--arch", "small_cnn", "--channels", "3", "--output", "run"]) == 2
    said = capsys.readouterr().err
    assert SURPLUS[kind][1] in said and "damaged" not in said and not Path("run").exists()


def by_tifffile(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


DEEP = NOISE.astype(np.uint16) * 200
FIRST = np.moveaxis(DEEP, 2, 0)
STORED = {
    "interleaved": planted.tiff(DEEP),
    "in planes": planted.tiff(FIRST, planarconfig="separate"),
    "tiled and compressed": planted.tiff(DEEP, tile=(16, 16), compression="deflate", predictor=True),
    "pages": planted.pages(FIRST),
    "pages and a preview": planted.pages([*FIRST, FIRST[0, ::4, ::4]]),
    "tifffile's pages": by_tifffile(FIRST),
    "tifffile's rows": by_tifffile(DEEP),
    "rows without a note": by_tifffile(DEEP, metadata=None),
    "OME": by_tifffile(FIRST, ome=True),
    "ImageJ's rows": by_tifffile(DEEP, imagej=True),
    "pages without tags": by_tifffile(FIRST, truncate=True),
    "a batch of one in BigTIFF": by_tifffile(DEEP[None], bigtiff=True),
    "an array": arrays.as_file(DEEP),
    "an array with its bands first": arrays.as_file(FIRST),
    "a big-endian Fortran array": arrays.as_file(np.asfortranarray(DEEP.astype(">u2"))),
}


@pytest.mark.parametrize("kind", STORED)
def test_bands_keep_their_order_and_their_values_however_they_are_stored(kind):
    assert shape_of(STORED[kind], rotate=True) == (16, 24)
    assert Format.of(bands.stored(STORED[kind]).values) == (13, "uint16")
    assert np.array_equal(open_picture(STORED[kind], rotate=True, bands=Bands(13)).pixels(), DEEP)
    picked = open_picture(STORED[kind], rotate=True, bands=Bands(3, (13, 2, 1))).pixels()
    assert picked.dtype == np.float32 and np.array_equal(picked, DEEP[..., [12, 1, 0]])


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_the_bands_of_a_picture_are_turned_upright_too(kind):
    upright = Image.fromarray(NOISE[..., :4])
    found = open_picture(tagged(upright, 6, kind), rotate=True, bands=Bands(4)).pixels()
    assert found.dtype == np.uint8 and np.array_equal(found, upright)


def test_a_palette_gives_its_colours_and_not_its_indices():
    image = PHOTO.quantize(16)
    for kind in ("PNG", "TIFF"):
        assert np.array_equal(bands.stored(encoded(image, kind)).values, image.convert("RGB"))


def test_missing_values_become_the_mean_and_a_pixel_range_clips():
    values = np.array([[np.nan, -9999, -3.4e38, np.inf, 50, 300]], np.float32)
    content = planted.pages([values, values], tiffinfo={42113: "-9999"})
    found = open_picture(content, rotate=False, pixel_range=(0, 200), bands=Bands(2, fill=(0.5, 0.75))).pixels()
    assert found[0].T.tolist() == [[0.5] * 4 + [0.25, 1], [0.75] * 4 + [0.25, 1]]


@pytest.mark.parametrize("other", [DEEP[..., :12], NOISE, DEEP / 10_000])
def test_an_image_of_another_format_is_not_read_as_the_runs(other):
    with pytest.raises(OtherBands, match="the run's are 13xuint16"):
        open_picture(arrays.as_file(other), rotate=False, bands=Bands(1, (1,), Format(13, "uint16")))


def test_an_array_is_never_unpickled_and_a_false_header_takes_no_memory():
    with pytest.raises(Unreadable, match="never unpickled"):
        bands.stored(arrays.as_file(np.array([[{}]], object)))
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6, 3)}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    with pytest.raises(Unreadable, match="damaged"):
        bands.stored(file.getvalue())


@pytest.mark.parametrize(
    ("shape", "is_first"),
    [((13, 64, 64), True), ((64, 64, 13), False), ((9, 9, 200), False), ((200, 9, 9), True), ((4, 30, 90), True)],
)
def test_the_axis_of_the_bands_is_found(shape, is_first):
    assert arrays.has_bands_first(shape) == is_first


def test_jpeg_compression_mixes_no_bands():
    flat = np.zeros((16, 16, 4), np.uint8) + np.uint8([200, 150, 100, 40])
    options = {"compression": "jpeg", "photometric": "minisblack"}
    content = by_tifffile(np.moveaxis(flat, 2, 0), planarconfig="separate", **options)
    assert abs(bands.stored(content).values.astype(int) - flat).max() <= 1


def test_a_bigtiff_picture_opens():
    assert np.array_equal(open_picture(by_tifffile(np.asarray(PHOTO), bigtiff=True), rotate=True).pixels(), PHOTO)
