"""A manifest: a table with each image's `file`, `label`, `split` and `group`, as `check-data --manifest` writes it.

It says all there is to say, so no other rule applies. docs/formats.md describes it.
"""

import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from hvdtrain.data.discovery import places
from hvdtrain.data.discovery.layout import Candidate, Layout
from hvdtrain.data.formats import archives, index_cache
from hvdtrain.data.formats.index import Index
from hvdtrain.data.formats.listing import Listing
from hvdtrain.data.formats.selection import SelectedImages
from hvdtrain.data.formats.source import Source
from hvdtrain.data.layouts import idx, npz, pack, torchvision_sets
from hvdtrain.data.tables import manifest_table
from hvdtrain.data.tables.columns import ColumnFlags
from hvdtrain.errors import InputError
from hvdtrain.storage.tree import Tree
from hvdtrain.system.address import is_address
from hvdtrain.system.text import composed, extension, quoted

_EXTENSIONS = (".csv", ".tsv", ".txt", ".json", ".jsonl")
# An image inside a file is called FILE:MEMBER. In place of the file may stand a data set's name, such as cifar10.
_INSIDE_A_FILE = re.compile(r"(?i)(.*?(?:\.tar|\.parquet|\.npz|-ubyte(?:\.gz)?)|[\w-]+(?=:(?:train|test):\d+$)):")


def recognise(candidate: Candidate) -> Layout | None:
    file, settings = candidate.tree, candidate.settings
    if extension(file.name) not in _EXTENSIONS or not file.is_file():
        return None
    if not file.disk_path:  # its notes and perhaps its images lie beside it
        file = (candidate.storage.folder(str(file.parent), "--data") / file.name).excluding(file.exclude)
    notes = manifest_table.read_notes(file)
    multi_label = settings.multi_label or notes.multi_label
    regression = settings.regression or notes.regression
    flags = ColumnFlags(settings.label_column, settings.val_split, settings.group_column, multi_label, regression)
    index = index_cache.cached(("manifest", file, flags, notes), partial(_scan, file, flags, notes))
    layouts = [_layout_of(container, candidate) for container in index.about["containers"]]
    special = next(filter(None, layouts), Layout(""))
    return Layout(
        f"the manifest {file}",
        train=partial(_open, index, layouts, candidate),
        pixels=special.pixels,
        settings=special.settings | {name: True for name in ("multi_label", "regression") if getattr(notes, name)},
    )


def _scan(file: Tree, flags: ColumnFlags, notes: manifest_table.Notes) -> Listing:
    """Lists the rows. The images' names begin at the folder that all have in common, if they are files in one place."""
    listing = manifest_table.read(file, flags, notes)
    inside = map(_INSIDE_A_FILE.match, (name for name in listing.names if ":" in name))
    listing.containers = sorted({match[1] for match in inside if match})
    if not listing.containers and len(set(map(_store_of, listing.names))) == 1:
        listing.common_folder = _common_folder(listing.names)
        listing.names = [name[len(listing.common_folder) :] for name in listing.names]
    return listing


def _store_of(path: str) -> str:
    """Returns the scheme and the bucket of an address, or "" for a path on a disk."""
    return "" if path.startswith("/") else "/".join(path.split("/")[:3])


def _common_folder(paths: Sequence[str]) -> str:
    shared = posixpath.commonprefix([min(paths), max(paths)])
    return shared[: shared.rfind("/") + 1]


def _layout_of(container: str, candidate: Candidate) -> Layout | None:
    """Returns the layout of the arrays or the pack that a file belongs to, or None for an ordinary shard."""
    if "/" not in container:
        named = torchvision_sets.recognise_name(container)
        if not isinstance(named, Layout):
            raise InputError(f"{candidate.tree} names images in {container}, which is no known data set. Correct it.")
        return named
    folder = _folder(posixpath.dirname(container), candidate)
    file = folder / posixpath.basename(container)
    if not file.is_file():
        raise InputError(f"{candidate.tree} names images in {file}, which does not exist. Correct the paths.")
    if extension(file.name) == ".npz":
        # The manifest has the labels, and those in the file can be read as numbers whatever they are.
        return npz.recognise(Candidate(file, candidate.settings._replace(regression=True), candidate.storage))
    layout = pack if archives.is_archive(file.name) else idx
    found: Layout | None = layout.recognise(Candidate(folder, candidate.settings, candidate.storage))
    return found


def _folder(path: str, candidate: Candidate) -> Tree:
    return candidate.storage.folder(path, f"The folder of the images in {candidate.tree},")


def _open(index: Index, layouts: list[Layout | None], candidate: Candidate) -> Source:
    if folder := index.about["common_folder"]:
        root = _folder(folder, candidate)
        _require_files(root, (name.decode(errors="surrogateescape") for name in index.names()), candidate.tree)
        return archives.source_of(root, index, candidate.storage)
    names = [name.decode(errors="surrogateescape") for name in index.names()]
    sources = [*_of_containers(index.about["containers"], layouts, candidate), *_of_files(names, candidate)]
    known = {
        composed(name): (number, row)
        for number, source in enumerate(sources)
        for row, name in enumerate(source.unique_names())
    }
    if absent := next((name for name in names if composed(name) not in known), None):
        raise InputError(
            f"{candidate.tree} names the image {absent}, which does not exist. Correct or remove its line."
        )
    picks = np.array([known[composed(name)] for name in names], np.int32)
    return SelectedImages(sources, picks, index)


def _of_containers(containers: list[str], layouts: list[Layout | None], candidate: Candidate) -> list[Source]:
    openers: dict[object, Callable[[], Source]] = {}
    shards: dict[tuple[str, str], list[str]] = {}
    for container, layout in zip(containers, layouts, strict=True):
        if layout:
            splits = enumerate((layout.train, layout.val, layout.test))
            openers |= {(layout.description, number): split for number, split in splits if split}
        else:
            folder, name = posixpath.split(container)
            shards.setdefault((folder, extension(name)), []).append(name)
    of_shards = [places.unlabelled(_folder(x, candidate), names, candidate.storage) for (x, _), names in shards.items()]
    return [*(open_split() for open_split in openers.values()), *of_shards]


def _of_files(paths: list[str], candidate: Candidate) -> list[Source]:
    by_store: dict[str, list[str]] = {}
    for path in paths:
        if not _INSIDE_A_FILE.match(path):
            by_store.setdefault(_store_of(path), []).append(path)
    sources: list[Source] = []
    for own in by_store.values():
        folder = _common_folder(own)
        root, names = _folder(folder, candidate), [path[len(folder) :] for path in own]
        _require_files(root, names, candidate.tree)
        index = index_cache.cached(("files", root, names), partial(Listing, root, names, [""] * len(names)))
        sources.append(archives.source_of(root, index, candidate.storage))
    return sources


def _require_files(root: Tree, names: Iterable[str], manifest: Tree) -> None:
    """Refuses a name without a file. Each folder is listed once, which costs far less than asking for each file."""
    by_folder: dict[str, list[str]] = {}
    for name in names:
        folder, _, file = name.rpartition("/")
        by_folder.setdefault(folder, []).append(file)
    for folder, files in by_folder.items():
        listed = set((root / folder).list().files) if (root / folder).is_folder() else set()
        for file in files:
            if file not in listed and not (root / folder / file).is_file():
                hint = "" if is_address(str(manifest)) else " A relative path begins at the manifest's folder."
                raise InputError(
                    f"{manifest} names the image {root / folder / file}, which does not exist.{hint} Correct or "
                    f"remove its line. For a table of another kind, give --data DIR --train-labels {quoted(manifest)}"
                )
