"""MNIST's IDX format: one file of images and one of labels for each split, gzipped or not."""

import gzip
import math
import re
import struct
import zlib
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hvdtrain.data.sources.base import ArrayImages
from hvdtrain.data.sources.layout import Candidate, Layout
from hvdtrain.errors import InputError

_NAME = re.compile(r"(?:[^.].*-)?(train|t10k|test)-(images|labels)[-.]idx[13]-ubyte(?:\.gz)?", re.IGNORECASE)
_UNSIGNED_BYTES = b"\0\0\x08"


def recognise(candidate: Candidate) -> Layout | None:
    if not any(map(_NAME.fullmatch, candidate.contents.files)):
        return None
    root = candidate.path
    side = min(read_array(_file(root, "val", "images"), 3).shape[1:])
    train, val = (partial(read, root, split) for split in ("train", "val"))
    return Layout(f"IDX files in {root}", train, val, small_side=side, mirrors=False)


def find(folder: Path) -> dict[tuple[str, str], Path]:
    """The folder's IDX files by ("train" or "val", "images" or "labels"). Empty if it has none."""
    found: dict[tuple[str, str], Path] = {}
    for path in sorted(folder.iterdir()):
        if (match := _NAME.fullmatch(path.name)) and path.is_file():
            key = ("train" if match[1].lower() == "train" else "val", match[2].lower())
            if path.name.removesuffix(".gz") != found.setdefault(key, path).name.removesuffix(".gz"):
                raise InputError(f"{folder} holds both {found[key].name} and {path.name}. Keep one data set in it.")
    return found


def read_array(path: Path, dimensions: int) -> NDArray[np.uint8]:
    raw = path.read_bytes()
    try:
        raw = gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
        shape = struct.unpack_from(f">{dimensions}I", raw, 4)
    except (OSError, EOFError, zlib.error, struct.error):
        shape = (0,)
    start = 4 + 4 * dimensions
    if raw[:4] != _UNSIGNED_BYTES + bytes([dimensions]) or not 0 < math.prod(shape) == len(raw) - start:
        raise InputError(f"{path} is cut short, or is not an IDX file of bytes. Download it again.")
    return np.frombuffer(raw, np.uint8, offset=start).reshape(shape)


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
    return ArrayImages(images, labels, [str(number) for number in range(int(labels.max()) + 1)], str(path))
