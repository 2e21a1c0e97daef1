"""Images whose numbers can be read from their pixels, so that a wrong target shows and a small model can learn."""

from pathlib import Path

import numpy as np
from PIL import Image

from tests.support import pictures

EPOCH = 1_700_000_000  # float32 holds such a timestamp only to the nearest 128


def numbers(count):
    """Returns each image's red and green, and the age and the timestamp that those stand for."""
    colours = np.random.default_rng(0).integers(0, 256, (count, 2))
    return colours, colours / [4, 8] + [-20, EPOCH]


def picture(red, green):
    return pictures.encoded(Image.new("RGB", (12, 12), (red, green, 90)), "PNG")


def write(root, count=120, val=None):
    """Writes the images and their labels.csv, in which the last `val` are for validation. Returns the numbers."""
    colours, values = numbers(count)
    pictures.write(root, {f"images/{n:03}.png": picture(*colour) for n, colour in enumerate(colours.tolist())})
    lines = ["file,age,taken,camera" + (",split" if val else "")]
    for n, (age, taken) in enumerate(values.tolist()):
        split = "" if not val else ",train" if n < count - val else ",val"
        lines.append(f"{n:03}.png,{age},{taken},x{split}")
    Path(root, "labels.csv").write_text("\n".join(lines))
    return values
