"""Data sets of noise in which the class shows only in one band, or only at one edge."""

import imagecodecs
import numpy as np
from PIL import Image

from hvdtrain.data.decoding.arrays import as_file
from tests.support.pictures import encoded, write

CLASSES = ("dark", "light")


def tiff(values, **options):
    options = {"planarconfig": "contig", "photometric": "minisblack", "extrasample": 0} | options
    return imagecodecs.tiff_encode(np.ascontiguousarray(values), **options)


def pages(planes, **options):
    first, *others = (Image.fromarray(np.ascontiguousarray(plane)) for plane in planes)
    return encoded(first, "TIFF", save_all=True, append_images=others, **options)


def in_last_band(target, bands, chance, side=16):
    """The other bands reach 20,000, and the class moves the last by 12, which 8 bits on one scale would not show."""
    values = chance.integers(0, 20_000, (side, side, bands))
    values[..., -1] = chance.integers(100, 110, (side, side)) + 12 * target
    return values.astype(np.uint16)


def at_the_edge(target, chance, height=72):
    values = chance.integers(100, 156, (height, 4 * height, 3), np.uint8)
    values[:, : height // 3] = 255 * target
    return encoded(Image.fromarray(values), "PNG")


def data_set(root, make, extension, train=24, val=8):
    chance = np.random.default_rng(0)
    names = [
        (split, n, target)
        for split, count in (("train", train), ("val", val))
        for n in range(count)
        for target in (0, 1)
    ]
    write(root, {f"{split}/{CLASSES[target]}/{n}{extension}": make(target, chance) for split, n, target in names})
    return str(root)


def banded(root, bands=5, extension=".tif"):
    encode = {".tif": tiff, ".npy": as_file}[extension]
    return data_set(root, lambda target, chance: encode(in_last_band(target, bands, chance)), extension)


def wide(root):
    return data_set(root, at_the_edge, ".png")
