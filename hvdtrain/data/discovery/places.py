"""One split's images on disk, or all splits' together, with their labels: from the scan to a source."""

import os
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from hvdtrain.data.discovery import table_files
from hvdtrain.data.discovery.labelling import NoLabels, assign
from hvdtrain.data.discovery.layout import Candidate, DataSettings, Layout
from hvdtrain.data.discovery.request import Request
from hvdtrain.data.formats import archives as archive_files
from hvdtrain.data.formats import counted_shards, image_files, index, parquet
from hvdtrain.data.formats.listing import EXTENSIONS, Listing, SplitName, extension, is_image
from hvdtrain.data.formats.source import Source
from hvdtrain.data.formats.stored import indexed
from hvdtrain.data.layouts import imagenet
from hvdtrain.data.tables.columns import ColumnFlags
from hvdtrain.errors import InputError
from hvdtrain.storage import remote_tree
from hvdtrain.system.files import missing
from hvdtrain.system.text import is_visible, some

_FEW_SHARDS = 4
_NOT_COUNTED = (
    "The workers index all shards before training starts, since nothing gives their lengths. For a quick start, put a "
    'sizes.json beside them, as in {"train-000.tar": 1000, ...}, or use `hvdtrain pack`.'
)
_NO_CLASSES = (
    "The workers index all shards before training starts, to find the classes. For a quick start, number the labels "
    "from 0, and give a validation split and --num-classes."
)


@dataclass(frozen=True)
class Place:
    folder: str
    request: Request
    archives: tuple[str, ...] = ()  # in the folder. If none are named, all that it holds
    near: tuple[str, ...] = ()  # folders above it, which may hold its label files
    is_one_file: bool = False  # an archive that was named by itself, whatever else its folder holds

    def __call__(self) -> Source:
        # The tables' names are in the key. Watching those folders would spoil the index whenever a run is put there.
        tables = table_files.tables([os.path.dirname(self.request.file)] if self.request.file else self.near)
        return indexed(self.folder, index.cached((self, tables), lambda: self._scan(tables)))

    def streamed(self, classes: int) -> Source:
        """For training, without reading each shard first where that can be done. `classes` is 0 if it is not known."""
        holder = remote_tree.holding(self.folder)
        shards = list(self.archives or _archives_in(self.folder)) if holder else []
        shards = [name for name in shards if name.lower().endswith(".tar")]
        if not (holder and shards) or self.request.file:
            return self()
        counts = counted_shards.counts(self.folder, shards)
        if counts and classes and (source := counted_shards.CountedShards(counts, classes, holder)).has_numbers:
            return source
        whole = self()
        if len(shards) > _FEW_SHARDS:
            whole.notices = [*whole.notices, _NOT_COUNTED if not counts else _NO_CLASSES]
        return whole

    def first_remote_shard(self) -> Source | None:
        """Returns the images of the first shard, without their labels, if these are several shards at an address."""
        shards = list(self.archives or _archives_in(self.folder)) if remote_tree.holding(self.folder) else []
        if len(shards) < 2 or not all(map(archive_files.is_read_in_place, shards)):
            return None

        def scan() -> Listing:
            listing = images_in(self.folder, (shards[0],), labelled=False)
            if not listing.names:
                raise NoLabels(f"{shards[0]} holds no images.")
            listing.labels = [""] * len(listing.names)
            return listing

        try:
            return indexed(self.folder, index.cached(("first shard", self.folder, shards[0]), scan))
        except NoLabels:
            return None

    def only(self, split: SplitName | None) -> "Place":
        return replace(self, request=self.request._replace(only=split))

    def _scan(self, tables: list[str]) -> Listing:
        listing = images_in(self.folder, self.archives, self.request.columns.label_column)
        where = os.path.join(self.folder, self.archives[0]) if len(self.archives) == 1 else self.folder
        if not listing.names:
            _require_one_set(self.folder)
            _require_unpacked(self.folder, [name for name in os.listdir(self.folder) if _is_zip(name)])
            others = f" It has {some([f'{n:,} {kind}' for kind, n in listing.passed_over.most_common()])} files."
            raise NoLabels(
                f"{where} holds no images. Their names should end in {', '.join(EXTENSIONS[:8])} or the like."
                + others * bool(listing.passed_over)
            )
        try:
            assign(listing, self.request, tables, where)
        except NoLabels:
            is_tar = listing.archives and not listing.columns
            if is_tar and not listing.archives[0].startswith("ILSVRC") and "/" in listing.names[0]:
                if self.is_one_file:
                    _require_unpacked_file(where)
                _require_unpacked(self.folder, _archives_in(self.folder))
            raise
        if listing.empty_folders and not listing.tables:
            listing.notices.insert(
                0, f"In {where}, folders without images are not classes: {some(listing.empty_folders)}."
            )
        return listing


def images_in(
    folder: str, archives: tuple[str, ...] = (), column: str | None = None, *, labelled: bool = True
) -> Listing:
    """Those in the named archives. Or else the folder's shards, its files, or whatever archives it has."""
    if archives:
        return archive_files.scan(folder, list(archives), column, wants_labels=labelled)
    listing = image_files.scan(folder)
    archives = tuple(_archives_in(folder)) if listing.passed_over else ()
    if not archives or (listing.names and not archive_files.is_shard(os.path.join(folder, archives[0]))):
        return listing
    if not all(
        archive_files.is_read_in_place(name) or archive_files.is_shard(os.path.join(folder, name)) for name in archives
    ):
        _require_unpacked(folder, list(archives))
    packed = archive_files.scan(folder, list(archives), column, wants_labels=labelled)
    kind = extension(archives[0])
    if (deeper := listing.passed_over[kind] - sum(extension(name) == kind for name in archives)) > 0:
        packed.notices.append(f"{deeper:,} {kind} files in the folders inside {folder} are not used. Move them up.")
    packed.stamps |= listing.stamps
    packed.listed |= listing.listed
    return packed


def _require_one_set(folder: str) -> None:
    """As a repository on the hub has a folder for each of its configurations."""
    inner = [
        path for path in sorted(Path(folder).iterdir()) if image_files.holds(str(path), archive_files.is_read_in_place)
    ]
    if inner:
        names = some([f"{path.name}/" for path in inner], 8)
        raise InputError(f"{folder} has shards in {names}. Name one such folder, as in {shlex.quote(str(inner[0]))}")


def _archives_in(folder: str) -> list[str]:
    return archives_among(sorted(filter(is_visible, os.listdir(folder))))


def _is_zip(name: str) -> bool:
    return extension(name) == ".zip"


def _require_unpacked(folder: str, archives: list[str], target: str | None = None) -> None:
    into = shlex.quote(target or folder)
    paths = [shlex.quote(os.path.join(folder, name)) for name in archives]
    steps = [
        f"python3 -m zipfile -e {path} {into}" if _is_zip(path.rstrip("'")) else f"tar -xf {path} -C {into}"
        for path in paths
    ]
    if steps:
        command = " && ".join([f"mkdir -p {into}"] * bool(target) + steps)
        raise InputError(
            f"{some(archives)} cannot be read in place. Unpack with `{command}`, and then give --data {into}"
        )


def require_images(path: str, flag: str) -> None:
    if not os.path.exists(path):
        raise missing(path, flag)
    if os.path.isdir(path):
        return
    if _is_zip(path) or (
        archive_files.is_archive(path) and not archive_files.is_read_in_place(path) and not archive_files.is_shard(path)
    ):
        _require_unpacked_file(os.path.abspath(path))
    if not (os.path.isfile(path) and archive_files.is_archive(path)):
        raise InputError(
            f"{flag} {path} is a file, but should be a folder, or a tar or Parquet file. Unpack it, or name its folder."
        )


def _require_unpacked_file(path: str) -> None:
    folder, name = os.path.split(path)
    _require_unpacked(folder, [name], os.path.join(folder, os.path.splitext(name)[0].removesuffix(".tar")))


def holds_data(folder: Path) -> bool:
    return image_files.holds(str(folder), lambda name: is_image(name) or archive_files.is_archive(name))


def archives_among(files: list[str]) -> list[str]:
    """Beside tar files, Parquet files only describe their samples, as img2dataset's do."""
    found = [name for name in files if archive_files.is_archive(name) and not imagenet.is_devkit(name)]
    return [name for name in found if not parquet.is_parquet(name)] or found


def place(path: Path, split: SplitName, settings: DataSettings, near: tuple[Path, ...] = ()) -> Place:
    given = {"train": settings.train_labels, "val": settings.val_labels}.get(split)
    labels = os.path.abspath(given) if given else imagenet.labels_near(path) if split == "val" else None
    columns = ColumnFlags(settings.label_column, settings.val_split, settings.multi_label)
    request = Request(split, labels, columns, settings.class_folders, None if split == "train" else split)
    if path.is_file():
        return Place(str(path.parent), request, (path.name,), is_one_file=True)
    return Place(str(path), request, near=tuple(map(str, near)))


def layout_of(candidate: Candidate, train: Place | None, val: Place | None, test: Place | None = None) -> Layout:
    """With --val-labels and no other images to validate on, that file picks them from the training folder."""
    root, settings, parts = candidate.path, candidate.settings, []
    if train and settings.val_labels and not val and not settings.val_dir:
        train = replace(train, request=train.request._replace(shares_folder=True))
        val = replace(
            train, request=train.request._replace(split="val", file=os.path.abspath(settings.val_labels), only="val")
        )
    for split in filter(None, (train, val)):
        what = f"{len(split.archives)} shards" if len(split.archives) > 1 else "".join(split.archives)
        parts.append(what or f"{os.path.relpath(split.folder, root)}/")
    return Layout(str(root) + ("" if set(parts) == {"./"} else f" ({', '.join(parts)})"), train, val, test)
