"""WebDataset shards at an address, whose lengths a file beside them gives. Each is indexed only when it is needed."""

import bisect
import contextlib
import functools
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hvdtrain.data.decoding.decode import Decoding, Picture, is_turned, picture_of_file
from hvdtrain.data.formats import shard_index, tars
from hvdtrain.data.formats.index_cache import code_version
from hvdtrain.data.formats.indexed import decoded
from hvdtrain.data.formats.read_ahead import read_ahead
from hvdtrain.data.formats.sample_labels import Fields
from hvdtrain.data.formats.shard_index import ShardScan
from hvdtrain.data.formats.source import Reader, Shards, Source
from hvdtrain.errors import InputError
from hvdtrain.storage.cache import Cache, Piece, key_of
from hvdtrain.storage.patterns import COUNT_FILES
from hvdtrain.storage.remote_tree import RemoteTree
from hvdtrain.storage.tree import Tree
from hvdtrain.system import files, limits
from hvdtrain.system.text import extension, is_number

_MOST_FOR_NAMES = 4 << 30  # bytes of shards that are fetched only to name some of their images


class ShardLengths(NamedTuple):
    file: Tree  # that gives them
    of_shards: dict[str, int]  # in images, by the shard's path from that file's folder


def stated_lengths(folder: Tree) -> Iterator[ShardLengths]:
    """Yields what timm's _info.json or OpenCLIP's sizes.json says, in the folder or in the one above."""
    for file in (place / name for place in (folder, folder.parent) for name in COUNT_FILES):
        if not file.is_file():
            continue
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
            path = file.on_disk(limits.CLASS_FILE_BYTES)
            stated = json.loads(files.read_text(path, "The file", limits.CLASS_FILE_BYTES))
            if "splits" in stated:
                pairs = (zip(x["filenames"], x["shard_lengths"], strict=False) for x in stated["splits"].values())
                stated = dict(itertools.chain(*pairs))
            yield ShardLengths(file, {name: length for name, length in stated.items() if type(length) is int})


def lengths_of(folder: Tree, shards: Sequence[str]) -> ShardLengths | None:
    """Returns the lengths of these shards, by their names, if a file beside them has plausible ones for all."""
    for file, stated in stated_lengths(folder):
        prefix = "" if file.parent == folder else f"{folder.name}/"
        lengths = {name: stated.get(prefix + name, -1) for name in shards}
        if all(0 <= length <= (folder / name).size() for name, length in lengths.items()):
            return ShardLengths(file, lengths)
    return None


def sample_scans(folder: Tree, shards: Sequence[str], fields: Fields) -> list[ShardScan]:
    """Returns the tasks that list the two shards which are read before training, to see what the labels are like."""
    return tars.scans([folder / shards[number] for number in _sampled(len(shards))], fields)


def _sampled(shards: int) -> list[int]:
    return sorted({0, shards // 2})


class _Image(NamedTuple):
    shard: int
    name: str
    label: str | None
    offset: int
    size: int


class CountedShards(Source):
    """Shards whose labels are taken to be the numbers below `classes`. Each label is checked when it is read."""

    numbers = "positions"
    root: RemoteTree
    cache: Cache

    def __init__(self, folder: RemoteTree, lengths: ShardLengths, classes: int, fields: Fields) -> None:
        self.root, self.cache, self._fields = folder, folder.cache, fields
        self.label_names = list(map(str, range(classes)))
        self._names, self._lengths_file = list(lengths.of_shards), str(lengths.file)
        self._files = [folder.remote_file(name) for name in self._names]
        self._starts = [0, *itertools.accumulate(lengths.of_shards.values())]
        self._sample: list[_Image] = []
        self.has_groups = False
        contents = shard_index.results(sample_scans(folder, self._names, fields))
        for shard, (members, _) in zip(_sampled(len(self._names)), contents, strict=True):
            self._sample += self._images_of(shard, members)
            stated = {pair for member in members for pair in (tars.Member(*member).groups or {}).items()}
            self.has_groups |= len(stated) > 1  # one pair is only the split that all its samples are in

    @property
    def has_numbered_labels(self) -> bool:
        """Whether the labels of the sampled shards are all numbers of classes."""
        return all(self._is_a_class(image.label) for image in self._sample)

    def __len__(self) -> int:
        return self._starts[-1]

    def _is_a_class(self, label: str | None) -> bool:
        return label is not None and is_number(label) and int(label) < len(self.label_names)

    def _images_of(self, shard: int, members: list[Any]) -> list[_Image]:
        expected = self._starts[shard + 1] - self._starts[shard]
        if len(members) != expected:
            raise InputError(
                f"{self._files[shard].address} holds {len(members):,} images, but {self._lengths_file} says "
                f"{expected:,}. Correct that file, or delete it."
            )
        return [_Image(shard, name, label, offset, size) for name, label, offset, size, _ in members]

    def _table_of_contents(self, shard: int) -> Piece:
        def make() -> list[bytes]:
            members, _ = tars.contents(self.root / self._names[shard], self._fields, fills_cache=self.fills_cache)
            return [json.dumps(members).encode()]

        file, size = self._files[shard], 64 * (self._starts[shard + 1] - self._starts[shard])
        return Piece(key_of("members", code_version(), self._fields, file.store.root, *file.listed), size, make)

    def _shard_of(self, row: int) -> int:
        return bisect.bisect(self._starts, row) - 1

    def _image(self, row: int) -> _Image:
        shard = self._shard_of(row)
        return _images_in(self, shard)[row - self._starts[shard]]

    def _label(self, image: _Image) -> int:
        if image.label and self._is_a_class(image.label):
            return int(image.label)
        problem = "no label"
        if image.label:
            problem = f"the label {image.label}, but the classes run from 0 to {len(self.label_names) - 1}"
        raise InputError(
            f"{self._files[image.shard].address}:{image.name} has {problem}. Correct it, or start a new run with "
            "--num-classes N."
        )

    def _read(self, image: _Image, *, is_one_off: bool = False) -> bytes:
        fills_cache = self.fills_cache and not is_one_off
        return self._files[image.shard].read(image.offset, image.offset + image.size, fills_cache=fills_cache)

    def readers(self, rows: Sequence[int], decoding: Decoding) -> Iterator[Reader]:
        images = [self._image(row) for row in rows]
        for content, image in zip(read_ahead(self._read, images), images, strict=True):
            yield partial(decoded, content, self._label(image), decoding)

    def pieces(self, rows: Sequence[int]) -> Iterable[Piece]:
        for shard in dict.fromkeys(map(self._shard_of, rows)):
            if self.fills_cache:
                yield from self._files[shard].pieces(0, self._files[shard].listed.size)
            yield self._table_of_contents(shard)

    def shards(self) -> Shards:
        sizes, nbytes = np.diff(self._starts), np.array([file.listed.size for file in self._files])
        return Shards(sizes[sizes > 0], nbytes[sizes > 0])

    def name(self, row: int) -> str:
        image = self._image(row)
        return f"{self._files[image.shard].address}:{image.name}"

    def archive_names(self) -> list[str]:
        return [file.address for file in self._files]

    def labels(self) -> NDArray[np.integer]:
        return np.array([self._label(self._image(row)) for row in range(len(self))])

    def known_labels(self) -> NDArray[np.integer]:
        return np.array([self._label(image) for image in self._sample])

    def labels_at_hand(self, rows: Sequence[int]) -> list[int]:
        """A host knows the members only of the shards that it has read. It fetches a few more, and then stops."""
        budget = min(_MOST_FOR_NAMES, int(self.shards().nbytes.sum()) // 50)
        known: set[int] = set()
        for place, shard in enumerate(map(self._shard_of, rows)):
            if shard not in known and not self.cache.has(self._table_of_contents(shard)):
                budget -= self._files[shard].listed.size
            if budget < 0:
                rows = rows[:place]
                break
            known.add(shard)
        by_row = {row: self._label(self._image(row)) for row in sorted(rows)}
        return [by_row[row] for row in rows]

    def picture(self, row: int, decoding: Decoding) -> Picture:
        return picture_of_file(self._read(self._image(row), is_one_off=True), decoding)

    def digest(self, content_of: Sequence[int]) -> bytes:
        return hashlib.sha256(json.dumps([self._starts, self.shards().nbytes.tolist(), self._sample]).encode()).digest()

    def is_turned(self, row: int) -> bool:
        return is_turned(self._read(self._image(row)))

    def files(self, rows: Sequence[int], extensions: Sequence[str]) -> Iterator[bytes]:
        images = (image for image in self._sample if extension(image.name) in extensions)
        return (content.result() for content in read_ahead(partial(self._read, is_one_off=True), images))


@functools.lru_cache(256)
def _images_in(source: CountedShards, shard: int) -> list[_Image]:
    with source.cache.open(source._table_of_contents(shard)) as table:
        return source._images_of(shard, json.loads(table.read()))
