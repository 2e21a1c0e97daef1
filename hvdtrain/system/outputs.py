"""Writes a command's output file, and replaces an existing file only if it is an earlier output of the same kind.

A list of what is precious could never be complete, since any table may be someone's true labels and any image may be
training data. So each command says how its own files are recognised, and every other file is left alone.
"""

import contextlib
import errno
import hashlib
import io
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from hvdtrain.errors import InputError
from hvdtrain.system import files, heartbeat

# An extended attribute with the kind and the digest of a file as it was written. It shows later edits, such as
# predictions that someone has corrected into true labels.
_SEAL = "user.hvdtrain"


@dataclass(frozen=True)
class Output:
    """A file that the user has named for a command's result.

    It is written atomically, and never over a foreign file.
    """

    path: Path
    flag: str
    kind: str  # for messages, such as "a report"
    recognises: Callable[[Path], object]  # tells whether a file is of this kind; raising counts as no
    is_often_edited: bool = False  # if so, a file without a seal is not replaced, on file systems that keep seals

    @property
    def target(self) -> Path:
        """The path that is really written.

        If the user named a symbolic link, the link stays and its target is replaced.
        """
        return Path(os.path.realpath(self.path))

    def require_free(self, inputs: Iterable[str | Path] = ()) -> None:
        """Raises an InputError if the output path must not or cannot be written. Call it before the work begins."""
        with files.writing(self.path, self.flag):
            self._require_replaceable()
        for source in inputs:
            heartbeat.beat()
            if files.is_same(source, self.path):
                raise self._refusal("is an input of this command, which would be lost. Choose another name.")
        files.require_writable(self.path, self.flag)

    @contextlib.contextmanager
    def writing(self) -> Iterator[BinaryIO]:
        """Yields a draft file, which replaces the output file when the block ends without an error."""
        with files.writing(self.path, self.flag), files.draft_of(self.target) as draft:
            with files.open_syncing(draft) as file:
                yield file
            self.put_in_place(draft)

    def write_text(self, text: str) -> None:
        with self.writing() as file:
            file.write(text.encode(errors="backslashreplace"))

    def put_in_place(self, draft: Path) -> None:
        """Renames a finished draft to the output path.

        It checks the path again, since the work may have taken hours.
        """
        with contextlib.suppress(OSError):  # not every file system has extended attributes
            os.setxattr(draft, _SEAL, self._seal_of(draft))
        self._require_replaceable()
        files.put_in_place(draft, self.target)

    def _require_replaceable(self) -> None:
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return
        # /dev/stdout can lead to a file that has been deleted, and so has no name to take.
        if not stat.S_ISREG(status.st_mode) or not status.st_nlink:
            what = "a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"
            raise self._refusal(f"is {what}. Name a file.")
        if status.st_size and (objection := self._objection()):
            raise self._refusal(f"{objection}, so it is not replaced. Choose another name, or delete it first.")

    def _objection(self) -> str | None:
        """Returns why the existing file must not be replaced, or None if it is an earlier output of the same kind."""
        with self.path.open("rb") as file:  # held open, in case another command replaces it meanwhile
            try:
                seal = os.getxattr(file.fileno(), _SEAL)
            except OSError as error:
                if self.is_often_edited and error.errno == errno.ENODATA:  # an editor has saved it under a new inode
                    return f"exists and is not {self.kind} as hvdtrain wrote it"
                seal = b""
            if seal.startswith(f"{self.kind}:".encode()):
                return None if seal == self._seal(file) else "has been edited since hvdtrain wrote it"
        with contextlib.suppress(Exception):  # each format's library has its own errors for a foreign file
            if self.recognises(self.path):
                return None
        return f"exists and is not {self.kind} that hvdtrain wrote"

    def _seal_of(self, path: Path) -> bytes:
        with path.open("rb") as file:
            return self._seal(file)

    @heartbeat.doing("working", "checking the output")
    def _seal(self, file: io.BufferedReader) -> bytes:
        return f"{self.kind}:{hashlib.file_digest(file, 'sha256').hexdigest()}".encode()

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"{self.flag} {self.path} {reason}")


def beginning(path: Path) -> bytes:
    """Returns the first mebibyte of a file, which is enough to recognise a text format."""
    with path.open("rb") as file:
        return file.read(1 << 20)
