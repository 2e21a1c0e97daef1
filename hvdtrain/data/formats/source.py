"""Numbered, labelled images, wherever they are stored."""

import contextlib
import errno
import hashlib
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hvdtrain.data.decoding.decode import Decoding, Picture, Unreadable, is_turned, open_picture
from hvdtrain.data.formats.index import Entry, Index
from hvdtrain.data.formats.listing import Numbers, SplitName, extension
from hvdtrain.data.formats.read_ahead import read_ahead
from hvdtrain.errors import HvdtrainError
from hvdtrain.storage.cache import Cache, Piece
from hvdtrain.system import heartbeat, limits

# Faults of one file. Any other, such as a stale mount, would soon make every image "unreadable".
_OF_ONE_FILE = (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ELOOP)

_LARGEST_SHARD = 8192  # images. A larger archive counts as several

Reader = Callable[[], tuple[Picture, int]]


class Shards(NamedTuple):
    """Runs of neighbouring images that are best read together."""

    sizes: NDArray[np.int64]  # in images
    nbytes: NDArray[np.int64]


class Source(ABC):
    label_names: list[str]
    numbers: Numbers
    notices: Sequence[str] = ()
    classes: Sequence[str] = ()  # if its label files fix their order
    tables: Sequence[str] = ()  # those files
    names_by_id: Mapping[str, str] = MappingProxyType({})  # of the classes, if those number them
    cache: Cache | None = None  # through which it is read
    fills_cache = True  # or else each image is fetched by itself
    needs_cache = False  # it cannot do that

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def readers(self, rows: Sequence[int], decoding: Decoding) -> Iterator[Reader]:
        """For each row, a function that returns the image and its label's place in `label_names`.

        It and the picture can raise Unreadable. Knowing all the rows, a source can read ahead.
        """

    @abstractmethod
    def name(self, row: int) -> str: ...

    @abstractmethod
    def labels(self) -> NDArray[np.integer]: ...

    @abstractmethod
    def digest(self, content_of: Sequence[int]) -> bytes:
        """Of all names and labels, and of some images' content."""

    def own_names(self) -> Iterable[bytes]:
        """Returns each image's name inside the data set, which stays the same when the data set is moved."""
        return (b"%d" % row for row in range(len(self)))

    def shards(self) -> Shards | None:
        return None

    def known_labels(self) -> NDArray[np.integer]:
        """Those that cost no reading: all, or those of some whole shards."""
        return self.labels()

    def pieces(self, rows: Sequence[int]) -> Iterable[Piece]:
        """What the cache should hold before those rows are read."""
        return ()

    def is_turned(self, row: int) -> bool:
        """Whether the image has an EXIF orientation."""
        return False

    def splits(self) -> dict[SplitName, NDArray[np.int32]]:
        """The rows of each, if it holds several."""
        return {}

    def passed_over(self) -> Mapping[tuple[str, str], int]:
        """How many files are no images, by the place that was scanned and their extension."""
        return {}

    def files(self, rows: Sequence[int], extensions: Sequence[str]) -> Iterator[bytes]:
        """The content of those of the rows that have such an extension, and can be read."""
        return iter(())


def require_modest(size: int) -> None:
    if size > limits.IMAGE_BYTES:
        raise Unreadable(f"it has {limits.shown(size)}, and the limit is {limits.shown(limits.IMAGE_BYTES)}")


def run_starts(values: NDArray[np.integer]) -> NDArray[np.int64]:
    return np.flatnonzero(np.diff(values, prepend=values[0] - 1))


class IndexedImages(Source):
    def __init__(self, root: str, index: Index) -> None:
        self._root, self._index = root, index
        self.label_names, self.numbers = index.about["label_names"], index.about["numbers"]
        self.notices = index.about.get("notices", ())
        self.classes, self.tables = index.about.get("classes", ()), index.about.get("tables", ())
        self.names_by_id = index.about.get("names_by_id", {})

    def __len__(self) -> int:
        return len(self._index)

    def _path(self, entry: Entry) -> str:
        name = entry.name if entry.archive < 0 else self._index.about["archives"][entry.archive]
        # The bytes on disk, whatever encoding the locale would choose.
        return os.path.join(self._root, os.fsdecode(name.encode(errors="surrogateescape")))

    def _glimpse(self, entry: Entry) -> bytes:
        """An image whose neighbours will not be read."""
        return self._bytes(entry)

    def _bytes(self, entry: Entry) -> bytes:
        path = self._path(entry)
        try:
            with heartbeat.reading(path):
                if entry.archive >= 0:
                    return _stretch(path, entry)
                with open(path, "rb", buffering=0) as file:
                    require_modest(os.fstat(file.fileno()).st_size)
                    return file.read()
        except OSError as error:
            if entry.archive < 0 and error.errno in _OF_ONE_FILE and os.path.isdir(os.path.dirname(path)):
                raise Unreadable(str(error.strerror).lower()) from None
            raise HvdtrainError(f"Cannot read {path}: {error.strerror}. Check the disk or the mount.") from None

    def readers(self, rows: Sequence[int], decoding: Decoding) -> Iterator[Reader]:
        def opened(content: Future[bytes], label: int) -> tuple[Picture, int]:
            return open_picture(content.result(), **decoding._asdict()), label

        entries = [self._index[row] for row in rows]
        for content, entry in zip(read_ahead(self._bytes, entries), entries, strict=True):
            yield partial(opened, content, entry.label)

    def name(self, row: int) -> str:
        entry = self._index[row]
        return self._path(entry) + ("" if entry.archive < 0 else f":{entry.name}")

    def own_names(self) -> Iterable[bytes]:
        if not (archives := [os.fsencode(name) for name in self._index.about["archives"]]):
            return self._index.names()
        numbers = self._index.stretches()[:, 0].tolist()
        return (b"%s:%s" % (archives[number], name) for number, name in zip(numbers, self._index.names(), strict=True))

    def labels(self) -> NDArray[np.integer]:
        return self._index.labels()

    def digest(self, content_of: Sequence[int]) -> bytes:
        digest = hashlib.sha256(self._index.about["digest"].encode())
        for content in read_ahead(self._glimpse, [self._index[row] for row in content_of]):
            with contextlib.suppress(Unreadable):
                digest.update(content.result())
        return digest.digest()

    def shards(self) -> Shards | None:
        if not self._index.about["archives"]:
            return None
        archive, _, nbytes = self._index.stretches().T
        spans = itertools.pairwise([*run_starts(archive).tolist(), len(self)])
        starts = [at for start, stop in spans for at in range(start, stop, _stride(stop - start))]
        return Shards(np.diff([*starts, len(self)]), np.add.reduceat(nbytes, starts))

    def is_turned(self, row: int) -> bool:
        return is_turned(self._bytes(self._index[row]))

    def splits(self) -> dict[SplitName, NDArray[np.int32]]:
        return self._index.splits()

    def passed_over(self) -> Mapping[tuple[str, str], int]:
        place = os.path.join(self._root, "".join(self._index.about["archives"][:1]))
        return {(place, kind): count for kind, count in self._index.about.get("passed_over", {}).items()}

    def files(self, rows: Sequence[int], extensions: Sequence[str]) -> Iterator[bytes]:
        entries = (entry for entry in map(self._index.__getitem__, rows) if extension(entry.name) in extensions)
        for content in read_ahead(self._glimpse, entries):
            with contextlib.suppress(Unreadable):
                yield content.result()


def _stretch(path: str, entry: Entry) -> bytes:
    require_modest(entry.size)
    archive = os.open(path, os.O_RDONLY)  # a file object would cost a small image a twentieth of its time
    try:
        return os.pread(archive, entry.size, entry.offset)
    finally:
        os.close(archive)


def _stride(images: int) -> int:
    return images if images <= _LARGEST_SHARD else _LARGEST_SHARD // 4


class ArrayImages(Source):
    """Small images that fit in memory, grey or RGB."""

    numbers = "positions"

    def __init__(
        self, images: NDArray[np.uint8], labels: NDArray[np.integer], label_names: list[str], title: str
    ) -> None:
        self.images, self._labels, self.label_names, self._title = images, labels, label_names, title

    def __len__(self) -> int:
        return len(self._labels)

    def readers(self, rows: Sequence[int], decoding: Decoding) -> Iterator[Reader]:
        return (partial(self._read, row) for row in rows)

    def _read(self, row: int) -> tuple[Picture, int]:
        pixels = self.images[row]
        return Picture(pixels if pixels.ndim == 3 else pixels[..., None].repeat(3, 2)), int(self._labels[row])

    def name(self, row: int) -> str:
        return f"{self._title}:{row}"

    def labels(self) -> NDArray[np.integer]:
        return self._labels

    def digest(self, content_of: Sequence[int]) -> bytes:
        return hashlib.sha256(self._labels.astype("<i8").tobytes() + self.images[list(content_of)].tobytes()).digest()
