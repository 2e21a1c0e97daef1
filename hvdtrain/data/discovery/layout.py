"""The interface of a data source: `recognise(candidate)` returns a `Layout`, a folder to look into instead, or None."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from hvdtrain.data.discovery.class_folders import Level
from hvdtrain.data.formats.listing import is_image
from hvdtrain.data.formats.source import Source
from hvdtrain.data.split import Storage
from hvdtrain.errors import InputError
from hvdtrain.storage import remote_tree
from hvdtrain.system.text import is_visible

_OF_IMAGES = ("data", "train_dir", "val_dir", "test_dir")
_OF_TABLES = ("train_labels", "val_labels", "classes")


class DataSettings(NamedTuple):
    data: str | None
    train_dir: str | None
    val_dir: str | None
    test_dir: str | None
    train_labels: str | None
    val_labels: str | None
    classes: str | None
    class_folders: Level
    label_column: str | None
    val_split: str | None
    hold_out: float
    skip_unreadable: bool
    num_classes: int | None
    multi_label: bool

    @property
    def is_demo(self) -> bool:
        return not (self.data or self.train_dir or self.val_dir)

    def with_paths(self) -> "DataSettings":
        """In place of addresses and patterns."""
        paths: dict[str, Any] = {}
        for names, path_for in ((_OF_IMAGES, remote_tree.folder_for), (_OF_TABLES, remote_tree.file_for)):
            texts = {name: text for name in names if (text := getattr(self, name))}
            paths |= {name: path_for(text, f"--{name.replace('_', '-')}") for name, text in texts.items()}
        return self._replace(**paths)


@dataclass(frozen=True)
class Layout:
    """How to open each split. Nothing is indexed until then."""

    description: str
    train: Callable[[], Source] | None = None
    val: Callable[[], Source] | None = None
    test: Callable[[], Source] | None = None
    classes: list[str] | None = None  # where the data fixes their order
    small_side: int | None = None  # of small images that are arrays in memory, and not files
    mirrors: bool = False  # its small images are known to be photos, which may be flipped as digits must not
    packed_side: int | None = None
    keeps_originals: bool = False  # a pack's validation and test images are the original files
    pixel_range: tuple[float, ...] | None = None  # with which it was packed
    stored_as: Storage = "files"
    may_lack_val: bool = False  # `val` is a test set, which may have no labels
    is_called_validation: bool = False  # all of it, though it is opened as `train`
    notices: Sequence[str] = ()
    brings: dict[str, Any] = field(default_factory=dict)  # settings that suit this data


class Contents(NamedTuple):
    folders: list[str]
    files: list[str]  # that are not images
    has_images: bool


@dataclass
class Candidate:
    """What --data says, or a folder inside that."""

    text: str
    settings: DataSettings
    above: tuple[Path, ...] = ()  # the folders on the way here from --data, the nearest first

    @property
    def path(self) -> Path:
        return Path(self.text).absolute()

    @cached_property
    def contents(self) -> Contents:
        """Of the top folder alone."""
        try:
            with os.scandir(self.path) as entries:
                visible = [(entry.name, entry.is_dir()) for entry in entries if is_visible(entry.name)]
        except OSError as error:
            raise InputError(f"{self.path} cannot be listed: {error.strerror}. Check its permissions.") from None
        files = [name for name, is_folder in visible if not is_folder]
        others = sorted(name for name in files if not is_image(name))
        return Contents(sorted(name for name, is_folder in visible if is_folder), others, len(others) < len(files))
