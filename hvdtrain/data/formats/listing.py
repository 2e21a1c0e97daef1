"""The images that a scan has found, with their labels, splits and groups, before they are saved as an index."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from hvdtrain.data.formats.changes import Watched
from hvdtrain.storage.tree import Tree

EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif", ".hif", ".mpo"),
)
ARRAYS = ".npy"
SYNSET = re.compile(r"n\d{8}\b")  # a WordNet id, by which ImageNet names its classes

# What labels that are whole numbers mean beside a list of class names.
#   names      folders' names: places in the list, unless it has those very names
#   positions  places in the list, counted from 0 by the format's convention
#   unsure     probably places in the list, but someone may have counted from 1
Numbers = Literal["names", "positions", "unsure"]
SplitName = Literal["train", "val", "test"]
SPLITS: tuple[SplitName, ...] = ("train", "val", "test")
ImagesByFolder = dict[str, list[str]]  # the keys end in a slash, as "cat/2024/" does; that of the top folder is ""


def is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def is_array(name: str) -> bool:
    return name.lower().endswith(ARRAYS)


def is_image_or_array(name: str) -> bool:
    return name.lower().endswith((*EXTENSIONS, ARRAYS))


def are_arrays_the_images(arrays: int, images: int) -> bool:
    """Arrays beside as many image files are embeddings or the like. They count if over nine in ten files are arrays."""
    return arrays > 9 * images


@dataclass
class Listing:
    """A table with a row for each image. An image is a file below `root`, or a range of bytes in an archive there."""

    root: Tree
    names: list[str] = field(default_factory=list)
    labels: list[str | None] = field(default_factory=list)  # images without one are left out in the end
    splits: list[SplitName] = field(default_factory=list)  # empty unless the images are of several splits
    groups: dict[str, list[str | None]] = field(default_factory=dict)  # by the title of the column that names them
    ranges: list[tuple[int, int, int]] = field(default_factory=list)  # archive, offset and size; empty for files

    archives: list[str] = field(default_factory=list)
    containers: list[str] = field(default_factory=list)  # of a manifest: the files that hold some of its images
    common_folder: str = ""  # of a manifest: where the names begin, if all are files in one place
    image_columns: list[str] = field(default_factory=list)  # for each archive, if they are Parquet files
    by_folder: ImagesByFolder = field(default_factory=dict)  # of the files that the scan found
    sidecars: dict[str, dict[str, str]] = field(default_factory=dict)  # by folder, each image's .json or .cls file
    empty_folders: list[str] = field(default_factory=list)  # at the top
    passed_over: Counter[str] = field(default_factory=Counter)  # how many other files there are, by their extension

    tables: list[str] = field(default_factory=list)  # the files that have given labels, splits or groups
    classes: list[str] = field(default_factory=list)  # in order, if the data fixes that
    names_by_id: dict[str, str] = field(default_factory=dict)  # the classes' names, if a table numbers them
    numbers: Numbers = "names"
    has_labels_in_sidecars: bool = False
    masks: set[int] = field(default_factory=set)  # rows that are left out with a notice of their own
    notices: list[str] = field(default_factory=list)
    unexplained: list[str] = field(default_factory=list)  # what could change a label or a split, each with its remedy
    watched: Watched = field(init=False)

    def __post_init__(self) -> None:
        self.watched = Watched(self.root)

    def keep(self, rows: Sequence[int]) -> None:
        """Drops all other rows."""
        self.names = [self.names[row] for row in rows]
        self.labels = [self.labels[row] for row in rows]
        self.ranges = self.ranges and [self.ranges[row] for row in rows]
        self.splits = self.splits and [self.splits[row] for row in rows]
        self.groups = {title: [values[row] for row in rows] for title, values in self.groups.items()}

    def keep_labelled(self) -> None:
        self.keep([row for row, label in enumerate(self.labels) if label is not None])
