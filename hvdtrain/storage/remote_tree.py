"""The objects at an address as a tree. They are listed once for each job and host, into a small database."""

import contextlib
import errno
import functools
import hashlib
import json
import os
import posixpath
import shutil
import sqlite3
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, cast

from hvdtrain.errors import InputError
from hvdtrain.storage import file, patterns
from hvdtrain.storage.cache import Cache, key_of
from hvdtrain.storage.file import RemoteFile
from hvdtrain.storage.store import Object, Store
from hvdtrain.storage.stores import locate
from hvdtrain.storage.tree import Contents, Tree
from hvdtrain.system import files, heartbeat
from hvdtrain.system.resources import cache_folder, made_once

_KEEP_SECONDS = 90 * 24 * 3600  # for which an outdated listing stays, since a long job may still be using it
_SCHEMA = """
CREATE TABLE objects (folder TEXT, name TEXT, size INTEGER, version TEXT, PRIMARY KEY (folder, name)) WITHOUT ROWID;
CREATE TABLE folders (folder TEXT, name TEXT, PRIMARY KEY (folder, name)) WITHOUT ROWID;
"""
_querying = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class RemoteTree(Tree):
    """A folder or file at an address, as it was when it was listed. Its path is the key within the store."""

    database: Path  # its name holds a hash of the listing, so other content has another path
    store: Store = field(repr=False, compare=False)
    cache: Cache = field(repr=False, compare=False)

    def __str__(self) -> str:
        return self.store.address(self.path)

    def _list(self) -> Contents:
        folders = _query(self.database, "SELECT name FROM folders WHERE folder = ?", self.path)
        objects = _query(self.database, "SELECT name FROM objects WHERE folder = ?", self.path)
        return Contents([name for (name,) in folders], [name for (name,) in objects])

    def is_folder(self) -> bool:
        query = "SELECT 1 FROM folders WHERE folder = ? AND name = ?"
        return not self.path or bool(_query(self.database, query, *posixpath.split(self.path)))

    def is_file(self) -> bool:
        return _listed_object(self.database, self.path) is not None

    def remote_file(self, name: str = "") -> RemoteFile:
        """Returns this file, or the one of that name below this folder, for reading through the cache."""
        key = posixpath.join(self.path, name) if name else self.path
        if not (listed := _listed_object(self.database, key)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), key)
        return RemoteFile(self.store, listed, self.cache)

    def size(self) -> int:
        return self.remote_file().listed.size

    def open(self, *, fills_cache: bool = False) -> BinaryIO:
        return cast(BinaryIO, self.remote_file().open(fills_cache=fills_cache))

    def on_disk(self, most_bytes: int | None = None) -> str:
        return str(file.copy_of(self.store, self.remote_file().listed, most_bytes))


@functools.cache
def _connection(database: Path, process: int) -> sqlite3.Connection:
    return sqlite3.connect(f"{database.as_uri()}?immutable=1", uri=True, check_same_thread=False)


def _query(database: Path, query: str, *values: str) -> list[Any]:
    with _querying:
        return _connection(database, os.getpid()).execute(query, values).fetchall()


@functools.lru_cache(4096)
def _listed_object(database: Path, key: str) -> Object | None:
    rows = _query(database, "SELECT size, version FROM objects WHERE folder = ? AND name = ?", *posixpath.split(key))
    return Object(key, *rows[0]) if rows else None


@heartbeat.doing("working", "listing the data")
def listed(address: str, flag: str, cache: Cache, not_before: float) -> RemoteTree:
    """Lists an address, unless another worker on this host has done so since the time `not_before`."""
    store, key = locate(address)
    home = cache_folder("listings").absolute() / key_of(address)
    latest = home / "latest"
    try:
        home.mkdir(exist_ok=True)
        with files.locked(home / "lock"):
            # A web server is asked again by each worker, since its answers show whether it serves ranges.
            if not (store.can_list and latest.exists() and latest.stat().st_mtime > not_before):
                found = patterns.find(store, key, flag)
                path = posixpath.join(found.folder, found.file).rstrip("/")
                files.write_text(latest, json.dumps([_save(found.objects, home), path]))
            name, path = json.loads(latest.read_bytes())
    except (OSError, sqlite3.Error) as error:
        raise InputError(f"The names in {address} cannot be kept in {home} ({error}). Check HVDTRAIN_CACHE.") from None
    database = home / name / "objects"
    return RemoteTree(path, is_selection=patterns.is_pattern(key), database=database, store=store, cache=cache)


def _save(objects: list[Object], home: Path) -> str:
    """Keeps a listing in a folder of its own, and returns that folder's name."""
    digest = hashlib.sha256()
    for one in objects:
        digest.update(ascii(one).encode())
    folder = made_once(home / digest.hexdigest()[:16], functools.partial(_write_database, objects))
    folder.touch()
    for old in home.iterdir():
        if old.is_dir() and time.time() - old.stat().st_mtime > _KEEP_SECONDS:
            shutil.rmtree(old, ignore_errors=True)
    return folder.name


def _write_database(objects: list[Object], folder: Path) -> None:
    folders: set[str] = set()
    for path in {posixpath.dirname(one.key) for one in objects}:
        while path and path not in folders:
            folders.add(path)
            path = posixpath.dirname(path)
    rows = ((*posixpath.split(one.key), one.size, one.version) for one in objects if one.key not in folders)
    folder.mkdir()
    with contextlib.closing(sqlite3.connect(folder / "objects")) as database, database:
        database.executescript(_SCHEMA)
        database.executemany("INSERT INTO objects VALUES (?, ?, ?, ?)", rows)
        database.executemany("INSERT INTO folders VALUES (?, ?)", map(posixpath.split, folders))
