"""Decodes only as much of a JPEG as a crop needs, with libjpeg-turbo."""

from typing import NamedTuple, Self

import numpy as np
import simplejpeg
from numpy.typing import NDArray

_SEQUENTIAL, _PROGRESSIVE = (0xC0, 0xC1), 0xC2
# Colour is interpolated from the neighbouring rows, so the rows just below a crop are needed too.
_CONTEXT_ROWS = 2
_COLOURS = ("YCbCr", "Gray")


class Jpeg(NamedTuple):
    data: bytes
    width: int
    height: int
    frame: int  # where the frame header begins

    @classmethod
    def parse(cls, data: bytes) -> Self | None:
        """None for anything but a whole, ordinary, grey or colour JPEG."""
        if not data.startswith(b"\xff\xd8\xff"):
            return None
        try:
            height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
            frame = 2
            while data[frame] == 0xFF and data[frame + 1] not in (*_SEQUENTIAL, _PROGRESSIVE):
                frame += 2 + int.from_bytes(data[frame + 2 : frame + 4])
        except (ValueError, KeyError, IndexError):
            return None
        is_whole = data.rfind(b"\xff\xd9") > frame
        return cls(data, width, height, frame) if data[frame] == 0xFF and is_whole and colours in _COLOURS else None

    def top_rows(self, rows: int, shrink: int) -> NDArray[np.uint8]:
        """At least that many of the first rows, at 1 / `shrink` (1, 2, 4 or 8) of the size. Raises ValueError."""
        data, height = memoryview(self.data), self.height
        stops_early = self.data[self.frame + 1] in _SEQUENTIAL and rows + _CONTEXT_ROWS * shrink < height
        if stops_early:
            # Huffman decoding is most of the work, and cannot skip ahead. But told that the image is shorter, the
            # decoder stops there, and only warns of the data that is left over.
            height = rows + _CONTEXT_ROWS * shrink
            data = memoryview(bytearray(data))
            data[self.frame + 5 : self.frame + 7] = height.to_bytes(2)
        least = {"min_width": -(-self.width // shrink), "min_height": -(-height // shrink)} if shrink > 1 else {}
        return simplejpeg.decode_jpeg(data, strict=not stops_early, **least)
