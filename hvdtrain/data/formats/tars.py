"""Finds the images inside tar files, such as WebDataset shards. Nothing is ever extracted."""

import contextlib
import itertools
import os
import posixpath
import tarfile
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, BinaryIO, NamedTuple

from hvdtrain.data.formats import sample_labels, shard_index
from hvdtrain.data.formats.listing import SYNSET, Listing, are_arrays_the_images, is_array, is_image_or_array
from hvdtrain.data.formats.sample_labels import Fields, SampleLabel
from hvdtrain.data.formats.shard_index import ShardScan
from hvdtrain.errors import InputError
from hvdtrain.storage.remote_tree import RemoteTree
from hvdtrain.storage.tree import Tree
from hvdtrain.system import heartbeat, limits
from hvdtrain.system.text import extension, is_visible

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
_MEMBERS_THAT_SHOW_A_SHARD = 12
_HEADER_TYPES = (
    tarfile.GNUTYPE_LONGNAME,
    tarfile.GNUTYPE_LONGLINK,
    tarfile.XHDTYPE,
    tarfile.XGLTYPE,
    tarfile.SOLARIS_XHDTYPE,
)


class Member(NamedTuple):
    """An image in a tar file."""

    name: str
    label: str | None
    offset: int
    size: int
    groups: dict[str, str] | None


class _TooLarge(tarfile.TarError):
    """Something in an archive is past its limit. The message completes the sentence "The archive has ..."."""


class _BoundedHeader(tarfile.TarInfo):
    """Refuses an oversized long name or extended header, which tarfile would read whole, whatever size it claims."""

    def _proc_member(self, tar: tarfile.TarFile) -> tarfile.TarInfo:
        if self.type in _HEADER_TYPES and not 0 <= self.size <= limits.TAR_HEADER_BYTES:
            raise _TooLarge(
                f"a header of {limits.shown(self.size)}, and the limit is {limits.shown(limits.TAR_HEADER_BYTES)}"
            )
        return super()._proc_member(tar)  # type: ignore[misc]


def open_tar(path: str | None = None, **options: Any) -> tarfile.TarFile:
    return tarfile.open(path, tarinfo=_BoundedHeader, encoding="utf-8", **options)


def members(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """Yields an archive's members, and refuses a huge one before it is skipped, which in gzip means unpacking it."""
    for member in tar:
        if member.size > limits.IMAGE_BYTES and not member.name.lower().endswith(".tar"):
            size, limit = limits.shown(member.size), limits.shown(limits.IMAGE_BYTES)
            raise _TooLarge(f"a member of {size}, {member.name}, and the limit is {limit}")
        yield member


def is_archive(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def is_shard(file: Tree) -> bool:
    """Returns whether a tar file begins with labelled samples, unlike an archive that is meant to be unpacked."""
    with (
        contextlib.suppress(OSError, EOFError, RecursionError, tarfile.TarError),
        file.open() as content,
        open_tar(fileobj=content) as tar,
    ):
        names = [member.name for member in itertools.islice(members(tar), _MEMBERS_THAT_SHOW_A_SHARD)]
        labelled = {_sample_key(name) for name in names if name.endswith(sample_labels.EXTENSIONS)}
        return any(is_image_or_array(name) and _sample_key(name) in labelled for name in names)
    return False


def scans(files: Sequence[Tree], fields: Fields) -> list[ShardScan]:
    """Returns the tasks that list the tar files. What they download is kept for training, if all of it will fit."""
    fits = bool(files) and isinstance(files[0], RemoteTree) and sum(x.size() for x in files) <= files[0].cache.limit
    return [ShardScan(file, partial(contents, fields=fields, fills_cache=fits), ("tar", fields)) for file in files]


def scan(root: Tree, archives: Sequence[str], fields: Fields) -> Listing:
    listing = Listing(root, archives=list(archives), numbers="positions")
    files = [root / name for name in archives]
    for file in files:
        listing.watched.add(file)
    groups: dict[int, dict[str, str]] = {}
    for number, (images, others) in enumerate(shard_index.results(scans(files, fields))):
        listing.passed_over.update(others)
        for name, label, offset, size, own_groups in images:
            if own_groups:
                groups[len(listing.names)] = own_groups
            listing.names.append(name)
            listing.labels.append(label)
            listing.ranges.append((number, offset, size))
    for key in sorted({key for own in groups.values() for key in own}):
        listing.groups[key] = [groups.get(row, {}).get(key) for row in range(len(listing.names))]
    return listing


def contents(file: Tree, fields: Fields, *, fills_cache: bool) -> tuple[list[Member], dict[str, int]]:
    """Returns the images of one tar file, and how many other files it has of each extension."""
    others = Counter[str]()
    try:
        with heartbeat.reading(str(file)), file.open(fills_cache=fills_cache) as content:
            size = content.seek(0, os.SEEK_END)
            content.seek(0)
            return list(_images(content, file.name, size, fields, others)), others
    except _TooLarge as error:
        raise InputError(f"{file} has {error}. Take that out, or download the archive again.") from None
    except (tarfile.TarError, RecursionError) as error:
        if not file.name.lower().endswith(".tar"):
            raise InputError(f"{file} is compressed, so it cannot be read in place. Decompress it first.") from None
        raise InputError(f"{file} is cut short or is no plain tar file ({error}). Download it again.") from None
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from None


def _images(
    file: BinaryIO, archive_name: str, end: int, fields: Fields, others: Counter[str], depth: int = 1
) -> Iterator[Member]:
    """Yields the images of the tar that begins at the file's position. Offsets count from the start of the file."""
    if depth > limits.NESTED_TARS:
        raise _TooLarge(f"tar files nested deeper than the limit of {limits.NESTED_TARS}")
    images: list[tuple[str, tarfile.TarInfo]] = []
    samples: dict[str, SampleLabel] = {}
    with open_tar(fileobj=file, mode="r:") as tar:
        for member in members(tar):
            name = posixpath.normpath(member.name)
            heartbeat.beat()
            if member.isdir() or not all(is_visible(part) or part == ".." for part in name.split("/")):
                continue
            is_label_file = name.endswith(sample_labels.EXTENSIONS) and member.size <= sample_labels.MOST_BYTES
            if is_image_or_array(name):
                images.append((name, member))
            elif name.lower().endswith(".tar") and member.isfile():
                file.seek(member.offset_data)
                inner_end = member.offset_data + member.size
                yield from _images(file, posixpath.basename(name), inner_end, fields, others, depth + 1)
            elif is_label_file and member.isfile():
                file.seek(member.offset_data)
                _add_label(samples, name, sample_labels.read(file.read(member.size), extension(name), fields))
            else:
                others[extension(name)] += 1
        # tarfile takes a cut or a bad header between two members for the end, which really is a block of zeros.
        file.seek(tar.offset)
        if tar.offset >= end or file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it has no proper end")
    arrays = sum(is_array(name) for name, _ in images)
    uses_arrays = are_arrays_the_images(arrays, len(images) - arrays)
    others.update(extension(name) for name, _ in images if is_array(name) != uses_arrays)
    images = [(name, member) for name, member in images if is_array(name) == uses_arrays]
    keys = [_sample_key(name) for name, _ in images]
    labelled = [key for key in keys if key in samples and samples[key].label]
    if len(set(labelled)) < len(labelled):
        raise InputError(f"{archive_name} has samples with more than one image. Keep one image for each label.")
    synset = SYNSET.match(archive_name)  # a tar file that is named by a WordNet id holds that class
    for key, (name, member) in zip(keys, images, strict=True):
        sample = samples.get(key) or SampleLabel()
        label = sample.label or (synset[0] if synset else None)
        yield Member(name, label, member.offset_data, member.size if member.isfile() else 0, sample.groups)


def _add_label(samples: dict[str, SampleLabel], name: str, found: SampleLabel) -> None:
    """Adds what one file says of its sample. A .cls file goes before a .json file."""
    key = _sample_key(name)
    earlier = samples.get(key) or SampleLabel()
    label = (found.label or earlier.label) if name.endswith(".cls") else (earlier.label or found.label)
    samples[key] = SampleLabel(label, earlier.groups or found.groups)


def _sample_key(name: str) -> str:
    """Applies WebDataset's rule: the files of a sample share their name up to its first dot."""
    folder, base = posixpath.split(name)
    return posixpath.join(folder, base.partition(".")[0])
