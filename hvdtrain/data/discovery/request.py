"""What is asked of one folder of images: which split it is, and what the user and the layout say about its labels."""

import fnmatch
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from hvdtrain.data.formats.listing import Listing, SplitName
from hvdtrain.data.tables.columns import ColumnFlags
from hvdtrain.errors import InputError
from hvdtrain.storage.tree import Tree

ClassLevel = Literal["auto", "top", "inner"]
Labeller = Callable[[Listing], None]  # fills in `labels`, and perhaps `splits`, `groups` and `classes`


class NoLabels(InputError):
    """Nothing says what the images show, as is usual for a test set."""


@dataclass(frozen=True)
class Conventions:
    """What a layout knows about a data set that the general rules can otherwise read."""

    ignored: tuple[str, ...] = ()  # globs for the names of tables and archives that play no part
    titles: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # for tables without a header, by file name
    class_name_pattern: str | None = None  # finds the name of a numbered class in the names of its images
    labels_in_sidecars: bool = False  # the folders are shards, and each image has its label in a file beside it
    archives_are_shards: bool = False  # they are read in place, even if unpacked images lie beside them
    split_folder_prefix: str = ""  # may stand before `train` or `val` in a folder's name
    val_labels: Tree | None = None  # a label file for the validation images that the general rules would not find
    val_labeller: Labeller | None = None  # for validation labels that are in no table
    advice: str = ""  # a sentence for the message about images without labels

    def ignores(self, name: str) -> bool:
        return any(fnmatch.fnmatch(name.lower(), glob.lower()) for glob in self.ignored)


@dataclass(frozen=True)
class Request:
    split: SplitName  # whose flags the messages name
    label_file: Tree | None = None
    columns: ColumnFlags = ColumnFlags()  # noqa: RUF009 (a tuple)
    class_level: ClassLevel = "auto"
    label_pattern: str | None = None
    keeps_every_image: bool = False  # even those that are named like masks or copies
    conventions: Conventions = field(default_factory=Conventions)
    labeller: Labeller | None = None  # takes the place of the general rules
    only: SplitName | None = None  # the split that all these images are in; None if tables may divide them
    training_folder: Tree | None = None  # if this is another split's folder beside it
    has_test_folder: bool = False  # then a table's test rows are about that folder
    shares_folder: bool = False  # another split's label file picks its images from this folder too

    @property
    def is_whole_data_set(self) -> bool:
        """Whether no other split lies beside this folder."""
        return not (self.only or self.has_test_folder)

    @property
    def flag_prefix(self) -> str:
        """How the flags for this split begin: `--train` for --train-dir and --train-labels, or `--val`."""
        return "--train" if self.split == "train" else "--val"
