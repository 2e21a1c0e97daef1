"""Indexed images that are read through the cache: those at an address, and those in Parquet files."""

import contextlib
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from hvdtrain.data.decoding.decode import Unreadable
from hvdtrain.data.formats import parquet
from hvdtrain.data.formats.index import Entry, Index
from hvdtrain.data.formats.listing import extension, is_image, stamp
from hvdtrain.data.formats.source import IndexedImages, Shards, require_modest, run_starts
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.storage import remote_tree
from hvdtrain.storage.cache import Piece, key_of
from hvdtrain.storage.file import RemoteFile
from hvdtrain.system import limits

_SPAN = struct.Struct("<2q")


class RemoteImages(IndexedImages):
    """Objects, or stretches of tar files."""

    def __init__(self, root: str, index: Index, holder: remote_tree.Mirror) -> None:
        super().__init__(root, index)
        self._mirror, self.cache = holder, holder.cache

    def _where(self, entry: Entry) -> tuple[RemoteFile, int, int]:
        file = self._mirror.file(self._path(entry))
        return (file, 0, file.listed.size) if entry.archive < 0 else (file, entry.offset, entry.offset + entry.size)

    def _read(self, entry: Entry, *, fills_cache: bool) -> bytes:
        file, start, stop = self._where(entry)
        require_modest(stop - start)
        return file.read(start, stop, fills_cache=fills_cache)

    def _bytes(self, entry: Entry) -> bytes:
        return self._read(entry, fills_cache=self.fills_cache)

    def _glimpse(self, entry: Entry) -> bytes:
        return self._read(entry, fills_cache=entry.archive < 0)

    def pieces(self, rows: Sequence[int]) -> Iterable[Piece]:
        blocks: dict[tuple[str, int], RemoteFile] = {}
        for file, start, stop in (self._where(self._index[row]) for row in rows if self.fills_cache):
            if stop - start <= limits.IMAGE_BYTES:
                blocks |= {(file.listed.key, at): file for at in file.starts(start, stop)}
        return [piece for (_, at), file in blocks.items() for piece in file.pieces(at, at + 1)]

    def name(self, row: int) -> str:
        return self._mirror.shown(super().name(row))


class ParquetImages(IndexedImages):
    """A row group can only be read whole. So it is read once, and kept as its images' offsets and then their bytes."""

    needs_cache = True

    def __init__(self, root: str, index: Index, holder: remote_tree.Mirror | None) -> None:
        super().__init__(root, index)
        self._mirror, self._cache = holder, remote_tree.cache()
        self.cache = self._cache
        self._footers: dict[int, Any] = {}
        paths = [os.path.join(root, name) for name in index.about["archives"]]
        self._versions = [(holder.store.root, holder.file(x).listed) if holder else (x, stamp(x)) for x in paths]
        if 2 * (largest := int(self.shards().nbytes.max())) > self._cache.limit:
            raise InputError(
                f"{root} has a row group of {limits.shown(largest)}, and the cache must hold two. Raise --cache-size."
            )

    def _unpacked(self, entry: Entry) -> list[Any]:
        path, file = self._path(entry), None
        limits.require_memory(3 * entry.size, f"A row group of {path}", "Write it with a smaller row_group_size.")
        if self._mirror:
            path, file = self._mirror.shown(path), self._mirror.file(path).open(fills_cache=False)
        elif (path, stamp(path)) != self._versions[entry.archive]:
            raise HvdtrainError(f"{path} has been replaced or deleted since the job began. Run the command again.")
        with parquet.reading(path, file or open(path, "rb"), self._footers.get(entry.archive)) as table:
            self._footers[entry.archive] = table.metadata
            column = self._index.about["columns"][entry.archive]
            images = parquet.column(table, entry.offset >> parquet.ROW_BITS, column).cast("large_binary")
            images = (images.fill_null(b"") if images.null_count else images).combine_chunks()
        _, offsets, content = images.buffers()
        ends = np.frombuffer(offsets, "<i8")[images.offset : images.offset + len(images) + 1]
        return [(ends + ends.nbytes).tobytes(), memoryview(content or b"")[: ends[-1]]]

    def _piece(self, entry: Entry) -> Piece:
        key = key_of(self._versions[entry.archive], entry.offset >> parquet.ROW_BITS)
        return Piece(key, entry.size, partial(self._unpacked, entry))

    def _bytes(self, entry: Entry) -> bytes:
        with self._cache.open(self._piece(entry)) as group:
            group.seek(8 * (entry.offset % (1 << parquet.ROW_BITS)))
            start, stop = _SPAN.unpack(group.read(_SPAN.size))
            if start == stop:
                raise Unreadable("its bytes are not in the Parquet file")
            require_modest(stop - start)
            group.seek(start)
            return group.read(stop - start)

    def pieces(self, rows: Sequence[int]) -> Iterable[Piece]:
        entries = map(self._index.__getitem__, rows)
        return map(self._piece, {(x.archive, x.offset >> parquet.ROW_BITS): x for x in entries}.values())

    def shards(self) -> Shards:
        archive, offset, nbytes = self._index.stretches().T
        starts = run_starts((archive << parquet.ROW_BITS) + (offset >> parquet.ROW_BITS))
        return Shards(np.diff([*starts, len(self)]), nbytes[starts])

    def name(self, row: int) -> str:
        return self._mirror.shown(super().name(row)) if self._mirror else super().name(row)

    def digest(self, content_of: Sequence[int]) -> bytes:
        """The index has each row group's size, which stands in for content that would cost a row group an image."""
        return super().digest(())

    def files(self, rows: Sequence[int], extensions: Sequence[str]) -> Iterator[bytes]:
        """Of the first row group alone. Its images may have no names."""
        entries = map(self._index.__getitem__, range(min(len(rows), self.shards().sizes[0])))
        for entry in entries:
            if extension(entry.name) in extensions or not is_image(entry.name):
                with contextlib.suppress(Unreadable):
                    yield self._bytes(entry)


def indexed(root: str, index: Index) -> IndexedImages:
    holder = remote_tree.holding(root)
    if index.about.get("columns"):
        return ParquetImages(root, index, holder)
    return RemoteImages(root, index, holder) if holder else IndexedImages(root, index)
