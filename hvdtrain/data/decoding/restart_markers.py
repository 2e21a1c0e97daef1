"""Cuts a window out of a JPEG file without decoding it, if the file has restart markers, as a pack's have.

Huffman decoding is most of a decoder's work, and cannot skip ahead. But it begins afresh at each marker, so the bytes
between two markers, here called a *cell*, can be put together into a smaller JPEG file with the same pixels.
"""

import re
import struct
from typing import NamedTuple

import numpy as np

from hvdtrain.data.decoding.orientation import Box

# As libjpeg writes them, the interval comes last before the scan's header, and only Huffman tables follow the frame's.
_INTERVAL_AND_SCAN = re.compile(rb"\xff\xdd\x00\x04(?P<interval>..)\xff\xda(?P<length>..)(?P<colours>.)", re.DOTALL)
_LONGEST_TABLES = 1200
_MOST_CELLS = 1 << 16
_MARKERS = np.resize(np.arange(0xD0, 0xD8, dtype=np.uint8), _MOST_CELLS)  # they count from 0 to 7, again and again
_END = b"\xff\xd9"


class Window(NamedTuple):
    """A JPEG file of a part of an image, and where that part lies."""

    data: bytearray
    box: Box


class _Cells(NamedTuple):
    width: int
    height: int
    start: int  # of the first one's bytes


def _cells(data: bytes, frame: int, width: int) -> _Cells | None:
    """Reads the size of the cells from the header. Returns None unless they form a grid, with all colours in a scan."""
    found, colours = _INTERVAL_AND_SCAN.search(data, frame, frame + _LONGEST_TABLES), data[frame + 9]
    if not found or ord(found["colours"]) != colours:
        return None
    samplings = data[frame + 11 : frame + 11 + 3 * colours : 3] if colours > 1 else b"\x11"
    across, down = 8 * (max(samplings) >> 4), 8 * max(sampling & 15 for sampling in samplings)
    interval = int.from_bytes(found["interval"])
    if not interval or -(-width // across) % interval:
        return None
    return _Cells(across * interval, down, found.start("length") + int.from_bytes(found["length"]))


def window(data: bytes, frame: int, size: tuple[int, int], wanted: Box) -> Window | None:
    """Returns the cells that a box touches, or None if this sequential JPEG file has no grid of them."""
    width, height = size
    cells = _cells(data, frame, width)
    if not cells:
        return None
    columns, rows = -(-width // cells.width), -(-height // cells.height)
    # In a scan, 0xFF is followed by 0 unless it begins a marker. So each cell ends with one, and the last with _END.
    scan = memoryview(bytearray(data))[cells.start :]
    octets = np.frombuffer(scan, np.uint8)
    (marks,), codes = (octets[:-1] == 0xFF).nonzero(), octets[1:]
    markers = marks[codes[marks] != 0]
    if len(markers) != columns * rows or codes[markers[:-1]].tobytes() != _MARKERS[: len(markers) - 1].tobytes():
        return None
    left, right = max(0, wanted.left // cells.width), min(columns, -(-(wanted.left + wanted.width) // cells.width))
    left = max(0, min(left, right - 2))  # libjpeg would not interpolate the colours of a very narrow image
    top, bottom = max(0, wanted.top // cells.height), min(rows, -(-(wanted.top + wanted.height) // cells.height))
    kept = markers.reshape(rows, columns)[top:bottom, left:right].ravel()
    codes[kept] = _MARKERS[: len(kept)]
    starts = [0, *(markers + 2).tolist()]
    strips = [scan[starts[row + left] : starts[row + right]] for row in range(top * columns, bottom * columns, columns)]
    cut = bytearray().join([data[: cells.start], *strips])
    cut[-2:] = _END
    x, y = left * cells.width, top * cells.height
    box = Box(x, y, min(width, right * cells.width) - x, min(height, bottom * cells.height) - y)
    struct.pack_into(">HH", cut, frame + 5, box.height, box.width)
    return Window(cut, box)
