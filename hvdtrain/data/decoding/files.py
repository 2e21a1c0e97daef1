"""Opens image files with Pillow, within our limits, and says why a file cannot be used."""

import contextlib
import functools
import io
import re
import warnings
from collections.abc import Iterator

from PIL import Image

from hvdtrain.data.decoding.quiet import quietly
from hvdtrain.errors import InputError, extra

MOST_PIXELS = 120_000_000
# Pillow's other formats are left out, because some of their readers start external programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF", "HEIF")
_HEIF = re.compile(rb"(?s).{4}ftyp(hei[cxms]|hev[cxms]|m[is]f1(?!.{0,40}avi[fs]))")


class Unreadable(Exception):
    """An image file cannot be decoded or used. The message gives the reason, without the file's name."""


class OtherBands(Unreadable):
    """The image is intact, but does not have the bands that the run reads."""


def require_within_limit(size: tuple[int, int]) -> None:
    if size[0] * size[1] > MOST_PIXELS:
        raise Unreadable(f"it has {size[0]} x {size[1]} pixels, and the limit is {MOST_PIXELS:,}")


def is_heif(data: bytes) -> bool:
    return bool(_HEIF.match(data))


@functools.cache
def register_heif() -> None:
    extra("pillow_heif", "heic", "Reading HEIC images").register_heif_opener()


@contextlib.contextmanager
def opened(data: bytes) -> Iterator[Image.Image]:
    Image.init()
    if is_heif(data):
        register_heif()
    with as_unreadable(data):
        image = Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])
        require_within_limit(image.size)
        yield image


@contextlib.contextmanager
def as_unreadable(data: bytes) -> Iterator[None]:
    """Turns whatever a decoder raises for a bad file into `Unreadable`, and hides its warnings."""
    try:
        with warnings.catch_warnings(action="ignore"), quietly:
            yield
    except (Unreadable, MemoryError, ImportError, InputError):  # a missing library is not the image's fault
        raise
    except Image.UnidentifiedImageError:
        raise Unreadable("it is not an image of a known format" if data else "it is empty") from None
    except Image.DecompressionBombError:
        raise Unreadable(f"it has more pixels than the limit of {MOST_PIXELS:,}") from None
    except Exception as error:  # Pillow's readers raise many kinds
        raise Unreadable(f"it is damaged: {error}") from None
