"""A size-limited cache of downloaded data on local disk, which the processes of one host share.

An SQLite ledger reserves room for each piece before it is written, and the piece gets its file name only when it is
complete. So a killed process leaves nothing uncounted and nothing half written, and the kernel drops its locks.
"""

import contextlib
import fcntl
import hashlib
import io
import os
import re
import shutil
import sqlite3
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from hvdtrain.errors import HvdtrainError
from hvdtrain.system import heartbeat
from hvdtrain.system.resources import cache_folder

T = TypeVar("T")

_PAGE, _LEDGER_ROW = 4096, 128
_HELD_SECONDS = 900.0  # how long a piece stays protected from eviction if the job that wanted it was killed
_LEDGER = "0" * 32  # the key under which the ledger is locked
_PIECE_NAME = re.compile(r"[0-9a-f]{32}(\.part)?")
_SHARE_OF_DISK = 0.9  # the most that the cache takes, so that checkpoints and logs still fit
_SCHEMA = """
CREATE TABLE IF NOT EXISTS pieces (key TEXT PRIMARY KEY, size INTEGER, used REAL) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS by_use ON pieces (used);
CREATE TABLE IF NOT EXISTS total AS SELECT 0 AS size;
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON pieces BEGIN UPDATE total SET size = size + new.size; END;
CREATE TRIGGER IF NOT EXISTS gone AFTER DELETE ON pieces BEGIN UPDATE total SET size = size - old.size; END;
"""


class Piece(NamedTuple):
    """One entry of the cache, such as a block of a remote file, with the function that produces its bytes."""

    key: str
    size: int  # an estimate, in bytes
    make: Callable[[], Sequence[Any]]  # returns buffers, which are written one after another


def key_of(*what: object) -> str:
    """Returns a hash of the given values, for use as a cache key or a file name."""
    return hashlib.blake2b(ascii(what).encode(), digest_size=16).hexdigest()


_ledgers: dict[tuple[int, int], sqlite3.Connection] = {}  # by process and inode


class Cache:
    """Keeps pieces of data on local disk within a size limit, and evicts the least recently used first."""

    def __init__(self, limit: int | None) -> None:
        """Opens the cache with a limit in bytes, or else half of the room. It never fills its disk."""
        self.folder = cache_folder("data")
        room = shutil.disk_usage(self.folder).free + self.used()
        self.limit = min(limit, int(_SHARE_OF_DISK * room)) if limit else room // 2
        self.is_cut_to_fit = bool(limit and self.limit < limit)

    def used(self) -> int:
        return int(self._in_ledger(lambda ledger: ledger.execute("SELECT size FROM total").fetchone()[0]))

    def _path(self, key: str) -> str:
        return f"{self.folder}/{key[:1]}/{key}"

    def open(self, piece: Piece, *, is_held: bool = False) -> BinaryIO:
        """Opens a cached piece for reading, and first downloads it if it is missing. Other processes wait for that.

        `is_held` protects a new piece from eviction. A piece for which there is no room is returned from memory.
        """
        path = self._path(piece.key)
        with contextlib.suppress(FileNotFoundError):
            return open(path, "rb", buffering=0)
        with self._locked(piece.key):
            with contextlib.suppress(FileNotFoundError):
                return open(path, "rb", buffering=0)
            buffers = piece.make()
            if not self._reserve(piece.key, sum(map(len, buffers)), is_held):
                return io.BytesIO(b"".join(buffers))
            with self._disk_errors():
                os.makedirs(os.path.dirname(path), exist_ok=True)
                with open(f"{path}.part", "wb") as file:
                    file.writelines(buffers)
                    file.flush()
                    os.fdatasync(file.fileno())
                os.rename(f"{path}.part", path)
                return open(path, "rb", buffering=0)

    def has(self, piece: Piece) -> bool:
        return os.path.exists(self._path(piece.key))

    def rank(self, held: Iterable[str], released: Iterable[str]) -> None:
        """Updates the eviction order: `held` pieces are needed soon and go last, and `released` ones count as just
        used.
        """
        now = time.time()
        times = [*((now, key) for key in released), *((now + _HELD_SECONDS, key) for key in held)]
        if times:
            self._in_ledger(lambda ledger: ledger.executemany("UPDATE pieces SET used = ? WHERE key = ?", times))

    def _reserve(self, key: str, size: int, is_held: bool) -> bool:
        """Makes room for a piece by evicting others, and enters it in the ledger. Returns False if it does not fit."""
        size = -(-size // _PAGE) * _PAGE + _LEDGER_ROW

        def enter(ledger: sqlite3.Connection) -> bool:
            ledger.execute("DELETE FROM pieces WHERE key = ?", [key])  # a killed process may have left this entry
            excess, evicted = ledger.execute("SELECT size FROM total").fetchone()[0] + size - self.limit, []
            with contextlib.closing(ledger.execute("SELECT key, size FROM pieces ORDER BY used")) as oldest:
                while excess > 0 and (row := oldest.fetchone()):
                    if self._evict(row[0]):
                        excess -= row[1]
                        evicted.append(row[:1])
            ledger.executemany("DELETE FROM pieces WHERE key = ?", evicted)
            if excess <= 0:
                used = time.time() + (_HELD_SECONDS if is_held else 0)
                ledger.execute("INSERT INTO pieces VALUES (?, ?, ?)", (key, size, used))
            return bool(excess <= 0)

        return size <= self.limit and self._in_ledger(enter)

    def _evict(self, key: str) -> bool:
        """Deletes a cached piece and returns True, or returns False if another thread or process is writing it."""
        try:
            with self._locked(key, wait=False):
                for ending in ("", ".part"):
                    Path(self._path(key) + ending).unlink(missing_ok=True)
        except BlockingIOError:
            return False
        return True

    def _in_ledger(self, transaction: Callable[[sqlite3.Connection], T]) -> T:
        """Locks the ledger and runs a transaction. A corrupt ledger is replaced, and the cache emptied."""
        with self._locked(_LEDGER), self._disk_errors():
            try:
                with self._connection() as ledger:
                    return transaction(ledger)
            except sqlite3.DatabaseError as error:
                if isinstance(error, sqlite3.OperationalError):  # such as a full disk
                    raise
            (self.folder / "ledger").replace(self.folder / "ledger.damaged")  # as by a power cut
            with self._connection() as ledger:
                return transaction(ledger)

    def _delete_pieces(self) -> None:
        """Deletes the files that are named like pieces. The folder may be one in which the user keeps data too."""
        for path in self.folder.glob("[0-9a-f]/*"):
            if _PIECE_NAME.fullmatch(path.name) and path.name[0] == path.parent.name and path.is_file():
                path.unlink()

    def _connection(self) -> sqlite3.Connection:
        path = self.folder / "ledger"
        if not (path.exists() and path.stat().st_size):
            self._delete_pieces()  # which a new ledger would not count
            path.touch()
        mine = (os.getpid(), path.stat().st_ino)
        if mine not in _ledgers:
            ledger = sqlite3.connect(path, check_same_thread=False)
            ledger.executescript(f"PRAGMA synchronous = OFF; PRAGMA journal_mode = TRUNCATE; {_SCHEMA}")
            _ledgers[mine] = ledger
        return _ledgers[mine]

    @contextlib.contextmanager
    def _locked(self, key: str, *, wait: bool = True) -> Iterator[None]:
        """Locks one cache key against other processes and threads, as one byte of a shared lock file."""
        with self._disk_errors():
            descriptor = os.open(self.folder / "lock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            with self._disk_errors():
                _lock(descriptor, int(key[:15], 16), wait)
            yield
        finally:
            os.close(descriptor)

    @contextlib.contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            raise
        except (OSError, sqlite3.Error) as error:
            raise HvdtrainError(
                f"Cannot write to the cache {self.folder}: {getattr(error, 'strerror', error)}. Lower --cache-size, "
                "or set HVDTRAIN_CACHE to a folder on a local disk with room."
            ) from None


@heartbeat.doing("loading", "waiting for another process's download")
def _lock(descriptor: int, byte: int, wait: bool) -> None:
    flock = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0)
    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK, flock)
