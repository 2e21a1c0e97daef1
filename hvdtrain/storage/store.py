"""What every remote store can do: find objects and read them. `stores/` has one file for each kind of store.

A read fails if the object has changed since it was listed.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from hvdtrain.redaction.text import Secret
from hvdtrain.storage import retries
from hvdtrain.storage.retries import Changed, Missing
from hvdtrain.system import files, heartbeat

PARTS_AT_ONCE = 8
READ_OPTIONS = {"allow_http": True, "connect_timeout": "5s", "read_timeout": "20s", "timeout": "120s"}  # obstore's


class Object(NamedTuple):
    """A remote file as it was when it was listed: its key in the store, its size, and its ETag or time of change."""

    key: str
    size: int
    version: str


def plain_etag(etag: str | None) -> str:
    """Strips an ETag's quotes and its mark of weakness, which a store may send in only some of its replies."""
    return (etag or "").removeprefix("W/").strip('"')


def object_of(key: str, meta: Any) -> Object:
    """Builds an `Object` from obstore's metadata."""
    return Object(key, meta["size"], plain_etag(meta["e_tag"]) or meta["last_modified"].isoformat())


class Store(ABC):
    """A bucket, a web server or a repository. It can be pickled to a loader process, which then connects for itself."""

    block = 4 << 20  # bytes in one request
    can_list = True

    def __init__(self, root: str, secret: Secret) -> None:
        self.root, self._secret = root, secret
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())
        retries.mark_reachable(self.root)

    def address(self, key: str) -> str:
        return f"{self.root}/{key}".rstrip("/")

    @abstractmethod
    def list(self, folder: str) -> Iterator[Object]:
        """Yields every object below a folder. After an error it goes on, and may yield some of them twice."""

    @abstractmethod
    def stat(self, key: str) -> Object | None:
        """Returns an object as it is now, or None if it does not exist."""

    @abstractmethod
    def _fetch(self, listed: Object, start: int, stop: int) -> memoryview:
        """Does the work of `part`, but raises `Missing` if the object is gone."""

    def has_ranges(self, key: str) -> bool:
        """Returns whether a part of the object can be read without the rest."""
        return True

    def can_read(self, key: str) -> bool:
        """Returns whether a listed key is one that requests can name."""
        return True

    def part(self, listed: Object, start: int, stop: int) -> memoryview:
        """Fetches a byte range in one request, without copying it. Raises `Changed` if the object has changed."""
        try:
            return self._fetch(listed, start, stop)
        except Missing:
            raise Changed(self.address(listed.key)) from None

    def read(self, listed: Object, start: int, stop: int) -> bytes:
        stop = min(stop, listed.size)
        if stop - start <= self.block or not self.has_ranges(listed.key):
            return bytes(self.part(listed, start, stop)) if start < stop else b""
        with ThreadPoolExecutor(PARTS_AT_ONCE, "download") as pool:
            starts = range(start, stop, self.block)
            return b"".join(pool.map(lambda at: self.part(listed, at, min(at + self.block, stop)), starts))

    @heartbeat.doing("working", "downloading a file")
    def download(self, listed: Object, path: Path) -> None:
        stride = self.block * PARTS_AT_ONCE if self.has_ranges(listed.key) else max(1, listed.size)
        with files.replacing(path) as file:
            for start in range(0, listed.size, stride):
                file.write(self.read(listed, start, start + stride))

    def get(self, key: str) -> bytes | None:
        """Returns the current content of a small object, or None if it does not exist."""
        listed = self.stat(key)
        return self.read(listed, 0, listed.size) if listed else None


def body_of(reply: Any, size: int) -> memoryview:
    """Returns the body of obstore's reply, which must have this size."""
    content = memoryview(reply.bytes())
    if len(content) != size:
        raise ConnectionError("the reply was cut short")
    return content
