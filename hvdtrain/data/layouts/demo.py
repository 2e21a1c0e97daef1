"""The demo's data: JPEG files of shapes, drawn once on each machine."""

import random
from pathlib import Path

from PIL import Image, ImageDraw

from hvdtrain.system.resources import cache_folder, made_once

DEFAULTS = {"arch": "small_cnn", "image_size": 32, "min_crop_area": 0.6, "epochs": 4, "schedule": "cosine"}
_SHAPES = ("bars", "cross", "disc", "ring", "square", "triangle")
_PER_CLASS = {"train": 640, "val": 100}
_SIDE = 48


def folder() -> Path:
    return made_once(cache_folder("demo") / "shapes-1", _draw_all)


def _draw_all(root: Path) -> None:
    chance = random.Random(0)
    for split, count in _PER_CLASS.items():
        for shape in _SHAPES:
            (root / split / shape).mkdir(parents=True)
            for number in range(count):
                _draw(shape, chance).save(root / split / shape / f"{number:04}.jpg", quality=90)


def _draw(shape: str, chance: random.Random) -> Image.Image:
    def between(low: int, high: int) -> int:
        return low + int(chance.random() * (high - low + 1))  # Python keeps only random() stable

    ground, ink = (tuple(between(low, low + 110) for _ in "rgb") for low in (0, 145))
    image = Image.new("RGB", (_SIDE, _SIDE), ground)
    pen = ImageDraw.Draw(image)
    x, y, radius = _SIDE // 2 + between(-5, 5), _SIDE // 2 + between(-5, 5), between(9, 15)
    left, top, right, bottom = box = (x - radius, y - radius, x + radius, y + radius)
    if shape == "bars":
        for row in (top, y, bottom):
            pen.line((left, row, right, row), ink, 4)
    elif shape == "cross":
        pen.line((left, y, right, y), ink, 5)
        pen.line((x, top, x, bottom), ink, 5)
    elif shape == "disc":
        pen.ellipse(box, ink)
    elif shape == "ring":
        pen.ellipse(box, outline=ink, width=4)
    elif shape == "square":
        pen.rectangle(box, ink)
    else:
        pen.polygon([(x, top), (right, bottom), (left, bottom)], ink)
    return image
