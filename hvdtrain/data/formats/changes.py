"""Notices whether the folders and files that an index was built from have changed since.

Only a disk needs this. At an address, changed data has another listing, and so another index.
"""

import contextlib
import hashlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import psutil

from hvdtrain.storage.tree import Tree
from hvdtrain.system import heartbeat

READERS = 8  # threads, which hide a network file system's latency
MOST_LISTED_AGAIN = 50_000  # images. Up to there, listing the folders again costs too little to rely on time stamps
_TICK_NS = 2_000_000_000  # a change within one tick of a file system's clock leaves the time stamp as it was


class Watched:
    """Records the state of what a scan reads. Each path is added before it is read, so a change meanwhile shows too."""

    def __init__(self, root: Tree) -> None:
        self._root = root
        self._began = time.time_ns()
        self._stamps: dict[str, list[int]] = {}
        self._names: dict[str, str] = {}  # for each folder, a digest of the names in it
        self._sidecars: dict[str, str] = {}  # for each folder, a digest of the time stamps of its label files

    def add(self, tree: Tree, images_so_far: int = 0) -> None:
        if not (path := tree.disk_path):
            return
        self._stamps[path] = stamp(path)
        if (self._is_mounted_bucket or images_so_far <= MOST_LISTED_AGAIN) and os.path.isdir(path):
            self._names[path] = _digest_of_names(path)

    def add_sidecars(self, folder: Tree) -> None:
        """Watches the .json and .cls files in a folder, since editing one leaves the folder's time stamp alone."""
        if path := folder.disk_path:
            self._sidecars[path] = _digest_of_sidecars(path)

    def record(self, images: int) -> dict[str, Any]:
        """Returns what `is_unchanged` needs, as plain data."""
        lists_again = self._is_mounted_bucket or images <= MOST_LISTED_AGAIN
        return {
            "began": self._began,
            "stamps": self._stamps,
            "names": self._names if lists_again else {},
            "sidecars": self._sidecars,
            "is_bucket": self._is_mounted_bucket,
        }

    @cached_property
    def _is_mounted_bucket(self) -> bool:
        """Whether the root is on a FUSE mount, as buckets are. There a folder's time stamp ignores its content."""
        if not self._root.disk_path:
            return False
        root = os.path.join(os.path.realpath(self._root.disk_path), "")
        mounts = [x for x in psutil.disk_partitions(all=True) if root.startswith(os.path.join(x.mountpoint, ""))]
        return bool(mounts) and max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype.startswith("fuse")


def is_unchanged(record: dict[str, Any], *, was_just_checked: bool) -> bool:
    """Compares a record with the disk. If another worker `was_just_checked` it, only the time stamps are compared."""
    names, sidecars = record["names"], record["sidecars"]
    for path, then in record["stamps"].items():
        if record["is_bucket"] and path in names:
            continue
        if stamp(path) != then or abs(then[0] - record["began"]) <= _TICK_NS:
            return False
    if was_just_checked or not (names or sidecars):
        return True
    with ThreadPoolExecutor(READERS if record["is_bucket"] or sidecars else 1, "index") as pool:
        now = [*pool.map(_digest_of_names, names), *pool.map(_digest_of_sidecars, sidecars)]
    return now == [*names.values(), *sidecars.values()]


def stamp(path: str) -> list[int]:
    """Returns the times and the size of a file or folder, which any change to it alters."""
    try:
        status = os.stat(path)
    except OSError:
        return [0, -1]
    return [status.st_mtime_ns, status.st_size, status.st_ctime_ns]


def _digest_of_names(folder: str) -> str:
    with contextlib.suppress(OSError), heartbeat.reading(folder):
        return hashlib.sha256(b"/".join(sorted(os.listdir(os.fsencode(folder))))).hexdigest()[:16]
    return ""


def _digest_of_sidecars(folder: str) -> str:
    digest = hashlib.sha256()
    with contextlib.suppress(OSError):
        for name in sorted(os.listdir(folder)):
            if name.endswith((".json", ".cls")):
                digest.update(repr(stamp(os.path.join(folder, name))).encode())
                heartbeat.beat()
    return digest.hexdigest()[:16]
