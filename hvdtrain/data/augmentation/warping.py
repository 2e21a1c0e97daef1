"""Runs timm's shears, translations and rotations in OpenCV. In Pillow they cost as much as decoding the image."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from hvdtrain.data.decoding.opencv import opencv

# Each takes a strength, a width and a height, and returns the affine map from output to source coordinates.
_MAPS: dict[str, Callable[[float, int, int], Any]] = {
    "ShearX": lambda factor, *_: [[1, factor, 0], [0, 1, 0]],
    "ShearY": lambda factor, *_: [[1, 0, 0], [factor, 1, 0]],
    "TranslateXRel": lambda share, width, _: [[1, 0, share * width], [0, 1, 0]],
    "TranslateYRel": lambda share, _, height: [[1, 0, 0], [0, 1, share * height]],
    "Rotate": lambda degrees, width, height: opencv().getRotationMatrix2D((width / 2, height / 2), -degrees, 1),
}


def speed_up(operations: list[Any]) -> None:
    """Replaces the Pillow function of each geometric timm operation with OpenCV's.

    timm still makes all random choices.
    """
    for operation in operations:
        if operation.name in _MAPS:
            operation.aug_fn = partial(_warped, operation.name)


def _warped(
    name: str, image: Image.Image, strength: float, *, fillcolor: tuple[int, ...], resample: Any
) -> Image.Image:
    cv2 = opencv()
    mode = random.choice(resample) if isinstance(resample, tuple | list) else resample
    to_source = np.array(_MAPS[name](strength, *image.size), np.float64)
    to_source[:, 2] += (to_source[:, :2].sum(1) - 1) / 2  # pixel centres are whole in OpenCV, and halves in Pillow

    def warp(pixels: Any, interpolation: int, **border: Any) -> Any:
        return cv2.warpAffine(pixels, to_source, image.size, flags=interpolation | cv2.WARP_INVERSE_MAP, **border)

    interpolation = cv2.INTER_CUBIC if mode == Image.Resampling.BICUBIC else cv2.INTER_LINEAR
    warped = Image.fromarray(warp(np.asarray(image), interpolation, borderMode=cv2.BORDER_REPLICATE))
    is_outside = warp(np.zeros(image.size[::-1], np.uint8), cv2.INTER_NEAREST, borderValue=255)
    warped.paste(fillcolor, mask=Image.fromarray(is_outside))  # with a hard edge, as Pillow leaves it
    return warped
