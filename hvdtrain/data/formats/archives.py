"""Files that hold many images: tar and Parquet."""

import functools

from hvdtrain.data.formats import parquet, tars
from hvdtrain.data.formats.listing import Listing
from hvdtrain.storage import remote_tree


def is_archive(name: str) -> bool:
    return tars.is_archive(name) or parquet.is_parquet(name)


def is_read_in_place(name: str) -> bool:
    return name.lower().endswith((".tar", parquet.SUFFIX))


def is_shard(path: str) -> bool:
    return _is_remote_shard(path) if remote_tree.holding(path) else _is_shard(path)


@functools.cache
def _is_remote_shard(path: str) -> bool:
    """A mirror's path stands for one version of an object."""
    return _is_shard(path)


def _is_shard(path: str) -> bool:
    return parquet.is_shard(path) if parquet.is_parquet(path) else tars.is_shard(path)


def scan(root: str, names: list[str], label_column: str | None, *, wants_labels: bool = True) -> Listing:
    if not parquet.is_parquet(names[0]):
        return tars.scan(root, names)
    return parquet.scan(root, names, label_column, wants_labels=wants_labels)
