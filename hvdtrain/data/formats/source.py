"""The interface through which training reads numbered, labelled images, however they are stored."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hvdtrain.data.decoding.decode import Decoding, Picture
from hvdtrain.data.decoding.files import Unreadable
from hvdtrain.data.formats.groups import Groups
from hvdtrain.data.formats.listing import Numbers, SplitName
from hvdtrain.storage.cache import Cache, Piece
from hvdtrain.storage.tree import Tree
from hvdtrain.system import limits

Reader = Callable[[], tuple[Picture, int]]


class Shards(NamedTuple):
    """The runs of neighbouring images that are best read together, such as tar files or row groups."""

    sizes: NDArray[np.int64]  # in images
    nbytes: NDArray[np.int64]


class Source(ABC):
    """Images in a fixed order, each with a label. An image is addressed by its row."""

    label_names: list[str]
    numbers: Numbers
    root: Tree | None = None  # the folder that holds the images or their archives
    notices: Sequence[str] = ()
    unexplained: Sequence[str] = ()  # what was found that could change a label or a split, each with its remedy
    classes: Sequence[str] = ()  # in order, if the data fixes that
    tables: Sequence[str] = ()  # the files that have given labels, splits or groups
    names_by_id: Mapping[str, str] = MappingProxyType({})  # the classes' names, if a table numbers them
    cache: Cache | None = None  # through which the images are read, if they are
    fills_cache = True  # if False, each image is downloaded by itself and not kept
    needs_cache = False  # if True, the format cannot be read an image at a time

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def readers(self, rows: Sequence[int], decoding: Decoding) -> Iterator[Reader]:
        """Yields a function for each row, which returns the image and the place of its label in `label_names`.

        The function and the picture can raise Unreadable. Knowing all the rows, a source can read ahead.
        """

    @abstractmethod
    def name(self, row: int) -> str:
        """Returns the image's path or address. For an image inside a file, that is `file:member`."""

    @abstractmethod
    def labels(self) -> NDArray[np.integer]:
        """Returns the place of each image's label in `label_names`."""

    @abstractmethod
    def digest(self, content_of: Sequence[int]) -> bytes:
        """Returns a hash of all names and labels, and of the content of the images in the rows `content_of`."""

    def names(self) -> Iterable[str]:
        """Returns the path or address of every image, in order."""
        return map(self.name, range(len(self)))

    def unique_names(self) -> Iterable[str]:
        """Returns what a manifest calls each image. Of images that share a name, the later ones get a number."""
        seen = Counter[str]()
        for name in self.names():
            seen[name] += 1
            yield name if seen[name] == 1 else f"{name}#{seen[name]}"

    def relative_names(self) -> Iterable[bytes]:
        """Returns each image's name inside the data set, which stays the same when the data set is moved."""
        return (b"%d" % row for row in range(len(self)))

    def archive_names(self) -> list[str]:
        """Returns the paths or addresses of the tar or Parquet files that hold the images, if any do."""
        return []

    def shards(self) -> Shards | None:
        return None

    def known_labels(self) -> NDArray[np.integer]:
        """Returns the labels that are at hand without a download: all of them, or those of a few whole shards."""
        return self.labels()

    def labels_at_hand(self, rows: Sequence[int]) -> list[int]:
        """Returns the labels of these rows, or of as many of the first as can be named without a large download."""
        return self.labels()[list(rows)].tolist()

    def picture(self, row: int, decoding: Decoding) -> Picture:
        """Opens one image whose neighbours are not going to be read."""
        return next(self.readers([row], decoding))()[0]

    def pieces(self, rows: Sequence[int]) -> Iterable[Piece]:
        """Returns the pieces of data that the cache should hold before the images in these rows are read."""
        return ()

    def is_turned(self, row: int) -> bool:
        """Returns whether the image has an EXIF tag that rotates or mirrors it."""
        return False

    def splits(self) -> dict[SplitName, NDArray[np.int32]]:
        """Returns the rows of each split, or nothing if the source does not hold several splits."""
        return {}

    def groups(self) -> Groups | None:
        """Returns each image's group, such as its patient, if the data names groups."""
        return None

    def passed_over(self) -> Mapping[tuple[str, str], int]:
        """Counts the files that are not used, by the place that was scanned and by their extension."""
        return {}

    def files(self, rows: Sequence[int], extensions: Sequence[str]) -> Iterator[bytes]:
        """Yields the encoded files of those rows that have one of the extensions and can be read."""
        return iter(())

    def file_size(self, row: int) -> int:
        """Returns the size of an image that is a file of its own, or 0. Sizes within archives are in `digest`."""
        return 0


def require_modest(size: int) -> None:
    """Raises Unreadable for an image file that is larger than the limit."""
    if size > limits.IMAGE_BYTES:
        raise Unreadable(f"it has {limits.shown(size)}, and the limit is {limits.shown(limits.IMAGE_BYTES)}")


def run_starts(values: NDArray[np.integer]) -> NDArray[np.int64]:
    """Returns the places at which a run of equal values begins."""
    return np.flatnonzero(np.diff(values, prepend=values[0] - 1))
