"""Reads a remote object as if it were a file: in blocks through the cache, or straight from the store."""

import io
import os
import posixpath
import shutil
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from hvdtrain.errors import InputError
from hvdtrain.storage.cache import Cache, Piece, key_of
from hvdtrain.storage.store import Object, Store
from hvdtrain.storage.stores import locate
from hvdtrain.system import files, limits
from hvdtrain.system.resources import cache_folder

_LEAST_READ, _NEARBY = 8 << 10, 16 << 10
_KEPT_SECONDS = 3600


@dataclass(frozen=True)
class RemoteFile:
    """A remote object whose byte ranges are read in blocks through the local cache."""

    store: Store
    listed: Object
    cache: Cache

    @property
    def address(self) -> str:
        return self.store.address(self.listed.key)

    @property
    def _block(self) -> int:
        return self.store.block if self.store.has_ranges(self.listed.key) else max(1, self.listed.size)

    def _piece(self, start: int) -> Piece:
        stop = min(start + self._block, self.listed.size)
        key = key_of(self.store.root, *self.listed, start, stop)
        return Piece(key, stop - start, partial(self._download, start, stop))

    def _download(self, start: int, stop: int) -> list[memoryview]:
        return [self.store.part(self.listed, start, stop)]

    def starts(self, start: int, stop: int) -> range:
        """Returns the offsets of the blocks that hold the bytes from `start` to `stop`."""
        return range(start - start % self._block, min(stop, self.listed.size), self._block)

    def pieces(self, start: int, stop: int) -> list[Piece]:
        return [self._piece(at) for at in self.starts(start, stop)]

    def read(self, start: int, stop: int, *, fills_cache: bool = True) -> bytes:
        """Returns a range of the object's bytes.

        Without `fills_cache`, bytes that are not cached are fetched but not kept.
        """
        pieces = self.pieces(start, stop)
        if not fills_cache and self.store.has_ranges(self.listed.key) and not all(map(self.cache.has, pieces)):
            return self.store.read(self.listed, start, stop)
        parts = []
        for at, piece in zip(self.starts(start, stop), pieces, strict=True):
            with self.cache.open(piece) as block:
                skipped = block.seek(max(0, start - at))
                parts.append(block.read(min(stop - at, piece.size) - skipped))
        return b"".join(parts)

    def open(self, *, fills_cache: bool) -> "_Reader":
        return _Reader(self, fills_cache)


class _Reader(io.RawIOBase):
    """A seekable file object over a remote file, which reads further ahead the longer its caller reads sequentially.

    So a scan of a tar file skips over large images, but fetches many small ones in one request.
    """

    def __init__(self, file: RemoteFile, fills_cache: bool) -> None:
        self._file, self._fills_cache = file, fills_cache
        self._position = self._start = 0
        self._held = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.listed.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start, end = self._position, self._file.listed.size
        stop = max(start, end if size < 0 else min(start + size, end))
        if start < stop and not self._start <= start <= stop <= self._start + len(self._held):
            is_nearby = self._start <= start < self._start + len(self._held) + _NEARBY
            ahead = max(_LEAST_READ, min(2 * len(self._held), self._file.store.block)) if is_nearby else _LEAST_READ
            self._held = self._file.read(start, max(stop, start + ahead), fills_cache=self._fills_cache)
            self._start = start
        self._position = stop
        return self._held[start - self._start : stop - self._start]

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)


def copy_of(store: Store, listed: Object, most_bytes: int | None = None) -> Path:
    """Downloads a whole object into the cache unless it is there, and returns the path, which keeps the object's name.

    Cached copies of other versions are deleted, unless they are so new that a job may be about to open them.
    """
    address, home = store.address(listed.key), cache_folder("files") / key_of(store.root, listed.key)
    path = home / key_of(*listed) / posixpath.basename(listed.key)
    try:
        with files.locked(home.with_suffix(".lock")):
            if not path.exists():
                for other in home.glob("*"):
                    if time.time() - other.stat().st_mtime > _KEPT_SECONDS:
                        shutil.rmtree(other, ignore_errors=True)
                path.parent.mkdir(parents=True, exist_ok=True)
                room = min(shutil.disk_usage(home).free, most_bytes or listed.size)
                if listed.size > room:
                    raise InputError(
                        f"{address} has {limits.shown(listed.size)}, and the limit is {limits.shown(room)}. "
                        "Check that it is the right file, and that HVDTRAIN_CACHE has room."
                    )
                store.download(listed, path)
    except OSError as error:
        raise InputError(f"Cannot write to {home}: {error.strerror}. Set HVDTRAIN_CACHE to another folder.") from None
    return path


def download(address: str, flag: str, most_bytes: int | None = None) -> Path:
    """Returns the path of a cached copy of the file at an address. Errors name `flag` as the address's source."""
    store, key = locate(address)
    listed = store.stat(key) if key else None
    if not listed or not listed.size:
        if store.can_list and next(store.list(key), None):
            raise InputError(f"{flag} {address} is a folder. Name a file in it.")
        raise InputError(f"{flag} {address} does not exist. Check the address.")
    return copy_of(store, listed, most_bytes)
