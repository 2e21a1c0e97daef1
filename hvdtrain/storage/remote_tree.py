"""A folder of empty files that stands for what an address holds, so that layouts and labels are found as on a disk.

Whatever reads a data file's content goes through `opened`, `local` or `remote_file`, and whatever shows a path
through `shown`. For a path on a disk they change nothing.
"""

import contextlib
import functools
import hashlib
import json
import os
import posixpath
import shutil
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hvdtrain.errors import InputError
from hvdtrain.storage import file, patterns
from hvdtrain.storage.cache import Cache, key_of
from hvdtrain.storage.file import RemoteFile
from hvdtrain.storage.store import Object, Store, locate
from hvdtrain.system import files, heartbeat, limits
from hvdtrain.system.address import is_address, public
from hvdtrain.system.resources import cache_folder, made_once

_KEEP_SECONDS = 90 * 24 * 3600  # a mirror of what the address no longer holds, from its last use
_looking_up = threading.Lock()


@dataclass(frozen=True)
class Mirror:
    store: Store
    folder: str  # the key that `root` stands for
    home: Path
    cache: Cache

    @property
    def root(self) -> str:
        """It has the folder's own name, which may say that it is a split."""
        return f"{self.home}/tree/{posixpath.basename(self.folder) or 'data'}"

    def file(self, path: str) -> RemoteFile:
        key = posixpath.join(self.folder, os.fsencode(path[len(self.root) + 1 :]).decode())
        return RemoteFile(self.store, _looked_up(self.home, key), self.cache)

    def shown(self, text: str) -> str:
        return text.replace(self.root, self.store.address(self.folder))


@functools.cache
def _catalogue(home: Path, process: int) -> sqlite3.Connection:
    return sqlite3.connect(f"{(home / 'objects').absolute().as_uri()}?immutable=1", uri=True, check_same_thread=False)


@functools.lru_cache(4096)
def _looked_up(home: Path, key: str) -> Object:
    with _looking_up:
        row = _catalogue(home, os.getpid()).execute("SELECT * FROM objects WHERE key = ?", [key]).fetchone()
    if not row:
        raise FileNotFoundError(2, "No such file or directory", key)
    return Object(*row)


@dataclass
class _Job:
    """What this process has opened since `begin`."""

    cache_size: int | None = None
    began: float = field(default_factory=time.time)
    paths: dict[str, str] = field(default_factory=dict)  # by address or pattern
    mirrors: list[Mirror] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)  # to show, by the paths of copies and links

    @functools.cached_property
    def cache(self) -> Cache:
        return Cache(self.cache_size)


_job = _Job()


def begin(cache_size: int | None) -> None:
    """Each job lists its addresses anew, once on each host."""
    global _job
    _job = _Job(cache_size)


def cache() -> Cache:
    return _job.cache


def _build(found: patterns.Found, mirror: Mirror) -> None:
    names = {one.key[len(found.folder) :].lstrip("/") for one in found.objects}
    for folder in {posixpath.dirname(name) for name in names}:
        os.makedirs(_on_disk(mirror, folder), exist_ok=True)
    blank = b""
    for name in names:
        path = _on_disk(mirror, name)
        try:
            os.link(blank, path)  # so that a million names take no million inodes
        except FileExistsError:  # a folder has its name too
            continue
        except OSError:
            os.close(os.open(blank := path, os.O_CREAT, 0o666))
    with contextlib.closing(sqlite3.connect(mirror.home / "objects")) as catalogue, catalogue:
        catalogue.execute("CREATE TABLE objects (key TEXT PRIMARY KEY, size INTEGER, version TEXT) WITHOUT ROWID")
        catalogue.executemany("INSERT INTO objects VALUES (?, ?, ?)", found.objects)


def _on_disk(mirror: Mirror, name: str) -> bytes:
    return os.path.join(os.fsencode(mirror.root), name.encode())


def _listed_once(store: Store, key: str, flag: str, homes: Path) -> tuple[Path, str, str]:
    """The mirror's home, its folder and its one file. Of a host's workers, the first lists and the others wait."""
    latest = homes / "latest"
    with files.locked(homes / "lock"):
        if not (store.can_list and latest.exists() and latest.stat().st_mtime > _job.began):
            found = patterns.find(store, key, flag)
            digest = hashlib.sha256()
            for one in found.objects:
                digest.update(ascii(one).encode())
            home = homes / digest.hexdigest()[:16]
            made_once(home, lambda unfinished: _build(found, Mirror(store, found.folder, unfinished, cache())))
            home.touch()
            files.write_text(latest, json.dumps([home.name, found.folder, found.file]))
            for old in homes.iterdir():
                if old.is_dir() and time.time() - old.stat().st_mtime > _KEEP_SECONDS:
                    shutil.rmtree(old, ignore_errors=True)
        name, folder, one_file = json.loads(latest.read_bytes())
    return homes / name, folder, one_file


@heartbeat.doing("working", "listing the data")
def _mirrored(address: str, flag: str) -> str:
    store, key = locate(address)
    homes = cache_folder("mirrors").absolute() / key_of(address)
    try:
        homes.mkdir(exist_ok=True)
        home, folder, one_file = _listed_once(store, key, flag, homes)
    except (OSError, sqlite3.Error) as error:
        raise InputError(f"The names in {address} cannot be kept in {homes} ({error}). Check HVDTRAIN_CACHE.") from None
    _job.mirrors.append(mirror := Mirror(store, folder, home, cache()))
    return os.path.join(mirror.root, one_file).rstrip("/")


def _linked(pattern: str, flag: str) -> str:
    """A folder of links to the files on a disk that the pattern names."""
    paths, folder = patterns.on_disk(pattern, flag), os.path.abspath(patterns.fixed_folder(pattern))
    name = os.path.basename(folder) or "data"

    def link(home: Path) -> None:
        for path in paths:
            (own := home / name / os.path.relpath(path, folder)).parent.mkdir(parents=True, exist_ok=True)
            own.symlink_to(os.path.abspath(path))

    root = str(made_once(cache_folder("mirrors").absolute() / key_of(folder, os.getcwd(), paths), link) / name)
    _job.names[root] = folder
    return root


def _once(text: str, make: Callable[[str], str]) -> str:
    if (text := public(text)) not in _job.paths:
        _job.paths[text] = make(text)
    return _job.paths[text]


def folder_for(text: str, flag: str) -> str:
    """A path in place of an address or a pattern of images."""
    if is_address(public(text)):
        return _once(text, lambda address: _mirrored(address, flag))
    is_pattern = patterns.is_pattern(text) and not os.path.exists(text)
    return _once(text, lambda pattern: _linked(pattern, flag)) if is_pattern else text


def file_for(text: str, flag: str) -> str:
    """A path in place of the address of a label or class file."""

    def copied(address: str) -> str:
        path = str(file.download(address, flag, limits.LABEL_FILE_BYTES))
        _job.names[path] = address
        return path

    return _once(text, copied) if is_address(text) else text


def mirrors() -> list[Mirror]:
    return _job.mirrors


def holding(path: str | Path) -> Mirror | None:
    return next((mirror for mirror in _job.mirrors if f"{path}/".startswith(f"{mirror.root}/")), None)


def remote_file(path: str | Path) -> RemoteFile | None:
    return mirror.file(str(path)) if (mirror := holding(path)) else None


def opened(path: str | Path, *, fills_cache: bool = False) -> Any:
    return remote.open(fills_cache=fills_cache) if (remote := remote_file(path)) else open(path, "rb")


def size(path: str | Path) -> int:
    return remote.listed.size if (remote := remote_file(path)) else os.path.getsize(path)


def local(path: str | Path, most_bytes: int | None = None) -> str:
    """The path of a file with the real content."""
    if not (remote := remote_file(path)):
        return str(path)
    copy = str(file.copy_of(remote.store, remote.listed, most_bytes))
    _job.names[copy] = remote.address
    return copy


def shown(text: str) -> str:
    for mirror in _job.mirrors:
        text = mirror.shown(text)
    for path, name in _job.names.items():
        text = text.replace(path, name)
    return text


@contextlib.contextmanager
def naming_addresses() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.args = (shown(str(error)),)
        raise
