"""Files that hold many images, tar and Parquet, behind one set of functions."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence

from hvdtrain.data.formats import parquet, tars
from hvdtrain.data.formats.index import Index
from hvdtrain.data.formats.indexed import IndexedImages, LocalImages, RemoteImages
from hvdtrain.data.formats.listing import Listing
from hvdtrain.data.formats.parquet_images import ParquetImages
from hvdtrain.data.formats.sample_labels import Fields
from hvdtrain.data.formats.shard_index import ShardScan
from hvdtrain.storage.access import Storage
from hvdtrain.storage.remote_tree import RemoteTree
from hvdtrain.storage.tree import Tree


def is_archive(name: str) -> bool:
    return tars.is_archive(name) or parquet.is_parquet(name)


def is_read_in_place(name: str) -> bool:
    """Returns False for a compressed archive, in which one image cannot be reached without those before it."""
    return name.lower().endswith((".tar", parquet.SUFFIX))


def among(names: Iterable[str]) -> list[str]:
    """Returns the archives, sorted. Beside tar files, Parquet files only describe the samples, and are left out."""
    found = sorted(filter(is_archive, names))
    return list(filter(tars.is_archive, found)) or found


def is_shard(file: Tree) -> bool:
    """Returns whether an archive holds samples to train on, and is neither a plain table nor meant to be unpacked."""
    return _is_remote_shard(file) if isinstance(file, RemoteTree) else _is_shard(file)


def _is_shard(file: Tree) -> bool:
    return parquet.is_shard(file) if parquet.is_parquet(file.name) else tars.is_shard(file)


_is_remote_shard = functools.cache(_is_shard)  # a remote tree stands for one version of an object


def scans(root: Tree, names: Sequence[str], fields: Fields | None) -> list[ShardScan]:
    """Returns the tasks that list the archives of these names, so that the workers can share them."""
    files = [root / name for name in names]
    return parquet.scans(files, fields) if parquet.is_parquet(names[0]) else tars.scans(files, fields or Fields())


def scan(root: Tree, names: Sequence[str], fields: Fields | None) -> Listing:
    """Lists the images in the archives of these names. Without `fields`, their labels are not needed."""
    is_parquet = parquet.is_parquet(names[0])
    listing = parquet.scan(root, names, fields) if is_parquet else tars.scan(root, names, fields or Fields())
    if root.exclude:
        paths = (
            f"{names[archive]}/{name}" for name, (archive, _, _) in zip(listing.names, listing.ranges, strict=True)
        )
        rows = [row for row, path in enumerate(paths) if not root.excludes_anywhere(path)]
        listing.passed_over += Counter(excluded=len(listing.names) - len(rows))
        listing.keep(rows)
    return listing


def source_of(root: Tree, index: Index, storage: Storage) -> IndexedImages:
    """Returns the source that reads the images of an index, according to their format and place."""
    if index.about.get("image_columns"):
        return ParquetImages(root, index, storage.cache)
    return RemoteImages(root, index) if isinstance(root, RemoteTree) else LocalImages(root, index)
