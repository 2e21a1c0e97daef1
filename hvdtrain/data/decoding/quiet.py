"""Keeps the decoders' own remarks off the screen. They name no file, and come again each time that a file is read."""

import contextlib
import ctypes
import functools
import logging
import threading

from PIL import Image


class _Decoding(threading.local):
    """A block in which tifffile's and imagecodecs' log records are dropped, for this thread alone."""

    depth = 0

    def __enter__(self) -> None:
        _prepare_libraries()
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


quietly = _Decoding()


@functools.cache
def _prepare_libraries() -> None:
    for name in ("tifffile", "imagecodecs"):
        logging.getLogger(name).addFilter(lambda _: not quietly.depth)
    # Pillow's libtiff writes its errors straight to stderr. Pillow raises an exception for them as well.
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(Image.core.__file__).TIFFSetErrorHandler(None)
