"""Keeps each index in the cache, and builds it again when the data or the code that reads data has changed."""

import contextlib
import functools
import hashlib
import secrets
import socket
import time
from collections.abc import Callable
from pathlib import Path

from hvdtrain.data.formats import changes
from hvdtrain.data.formats.index import Index, encode
from hvdtrain.data.formats.listing import Listing
from hvdtrain.errors import InputError
from hvdtrain.system import files
from hvdtrain.system.resources import cache_folder

_KEEP_OWN_SECONDS, _KEEP_OTHERS_SECONDS = 3600, 90 * 24 * 3600
_READING_CODE = (
    *(f"data/{folder}/*.py" for folder in ("discovery", "formats", "layouts", "tables")),
    *("storage/tree.py", "system/files.py", "system/text.py"),
)
_KEPT_OF_A_LISTING = (
    *("notices", "unexplained", "passed_over", "tables", "classes", "names_by_id"),
    *("image_columns", "containers", "common_folder"),
)


@functools.cache
def code_version() -> str:
    """Returns a hash of the code that reads data, so that a mended rule reaches what old caches hold."""
    package = Path(__file__).parents[2]
    modules = [path for pattern in _READING_CODE for path in sorted(package.glob(pattern))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in modules)).hexdigest()


def cached(key: object, scan: Callable[[], Listing]) -> Index:
    """Returns the index of what `scan` lists. One process of a host builds it, and the others wait and read it.

    The `repr` of `key` must hold everything that the scan depends on, apart from the files that it reads.
    """
    folder, prefix, asked_at = cache_folder("index-2"), _short_hash((code_version(), key)), time.time()
    try:
        with files.locked(folder / f"{prefix}.lock"):
            # There may be several: hosts that share a cache can each have their own copy of the data at one path.
            paths = sorted(folder.glob(f"{prefix}-*.index"), reverse=True)
            current = _first_current(paths, asked_at)
            for path in paths:
                _delete_if_unused(path)
            return _build(folder, prefix, scan) if current is None else current
    except OSError as error:
        if not str(error.filename or folder).startswith(str(folder)):
            raise
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Set HVDTRAIN_CACHE to another folder.") from None


def _first_current(paths: list[Path], asked_at: float) -> Index | None:
    for path in paths:
        with contextlib.suppress(OSError, ValueError, KeyError):
            index, mark = Index(path), _use_mark(path)
            was_just_checked = mark.exists() and mark.stat().st_mtime > asked_at
            if changes.is_unchanged(index.about["watched"], was_just_checked=was_just_checked):
                mark.touch()
                return index
    return None


def _build(folder: Path, prefix: str, scan: Callable[[], Listing]) -> Index:
    listing = scan()
    listing.by_folder.clear()  # to free its memory
    about = {name: getattr(listing, name) for name in _KEPT_OF_A_LISTING}
    content = encode(listing, watched=listing.watched.record(len(listing.names)), **about)
    # A new name each time. On NFS, a file that another host replaces goes stale under those who have it open.
    path = folder / f"{prefix}-{time.time_ns()}-{secrets.token_hex(4)}.index"
    with files.replacing(path) as file:
        file.write(content)
    _use_mark(path).touch()
    return Index(path)


def _use_mark(path: Path) -> Path:
    """Returns the file whose time stamp says when this host last began to use an index."""
    return path.with_suffix(f".{_short_hash(socket.gethostname())}.used")


def _delete_if_unused(path: Path) -> None:
    """Deletes an index that this host has stopped using, unless a job on another host may still be reading it."""
    with contextlib.suppress(OSError):  # another host is doing the same
        marks = list(path.parent.glob(f"{path.stem}.*.used"))
        for mark in marks or [path]:
            kept_seconds = _KEEP_OWN_SECONDS if mark in (path, _use_mark(path)) else _KEEP_OTHERS_SECONDS
            if time.time() - mark.stat().st_mtime <= kept_seconds:
                return
        for unused in (path, *marks):
            unused.unlink()


def _short_hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
