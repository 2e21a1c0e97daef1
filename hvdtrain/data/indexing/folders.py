"""Finds the images below a folder, in an order that no file system or locale changes."""

import os
from concurrent.futures import ThreadPoolExecutor

from hvdtrain.data.indexing.listing import Listing, composed, is_image, is_visible, some
from hvdtrain.errors import InputError
from hvdtrain.system.terminal import progress

READERS = 8  # threads, which hide a network file system's latency


def scan(root: str) -> Listing:
    """Every image, labelled with the top folder that it is in, if any."""
    listing = Listing(root)
    loose, folders = _read(listing, "")
    listing.names += loose
    listing.labels += [None] * len(loose)
    above = (os.path.realpath(root),)
    empty = []
    with ThreadPoolExecutor(READERS) as pool, progress(f"Indexing {root}", len(folders)) as show:
        walks = pool.map(lambda folder: _walk(listing, f"{folder}/", above), folders)
        for done, (folder, names) in enumerate(zip(folders, walks, strict=True), 1):
            listing.names += names
            listing.labels += [composed(folder)] * len(names)
            empty += [] if names else [folder]
            show(done)
    if empty:
        listing.notices.append(f"In {root}, folders without images are not classes: {some(empty)}.")
    return listing


def _walk(listing: Listing, prefix: str, above: tuple[str, ...]) -> list[str]:
    real = os.path.realpath(os.path.join(listing.root, prefix))
    if any(f"{ancestor}/".startswith(f"{real.rstrip('/')}/") for ancestor in above):  # a link that leads back up
        return []
    images, folders = _read(listing, prefix)
    names = [prefix + name for name in images]
    for folder in folders:
        names += _walk(listing, f"{prefix}{folder}/", (*above, real))
    return names


def _read(listing: Listing, prefix: str) -> tuple[list[str], list[str]]:
    path = os.path.join(listing.root, prefix)
    listing.watch(path)
    images, folders = [], []
    try:
        with os.scandir(path) as entries:
            for entry in entries:
                if not is_visible(entry.name):
                    continue
                if entry.is_dir():
                    folders.append(entry.name)
                elif is_image(entry.name):
                    images.append(entry.name)
                elif entry.is_symlink() and "." not in entry.name and not os.path.exists(entry):
                    # Passing over it would silently drop a class, and shift the ones after it.
                    raise InputError(f"{entry.path} is a link that leads nowhere. Repair or remove it.")
    except OSError as error:
        raise InputError(f"{path} cannot be listed: {error.strerror}. Check its permissions.") from None
    return sorted(images, key=composed), sorted(folders, key=composed)
