"""WebDataset shards at an address, whose lengths a file beside them gives. Each is indexed only when it is needed."""

import bisect
import contextlib
import functools
import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hvdtrain.data.decoding.decode import Decoding, Picture, is_turned, open_picture
from hvdtrain.data.formats import tars
from hvdtrain.data.formats.listing import extension, is_number
from hvdtrain.data.formats.read_ahead import read_ahead
from hvdtrain.data.formats.source import Reader, Shards, Source
from hvdtrain.errors import InputError
from hvdtrain.storage import remote_tree
from hvdtrain.storage.cache import Piece, key_of
from hvdtrain.storage.patterns import COUNT_FILES
from hvdtrain.system import files, limits


class Counts(NamedTuple):
    file: str
    of_shards: dict[str, int]  # by path


def counts(folder: str, shards: Sequence[str]) -> Counts | None:
    """From timm's _info.json or OpenCLIP's sizes.json, in the folder or the one above, if it has all the shards."""
    for place, name in itertools.product((folder, os.path.dirname(folder)), COUNT_FILES):
        if not (remote_tree.holding(place) and os.path.isfile(path := os.path.join(place, name))):
            continue
        text = files.read_text(remote_tree.local(path, limits.CLASS_FILE_BYTES), "The file", limits.CLASS_FILE_BYTES)
        with contextlib.suppress(json.JSONDecodeError, KeyError, TypeError, AttributeError, RecursionError):
            found = json.loads(text)
            if "splits" in found:
                splits = found["splits"].values()
                found = {
                    name: n for one in splits for name, n in zip(one["filenames"], one["shard_lengths"], strict=False)
                }
            paths = [os.path.join(folder, shard) for shard in shards]
            of_shards = {shard: found[os.path.relpath(shard, place)] for shard in paths}
            if all(type(count) is int and 0 <= count <= remote_tree.size(shard) for shard, count in of_shards.items()):
                return Counts(remote_tree.shown(path), of_shards)
    return None


class _Image(NamedTuple):
    shard: int
    name: str
    label: str | None
    offset: int
    size: int


class CountedShards(Source):
    """Its labels are the numbers below `classes`."""

    numbers = "positions"

    def __init__(self, counted: Counts, classes: int, holder: remote_tree.Mirror) -> None:
        paths = list(counted.of_shards)
        self._files, self._counts_file = [holder.file(path) for path in paths], counted.file
        self._starts = [0, *itertools.accumulate(counted.of_shards.values())]
        self.label_names, self.cache = list(map(str, range(classes))), holder.cache
        sampled = sorted({0, len(paths) // 2})
        found = tars.surveyed([paths[shard] for shard in sampled])
        self._sample = [
            _Image(shard, *image)
            for shard, (images, _) in zip(sampled, found, strict=True)
            for image in self._checked(shard, images)
        ]

    @property
    def has_numbers(self) -> bool:
        return all(
            is_number(image.label or "") and int(image.label or 0) < len(self.label_names) for image in self._sample
        )

    def __len__(self) -> int:
        return self._starts[-1]

    def _checked(self, shard: int, images: list[Any]) -> list[Any]:
        if len(images) != (expected := self._starts[shard + 1] - self._starts[shard]):
            raise InputError(
                f"{self._files[shard].address} holds {len(images):,} images, but {self._counts_file} says "
                f"{expected:,}. Correct that file, or delete it."
            )
        return images

    def _table(self, shard: int) -> Piece:
        file = self._files[shard]

        def make() -> list[bytes]:
            images, _ = tars.read(file.address, partial(file.open, fills_cache=self.fills_cache))  # type: ignore[arg-type]
            return [json.dumps(images).encode()]

        size = 64 * (self._starts[shard + 1] - self._starts[shard])
        return Piece(key_of("members", file.store.root, *file.listed), size, make)

    def _shard_of(self, row: int) -> int:
        return bisect.bisect(self._starts, row) - 1

    def _image(self, row: int) -> _Image:
        shard = self._shard_of(row)
        return _Image(shard, *_members(self, shard)[row - self._starts[shard]])

    def _label(self, image: _Image) -> int:
        if not (is_number(label := image.label or "") and int(label) < len(self.label_names)):
            problem = (
                f"the label {label}, but the classes run from 0 to {len(self.label_names) - 1}" if label else "no label"
            )
            raise InputError(
                f"{self._files[image.shard].address}:{image.name} has {problem}. Correct it, or start a new run with "
                "--num-classes N."
            )
        return int(label)

    def _bytes(self, image: _Image, *, is_alone: bool = False) -> bytes:
        fills_cache = self.fills_cache and not is_alone
        return self._files[image.shard].read(image.offset, image.offset + image.size, fills_cache=fills_cache)

    def readers(self, rows: Sequence[int], decoding: Decoding) -> Iterator[Reader]:
        def opened(content: Future[bytes], label: int) -> tuple[Picture, int]:
            return open_picture(content.result(), **decoding._asdict()), label

        images = [self._image(row) for row in rows]
        for content, image in zip(read_ahead(self._bytes, images), images, strict=True):
            yield partial(opened, content, self._label(image))

    def pieces(self, rows: Sequence[int]) -> Iterable[Piece]:
        for shard in dict.fromkeys(map(self._shard_of, rows)):
            yield from self._files[shard].pieces(0, self._files[shard].listed.size * self.fills_cache)
            yield self._table(shard)

    def shards(self) -> Shards:
        sizes, nbytes = np.diff(self._starts), np.array([file.listed.size for file in self._files])
        return Shards(sizes[sizes > 0], nbytes[sizes > 0])

    def name(self, row: int) -> str:
        return f"{self._files[(image := self._image(row)).shard].address}:{image.name}"

    def labels(self) -> NDArray[np.integer]:
        return np.array([self._label(self._image(row)) for row in range(len(self))])

    def known_labels(self) -> NDArray[np.integer]:
        return np.array([self._label(image) for image in self._sample])

    def digest(self, content_of: Sequence[int]) -> bytes:
        return hashlib.sha256(json.dumps([self._starts, self.shards().nbytes.tolist(), self._sample]).encode()).digest()

    def is_turned(self, row: int) -> bool:
        return is_turned(self._bytes(self._image(row)))

    def files(self, rows: Sequence[int], extensions: Sequence[str]) -> Iterator[bytes]:
        images = (image for image in self._sample if extension(image.name) in extensions)
        return (content.result() for content in read_ahead(partial(self._bytes, is_alone=True), images))


@functools.lru_cache(256)
def _members(source: CountedShards, shard: int) -> list[Any]:
    assert source.cache
    with source.cache.open(source._table(shard)) as table:
        return source._checked(shard, json.loads(table.read()))
