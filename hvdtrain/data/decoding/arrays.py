"""Reads images that are NumPy arrays, and finds which axis holds their bands."""

import io
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hvdtrain.data.decoding.files import Unreadable, as_unreadable, require_within_limit
from hvdtrain.system import limits

SIGNATURE = np.lib.format.MAGIC_PREFIX


def has_bands_first(shape: tuple[int, ...]) -> bool:
    """Tells bands x height x width from height x width x bands.

    The bands are the shorter of the two outer axes. But where the middle axis equals only one of them, the image is a
    square, and the bands are the other: (9, 9, 200) has 200.
    """
    if len(shape) != 3:
        return False
    first, middle, last = shape
    if (first == middle) != (middle == last):
        return middle == last
    return first < last


def with_bands_last(array: NDArray[Any]) -> NDArray[Any]:
    """Returns an array of numbers with two or three axes as height x width x bands."""
    if array.ndim not in (2, 3) or array.dtype.kind not in "biuf" or not array.size:
        raise Unreadable(f"it is {array.dtype} of shape {array.shape}, but should be numbers on 2 or 3 axes")
    array = np.moveaxis(array, 0, 2) if has_bands_first(array.shape) else np.atleast_3d(array)
    require_modest_shape(*array.shape)
    return array


def require_modest_shape(height: int, width: int, bands: int) -> None:
    require_within_limit((width, height))
    if bands > limits.BANDS:
        raise Unreadable(f"it has {bands:,} bands, and the limit is {limits.BANDS:,}")
    if height * width * bands > limits.IMAGE_VALUES:
        raise Unreadable(f"it has {height * width * bands:,} values, and the limit is {limits.IMAGE_VALUES:,}")


def read(data: bytes) -> NDArray[Any]:
    """Returns the image in a .npy file as height x width x bands, without copying it. Nothing is unpickled."""
    file = io.BytesIO(data)
    with as_unreadable(data):
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
        if dtype.hasobject:
            raise Unreadable("it holds Python objects, which are never unpickled")
        values = np.frombuffer(data, dtype, math.prod(shape), file.tell())
        return with_bands_last(values.reshape(shape, order="F" if is_fortran else "C"))


def as_file(array: NDArray[Any]) -> bytes:
    np.save(file := io.BytesIO(), array)
    return file.getvalue()
