"""Where each image lies and what its label is, in one safetensors file that is read a row at a time.

Every process reads the same file through the kernel's page cache, so none holds a copy, however many images there are.
"""

import contextlib
import functools
import hashlib
import json
import os
import secrets
import socket
import struct
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from hvdtrain.data.formats.listing import (
    MOST_LISTED_AGAIN,
    READERS,
    SPLITS,
    Listing,
    SplitName,
    digest_of_names,
    is_number,
    stamp,
)
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.system import files
from hvdtrain.system.resources import cache_folder

_ROW = struct.Struct("<5q")  # archive or -1, offset, size, and the start and end of the name
_LABEL = struct.Struct("<i")
# A change within one tick of a file system's clock leaves the time stamp as it was.
_TICK_NS = 2_000_000_000
_KEEP_OWN_SECONDS, _KEEP_OTHERS_SECONDS = 3600, 90 * 24 * 3600


class Entry(NamedTuple):
    name: str
    label: int  # a place in the index's `label_names`
    archive: int
    offset: int
    size: int


def encode(listing: Listing, **more: Any) -> bytes:
    label_names = sorted({label for label in listing.labels if label is not None})
    if listing.numbers != "names" and all(map(is_number, label_names)):
        label_names.sort(key=int)
    places = {name: place for place, name in enumerate(label_names)}
    labels = np.array([places[label or ""] for label in listing.labels], "<i4")
    names = [name.encode(errors="surrogateescape") for name in listing.names]
    rows = np.zeros((len(names), 5), "<i8")
    rows[:, :3] = listing.stretches or (-1, 0, 0)
    rows[:, 4] = np.cumsum([len(name) for name in names])
    rows[1:, 3] = rows[:-1, 4]
    text = b"".join(names)
    digest = hashlib.sha256(text + labels.tobytes() + rows[:, 2].tobytes() + json.dumps(label_names).encode())
    arrays = {"rows": rows, "labels": labels, "names": np.frombuffer(text, np.uint8)}
    if listing.splits:
        arrays["splits"] = np.array([SPLITS.index(split) for split in listing.splits], np.uint8)
        digest.update(arrays["splits"].tobytes())
    about: dict[str, Any] = {"label_names": label_names, "numbers": listing.numbers, "archives": listing.archives}
    about |= {"digest": digest.hexdigest(), **more}
    return safetensors.numpy.save(arrays, {"hvdtrain": json.dumps(about)})


class Index:
    def __init__(self, path: Path, held_at: str | None = None) -> None:
        """Raises OSError or ValueError if the file is missing or damaged."""
        self.path = path
        self._file = os.open(held_at if held_at and not path.exists() else path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        size, length = os.fstat(self._file).st_size, int.from_bytes(os.pread(self._file, 8, 0), "little")
        try:
            header = json.loads(os.pread(self._file, min(length, size), 8))
            self.about: dict[str, Any] = json.loads(header.pop("__metadata__")["hvdtrain"])
            self._start = {name: 8 + length + header[name]["data_offsets"][0] for name in {"rows", "names", *header}}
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
        *stretch, begin, end = _ROW.unpack(self._read("rows", row * _ROW.size, _ROW.size))
        (label,) = _LABEL.unpack(self._read("labels", row * _LABEL.size, _LABEL.size))
        return Entry(self._read("names", begin, end - begin).decode(errors="surrogateescape"), label, *stretch)

    def labels(self) -> NDArray[np.int32]:
        return np.frombuffer(self._read("labels", 0, self._count * _LABEL.size), "<i4")

    def names(self) -> Iterator[bytes]:
        rows = np.frombuffer(self._read("rows", 0, self._count * _ROW.size), "<i8").reshape(-1, 5)
        text = self._read("names", 0, int(rows[:, 4].max(initial=0)))
        return (text[begin:end] for begin, end in zip(rows[:, 3].tolist(), rows[:, 4].tolist(), strict=True))

    def stretches(self) -> NDArray[np.int64]:
        """Each image's archive, offset and size."""
        return np.frombuffer(self._read("rows", 0, self._count * _ROW.size), "<i8").reshape(-1, 5)[:, :3]

    def splits(self) -> dict[SplitName, NDArray[np.int32]]:
        """The rows of each, if the images are of several."""
        codes = np.frombuffer(self._read("splits", 0, self._count) if "splits" in self._start else b"", np.uint8)
        return {SPLITS[code]: np.flatnonzero(codes == code).astype(np.int32) for code in np.unique(codes)}

    def _read(self, array: str, offset: int, size: int) -> bytes:
        try:
            return os.pread(self._file, size, self._start[array] + offset)
        except OSError as error:
            raise HvdtrainError(
                f"Cannot read {self.path}: {error.strerror}. If another host deleted it, run the command again."
            ) from None

    def is_current(self, *, is_just_listed: bool = False) -> bool:
        """Time stamps do for a large set on an ordinary disk. Other folders are listed again."""
        listed, about = self.about["listed"], self.about
        if not all(
            (about["is_bucket"] and path in listed)
            or (stamp(path) == then and abs(then[0] - about["began"]) > _TICK_NS)
            for path, then in about["stamps"].items()
        ):
            return False
        if is_just_listed or not listed:
            return True
        with ThreadPoolExecutor(READERS if about["is_bucket"] else 1, "index") as pool:
            return list(pool.map(digest_of_names, listed)) == list(listed.values())


@functools.cache
def _rules() -> str:
    """Returns a hash of the code that reads data, so that a mended rule reaches the indexes in old caches."""
    data = Path(__file__).parents[1]
    modules = [path for folder in ("formats", "layouts", "tables") for path in sorted(data.glob(f"{folder}/*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in (*modules, Path(files.__file__)))).hexdigest()


def cached(key: object, scan: Callable[[], Listing]) -> Index:
    """The index of `scan`'s listing. One process builds it; the others wait and read it."""
    folder, prefix, asked_at = cache_folder("index-2"), _short_hash((_rules(), key)), time.time()
    try:
        with files.locked(folder / f"{prefix}.lock"):
            # There may be several: hosts that share a cache can each have their own copy of the data at one path.
            found, paths = None, sorted(folder.glob(f"{prefix}-*.index"), reverse=True)
            for path in paths:
                with contextlib.suppress(OSError, ValueError, KeyError):
                    is_just_listed = (mark := _mark(path)).exists() and mark.stat().st_mtime > asked_at
                    if (index := Index(path)).is_current(is_just_listed=is_just_listed):
                        mark.touch()
                        found = index
                        break
            for path in paths:
                _prune(path)
            return _built(folder, prefix, scan) if found is None else found
    except OSError as error:
        if not str(error.filename or folder).startswith(str(folder)):
            raise
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Set HVDTRAIN_CACHE to another folder.") from None


def _built(folder: Path, prefix: str, scan: Callable[[], Listing]) -> Index:
    began = time.time_ns()
    listing = scan()
    listing.tree.clear()
    if not listing.is_bucket and len(listing.names) > MOST_LISTED_AGAIN:
        listing.listed.clear()
    names = "stamps", "listed", "is_bucket", "notices", "passed_over", "tables", "classes", "names_by_id", "columns"
    content = encode(listing, began=began, **{name: getattr(listing, name) for name in names})
    # A new name each time. On NFS, a file that another host replaces goes stale under those who have it open.
    path = folder / f"{prefix}-{began}-{secrets.token_hex(4)}.index"
    with files.replacing(path) as file:
        file.write(content)
    _mark(path).touch()
    return Index(path)


def _mark(path: Path) -> Path:
    """Its time stamp says when this host has last begun to use the index."""
    return path.with_suffix(f".{_short_hash(socket.gethostname())}.used")


def _prune(path: Path) -> None:
    """Deletes an index that this host has stopped using, unless a job on another may still be reading it."""
    with contextlib.suppress(OSError):  # another host is doing the same
        marks = list(path.parent.glob(f"{path.stem}.*.used"))
        waits = {mark: _KEEP_OWN_SECONDS if mark == _mark(path) else _KEEP_OTHERS_SECONDS for mark in marks}
        if all(
            time.time() - x.stat().st_mtime > seconds for x, seconds in (waits or {path: _KEEP_OWN_SECONDS}).items()
        ):
            for unused in (path, *marks):
                unused.unlink()


def _short_hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
