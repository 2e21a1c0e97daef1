"""Finds the image files below a folder, in an order that no file system or locale changes."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from hvdtrain.data.formats.changes import READERS
from hvdtrain.data.formats.listing import ARRAYS, EXTENSIONS, Listing, are_arrays_the_images
from hvdtrain.errors import InputError
from hvdtrain.storage.tree import Tree
from hvdtrain.system.terminal import progress
from hvdtrain.system.text import composed, extension


class _Folder(NamedTuple):
    prefix: str  # its path from the root, with a slash at the end
    images: list[str]
    folders: list[str]
    others: Counter[str]
    sidecars: dict[str, str]


def scan(root: Tree) -> Listing:
    """Lists every image below the folder, without labels."""
    listing = _scan(root, EXTENSIONS)
    return _scan(root, (ARRAYS,)) if are_arrays_the_images(listing.passed_over[ARRAYS], len(listing.names)) else listing


def _scan(root: Tree, extensions: tuple[str, ...]) -> Listing:
    listing = Listing(root)
    top, above = _read(listing, "", extensions), (_real_path(root),)
    _add(listing, [top])
    with ThreadPoolExecutor(READERS, "index") as pool, progress(f"Indexing {root}", len(top.folders)) as show:
        walks = pool.map(lambda name: _walk(listing, f"{name}/", above, extensions), top.folders)
        for done, (name, walked) in enumerate(zip(top.folders, walks, strict=True), 1):
            _add(listing, walked)
            if not any(folder.images for folder in walked):
                listing.empty_folders.append(name)
            show(done)
    listing.labels = [None] * len(listing.names)
    return listing


def _add(listing: Listing, folders: list[_Folder]) -> None:
    for folder in folders:
        listing.passed_over += folder.others
        if folder.sidecars:
            listing.sidecars[folder.prefix] = folder.sidecars
        if folder.images:
            listing.by_folder[folder.prefix] = folder.images
            listing.names += [folder.prefix + name for name in folder.images]


def _real_path(folder: Tree) -> str:
    return os.path.realpath(folder.disk_path) if folder.disk_path else str(folder)


def _walk(listing: Listing, prefix: str, above: tuple[str, ...], extensions: tuple[str, ...]) -> list[_Folder]:
    real = _real_path(listing.root / prefix)
    if any(f"{ancestor}/".startswith(f"{real.rstrip('/')}/") for ancestor in above):  # a link that leads back up
        return []
    found = [_read(listing, prefix, extensions)]
    for name in found[0].folders:
        found += _walk(listing, f"{prefix}{name}/", (*above, real), extensions)
    return found


def _read(listing: Listing, prefix: str, extensions: tuple[str, ...]) -> _Folder:
    folder = listing.root / prefix
    listing.watched.add(folder, len(listing.names))
    contents = folder.list()
    images = [name for name in contents.files if name.lower().endswith(extensions)]
    others = Counter({"not regular": contents.irregular, "excluded": contents.excluded})
    if len(images) < len(contents.files):
        others.update(extension(name) for name in contents.files if not name.lower().endswith(extensions))
    for name in contents.broken_links:
        if name.lower().endswith(extensions):
            images.append(name)  # it will be named as unreadable
        elif "." not in name:
            # Passing over it would silently drop a class, and shift the ones after it.
            raise InputError(f"{folder / name} is a link that leads nowhere. Repair or remove it.")
    sidecars = _sidecars(images, set(contents.files)) if others[".json"] or others[".cls"] else {}
    images.sort(key=None if "".join(images).isascii() else composed)
    return _Folder(prefix, images, sorted(contents.folders, key=composed), others, sidecars)


def _sidecars(images: list[str], files: set[str]) -> dict[str, str]:
    """Returns the label file of each image that has one: x.cls, x.json or x.jpg.json for x.jpg."""
    found = {}
    for image in images:
        stem = image.rpartition(".")[0]
        if sidecar := next(filter(files.__contains__, (f"{stem}.cls", f"{stem}.json", f"{image}.json")), None):
            found[image] = sidecar
    return found
