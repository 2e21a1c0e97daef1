"""Turns the paths, patterns and addresses that a user gives into trees."""

import functools
import os
import time

from hvdtrain.storage import file, patterns, remote_tree
from hvdtrain.storage.cache import Cache
from hvdtrain.storage.tree import LocalTree, Selection, Tree, local
from hvdtrain.system import files, limits
from hvdtrain.system.address import is_address, public


class Storage:
    """One job's view of the disks and stores. It lists each address once, and owns the cache of downloads."""

    def __init__(self, cache_size: int | None = None) -> None:
        self._cache_size = cache_size
        self._began = time.time()
        self._trees: dict[str, Tree] = {}

    @functools.cached_property
    def cache(self) -> Cache:
        return Cache(self._cache_size)

    def tree(self, text: str, flag: str) -> Tree:
        """Returns what a path, a pattern or an address names. `flag` is where the user gave it, for messages."""
        text = public(text)
        if not is_address(text):
            is_pattern = patterns.is_pattern(text) and not os.path.exists(text)
            return _selected(text, flag) if is_pattern else local(text)
        if text not in self._trees:
            self._trees[text] = remote_tree.listed(text, flag, self.cache, self._began)
        return self._trees[text]

    def existing(self, text: str, flag: str) -> Tree:
        """Does what `tree` does, but refuses a path that does not exist."""
        tree = self.tree(text, flag)
        if not tree.exists():
            raise files.missing(text, flag)
        return tree

    def folder(self, text: str, flag: str) -> Tree:
        """Returns the folder of exactly this name, even if it looks like a pattern."""
        return self.tree(text.rstrip("/"), flag) if is_address(text) else local(text)


def table_file(text: str, flag: str) -> LocalTree:
    """Returns a file of labels, classes or weights. One at an address is downloaded, and keeps its address as name."""
    if is_address(text := public(str(text))):
        return LocalTree(str(file.download(text, flag, limits.LABEL_FILE_BYTES).absolute()), shown_as=text)
    return LocalTree(os.path.abspath(text), shown_as=text)


def _selected(pattern: str, flag: str) -> LocalTree:
    """Returns the folder in which a pattern begins, with only those files in it that the pattern names."""
    root = os.path.abspath(patterns.fixed_folder(pattern))
    entries, folders = set(), {root}
    for path in map(os.path.abspath, patterns.on_disk(pattern, flag)):
        while path not in (root, "/"):
            entries.add(path)
            path = os.path.dirname(path)
            folders.add(path)
    return LocalTree(root, is_selection=True, selection=Selection(frozenset(folders), frozenset(entries)))
