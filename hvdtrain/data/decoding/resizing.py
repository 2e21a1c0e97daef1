"""Resizes a training crop as Pillow would, to within rounding, and several times as fast."""

import numpy as np
import torch
import torch.nn.functional as F

from hvdtrain.data.decoding.decode import Pixels, is_picture
from hvdtrain.data.decoding.opencv import opencv


def resize_into(pixels: Pixels, out: Pixels, mode: str, *, across: bool = False, down: bool = False) -> None:
    """Resizes a crop into the array `out`, and flips it horizontally (`across`) or vertically (`down`).

    OpenCV does bilinear enlarging. torch does the rest, because shrinking needs antialiasing, which OpenCV lacks, and
    OpenCV's bicubic kernel differs from Pillow's.
    """
    cv2 = opencv()
    height, width, channels = pixels.shape
    is_rgb = channels == 3 and pixels.dtype == np.uint8
    rows, columns, _ = out.shape
    if is_picture(pixels) and mode == "bilinear" and height <= rows and width <= columns:
        (x_step, x), (y_step, y) = _sampling(width, columns, across), _sampling(height, rows, down)
        # Since OpenCV 5, warpAffine is as exact as its resize, and twice as fast.
        to_source, flags = np.array([[x_step, 0, x], [0, y_step, y]]), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        cv2.warpAffine(pixels, to_source, (columns, rows), out, flags, cv2.BORDER_REPLICATE)
        return
    # torch insists on writable memory, and its fast kernel on contiguous rows.
    image = torch.from_numpy(np.array(pixels)).unsqueeze(0).permute(0, 3, 1, 2)
    resized = F.interpolate(image, (rows, columns), mode=mode, antialias=True).numpy()[0].transpose(1, 2, 0)
    if is_rgb and (across or down):
        cv2.flip(resized, -1 if across and down else int(across), out)
    else:
        out[:] = resized[:: -1 if down else 1, :: -1 if across else 1]


def _sampling(source: int, result: int, is_flipped: bool) -> tuple[float, float]:
    """Returns the spacing of the output's pixels along one axis and the position of the first, in source pixels."""
    step = source / result
    return (-step, source - 0.5 - step / 2) if is_flipped else (step, step / 2 - 0.5)
