"""A folder with all that lies below it, or one file, seen alike on a disk and at an address."""

import dataclasses
import functools
import hashlib
import os
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple, Self

from hvdtrain.errors import InputError
from hvdtrain.system import heartbeat
from hvdtrain.system.text import is_visible

_DEEPEST_SEARCH = 8  # folders
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


class Contents(NamedTuple):
    """The names of the visible entries of one folder, in no particular order."""

    folders: list[str]
    files: list[str]
    broken_links: Collection[str] = ()
    irregular: int = 0  # pipes and devices, which could block a reader for ever
    excluded: int = 0  # files and folders that --exclude matches


@dataclass(frozen=True)
class Tree(ABC):
    """A place that holds data. It joins names with `/` as a Path does, and `str` gives the name to show to the user.

    Its `repr` identifies it in the keys of caches.
    """

    path: str
    exclude: tuple[str, ...] = ()  # globs for the entries that `list` leaves out
    is_selection: bool = False  # whether the user has picked its files with a pattern

    def __truediv__(self, name: str) -> Self:
        return dataclasses.replace(self, path=posixpath.join(self.path, name).rstrip("/")) if name else self

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Self:
        return dataclasses.replace(self, path=posixpath.dirname(self.path))

    @property
    def disk_path(self) -> str | None:
        """The path for `open` and `os.stat`, or None if the tree is at an address."""
        return None

    def excluding(self, globs: tuple[str, ...]) -> Self:
        return dataclasses.replace(self, exclude=globs)

    def list(self) -> Contents:
        """Lists the folder's own entries, without the hidden and the excluded ones."""
        contents = self._list()
        if not self.exclude:
            return contents
        folders, files, links = ([name for name in names if not self.excludes(name)] for names in contents[:3])
        excluded = sum(map(len, contents[:3])) - len(folders) - len(files) - len(links)
        return Contents(folders, files, links, contents.irregular, excluded)

    def excludes(self, name: str) -> bool:
        """Returns whether one of the globs matches the end of the path of this folder's entry."""
        return bool(self.exclude and _glob_pattern(self.exclude).search(f"{self}/{name}"))

    def excludes_anywhere(self, path: str) -> bool:
        """Returns whether a glob matches the file at a path below this folder, or any folder on the way to it."""
        names = path.split("/")
        return any(self.excludes("/".join(names[:end])) for end in range(1, len(names) + 1))

    def holds(self, is_wanted: Callable[[str], bool], depth: int = _DEEPEST_SEARCH) -> bool:
        """Returns whether a file with a wanted name lies anywhere below. The search ends at the first one."""
        try:
            contents = self.list()
        except InputError:
            return False
        if any(map(is_wanted, contents.files)):
            return True
        return depth > 0 and any((self / name).holds(is_wanted, depth - 1) for name in contents.folders)

    def contains(self, other: "Tree") -> bool:
        return f"{other}/".startswith(f"{str(self).rstrip('/')}/")

    def exists(self) -> bool:
        return self.is_folder() or self.is_file()

    @abstractmethod
    def _list(self) -> Contents: ...

    @abstractmethod
    def is_folder(self) -> bool: ...

    @abstractmethod
    def is_file(self) -> bool: ...

    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def open(self, *, fills_cache: bool = False) -> BinaryIO:
        """Opens the file for reading. With `fills_cache`, whatever is downloaded for that is kept for later."""

    @abstractmethod
    def on_disk(self, most_bytes: int | None = None) -> str:
        """Returns a path with the file's content, which is downloaded first if it is at an address."""


@dataclass(frozen=True)
class Selection:
    """The paths that a pattern such as train-{000..127}.tar names on a disk, and the folders that lead to them."""

    folders: frozenset[str]
    entries: frozenset[str]

    def __repr__(self) -> str:
        return hashlib.sha256(ascii(sorted(self.entries)).encode()).hexdigest()


@dataclass(frozen=True)
class LocalTree(Tree):
    """A folder or file on a disk. Its path is absolute."""

    selection: Selection | None = None
    shown_as: str | None = None  # the name that the user gave, for a file that is not joined with further names

    def __str__(self) -> str:
        return self.shown_as or self.path

    @property
    def parent(self) -> Self:
        return dataclasses.replace(self, path=posixpath.dirname(self.path), shown_as=None)

    @property
    def disk_path(self) -> str:
        return self.path

    def _list(self) -> Contents:
        folders, files, broken_links, irregular = [], [], [], 0
        selected = self.selection.entries if self.selection and self.path in self.selection.folders else None
        try:
            with heartbeat.reading(self.path), os.scandir(self.path) as entries:
                for entry in entries:
                    name = entry.name
                    if name[0] == "." or (selected and entry.path not in selected):
                        continue
                    if entry.is_file():
                        files.append(name)
                    elif entry.is_dir():
                        folders.append(name)
                    elif entry.is_symlink() and not os.path.exists(entry):
                        broken_links.append(name)
                    else:
                        irregular += 1
        except OSError as error:
            raise InputError(f"{self} cannot be listed: {error.strerror}. Check its permissions.") from None
        return Contents(list(filter(is_visible, folders)), files, broken_links, irregular)

    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    def is_file(self) -> bool:
        return os.path.isfile(self.path)

    def size(self) -> int:
        return os.path.getsize(self.path)

    def open(self, *, fills_cache: bool = False) -> BinaryIO:
        return open(self.path, "rb")

    def on_disk(self, most_bytes: int | None = None) -> str:
        return self.path


def local(path: str | os.PathLike[str]) -> LocalTree:
    return LocalTree(os.path.abspath(path))


@functools.cache
def _glob_pattern(globs: tuple[str, ...]) -> re.Pattern[str]:
    """Compiles globs in which * stays within one name, ** spans folders, and letter case does not count."""

    def translated(token: re.Match[str]) -> str:
        if token[0] in _WILDCARDS:
            return _WILDCARDS[token[0]]
        if len(token[0]) == 1:
            return re.escape(token[0])
        members = "".join(letter if letter == "-" else re.escape(letter) for letter in token[2])
        return f"[^{members}]" if token[1] else f"[{members}]"

    plain = (glob.removeprefix("./").strip("/") for glob in globs)
    patterns = (re.sub(r"(?s)\*\*/|\*\*|\[(!?)([^\]]+)\]|.", translated, glob) for glob in plain)
    try:
        return re.compile(rf"/(?:{'|'.join(patterns)})\Z", re.IGNORECASE | re.DOTALL)
    except re.error as error:
        raise InputError(f"--exclude {' '.join(globs)} is not a glob ({error.msg}). Write it as in '*.png'.") from None
