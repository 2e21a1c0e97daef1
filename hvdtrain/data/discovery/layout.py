"""The interface of a layout: `recognise(candidate)` looks at a folder or file, and says how to open its splits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

from hvdtrain.data.discovery.request import ClassLevel, Conventions
from hvdtrain.data.formats import archives
from hvdtrain.data.formats.listing import is_image
from hvdtrain.data.formats.source import Source
from hvdtrain.data.formats.vocabulary import NONE
from hvdtrain.data.split import StoredAs
from hvdtrain.storage.access import Storage
from hvdtrain.storage.tree import Tree


class DataSettings(NamedTuple):
    data: str | None
    train_dir: str | None
    val_dir: str | None
    test_dir: str | None
    train_labels: str | None
    val_labels: str | None
    classes: str | None
    class_folders: ClassLevel
    label_column: str | None
    label_pattern: str | None
    group_column: str | None
    exclude: tuple[str, ...]
    val_split: str | None
    hold_out: float
    skip_unreadable: bool
    num_classes: int | None
    multi_label: bool
    regression: bool
    folds: int | None
    fold: int | None
    near_duplicates: bool | None

    @property
    def excluded_globs(self) -> tuple[str, ...]:
        return tuple(glob for glob in self.exclude if glob != NONE)

    @property
    def is_demo(self) -> bool:
        return not (self.data or self.train_dir or self.val_dir)


class Pixels(NamedTuple):
    """How a data set's images are stored (as files, arrays or a pack), and their size and range where known."""

    stored_as: StoredAs = "files"
    array_shape: tuple[int, int] | None = None  # the height and width of images that are one array in memory
    may_be_flipped: bool = False  # its small images are known to be photos, unlike digits
    packed_side: int | None = None  # to which a pack's training images were resized
    keeps_originals: bool = False  # a pack's validation and test images are the original files
    pixel_range: tuple[float, ...] | None = None  # with which a pack was made
    bands: Mapping[str, Any] = MappingProxyType({})  # the settings with which a pack of images with bands was made


@dataclass(frozen=True)
class Layout:
    """A function for each split that opens its images. Nothing is indexed until one is called."""

    description: str  # for the header
    train: Callable[[], Source] | None = None
    val: Callable[[], Source] | None = None
    test: Callable[[], Source] | None = None
    classes: list[str] | None = None  # in order, if the data fixes that
    pixels: Pixels = Pixels()  # noqa: RUF009 (a tuple)
    val_is_a_test_set: bool = False  # it stands in for a missing validation split, and may have no labels
    is_named_as_validation: bool = False  # the only folder is, though it is opened as `train`
    notices: Sequence[str] = ()
    settings: dict[str, Any] = field(default_factory=dict)  # defaults that suit this data


@dataclass
class Candidate:
    """What --data names, or a folder inside that, for the layouts to look at."""

    tree: Tree
    settings: DataSettings
    storage: Storage
    above: tuple[Tree, ...] = ()  # the folders on the way here from --data, the nearest first
    conventions: Conventions = field(default_factory=Conventions)

    @cached_property
    def _entries(self) -> tuple[list[str], list[str], bool]:
        if not self.tree.is_folder():
            return [], [], False
        contents = self.tree.list()
        others = sorted(name for name in contents.files if not is_image(name))
        return sorted(contents.folders), others, len(others) < len(contents.files)

    @property
    def folders(self) -> list[str]:
        """The names of the folders directly inside, sorted. If the candidate is a file, there are none."""
        return self._entries[0]

    @property
    def files(self) -> list[str]:
        """The names of the files directly inside that are not images, sorted."""
        return self._entries[1]

    @property
    def has_images(self) -> bool:
        """Whether images lie directly inside."""
        return self._entries[2]

    @property
    def archives(self) -> list[str]:
        """The names of the tar files directly inside, or else those of the Parquet files."""
        return archives.among(name for name in self.files if not self.conventions.ignores(name))


# A layout's `recognise` returns how to open the data; or a folder in which to look instead; or what the general
# layouts must know to read the data; or None, if the data is not its own.
Recognised = Layout | Tree | Conventions | None
