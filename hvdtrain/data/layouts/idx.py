"""MNIST's IDX format: one file of images and one of labels for each split, gzipped or not."""

import contextlib
import gzip
import math
import re
import struct
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hvdtrain.data.discovery.layout import Candidate, Layout, Pixels
from hvdtrain.data.formats.arrays import ArrayImages
from hvdtrain.errors import InputError
from hvdtrain.storage.tree import Tree
from hvdtrain.system import heartbeat, limits

_NAME = re.compile(r"(?:[^.].*-)?(train|t10k|test)-(images|labels)[-.]idx[13]-ubyte(?:\.gz)?", re.IGNORECASE)
_UNSIGNED_BYTES = b"\0\0\x08"
_DENSEST_GZIP = 1032  # the most that deflate can pack into one byte
_PIECE = 16 << 20


def recognise(candidate: Candidate) -> Layout | None:
    if not any(map(_NAME.fullmatch, candidate.files)):
        return None
    root = candidate.tree
    with _opened(_file(root, "val", "images"), 3) as (_, shape):
        pixels = Pixels(stored_as="other", array_shape=(shape[1], shape[2]))
    return Layout(f"IDX files in {root}", partial(read, root, "train"), partial(read, root, "val"), pixels=pixels)


def _files(folder: Tree) -> dict[tuple[str, str], str]:
    """Returns the names of the folder's IDX files, by ("train" or "val", "images" or "labels")."""
    found: dict[tuple[str, str], str] = {}
    for name in sorted(folder.list().files):
        if match := _NAME.fullmatch(name):
            key = ("train" if match[1].lower() == "train" else "val", match[2].lower())
            if name.removesuffix(".gz") != found.setdefault(key, name).removesuffix(".gz"):
                raise InputError(f"{folder} holds both {found[key]} and {name}. Keep one data set in it.")
    return found


@contextlib.contextmanager
def _opened(path: Tree, dimensions: int) -> Iterator[tuple[Any, tuple[int, ...]]]:
    """Yields the file after its header, and the shape that the header claims, if that is within the limits."""
    damaged = InputError(f"{path} is cut short, or is not an IDX file of bytes. Download it again.")
    try:
        with heartbeat.reading(str(path)), open(path.on_disk(), "rb") as raw:
            is_packed = raw.peek(2).startswith(b"\x1f\x8b")
            file = gzip.GzipFile(fileobj=raw) if is_packed else raw
            kind, *shape = struct.unpack(f">4s{dimensions}I", file.read(4 + 4 * dimensions))
            if kind != _UNSIGNED_BYTES + bytes([dimensions]) or not (size := math.prod(shape)):
                raise damaged
            if size > limits.ARRAY_BYTES:
                raise InputError(
                    f"{path} claims {limits.shown(size)}, and the limit is {limits.shown(limits.ARRAY_BYTES)}. "
                    "Download it again."
                )
            if size > path.size() * (_DENSEST_GZIP if is_packed else 1):
                raise damaged
            limits.require_memory(size, str(path), "Save its images as files, which are read as they are needed.")
            yield file, tuple(shape)
    except (OSError, EOFError, zlib.error, struct.error):
        raise damaged from None


def read_array(path: Tree, dimensions: int) -> NDArray[np.uint8]:
    with _opened(path, dimensions) as (file, shape):
        values = np.empty(math.prod(shape), np.uint8)
        pieces = (values[start : start + _PIECE] for start in range(0, len(values), _PIECE))
        if any(file.readinto(piece) < len(piece) for piece in pieces) or file.read(1):
            raise EOFError
        return values.reshape(shape)


def _file(folder: Tree, split: str, kind: str) -> Tree:
    if found := _files(folder).get((split, kind)):
        return folder / found
    name = f"{'train' if split == 'train' else 't10k'}-{kind}-idx{3 if kind == 'images' else 1}-ubyte"
    raise InputError(f"{folder} lacks {name} (or {name}.gz). An MNIST-format data set has four files.")


def read(folder: Tree, split: str) -> ArrayImages:
    path = _file(folder, split, "images")
    images, labels = read_array(path, 3), read_array(_file(folder, split, "labels"), 1)
    if len(images) != len(labels):
        raise InputError(f"{path} holds {len(images)} images, but there are {len(labels)} labels. Download both again.")
    return ArrayImages(images, labels, [str(number) for number in range(int(labels.max()) + 1)], str(path))
