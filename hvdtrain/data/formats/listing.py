"""The images that a scan has found, before they become an index."""

import contextlib
import hashlib
import os
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import psutil

from hvdtrain.system import heartbeat

EXTENSIONS = tuple(
    f".{name}"
    for name in "jpg jpeg jpe jfif png webp bmp tif tiff gif ppm pgm pbm pnm jp2 avif heic heif hif mpo".split()  # noqa: SIM905
)
READERS = 8  # threads, which hide a network file system's latency
MOST_LISTED_AGAIN = 50_000  # images. Up to there it costs too little to rely on time stamps
SYNSET = re.compile(r"n\d{8}\b")

# What labels that are whole numbers mean beside a list of class names.
#   names      folders' names: places in the list, unless it has those very names
#   positions  places in the list, counted from 0 by the format's convention
#   unsure     probably places in the list, but someone may have counted from 1
Numbers = Literal["names", "positions", "unsure"]
SplitName = Literal["train", "val", "test"]
SPLITS: tuple[SplitName, ...] = ("train", "val", "test")
Tree = dict[str, list[str]]  # the images' names by their folder, such as "cat/2024/", or "" for the top


def is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def extension(name: str) -> str:
    return os.path.splitext(name)[1].lower() or "no extension"


def composed(text: str) -> str:
    """macOS stores "é" as two characters, and everything else as one."""
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def is_number(label: str) -> bool:
    return label.isascii() and label.isdigit()


@dataclass
class Listing:
    """Columns with a row for each image. An image is a file below `root`, or a stretch of one of the archives."""

    root: str
    names: list[str] = field(default_factory=list)
    labels: list[str | None] = field(default_factory=list)
    stretches: list[tuple[int, int, int]] = field(default_factory=list)  # archive, offset, size; none for files
    archives: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)  # of the images, in each archive that is Parquet
    splits: list[SplitName] = field(default_factory=list)  # none, unless the images are of several
    tree: Tree = field(default_factory=dict)  # of the files that the scan found
    empty_folders: list[str] = field(default_factory=list)  # at the top
    passed_over: Counter[str] = field(default_factory=Counter)  # other files, by their extension
    tables: list[str] = field(default_factory=list)  # the files that labels and splits came from
    classes: list[str] = field(default_factory=list)  # if those fix their order
    names_by_id: dict[str, str] = field(default_factory=dict)  # of the classes, if its tables number them
    numbers: Numbers = "names"
    notices: list[str] = field(default_factory=list)
    stamps: dict[str, list[int]] = field(default_factory=dict)  # of what was read, to notice changes
    listed: dict[str, str] = field(default_factory=dict)  # of folders: digests of their names

    def watch(self, path: str) -> None:
        """Call it before reading the path, so that a change during the scan shows too."""
        self.stamps[path] = stamp(path)
        if (self.is_bucket or len(self.names) <= MOST_LISTED_AGAIN) and os.path.isdir(path):
            self.listed[path] = digest_of_names(path)

    @cached_property
    def is_bucket(self) -> bool:
        """Whether it is mounted with FUSE, as buckets are. There a folder's time stamp ignores its content."""
        root = os.path.join(os.path.realpath(self.root), "")
        mounts = [
            mount for mount in psutil.disk_partitions(all=True) if root.startswith(os.path.join(mount.mountpoint, ""))
        ]
        return bool(mounts) and max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype.startswith("fuse")

    def keep(self, rows: list[int]) -> None:
        self.names = [self.names[row] for row in rows]
        self.labels = [self.labels[row] for row in rows]
        self.stretches = self.stretches and [self.stretches[row] for row in rows]
        self.splits = self.splits and [self.splits[row] for row in rows]


def digest_of_names(folder: str) -> str:
    with contextlib.suppress(OSError), heartbeat.reading(folder):
        return hashlib.sha256(b"/".join(sorted(os.listdir(os.fsencode(folder))))).hexdigest()[:16]
    return ""


def stamp(path: str) -> list[int]:
    try:
        status = os.stat(path)
    except OSError:
        return [0, -1]
    return [status.st_mtime_ns, status.st_size, status.st_ctime_ns]
