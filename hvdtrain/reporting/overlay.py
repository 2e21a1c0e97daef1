"""Draws a heat map over the image that it belongs to."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_LEAST_SIDE = 160  # smaller images are enlarged by a whole factor
_BRIGHTNESS, _OPACITY = 0.8, 0.75


def overlay(image: Image.Image, heat: NDArray[np.float32]) -> Image.Image:
    """Shows the image in grey, so that all colour is heat: from none at 0, through red, to yellow at 1."""
    grey = _BRIGHTNESS * np.asarray(image.convert("L"), np.float32)[..., None]
    colour = 255 * np.dstack([np.ones_like(heat), heat**2, np.zeros_like(heat)])
    opacity = _OPACITY * heat[..., None]
    drawn = Image.fromarray((grey * (1 - opacity) + colour * opacity).round().astype(np.uint8))
    factor = -(-_LEAST_SIDE // max(drawn.size))
    return drawn.resize((drawn.width * factor, drawn.height * factor), Image.Resampling.NEAREST)
