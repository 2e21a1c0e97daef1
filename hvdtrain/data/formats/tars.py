"""Finds the images inside tar files: WebDataset shards, and ILSVRC2012's archives. Nothing is ever extracted."""

import contextlib
import itertools
import json
import os
import posixpath
import tarfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO, NamedTuple

from hvdtrain.data.formats import shard_index
from hvdtrain.data.formats.listing import SYNSET, Listing, composed, extension, is_image
from hvdtrain.errors import InputError
from hvdtrain.storage import remote_tree
from hvdtrain.system import heartbeat, limits
from hvdtrain.system.text import is_visible

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
_LONGEST_LABEL_FILE = 1 << 20
_PEEKED_MEMBERS = 12
_HEADER_TYPES = (
    tarfile.GNUTYPE_LONGNAME,
    tarfile.GNUTYPE_LONGLINK,
    tarfile.XHDTYPE,
    tarfile.XGLTYPE,
    tarfile.SOLARIS_XHDTYPE,
)


class _Header(tarfile.TarInfo):
    """tarfile reads a long name or an extended header whole, at whatever size it claims."""

    def _proc_member(self, tar: tarfile.TarFile) -> tarfile.TarInfo:
        if self.type in _HEADER_TYPES and not 0 <= self.size <= limits.TAR_HEADER_BYTES:
            raise _TooLarge(
                f"a header of {limits.shown(self.size)}, and the limit is {limits.shown(limits.TAR_HEADER_BYTES)}"
            )
        return super()._proc_member(tar)  # type: ignore[misc]


class _TooLarge(tarfile.TarError):
    """The message completes "The archive has ..."."""


def members(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """Of one that `open_tar` has opened. Each is judged before it is passed over, which in gzip means unpacking it."""
    for member in tar:
        if member.size > limits.IMAGE_BYTES and not member.name.lower().endswith(".tar"):
            size, limit = limits.shown(member.size), limits.shown(limits.IMAGE_BYTES)
            raise _TooLarge(f"a member of {size}, {member.name}, and the limit is {limit}")
        yield member


def open_tar(path: str | None = None, **options: Any) -> tarfile.TarFile:
    return tarfile.open(path, tarinfo=_Header, encoding="utf-8", **options)


class _Image(NamedTuple):
    name: str
    label: str | None
    offset: int
    size: int


def is_archive(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def is_shard(path: str) -> bool:
    """Whether its first members are labelled images, unlike those of an archive that wants unpacking."""
    with (
        contextlib.suppress(OSError, EOFError, RecursionError, tarfile.TarError),
        remote_tree.opened(path) as file,
        open_tar(fileobj=file) as tar,
    ):
        names = [member.name for member in itertools.islice(members(tar), _PEEKED_MEMBERS)]
        labelled = {_key(name) for name in names if name.endswith((".cls", ".json"))}
        return any(is_image(name) and _key(name) in labelled for name in names)
    return False


def scan(root: str, archives: list[str]) -> Listing:
    listing = Listing(root, archives=archives, numbers="positions")
    paths = [os.path.join(root, name) for name in archives]
    for path in paths:
        listing.watch(path)
    for number, (images, others) in enumerate(surveyed(paths)):
        listing.passed_over.update(others)
        listing.names += [name for name, _, _, _ in images]
        listing.labels += [label for _, label, _, _ in images]
        listing.stretches += [(number, offset, size) for _, _, offset, size in images]
    return listing


def surveyed(paths: list[str]) -> Iterator[tuple[list[Any], dict[str, int]]]:
    """Each archive's images, and its other files. What is downloaded for that is kept, if all of it will fit."""
    fits = (
        bool(paths and remote_tree.holding(paths[0])) and sum(map(remote_tree.size, paths)) <= remote_tree.cache().limit
    )
    return shard_index.results([shard_index.Survey(partial(_survey, fills_cache=fits), path, "tar") for path in paths])


def _survey(path: str, *, fills_cache: bool) -> tuple[list[Any], dict[str, int]]:
    return read(path, partial(remote_tree.opened, path, fills_cache=fills_cache))


def read(path: str, opened: Callable[[], BinaryIO]) -> tuple[list[Any], dict[str, int]]:
    others = Counter[str]()
    try:
        with heartbeat.reading(path), opened() as file:
            size, _ = file.seek(0, os.SEEK_END), file.seek(0)
            return list(_images(file, os.path.basename(path), size, others)), others
    except _TooLarge as error:
        raise InputError(f"{path} has {error}. Take that out, or download the archive again.") from None
    except (tarfile.TarError, RecursionError) as error:
        if not path.lower().endswith(".tar"):
            raise InputError(f"{path} is compressed, so it cannot be read in place. Decompress it first.") from None
        raise InputError(f"{path} is cut short or is no plain tar file ({error}). Download it again.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def _images(file: BinaryIO, archive_name: str, end: int, others: Counter[str], depth: int = 1) -> Iterator[_Image]:
    """The images of the tar that begins at the file's position. Offsets count from the start of the file."""
    if depth > limits.NESTED_TARS:
        raise _TooLarge(f"tar files nested deeper than the limit of {limits.NESTED_TARS}")
    # ILSVRC2012 has a tar for each class, named after it.
    of_archive = synset[0] if (synset := SYNSET.match(archive_name)) else None
    images: list[tuple[str, tarfile.TarInfo]] = []
    labels: dict[str, str] = {}
    with open_tar(fileobj=file, mode="r:") as tar:
        for member in members(tar):
            name = posixpath.normpath(member.name)
            heartbeat.beat()
            if member.isdir() or not all(is_visible(part) or part == ".." for part in name.split("/")):
                continue
            if is_image(name):
                images.append((name, member))
            elif name.lower().endswith(".tar") and member.isfile():
                file.seek(member.offset_data)
                yield from _images(file, posixpath.basename(name), member.offset_data + member.size, others, depth + 1)
            elif name.endswith((".cls", ".json")) and member.isfile() and member.size <= _LONGEST_LABEL_FILE:
                file.seek(member.offset_data)
                label = _label(file.read(member.size), is_json=name.endswith(".json"))
                if label and (name.endswith(".cls") or _key(name) not in labels):
                    labels[_key(name)] = label
            else:
                others[extension(name)] += 1
        # tarfile takes a cut or a bad header between two members for the end, which really is a block of zeros.
        file.seek(tar.offset)
        if tar.offset >= end or file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it has no proper end")
    if len({_key(name) for name, _ in images if _key(name) in labels}) < sum(_key(n) in labels for n, _ in images):
        raise InputError(f"{archive_name} has samples with more than one image. Keep one image for each label.")
    for name, member in images:
        yield _Image(name, labels.get(_key(name), of_archive), member.offset_data, member.size * member.isfile())


def _key(name: str) -> str:
    """WebDataset's rule: a sample's files share their name up to its first dot."""
    folder, base = posixpath.split(name)
    return posixpath.join(folder, base.partition(".")[0])


def _label(content: bytes, *, is_json: bool) -> str | None:
    text = content.decode(errors="replace").strip()
    if not is_json:
        return composed(text)
    try:
        label = json.loads(text)["label"]
    except (ValueError, KeyError, TypeError):
        return None
    return composed(str(label)) if isinstance(label, int | str) else None
