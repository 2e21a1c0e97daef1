"""MNIST's IDX format: one file of images and one of labels for each split, gzipped or not."""

import contextlib
import gzip
import math
import re
import struct
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hvdtrain.data.discovery.layout import Candidate, Layout
from hvdtrain.data.formats.source import ArrayImages
from hvdtrain.errors import InputError
from hvdtrain.storage import remote_tree
from hvdtrain.system import heartbeat, limits

_NAME = re.compile(r"(?:[^.].*-)?(train|t10k|test)-(images|labels)[-.]idx[13]-ubyte(?:\.gz)?", re.IGNORECASE)
_UNSIGNED_BYTES = b"\0\0\x08"
_DENSEST_GZIP = 1032  # the most that deflate can pack into one byte
_PIECE = 16 << 20


def recognise(candidate: Candidate) -> Layout | None:
    if not any(map(_NAME.fullmatch, candidate.contents.files)):
        return None
    root = candidate.path
    with _opened(_file(root, "val", "images"), 3) as (_, shape):
        side = min(shape[1:])
    train, val = (partial(read, root, split) for split in ("train", "val"))
    return Layout(f"IDX files in {root}", train, val, small_side=side)


def find(folder: Path) -> dict[tuple[str, str], Path]:
    """The folder's IDX files by ("train" or "val", "images" or "labels"). Empty if it has none."""
    found: dict[tuple[str, str], Path] = {}
    for path in sorted(folder.iterdir()):
        if (match := _NAME.fullmatch(path.name)) and path.is_file():
            key = ("train" if match[1].lower() == "train" else "val", match[2].lower())
            if path.name.removesuffix(".gz") != found.setdefault(key, path).name.removesuffix(".gz"):
                raise InputError(f"{folder} holds both {found[key].name} and {path.name}. Keep one data set in it.")
    return found


@contextlib.contextmanager
def _opened(path: Path, dimensions: int) -> Iterator[tuple[Any, tuple[int, ...]]]:
    """The file after its header, and the shape that this claims, if it is within the limits."""
    damaged = InputError(f"{path} is cut short, or is not an IDX file of bytes. Download it again.")
    try:
        with heartbeat.reading(str(path)), open(remote_tree.local(path), "rb") as raw:
            is_packed = raw.peek(2).startswith(b"\x1f\x8b")
            file = gzip.GzipFile(fileobj=raw) if is_packed else raw
            kind, *shape = struct.unpack(f">4s{dimensions}I", file.read(4 + 4 * dimensions))
            if kind != _UNSIGNED_BYTES + bytes([dimensions]) or not (size := math.prod(shape)):
                raise damaged
            if size > limits.IDX_BYTES:
                raise InputError(
                    f"{path} claims {limits.shown(size)}, and the limit is {limits.shown(limits.IDX_BYTES)}. "
                    "Download it again."
                )
            if size > remote_tree.size(path) * (_DENSEST_GZIP if is_packed else 1):
                raise damaged
            limits.require_memory(size, str(path), "Save its images as files, which are read as they are needed.")
            yield file, tuple(shape)
    except (OSError, EOFError, zlib.error, struct.error):
        raise damaged from None


def read_array(path: Path, dimensions: int) -> NDArray[np.uint8]:
    with _opened(path, dimensions) as (file, shape):
        values = np.empty(math.prod(shape), np.uint8)
        pieces = (values[start : start + _PIECE] for start in range(0, len(values), _PIECE))
        if any(file.readinto(piece) < len(piece) for piece in pieces) or file.read(1):
            raise EOFError
        return values.reshape(shape)


def _file(folder: Path, split: str, kind: str) -> Path:
    if path := find(folder).get((split, kind)):
        return path
    name = f"{'train' if split == 'train' else 't10k'}-{kind}-idx{3 if kind == 'images' else 1}-ubyte"
    raise InputError(f"{folder} lacks {name} (or {name}.gz). An MNIST-format data set has four files.")


def read(folder: Path, split: str) -> ArrayImages:
    path = _file(folder, split, "images")
    images, labels = read_array(path, 3), read_array(_file(folder, split, "labels"), 1)
    if len(images) != len(labels):
        raise InputError(f"{path} holds {len(images)} images, but there are {len(labels)} labels. Download both again.")
    return ArrayImages(
        images, labels, [str(number) for number in range(int(labels.max()) + 1)], remote_tree.shown(str(path))
    )
