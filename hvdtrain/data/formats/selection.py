"""Images that a manifest file picks from other sources, in an order and with labels of its own."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from hvdtrain.data.decoding.decode import Decoding, Picture
from hvdtrain.data.formats.groups import Groups
from hvdtrain.data.formats.index import Index
from hvdtrain.data.formats.listing import SplitName
from hvdtrain.data.formats.source import Reader, Shards, Source, run_starts
from hvdtrain.storage.cache import Piece


class SelectedImages(Source):
    """Takes the labels, splits and groups from `index`. `picks` has each image's source, and its row in that."""

    def __init__(self, sources: Sequence[Source], picks: NDArray[np.int32], index: Index) -> None:
        self._sources, self._picks, self._index = sources, picks, index
        self.label_names, self.numbers = index.about["label_names"], index.about["numbers"]
        self.classes, self.tables = index.about["classes"], index.about["tables"]
        self._labels = index.labels()
        splits = b"".join(name.encode() + rows.tobytes() for name, rows in index.splits().items())
        self._digest = hashlib.sha256(picks.tobytes() + self._labels.tobytes() + splits).digest()
        self.cache = next((source.cache for source in sources if source.cache), None)
        self.needs_cache = any(source.needs_cache for source in sources)

    def __len__(self) -> int:
        return len(self._picks)

    def _runs(self, rows: Sequence[int]) -> Iterator[tuple[Source, list[int]]]:
        """Cuts rows into runs that come from one source, and yields each source with its own rows."""
        for number, picks in itertools.groupby(self._picks[list(rows)].tolist(), lambda pick: pick[0]):
            source = self._sources[number]
            source.fills_cache = self.fills_cache
            yield source, [row for _, row in picks]

    def _pick(self, row: int) -> tuple[Source, int]:
        number, own_row = self._picks[row].tolist()
        return self._sources[number], own_row

    def readers(self, rows: Sequence[int], decoding: Decoding) -> Iterator[Reader]:
        readers = (read for source, own in self._runs(rows) for read in source.readers(own, decoding))
        return (partial(_relabelled, read, int(self._labels[row])) for read, row in zip(readers, rows, strict=True))

    def name(self, row: int) -> str:
        source, own_row = self._pick(row)
        return source.name(own_row)

    def unique_names(self) -> Iterable[str]:
        return (name.decode(errors="surrogateescape") for name in self._index.names())

    def relative_names(self) -> Iterable[bytes]:
        names = [list(source.relative_names()) for source in self._sources]
        return (names[number][row] for number, row in self._picks.tolist())

    def labels(self) -> NDArray[np.integer]:
        return self._labels

    def digest(self, content_of: Sequence[int]) -> bytes:
        of_content = b"".join(source.digest(own) for source, own in self._runs(content_of))
        return hashlib.sha256(self._digest + of_content).digest()

    def shards(self) -> Shards | None:
        parts = [shards for source in self._sources if (shards := source.shards())]
        if len(parts) < len(self._sources):
            return None
        first_rows = np.cumsum([0, *map(len, self._sources)])
        ends = np.cumsum(np.concatenate([part.sizes for part in parts]))
        shard_of = np.searchsorted(ends, first_rows[self._picks[:, 0]] + self._picks[:, 1], side="right")
        starts = run_starts(shard_of)
        if len(starts) > len(np.unique(shard_of)):  # the order jumps between shards, so they cannot be streamed
            return None
        nbytes = np.concatenate([part.nbytes for part in parts])
        return Shards(np.diff([*starts, len(self)]), nbytes[shard_of[starts]])

    def pieces(self, rows: Sequence[int]) -> Iterable[Piece]:
        return [piece for source, own in self._runs(rows) for piece in source.pieces(own)]

    def is_turned(self, row: int) -> bool:
        source, own_row = self._pick(row)
        return source.is_turned(own_row)

    def splits(self) -> dict[SplitName, NDArray[np.int32]]:
        return self._index.splits()

    def groups(self) -> Groups | None:
        return self._index.groups()

    def files(self, rows: Sequence[int], extensions: Sequence[str]) -> Iterator[bytes]:
        return (content for source, own in self._runs(rows) for content in source.files(own, extensions))

    def file_size(self, row: int) -> int:
        source, own_row = self._pick(row)
        return source.file_size(own_row)


def _relabelled(read: Reader, label: int) -> tuple[Picture, int]:
    return read()[0], label
