"""Reads the images in Parquet files.

A row group can only be read whole. So it is read once, and kept in the cache as its images' offsets and their bytes.
"""

import contextlib
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from hvdtrain.data.decoding.files import Unreadable
from hvdtrain.data.formats import parquet
from hvdtrain.data.formats.changes import stamp
from hvdtrain.data.formats.index import Entry, Index
from hvdtrain.data.formats.indexed import IndexedImages
from hvdtrain.data.formats.listing import is_image
from hvdtrain.data.formats.parquet import ROW_BITS
from hvdtrain.data.formats.source import Shards, require_modest, run_starts
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.storage.cache import Cache, Piece, key_of
from hvdtrain.storage.remote_tree import RemoteTree
from hvdtrain.storage.tree import Tree
from hvdtrain.system import limits
from hvdtrain.system.text import extension

_START_AND_STOP = struct.Struct("<2q")


class ParquetImages(IndexedImages):
    needs_cache = True
    cache: Cache

    def __init__(self, root: Tree, index: Index, cache: Cache) -> None:
        super().__init__(root, index)
        self.cache = cache
        self._footers: dict[int, Any] = {}
        self._versions = [_version(root / name) for name in index.about["archives"]]
        largest = int(self.shards().nbytes.max())
        if 2 * largest > cache.limit:
            raise InputError(
                f"{root} has a row group of {limits.shown(largest)}, and the cache must hold two. Raise --cache-size."
            )

    def _unpack_row_group(self, entry: Entry) -> list[Any]:
        file = self.root / self._file_name(entry)
        limits.require_memory(3 * entry.size, f"A row group of {file}", "Write it with a smaller row_group_size.")
        if _version(file) != self._versions[entry.archive]:
            raise HvdtrainError(f"{file} has been replaced or deleted since the job began. Run the command again.")
        with parquet.reading(file, self._footers.get(entry.archive)) as table:
            self._footers[entry.archive] = table.metadata
            column = self._index.about["image_columns"][entry.archive]
            images = parquet.column(table, entry.offset >> ROW_BITS, column).cast("large_binary")
            images = (images.fill_null(b"") if images.null_count else images).combine_chunks()
        _, offsets, content = images.buffers()
        ends = np.frombuffer(offsets, "<i8")[images.offset : images.offset + len(images) + 1]
        return [(ends + ends.nbytes).tobytes(), memoryview(content or b"")[: ends[-1]]]

    def _piece(self, entry: Entry) -> Piece:
        key = key_of(self._versions[entry.archive], entry.offset >> ROW_BITS)
        return Piece(key, entry.size, partial(self._unpack_row_group, entry))

    def _read(self, entry: Entry) -> bytes:
        with self.cache.open(self._piece(entry)) as row_group:
            row_group.seek(8 * (entry.offset % (1 << ROW_BITS)))
            start, stop = _START_AND_STOP.unpack(row_group.read(_START_AND_STOP.size))
            if start == stop:
                raise Unreadable("its bytes are not in the Parquet file")
            require_modest(stop - start)
            row_group.seek(start)
            return row_group.read(stop - start)

    def pieces(self, rows: Sequence[int]) -> Iterable[Piece]:
        entries = map(self._index.__getitem__, rows)
        one_of_each_row_group = {(entry.archive, entry.offset >> ROW_BITS): entry for entry in entries}
        return map(self._piece, one_of_each_row_group.values())

    def unique_names(self) -> Iterable[str]:
        # Rows may share a name, and those without a label are not here to be counted. So a name gets its position.
        for name, offset in zip(self.names(), self._index.ranges()[:, 1].tolist(), strict=True):
            row_group, row = divmod(offset, 1 << ROW_BITS)
            yield name if re.search(r"\.parquet:row \d+$", name) else f"{name}#{row_group}.{row}"

    def shards(self) -> Shards:
        archive, offset, nbytes = self._index.ranges().T
        starts = run_starts((archive << ROW_BITS) + (offset >> ROW_BITS))
        return Shards(np.diff([*starts, len(self)]), nbytes[starts])

    def digest(self, content_of: Sequence[int]) -> bytes:
        # One image would cost a whole row group. The row groups' sizes, which the index has, stand in for the content.
        return super().digest(())

    def files(self, rows: Sequence[int], extensions: Sequence[str]) -> Iterator[bytes]:
        """Yields as many encoded images as there are rows, but all from the first row group, to save reading others."""
        for row in range(min(len(rows), self.shards().sizes[0])):
            entry = self._index[row]
            if extension(entry.name) in extensions or not is_image(entry.name):  # it may have no name
                with contextlib.suppress(Unreadable):
                    yield self._read(entry)


def _version(file: Tree) -> tuple[Any, ...]:
    if isinstance(file, RemoteTree):
        return file.store.root, file.remote_file().listed
    return file.path, stamp(file.path)
