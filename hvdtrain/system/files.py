"""Reads users' text files, locks files, and writes files so that they are either complete or absent."""

import contextlib
import fcntl
import glob
import io
import os
import secrets
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import webencodings

from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.system import heartbeat, limits
from hvdtrain.system.address import require_local

_PARSED_BYTES = 30  # bytes of memory that parsing takes for each byte of a table
_SYNC_EVERY = 256 << 20
_ACL = "system.posix_acl_access"


def missing(path: str | Path, flag: str) -> InputError:
    """Returns the error for a path that does not exist, which suggests a similar path if there is one."""
    wanted = Path(path)
    nearest = next(part for part in (wanted, *wanted.parents) if os.path.exists(part.parent))
    try:
        siblings = os.listdir(nearest.parent)
    except OSError:
        siblings = []
    rest = wanted.relative_to(nearest)
    hint = did_you_mean(nearest.name, siblings, lambda name: str(nearest.parent / name / rest))
    return InputError(f"{flag} {path} does not exist.{hint or ' Check the path, on every host.'}")


def read_text(path: str | Path, flag: str, most_bytes: int, *, shown_as: str | None = None) -> str:
    """Returns a user's text file with Unix line ends. It is UTF-8, unless a byte-order mark says UTF-16."""
    most, shown = min(most_bytes, limits.free_memory() // _PARSED_BYTES), shown_as or path
    try:
        with heartbeat.reading(str(path)), open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe
            raw = b"" if size > most else file.read((size or most) + 1)
    except FileNotFoundError:
        raise missing(shown, flag) from None
    except OSError as error:
        raise InputError(f"{flag} {shown} cannot be read: {error.strerror}.") from None
    if max(size, len(raw)) > most:
        which = "" if most == most_bytes else " that the memory at hand allows"
        raise InputError(
            f"{flag} {shown} is larger than the limit of {limits.shown(most)}{which}. Check that it is the right file."
        )
    try:
        text, _ = webencodings.decode(raw, "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{flag} {shown}, line {line} is not UTF-8 text. Save it as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{flag} {shown} is not a text file. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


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


class _Syncing(io.FileIO):
    """A file that syncs to disk as it is written. One long sync at the end would look like a stall to the watchdog."""

    _unsynced = 0

    def write(self, data: Any) -> int:
        written = super().write(memoryview(data).cast("B")[:_SYNC_EVERY])
        self._unsynced += written
        if self._unsynced >= _SYNC_EVERY:
            os.fdatasync(self.fileno())
            self._unsynced = 0
        return written


@heartbeat.doing("patient", "waiting for another process to fill the cache")
def _wait_for_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX)
    except OSError:
        return False
    return True


@contextlib.contextmanager
def locked(path: Path) -> Iterator[bool]:
    """Holds an exclusive lock on `path`, so that processes do not fill the same cache entry twice.

    The kernel releases the lock if the process is killed. On a file system without locks, the block runs anyway and
    gets False.
    """
    with open(path, "ab") as file:
        yield _wait_for_lock(file)


def is_same(one: str | Path, other: str | Path) -> bool:
    """Returns whether two paths name one file, through links or other spellings. The file need not exist yet."""
    try:
        return os.path.samefile(one, other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)


def permissions(path: Path) -> tuple[int, int, int]:
    """Returns a file's permission bits, owner id and group id."""
    status = path.stat()
    return stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid


def keep_permissions(new: Path, old: Path) -> None:
    """Gives `new` the mode, owner, group and access list of `old`, as far as the user and the file system may."""
    try:
        mode, owner, group = permissions(old)
    except FileNotFoundError:
        return
    with contextlib.suppress(OSError):
        os.chown(new, -1, group)
        os.chown(new, owner, -1)  # which only root may change
    with contextlib.suppress(OSError):
        os.setxattr(new, _ACL, os.getxattr(old, _ACL))
    with contextlib.suppress(OSError):
        new.chmod(mode)


def _draft_prefix(path: Path) -> str:
    return f".{path.name[:50]}."  # shortened, since a name has a limit of 255 bytes


@contextlib.contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """Yields a new empty file beside `path`, to write a draft in. It is deleted afterwards unless it was renamed."""
    draft = path.with_name(f"{_draft_prefix(path)}{secrets.token_hex(6)}.partial")
    draft.touch(0o600 if path.exists() else 0o666, exist_ok=False)  # the file that it replaces may be private
    try:
        yield draft
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def remove_drafts(path: Path) -> None:
    """Deletes the drafts that killed writers of `path` have left behind. No other process may be writing it now."""
    for draft in path.parent.glob(f"{glob.escape(_draft_prefix(path))}*partial"):
        draft.unlink(missing_ok=True)


def open_syncing(path: Path) -> BinaryIO:
    return io.BufferedWriter(_Syncing(path, "w"))


def put_in_place(draft: Path, path: Path) -> None:
    """Renames a finished file to `path`, once it is on the disk and has the permissions of the file there."""
    sync(draft)
    keep_permissions(draft, path)
    draft.replace(path)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a file to write, which atomically replaces `path` at the end. Of several writers, the last one wins.

    This is for names that hvdtrain owns. A path that the user has named goes through `outputs.Output`.
    """
    with draft_of(path) as draft:
        with open_syncing(draft) as file:
            yield file
        put_in_place(draft, path)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


@contextlib.contextmanager
def writing(path: Path, flag: str = "--output") -> Iterator[None]:
    """Turns an OSError from writing a command's output into an InputError that names the path and the flag."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}. Choose another {flag}.") from None


def require_writable(path: Path, flag: str = "--output") -> None:
    """Creates the parent folder of `path`, and raises an InputError if no file can be created in it."""
    require_local(path, flag)
    with writing(path, flag):
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
