"""Decodes only as much of a JPEG as a crop needs, with libjpeg-turbo."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from hvdtrain.data.decoding import restart_markers
from hvdtrain.data.decoding.orientation import Box

_SEQUENTIAL, _PROGRESSIVE = (0xC0, 0xC1), 0xC2
_SCAN, _PADDING = 0xDA, 0xFF
_METADATA = 0xE1  # APP1, the segment of EXIF and of XMP, either of which may state an orientation
_CONTEXT = 1  # pixels around a crop, from which its colour is interpolated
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

    def crop(self, box: Box, shrink: int, *, grey: bool = False) -> NDArray[np.uint8]:
        """Decodes the pixels in a box, scaled down by `shrink`, which is 1, 2, 4 or 8.

        It raises ValueError for a damaged file.
        """
        margin = _CONTEXT * shrink
        needed = Box(box.left - margin, box.top - margin, box.width + 2 * margin, box.height + 2 * margin)
        data, part, is_whole = self._part_with(needed)
        least = {"min_width": -(-part.width // shrink), "min_height": -(-part.height // shrink)} if shrink > 1 else {}
        pixels = simplejpeg.decode_jpeg(data, "GRAY" if grey else "RGB", strict=is_whole, **least)
        left, right = (round(edge / shrink) - part.left // shrink for edge in (box.left, box.left + box.width))
        top, bottom = (round(edge / shrink) - part.top // shrink for edge in (box.top, box.top + box.height))
        return pixels[top:bottom, left:right]

    def _part_with(self, needed: Box) -> tuple[bytes | bytearray, Box, bool]:
        """Returns a JPEG of a part that holds a box, where that part lies, and whether it has no data to spare."""
        if self.data[self.frame + 1] in _SEQUENTIAL:
            if window := restart_markers.window(self.data, self.frame, (self.width, self.height), needed):
                return *window, True
            if (height := needed.top + needed.height) < self.height:
                # Told that the image is shorter, the decoder stops there, and only warns of the data that is left over.
                data = bytearray(self.data)
                data[self.frame + 5 : self.frame + 7] = height.to_bytes(2)
                return data, Box(0, 0, self.width, height), False
        return self.data, Box(0, 0, self.width, self.height), True
