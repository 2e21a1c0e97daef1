"""Reading text as people save it, and writing files that are either whole or absent."""

import codecs
import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from hvdtrain.errors import InputError, did_you_mean


def missing(path: str | Path, flag: str) -> InputError:
    """The error for a path that does not exist, with the nearest one that does."""
    wanted = Path(path)
    nearest = next(part for part in (wanted, *wanted.parents) if os.path.exists(part.parent))
    try:
        siblings = os.listdir(nearest.parent)
    except OSError:
        siblings = []
    rest = wanted.relative_to(nearest)
    hint = did_you_mean(nearest.name, siblings, lambda name: str(nearest.parent / name / rest))
    return InputError(f"{flag} {path} does not exist.{hint or ' Check the path, on every host.'}")


def read_text(path: str | Path, flag: str) -> str:
    """A user's text file in UTF-8, UTF-16 or Windows-1252, with Unix line ends."""
    try:
        raw = Path(path).read_bytes()
    except FileNotFoundError:
        raise missing(path, flag) from None
    except OSError as error:
        raise InputError(f"{flag} {path} cannot be read: {error.strerror}.") from None
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ["utf-16"] if is_utf16 else ["utf-8-sig", "cp1252"]:
        with contextlib.suppress(UnicodeDecodeError):
            if "\0" not in (text := raw.decode(encoding)):
                return text.replace("\r\n", "\n").replace("\r", "\n")
    raise InputError(f"{flag} {path} is not a text file. Save it as UTF-8 text.")


def sync(path: Path) -> None:
    """Waits until a file's content, or a folder's entries, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot sync folders
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Writes beside `path` and then takes its place. The caller must be the only writer."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        sync(partial)
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Around the writing of a command's --output file."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}. Choose another --output.") from None


def require_writable(path: Path) -> None:
    """Before the work whose result it is to hold."""
    with writing(path):
        if path.is_dir():
            raise IsADirectoryError("it is a folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
