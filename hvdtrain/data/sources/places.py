"""One split's images on disk, with their labels: from the scan to a source."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from hvdtrain.data.indexing import devkit, folders, index, label_file, tars
from hvdtrain.data.indexing.listing import EXTENSIONS, Listing, is_visible, some
from hvdtrain.data.sources.base import IndexedImages, Source
from hvdtrain.data.sources.layout import Candidate, DataSettings, Layout
from hvdtrain.errors import InputError
from hvdtrain.system.files import missing


@dataclass(frozen=True)
class Place:
    folder: str
    labels_flag: str  # --train-labels or --val-labels
    labels: str | None = None
    archives: tuple[str, ...] = ()  # in the folder. If none are named, all that it holds
    is_shared: bool = False  # the other split's label file picks from the same folder

    def __call__(self) -> Source:
        return IndexedImages(self.folder, index.cached(self, self._scan))

    def _scan(self) -> Listing:
        listing = self.images()
        where = os.path.join(self.folder, self.archives[0]) if len(self.archives) == 1 else self.folder
        if not listing.names:
            raise InputError(
                f"{where} holds no images. Their names should end in {', '.join(EXTENSIONS[:8])} or the like."
            )
        if self.labels:
            self._label(listing, self.labels, where)
        unlabelled = [name for name, label in zip(listing.names, listing.labels, strict=True) if label is None]
        if not unlabelled:
            return listing
        if not self.labels and (listing.archives or 2 * len(unlabelled) >= len(listing.names)):
            own = "a .cls file beside each image" if listing.archives else "a folder for each class"
            raise InputError(
                f"{where} has images without labels ({some(unlabelled, 2)}). Make {own}, or give {self.labels_flag} "
                f"FILE with a name and a label on each line. For ImageNet, put {devkit.NAME}.tar.gz beside the data."
            )
        if not self.is_shared:
            reason = f"{self.labels} does not list them" if self.labels else "they are in no class folder"
            listing.notices.append(f"Some images in {where} are left out, because {reason}: {some(unlabelled)}.")
        listing.keep([row for row, label in enumerate(listing.labels) if label is not None])
        return listing

    def images(self) -> Listing:
        if self.archives:
            return tars.scan(self.folder, list(self.archives))
        listing = folders.scan(self.folder)
        if listing.names:
            return listing
        archives = sorted(name for name in os.listdir(self.folder) if is_visible(name) and tars.is_archive(name))
        packed = tars.scan(self.folder, archives)
        packed.stamps |= listing.stamps
        return packed

    def _label(self, listing: Listing, path: str, where: str) -> None:
        if devkit.is_devkit(path):
            for name in devkit.files(path):
                listing.watch(name)
            labels = devkit.read(path, listing.names)
        else:
            listing.watch(path)
            labels = label_file.read(path, self.labels_flag, listing.names, where)
        listing.labels = [labels.get(row) for row in range(len(listing.names))]
        listing.numbers = "unsure"
        listing.notices.clear()  # folders are not classes here


def require_images(path: str, flag: str) -> None:
    if not os.path.exists(path):
        raise missing(path, flag)
    if os.path.isfile(path) and not tars.is_archive(path):
        raise InputError(
            f"{flag} {path} is a file, but should be a folder or a tar file. Unpack it, or name its folder."
        )


def archives_among(files: list[str]) -> list[str]:
    return [name for name in files if tars.is_archive(name) and not devkit.is_devkit(name)]


def place(path: Path, split: str, settings: DataSettings) -> Place:
    given = {"train": settings.train_labels, "val": settings.val_labels}.get(split)
    labels = os.path.abspath(given) if given else devkit.labels_near(path) if split == "val" else None
    if path.is_file():
        return Place(str(path.parent), f"--{split}-labels", labels, (path.name,))
    return Place(str(path), f"--{split}-labels", labels)


def layout_of(candidate: Candidate, train: Place | None, val: Place | None, test: Place | None = None) -> Layout:
    """With --val-labels and no other images to validate on, that file picks them from the training folder."""
    root, settings, parts = candidate.path, candidate.settings, []
    if train and settings.val_labels and not val and not settings.val_dir:
        train = replace(train, is_shared=True)
        val = replace(train, labels_flag="--val-labels", labels=os.path.abspath(settings.val_labels))
    for split in filter(None, (train, val)):
        what = f"{len(split.archives)} shards" if len(split.archives) > 1 else "".join(split.archives)
        what = what or f"{os.path.relpath(split.folder, root)}/"
        parts.append(what + (f" labelled by {os.path.basename(split.labels)}" if split.labels else ""))
    return Layout(str(root) + ("" if parts == ["./"] else f" ({', '.join(parts)})"), train, val, test)
