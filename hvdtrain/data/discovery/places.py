"""A place is a folder or a set of shards with the images of one split, or of several. Calling it opens them."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hvdtrain.data.discovery import labelling, shard_names, table_files, unpacking
from hvdtrain.data.discovery.layout import Candidate, Layout
from hvdtrain.data.discovery.request import Labeller, NoLabels, Request
from hvdtrain.data.formats import archives, counted_shards, image_files, index_cache, parquet
from hvdtrain.data.formats.counted_shards import CountedShards
from hvdtrain.data.formats.listing import EXTENSIONS, Listing, SplitName, is_image
from hvdtrain.data.formats.sample_labels import Fields
from hvdtrain.data.formats.shard_index import ShardScan
from hvdtrain.data.formats.source import Source
from hvdtrain.data.formats.vocabulary import NONE
from hvdtrain.data.tables.columns import ColumnFlags
from hvdtrain.errors import InputError
from hvdtrain.storage.access import Storage, table_file
from hvdtrain.storage.remote_tree import RemoteTree
from hvdtrain.storage.tree import Tree
from hvdtrain.system.text import extension, quoted, some


@dataclass(frozen=True)
class Place:
    folder: Tree
    request: Request
    storage: Storage = field(repr=False, compare=False)
    archives: tuple[str, ...] = ()  # the shards in the folder. If none are named, it is all that the folder holds
    above: tuple[Tree, ...] = ()  # folders that may hold its label files
    is_named_by_file: bool = False  # the user or a README has said which archives these are
    stated_size: int | None = None  # how many images a README says that there are

    def __call__(self) -> Source:
        label_file = self.request.label_file
        tables = table_files.around([label_file.parent] if label_file else self.above, self.request.conventions)
        # The tables' names are in the key. Watching their folders would spoil the index whenever a run is put there.
        labeller = getattr(self.request.labeller, "__qualname__", self.request.labeller)  # its repr has an address
        key = self.asking(labeller=labeller), tables
        source = archives.source_of(self.folder, index_cache.cached(key, lambda: self._scan(tables)), self.storage)
        if not (source.tables or self.request.class_level != "auto" or self.request.label_pattern or self.archives):
            source.unexplained = [*source.unexplained, *self._unread_spreadsheets()]
        return source

    def _unread_spreadsheets(self) -> list[str]:
        return [
            f"{file} may hold the labels, but spreadsheets are not read. Save it as CSV, or add --class-folders top "
            "to take the folders as classes."
            for file in table_files.spreadsheets_of_labels([self.folder, *self.above])
        ]

    def asking(self, **changes: Any) -> "Place":
        """Returns the same place with changes to its `Request`."""
        return dataclasses.replace(self, request=dataclasses.replace(self.request, **changes))

    def remote_shards(self) -> list[str]:
        """Returns the names of the shards, if the place is at an address and its images are in shards."""
        return remote_shards(self.folder, self.archives, self.request)

    def shard_scans(self, *, of_a_sample: bool = False) -> list[ShardScan]:
        """Returns the work that opening the place, or only `streamed`, needs done on shards at an address."""
        names, fields = self.remote_shards(), self.request.columns.fields
        if of_a_sample:
            return counted_shards.sample_scans(self.folder, names, fields) if self._shard_lengths() else []
        return archives.scans(self.folder, names, fields) if names else []

    def _shard_lengths(self) -> counted_shards.ShardLengths | None:
        names, request = self.remote_shards(), self.request
        has_other_labels = request.label_file or request.label_pattern or request.labeller
        if not names or parquet.is_parquet(names[0]) or has_other_labels or self.folder.exclude:
            return None
        return counted_shards.lengths_of(self.folder, names)

    @property
    def has_shard_lengths(self) -> bool:
        return self._shard_lengths() is not None

    def streamed(self, classes: int) -> Source | None:
        """Opens tar shards at an address without reading them all first, if their lengths and classes are known."""
        lengths = self._shard_lengths() if classes else None
        if not (lengths and isinstance(self.folder, RemoteTree)):
            return None
        source = CountedShards(self.folder, lengths, classes, self.request.columns.fields)
        source.unexplained = self._unexplained_shards(list(lengths.of_shards))
        return source if source.has_numbered_labels and not source.has_groups else None

    def first_remote_shard(self) -> Source | None:
        """Returns the images of the first shard, without their labels, if there are several shards at an address."""
        names = self.remote_shards()
        try:
            return unlabelled(self.folder, names[:1], self.storage) if len(names) > 1 else None
        except NoLabels:
            return None

    def _unexplained_shards(self, names: Sequence[str]) -> list[str]:
        flag = f"{self.request.flag_prefix}-dir"
        if not self.is_named_by_file:
            return shard_names.unexplained(self.folder, names, flag)
        return shard_names.gaps(self.folder, names, flag) if self.stated_size or len(names) > 1 else []

    def _scan(self, tables: list[Tree]) -> Listing:
        listing = images_in(self.folder, self.archives, self.request.columns.fields, self.request)
        where = str(self.folder / self.archives[0] if len(self.archives) == 1 else self.folder)
        if not listing.names:
            raise _no_images(listing, where)
        if listing.archives:
            listing.unexplained += self._unexplained_shards(listing.archives) or self._other_size_than_stated(listing)
        try:
            labelling.label(listing, self.request, tables, where)
        except NoLabels:
            is_tar_of_folders = listing.archives and not listing.image_columns and "/" in listing.names[0]
            if not is_tar_of_folders or self.request.conventions.archives_are_shards or self.request.label_pattern:
                raise
            if self.is_named_by_file:
                raise unpacking.refusal_of_file(self.folder / self.archives[0]) from None
            raise unpacking.refusal(self.folder, _archives_in(self.folder, self.request)) from None
        if listing.empty_folders and not listing.tables:
            notice = f"In {where}, folders without images are not classes: {some(listing.empty_folders)}."
            listing.notices.insert(0, notice)
        return listing

    def _other_size_than_stated(self, listing: Listing) -> list[str]:
        if self.stated_size in (None, len(listing.names)) or self.folder.exclude:
            return []
        return [
            f"The README says that the {self.request.split} split has {self.stated_size:,} images, but its files in "
            f"{self.folder} hold {len(listing.names):,}. Download them again, or go on with --exclude README.md"
        ]


def remote_shards(folder: Tree, named: Sequence[str], request: Request | None = None) -> list[str]:
    """Returns the archives that `images_in` would read, if they are at an address and can be read in place."""
    if not isinstance(folder, RemoteTree):
        return []
    names = list(named) or _archives_in(folder, request)
    if names and not named and folder.holds(is_image) and not archives.is_shard(folder / names[0]):
        return []
    return names if all(map(archives.is_read_in_place, names)) else []


def images_in(folder: Tree, names: Sequence[str], fields: Fields | None, request: Request | None = None) -> Listing:
    """Lists the named archives. Without names, it lists the folder's shards, or its images, or any archives in it."""
    if names:
        return archives.scan(folder, names, fields)
    listing = image_files.scan(folder)
    names = _archives_in(folder, request) if listing.passed_over else []
    has_image_files = any(map(is_image, listing.names[:1]))
    if not names or (has_image_files and not archives.is_shard(folder / names[0])):
        return listing
    if any(unpacking.is_needed_for(folder / name) for name in names):
        raise unpacking.refusal(folder, names)
    packed = archives.scan(folder, names, fields)
    kind = extension(names[0])
    deeper = listing.passed_over[kind] - sum(extension(name) == kind for name in folder.list().files)
    if deeper > 0:
        packed.notices.append(f"{deeper:,} {kind} files in the folders inside {folder} are not used. Move them up.")
    packed.watched.add(folder)
    return packed


def unlabelled(folder: Tree, names: Sequence[str], storage: Storage) -> Source:
    """Opens the images in these archives, or in the folder if none are named, and gives all the label ""."""

    def scan() -> Listing:
        listing = images_in(folder, names, None)
        if not listing.names:
            raise NoLabels(f"{folder / (names[0] if names else '')} holds no images.")
        listing.labels = [""] * len(listing.names)
        return listing

    return archives.source_of(folder, index_cache.cached(("unlabelled", folder, tuple(names)), scan), storage)


def _archives_in(folder: Tree, request: Request | None) -> list[str]:
    return archives.among(name for name in folder.list().files if not (request and request.conventions.ignores(name)))


def _no_images(listing: Listing, where: str) -> InputError:
    folder = listing.root
    contents = folder.list()
    # A repository on the hub has a folder for each of its configurations.
    with_shards = [name for name in sorted(contents.folders) if (folder / name).holds(archives.is_read_in_place)]
    if with_shards and not listing.archives:
        names, example = some([f"{name}/" for name in with_shards], 8), quoted(folder / with_shards[0])
        return InputError(f"{folder} has shards in {names}. Name one such folder, as in {example}")
    if zips := sorted(filter(unpacking.is_zip, contents.files)):
        return unpacking.refusal(folder, zips)
    message = f"{where} holds no images. Their names should end in {', '.join(EXTENSIONS[:8])} or the like."
    if listing.passed_over:
        message += f" It has {some([f'{count:,} {kind}' for kind, count in listing.passed_over.most_common()])} files."
    return NoLabels(message)


def holds_data(folder: Tree) -> bool:
    return folder.holds(lambda name: is_image(name) or archives.is_archive(name))


def place(candidate: Candidate, tree: Tree, split: SplitName, labeller: Labeller | None = None) -> Place:
    """Returns a split's images, in a folder or an archive. The general rules label them, unless `labeller` does."""
    settings, conventions = candidate.settings, candidate.conventions
    named = {"train": settings.train_labels, "val": settings.val_labels}.get(split)
    label_file: Tree | None = table_file(named, f"--{split}-labels") if named else None
    if split == "val":
        label_file = label_file or conventions.val_labels
        labeller = labeller or conventions.val_labeller
    request = Request(
        split,
        label_file=label_file,
        columns=ColumnFlags(
            settings.label_column, settings.val_split, settings.group_column, settings.multi_label, settings.regression
        ),
        class_level=settings.class_folders,
        label_pattern=settings.label_pattern,
        keeps_every_image=NONE in settings.exclude,
        conventions=conventions,
        labeller=labeller,
        only=None if split == "train" else split,
    )
    if tree.is_file():
        return Place(tree.parent, request, candidate.storage, archives=(tree.name,), is_named_by_file=True)
    above = candidate.above if tree == candidate.tree else (candidate.tree, *candidate.above)
    return Place(tree, request, candidate.storage, above=above)


def layout_of(candidate: Candidate, train: Place | None, val: Place | None = None, test: Place | None = None) -> Layout:
    """Returns the layout of these places. If there is no other, --val-labels picks its images from the training one."""
    root, settings = candidate.tree, candidate.settings
    if train and settings.val_labels and not val and not settings.val_dir:
        train = train.asking(shares_folder=True)
        val = train.asking(split="val", label_file=table_file(settings.val_labels, "--val-labels"), only="val")
    parts = [_described(split, root) for split in (train, val) if split]
    description = f"{root} ({', '.join(parts)})" if set(parts) - {"/"} else str(root)
    return Layout(description, train, val, test)


def _described(split: Place, root: Tree) -> str:
    if len(split.archives) > 1:
        return f"{len(split.archives)} shards"
    return split.archives[0] if split.archives else str(split.folder).removeprefix(str(root)).lstrip("/") + "/"
