"""A crop that is cut out of a JPEG file before decoding has the pixels of the whole file's."""

import io
import random
import tarfile
from pathlib import Path

import numpy as np
import pytest
import simplejpeg
from PIL import Image

from hvdtrain.cli import main
from hvdtrain.data.decoding import restart_markers
from hvdtrain.data.decoding.jpeg import Jpeg
from hvdtrain.data.decoding.orientation import Box
from tests.support import pictures


def noise(chance, mode, **options):
    size = chance.randint(1, 130), chance.randint(1, 130)
    image = Image.frombytes(mode, size, chance.randbytes(size[0] * size[1] * len(mode)))
    return pictures.encoded(image, **options)


def some_box(chance, jpeg):
    left, top = chance.randrange(jpeg.width), chance.randrange(jpeg.height)
    return Box(left, top, chance.randint(1, jpeg.width - left), chance.randint(1, jpeg.height - top))


def window(jpeg, box):
    return restart_markers.window(jpeg.data, jpeg.frame, (jpeg.width, jpeg.height), box)


@pytest.mark.parametrize("shrink", [1, 2, 4, 8])
@pytest.mark.parametrize(("mode", "subsampling"), [("RGB", 0), ("RGB", 1), ("RGB", 2), ("L", 0)])
def test_a_crop_has_the_whole_files_pixels(mode, subsampling, shrink):
    chance = random.Random(shrink)
    for _ in range(150):
        jpeg = Jpeg.parse(noise(chance, mode, subsampling=subsampling, restart_marker_blocks=chance.randint(1, 3)))
        box = some_box(chance, jpeg)
        shrink_here = shrink if min(box.width, box.height) >= 8 * shrink else 1  # only large crops are shrunk
        least = {"min_width": -(-jpeg.width // shrink_here), "min_height": -(-jpeg.height // shrink_here)}
        whole = simplejpeg.decode_jpeg(jpeg.data, **least if shrink_here > 1 else {})
        left, top, right, bottom = (
            round(edge / shrink_here) for edge in (box.left, box.top, box.left + box.width, box.top + box.height)
        )
        np.testing.assert_array_equal(jpeg.crop(box, shrink_here), whole[top:bottom, left:right])


def test_a_file_that_has_lost_or_changed_a_marker_is_not_cut():
    whole = pictures.encoded(pictures.photo(64, 64), restart_marker_blocks=1)
    assert window(Jpeg.parse(whole), Box(0, 0, 9, 9))
    for damage in (b"", b"\xff\xd5"):
        assert not window(Jpeg.parse(whole.replace(b"\xff\xd3", damage, 1)), Box(0, 0, 9, 9))


def test_a_packs_images_are_ordinary_jpeg_files_that_can_be_cut():
    pictures.class_folders(Path("data"), size=(300, 280))
    assert main(["pack", "data", "pack", "--hold-out", "0"]) == 0
    with tarfile.open(next(Path("pack").rglob("*.tar"))) as shard:
        file = shard.extractfile(next(name for name in shard.getnames() if name.endswith(".jpg"))).read()
    assert Image.open(io.BytesIO(file)).convert("RGB").height == 256
    assert window(Jpeg.parse(file), Box(20, 20, 20, 20)).box == Box(16, 16, 32, 32)
