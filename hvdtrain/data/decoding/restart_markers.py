"""Cuts a window out of a JPEG file without decoding it, if the file has restart markers, as a pack's have.

Huffman decoding is most of a decoder's work, and cannot skip ahead. But it begins afresh at each marker, so the bytes
between two markers, here called a *cell*, can be put together into a smaller JPEG file with the same pixels.
"""

import struct
from typing import NamedTuple

import numpy as np

from hvdtrain.data.decoding.orientation import Box

_INTERVAL, _SCAN, _FIRST_MARKER = 0xDD, 0xDA, 0xD0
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
    interval, at = 0, 2
    while data[at] == 0xFF and data[at + 1] != _SCAN:
        if data[at + 1] == _INTERVAL:
            interval = int.from_bytes(data[at + 4 : at + 6])
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    colours = data[frame + 9]
    if not interval or data[at] != 0xFF or data[at + 4] != colours:
        return None
    samplings = data[frame + 11 : frame + 11 + 3 * colours : 3] if colours > 1 else b"\x11"
    across, down = 8 * (max(samplings) >> 4), 8 * max(sampling & 15 for sampling in samplings)
    if -(-width // across) % interval:
        return None
    return _Cells(across * interval, down, at + 2 + int.from_bytes(data[at + 2 : at + 4]))


def window(data: bytes, frame: int, size: tuple[int, int], wanted: Box) -> Window | None:
    """Returns the cells that a box touches, or None if this sequential JPEG file has no grid of them."""
    width, height = size
    try:
        cells = _cells(data, frame, width)
    except IndexError:
        return None
    if not cells:
        return None
    columns, rows = -(-width // cells.width), -(-height // cells.height)
    # In a scan, 0xFF is followed by 0 unless it begins a marker. So each cell ends with one, and the last with _END.
    scan = np.frombuffer(data, np.uint8, offset=cells.start)
    marks = np.flatnonzero(scan[:-1] == 0xFF) + 1
    ends = marks[scan[marks] != 0] + 1
    if len(ends) != columns * rows:
        return None
    left, right = max(0, wanted.left // cells.width), min(columns, -(-(wanted.left + wanted.width) // cells.width))
    top, bottom = max(0, wanted.top // cells.height), min(rows, -(-(wanted.top + wanted.height) // cells.height))
    kept_ends = ends.reshape(rows, columns)[top:bottom, left:right]
    starts = np.concatenate(([0], ends[:-1]))[top * columns + left : bottom * columns : columns]
    stops = kept_ends[:, -1]
    of_scan = memoryview(data)[cells.start :]
    strips = [of_scan[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
    cut = bytearray().join([memoryview(data)[: cells.start], *strips])

    # The markers count from 0 to 7, and the header has the size.
    places = (kept_ends + (np.cumsum(stops - starts) - stops + (cells.start - 1))[:, None]).ravel()
    np.frombuffer(cut, np.uint8)[places] = _FIRST_MARKER | np.arange(len(places)) & 7
    cut[-2:] = _END
    x, y = left * cells.width, top * cells.height
    box = Box(x, y, min(width, right * cells.width) - x, min(height, bottom * cells.height) - y)
    struct.pack_into(">HH", cut, frame + 5, box.height, box.width)
    return Window(cut, box)
