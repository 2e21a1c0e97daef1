"""Finds the images below a folder, in an order that no file system or locale changes."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from hvdtrain.data.formats.listing import EXTENSIONS, READERS, Listing, composed, extension, is_image
from hvdtrain.errors import InputError
from hvdtrain.system import heartbeat
from hvdtrain.system.terminal import progress
from hvdtrain.system.text import is_visible

_DEEPEST_PEEK = 8


class _Folder(NamedTuple):
    prefix: str
    images: list[str]
    folders: list[str]
    others: Counter[str]


def scan(root: str) -> Listing:
    """Every image, without a label."""
    listing = Listing(root)
    top, above = _read(listing, ""), (os.path.realpath(root),)
    _add(listing, [top])
    with ThreadPoolExecutor(READERS, "index") as pool, progress(f"Indexing {root}", len(top.folders)) as show:
        for done, walked in enumerate(pool.map(lambda name: _walk(listing, f"{name}/", above), top.folders), 1):
            _add(listing, walked)
            if not any(folder.images for folder in walked):
                listing.empty_folders.append(top.folders[done - 1])
            show(done)
    listing.labels = [None] * len(listing.names)
    return listing


def _add(listing: Listing, folders: list[_Folder]) -> None:
    for prefix, images, _, others in folders:
        listing.passed_over.update(others)
        if images:
            listing.tree[prefix] = images
            listing.names += [prefix + name for name in images]


def _walk(listing: Listing, prefix: str, above: tuple[str, ...]) -> list[_Folder]:
    real = os.path.realpath(os.path.join(listing.root, prefix))
    if any(f"{ancestor}/".startswith(f"{real.rstrip('/')}/") for ancestor in above):  # a link that leads back up
        return []
    found = [_read(listing, prefix)]
    for name in found[0].folders:
        found += _walk(listing, f"{prefix}{name}/", (*above, real))
    return found


def _read(listing: Listing, prefix: str) -> _Folder:
    path = os.path.join(listing.root, prefix)
    listing.watch(path)
    images, folders, others = [], [], Counter[str]()
    try:
        with heartbeat.reading(path), os.scandir(path) as entries:
            for entry in entries:
                name = entry.name
                if name.lower().endswith(EXTENSIONS) and name[0] != "." and entry.is_file():
                    images.append(name)
                elif not is_visible(name):
                    continue
                elif entry.is_dir():
                    folders.append(name)
                elif not entry.is_symlink() or os.path.exists(entry):
                    # Reading a pipe or a device could block for ever, whatever it is called.
                    others[extension(name) if entry.is_file() else "not regular"] += 1
                elif is_image(name):
                    images.append(name)  # which will be named as unreadable
                elif "." not in name:
                    # Passing over it would silently drop a class, and shift the ones after it.
                    raise InputError(f"{entry.path} is a link that leads nowhere. Repair or remove it.")
    except OSError as error:
        raise InputError(f"{path} cannot be listed: {error.strerror}. Check its permissions.") from None
    images.sort(key=None if "".join(images).isascii() else composed)
    return _Folder(prefix, images, sorted(folders, key=composed), others)


def holds(path: str, is_wanted: Callable[[str], bool], depth: int = _DEEPEST_PEEK) -> bool:
    """Whether a file with such a name lies below it. It looks no further than the first."""
    folders = []
    with contextlib.suppress(OSError), os.scandir(path) as entries:
        for entry in (entry for entry in entries if is_visible(entry.name)):
            if entry.is_dir():
                folders.append(entry.path)
            elif is_wanted(entry.name):
                return True
    return depth > 0 and any(holds(folder, is_wanted, depth - 1) for folder in folders)
