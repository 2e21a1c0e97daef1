"""Where each image lies and what its label is, in one safetensors file that is read a row at a time.

Every process reads the same file through the kernel's page cache, so none holds a copy, however many images there are.
"""

import hashlib
import json
import os
import struct
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from hvdtrain.data.formats import groups
from hvdtrain.data.formats.groups import Groups
from hvdtrain.data.formats.listing import SPLITS, Listing, SplitName
from hvdtrain.errors import HvdtrainError
from hvdtrain.system.text import is_number

_ROW = struct.Struct("<5q")  # archive or -1, offset, size, and the start and end of the name
_LABEL = struct.Struct("<i")


class Entry(NamedTuple):
    name: str
    label: int  # a place in the index's `label_names`
    archive: int
    offset: int
    size: int


def _numbered_labels(listing: Listing) -> tuple[list[str], NDArray[np.int32]]:
    """Returns the distinct labels in sorted order, and for each image the place of its label among them."""
    label_names = sorted(label for label in set(listing.labels) if label is not None)
    if listing.numbers != "names" and all(map(is_number, label_names)):
        label_names.sort(key=int)
    places: dict[str | None, int] = {name: place for place, name in enumerate(label_names)}
    return label_names, np.fromiter(map(places.__getitem__, listing.labels), "<i4", len(listing.labels))


def encode(listing: Listing, **more: Any) -> bytes:
    """Returns the index file for a listing whose images all have a label. `more` is added to its `about`."""
    label_names, labels = _numbered_labels(listing)
    names = [name.encode(errors="surrogateescape") for name in listing.names]
    rows = np.zeros((len(names), 5), "<i8")
    rows[:, :3] = listing.ranges or (-1, 0, 0)
    rows[:, 4] = np.cumsum([len(name) for name in names])
    rows[1:, 3] = rows[:-1, 4]
    text = b"".join(names)
    # Checkpoints hold fingerprints that are made from this digest, so what goes into it must never change.
    digest = hashlib.sha256(text + labels.tobytes() + rows[:, 2].tobytes() + json.dumps(label_names).encode())
    arrays: dict[str, Any] = {"rows": rows, "labels": labels, "names": np.frombuffer(text, np.uint8)}
    about: dict[str, Any] = {"label_names": label_names, "numbers": listing.numbers, "archives": listing.archives}
    if listing.splits:
        arrays["splits"] = np.array([SPLITS.index(split) for split in listing.splits], np.uint8)
        digest.update(arrays["splits"].tobytes())
    if listing.groups:
        arrays["groups"], group_names, about["group_column"] = groups.numbered(listing.groups)
        arrays["group_names"] = np.frombuffer(json.dumps(group_names).encode(), np.uint8)
    about |= {"digest": digest.hexdigest(), **more}
    return safetensors.numpy.save(arrays, {"hvdtrain": json.dumps(about)})


class Index:
    def __init__(self, path: Path, held_at: str | None = None) -> None:
        """Opens an index file, or `held_at` if that is gone. Raises OSError or ValueError for a bad one."""
        self.path = path
        self._file = os.open(held_at if held_at and not path.exists() else path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        size, length = os.fstat(self._file).st_size, int.from_bytes(os.pread(self._file, 8, 0), "little")
        try:
            header = json.loads(os.pread(self._file, min(length, size), 8))
            self.about: dict[str, Any] = json.loads(header.pop("__metadata__")["hvdtrain"])
            self._start = {name: 8 + length + header[name]["data_offsets"][0] for name in {"rows", "names", *header}}
            self._stop = {name: 8 + length + header[name]["data_offsets"][1] for name in header}
            self._count: int = header["labels"]["shape"][0]
            if size != 8 + length + max(array["data_offsets"][1] for array in header.values()):
                raise ValueError("it is cut short")
        except (KeyError, TypeError, AttributeError):
            raise ValueError("it is not an index") from None

    def __reduce__(self) -> tuple[Any, ...]:
        # A loader finds it through its worker, if it has been deleted from the cache meanwhile.
        return Index, (self.path, f"/proc/{os.getpid()}/fd/{self._file}")

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, row: int) -> Entry:
        *location, begin, end = _ROW.unpack(self._read("rows", row * _ROW.size, _ROW.size))
        (label,) = _LABEL.unpack(self._read("labels", row * _LABEL.size, _LABEL.size))
        return Entry(self._read("names", begin, end - begin).decode(errors="surrogateescape"), label, *location)

    def labels(self) -> NDArray[np.int32]:
        return np.frombuffer(self._read("labels", 0, self._count * _LABEL.size), "<i4")

    def names(self) -> Iterator[bytes]:
        rows = np.frombuffer(self._read("rows", 0, self._count * _ROW.size), "<i8").reshape(-1, 5)
        text = self._read("names", 0, int(rows[:, 4].max(initial=0)))
        return (text[begin:end] for begin, end in zip(rows[:, 3].tolist(), rows[:, 4].tolist(), strict=True))

    def ranges(self) -> NDArray[np.int64]:
        """Returns a row for each image, with its archive, its offset in that, and its size."""
        return np.frombuffer(self._read("rows", 0, self._count * _ROW.size), "<i8").reshape(-1, 5)[:, :3]

    def splits(self) -> dict[SplitName, NDArray[np.int32]]:
        """Returns the rows of each split, or nothing if the images are not of several splits."""
        codes = np.frombuffer(self._read_whole("splits") if "splits" in self._start else b"", np.uint8)
        return {SPLITS[code]: np.flatnonzero(codes == code).astype(np.int32) for code in np.unique(codes)}

    def groups(self) -> Groups | None:
        if "groups" not in self._start:
            return None
        of_images = np.frombuffer(self._read_whole("groups"), "<i4")
        return Groups(of_images, json.loads(self._read_whole("group_names")), self.about["group_column"])

    def _read_whole(self, array: str) -> bytes:
        return self._read(array, 0, self._stop[array] - self._start[array])

    def _read(self, array: str, offset: int, size: int) -> bytes:
        try:
            return os.pread(self._file, size, self._start[array] + offset)
        except OSError as error:
            raise HvdtrainError(
                f"Cannot read {self.path}: {error.strerror}. If another host deleted it, run the command again."
            ) from None
