"""Decodes only as much of a JPEG as a crop needs, with libjpeg-turbo."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
import simplejpeg
from numpy.typing import NDArray

_SEQUENTIAL, _PROGRESSIVE = (0xC0, 0xC1), 0xC2
_SCAN, _PADDING = 0xDA, 0xFF
_METADATA = 0xE1  # APP1, the segment of EXIF and of XMP, either of which may state an orientation
# Colour is interpolated from the neighbouring rows, so the rows just below a crop are needed too.
_CONTEXT_ROWS = 2
_COLOURS = ("YCbCr", "Gray")


class Jpeg(NamedTuple):
    """A JPEG file that is not decoded yet, with the facts from its header."""

    data: bytes
    width: int
    height: int
    frame: int  # where the frame header begins

    @classmethod
    def parse(cls, data: bytes) -> Self | None:
        """Reads a JPEG's header.

        Returns None unless the bytes are a complete grey or YCbCr JPEG of an ordinary kind.
        """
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

    def _metadata(self) -> Iterator[slice]:
        """Yields the byte ranges of a JPEG's EXIF and XMP segments, which may state an orientation."""
        data, start = self.data, 2
        while (start := data.find(b"\xff", start, -3)) >= 0 and (marker := data[start + 1]) != _SCAN:
            length = 1 if marker == _PADDING else 2 + int.from_bytes(data[start + 2 : start + 4])
            if marker == _METADATA:
                yield slice(start, start + length)
            start += length

    @property
    def has_metadata(self) -> bool:
        return next(self._metadata(), None) is not None

    def without_metadata(self) -> bytes:
        """Returns the JPEG file without its EXIF and XMP segments, so that no decoder rotates it."""
        kept, start = [], 0
        for segment in self._metadata():
            kept.append(self.data[start : segment.start])
            start = segment.stop
        return b"".join([*kept, self.data[start:]])

    def top_rows(self, rows: int, shrink: int) -> NDArray[np.uint8]:
        """Decodes the top `rows` rows of a JPEG, or more, scaled down by `shrink`, which is 1, 2, 4 or 8.

        It raises ValueError for a damaged file.
        """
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
