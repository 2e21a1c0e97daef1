"""Reads the images that an index lists: files, or members of tar files, on a disk or at an address."""

import contextlib
import errno
import hashlib
import itertools
import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial

import numpy as np
from numpy.typing import NDArray

from hvdtrain.data.decoding.decode import Decoding, Picture, is_turned, picture_of_file
from hvdtrain.data.decoding.files import Unreadable
from hvdtrain.data.formats.groups import Groups
from hvdtrain.data.formats.index import Entry, Index
from hvdtrain.data.formats.listing import SplitName
from hvdtrain.data.formats.read_ahead import read_ahead
from hvdtrain.data.formats.source import Reader, Shards, Source, require_modest, run_starts
from hvdtrain.errors import HvdtrainError
from hvdtrain.storage.cache import Piece
from hvdtrain.storage.file import RemoteFile
from hvdtrain.storage.remote_tree import RemoteTree
from hvdtrain.storage.tree import Tree
from hvdtrain.system import heartbeat, limits
from hvdtrain.system.text import extension

# Faults of one file. Any other, such as a stale mount, would soon make every image "unreadable".
_FAULTS_OF_ONE_FILE = (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ELOOP)
_LARGEST_SHARD = 8192  # images. A larger archive counts as several shards


class IndexedImages(Source):
    """What all sources with an index share. A subclass says how an image's bytes are read."""

    root: Tree

    def __init__(self, root: Tree, index: Index) -> None:
        self.root, self._index = root, index
        self._prefix = os.path.join(str(root), "")
        about = index.about
        self.label_names, self.numbers = about["label_names"], about["numbers"]
        # A pack's index has none of the following.
        self.notices, self.unexplained = about.get("notices", ()), about.get("unexplained", ())
        self.classes, self.tables = about.get("classes", ()), about.get("tables", ())
        self.names_by_id = about.get("names_by_id", {})

    def __len__(self) -> int:
        return len(self._index)

    @abstractmethod
    def _read(self, entry: Entry) -> bytes: ...

    def _read_one_off(self, entry: Entry) -> bytes:
        """Reads an image whose neighbours are not going to be read."""
        return self._read(entry)

    def _file_name(self, entry: Entry) -> str:
        return entry.name if entry.archive < 0 else self._index.about["archives"][entry.archive]

    def _path(self, entry: Entry) -> str:
        # Through bytes, so that the name is the one on the disk, whatever encoding the locale has.
        return self._prefix + os.fsdecode(self._file_name(entry).encode(errors="surrogateescape"))

    def readers(self, rows: Sequence[int], decoding: Decoding) -> Iterator[Reader]:
        entries = [self._index[row] for row in rows]
        for content, entry in zip(read_ahead(self._read, entries), entries, strict=True):
            yield partial(decoded, content, entry.label, decoding)

    def picture(self, row: int, decoding: Decoding) -> Picture:
        return picture_of_file(self._read_one_off(self._index[row]), decoding)

    def name(self, row: int) -> str:
        entry = self._index[row]
        return self._path(entry) if entry.archive < 0 else f"{self._path(entry)}:{entry.name}"

    def names(self) -> Iterable[str]:
        return (self._prefix + os.fsdecode(name) for name in self.relative_names())

    def relative_names(self) -> Iterable[bytes]:
        archives = [os.fsencode(name) for name in self._index.about["archives"]]
        if not archives:
            return self._index.names()
        numbers = self._index.ranges()[:, 0].tolist()
        return (b"%s:%s" % (archives[number], name) for number, name in zip(numbers, self._index.names(), strict=True))

    def archive_names(self) -> list[str]:
        return [self._prefix + name for name in self._index.about["archives"]]

    def labels(self) -> NDArray[np.integer]:
        return self._index.labels()

    def digest(self, content_of: Sequence[int]) -> bytes:
        digest = hashlib.sha256(self._index.about["digest"].encode())
        for content in read_ahead(self._read_one_off, [self._index[row] for row in content_of]):
            with contextlib.suppress(Unreadable):
                digest.update(content.result())
        return digest.digest()

    def shards(self) -> Shards | None:
        if not self._index.about["archives"]:
            return None
        archive, _, nbytes = self._index.ranges().T
        starts: list[int] = []
        for start, stop in itertools.pairwise([*run_starts(archive).tolist(), len(self)]):
            starts += [start] if stop - start <= _LARGEST_SHARD else range(start, stop, _LARGEST_SHARD // 4)
        return Shards(np.diff([*starts, len(self)]), np.add.reduceat(nbytes, starts))

    def is_turned(self, row: int) -> bool:
        return is_turned(self._read(self._index[row]))

    def splits(self) -> dict[SplitName, NDArray[np.int32]]:
        return self._index.splits()

    def groups(self) -> Groups | None:
        return self._index.groups()

    def passed_over(self) -> Mapping[tuple[str, str], int]:
        place = self._prefix + "".join(self._index.about["archives"][:1])
        return {(place, kind): count for kind, count in self._index.about.get("passed_over", {}).items()}

    def files(self, rows: Sequence[int], extensions: Sequence[str]) -> Iterator[bytes]:
        entries = (entry for entry in map(self._index.__getitem__, rows) if extension(entry.name) in extensions)
        for content in read_ahead(self._read_one_off, entries):
            with contextlib.suppress(Unreadable):
                yield content.result()


def decoded(content: Future[bytes], label: int, decoding: Decoding) -> tuple[Picture, int]:
    return picture_of_file(content.result(), decoding), label


class LocalImages(IndexedImages):
    def _read(self, entry: Entry) -> bytes:
        path = self._path(entry)
        try:
            with heartbeat.reading(path):
                if entry.archive >= 0:
                    return _read_member(path, entry)
                with open(path, "rb", buffering=0) as file:
                    require_modest(os.fstat(file.fileno()).st_size)
                    return file.read()
        except OSError as error:
            if entry.archive < 0 and error.errno in _FAULTS_OF_ONE_FILE and os.path.isdir(os.path.dirname(path)):
                raise Unreadable(str(error.strerror).lower()) from None
            raise HvdtrainError(f"Cannot read {path}: {error.strerror}. Check the disk or the mount.") from None

    def file_size(self, row: int) -> int:
        entry = self._index[row]
        try:
            return os.path.getsize(self._path(entry)) if entry.archive < 0 else 0
        except OSError:
            return 0


def _read_member(path: str, entry: Entry) -> bytes:
    require_modest(entry.size)
    archive = os.open(path, os.O_RDONLY)  # a file object would cost a small image a twentieth of its time
    try:
        return os.pread(archive, entry.size, entry.offset)
    finally:
        os.close(archive)


class RemoteImages(IndexedImages):
    root: RemoteTree

    def __init__(self, root: RemoteTree, index: Index) -> None:
        super().__init__(root, index)
        self.cache = root.cache

    def _location(self, entry: Entry) -> tuple[RemoteFile, int, int]:
        """Returns the object that holds an image, and the image's first and last offset in it."""
        file = self.root.remote_file(self._file_name(entry))
        return (file, 0, file.listed.size) if entry.archive < 0 else (file, entry.offset, entry.offset + entry.size)

    def _download(self, entry: Entry, *, fills_cache: bool) -> bytes:
        file, start, stop = self._location(entry)
        require_modest(stop - start)
        return file.read(start, stop, fills_cache=fills_cache)

    def _read(self, entry: Entry) -> bytes:
        return self._download(entry, fills_cache=self.fills_cache)

    def _read_one_off(self, entry: Entry) -> bytes:
        return self._download(entry, fills_cache=entry.archive < 0)

    def pieces(self, rows: Sequence[int]) -> Iterable[Piece]:
        if not self.fills_cache:
            return []
        blocks: dict[tuple[str, int], RemoteFile] = {}
        for file, start, stop in (self._location(self._index[row]) for row in rows):
            if stop - start <= limits.IMAGE_BYTES:
                blocks |= {(file.listed.key, offset): file for offset in file.starts(start, stop)}
        return [piece for (_, offset), file in blocks.items() for piece in file.pieces(offset, offset + 1)]

    def file_size(self, row: int) -> int:
        entry = self._index[row]
        return self.root.remote_file(entry.name).listed.size if entry.archive < 0 else 0
