"""No band or page of a TIFF file is dropped, or taken for transparency, in silence."""

from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from hvdtrain.cli import main
from hvdtrain.data.decoding.decode import MoreThanRgb, open_picture
from tests.support.pictures import encoded, photo, write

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
    with pytest.raises(MoreThanRgb, match=reason):
        open_picture(content, rotate=True)


def test_a_preview_and_real_transparency_are_no_further_pixels():
    with_preview = encoded(PHOTO, "TIFF", save_all=True, append_images=[PHOTO.resize((6, 4))])
    for content in (with_preview, encoded(Image.fromarray(CUT_OUT), "TIFF")):
        assert np.array_equal(np.asarray(open_picture(content, rotate=True).image())[:, 12:], CUT_OUT[:, 12:, :3])
    assert open_picture(encoded(PHOTO.convert("CMYK"), "TIFF"), rotate=True).size == PHOTO.size


@pytest.mark.parametrize("kind", ["a fourth band", "thirteen deep bands", "infrared as alpha", "pages"])
def test_a_data_set_of_them_is_refused_before_the_run_begins(kind, capsys):
    write("d", {f"{name}/{number}.tif": SURPLUS[kind][0] for name in "ab" for number in range(3)})
    assert main(["--data", "d", "--arch", "small_cnn", "--output", "run"]) == 2
    said = capsys.readouterr().err
    assert SURPLUS[kind][1] in said and "damaged" not in said and not Path("run").exists()
