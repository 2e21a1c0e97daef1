"""A fault that a decoder remarks on does not fill the screen with a line for each time that a file is read."""

import io
import logging
import struct
import zlib

import imagecodecs
import numpy as np
import tifffile

from hvdtrain.cli import main
from tests.support import pictures

VALUES = np.random.default_rng(0).integers(0, 60000, (24, 24, 5), np.uint16)


def png_with_a_bad_colour_profile():
    whole, chunk = imagecodecs.png_encode(VALUES[..., :3].copy()), b"iCCPx\0\0" + zlib.compress(b"a" * 200)
    return whole[:33] + struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) + whole[33:]


def tiff_with_a_bad_tag():
    tifffile.imwrite(file := io.BytesIO(), VALUES, planarconfig="contig", extratags=[(65000, "s", 0, "x", True)])
    return file.getvalue().replace(struct.pack("<HH", 65000, 2), struct.pack("<HH", 65000, 99))


def check(name, contents):
    pictures.write(name, {f"{'ab'[n % 2]}/{n}.{name}": content for n, content in enumerate(contents)})
    return main(["check-data", name, "--loader-workers", "0", "--hold-out", "0", "--no-near-duplicates"])


def test_decoders_log_nothing_for_our_images_and_go_on_logging_for_the_user(caplog):
    caplog.set_level(logging.WARNING)
    assert check("png", [png_with_a_bad_colour_profile()] * 6) == check("tif", [tiff_with_a_bad_tag()] * 6) == 0
    assert not caplog.records
    imagecodecs.png_decode(png_with_a_bad_colour_profile())
    tifffile.imread(io.BytesIO(tiff_with_a_bad_tag()))
    assert {record.name for record in caplog.records} == {"imagecodecs", "tifffile"}


def test_a_damaged_tiff_is_named_by_us_and_not_remarked_on_by_libtiff(capfd):
    good = pictures.encoded(pictures.photo(64, 64), "TIFF", compression="tiff_lzw")
    assert check("tif", [good] * 5 + [good[:200] + b"\xff" * 200 + good[400:]]) == 1
    out, err = capfd.readouterr()
    assert "5.tif: it is damaged" in out
    assert all(line.startswith("hvdtrain: ") for line in err.splitlines())
