"""Keeps two jobs from using one output folder on a disk at the same time.

`flock` alone cannot do that. Some file systems refuse it, and others, such as NFS with `nolock` or Lustre with
`localflock`, grant it to one job on every host. So the owner also renews a lease, as it does in a bucket.
"""

import contextlib
import fcntl
import json
import os
import threading
import time
from pathlib import Path
from typing import Any

from hvdtrain.storage import lease
from hvdtrain.system import heartbeat

LOCK, LEASE = ".lock", ".hvdtrain-lease"
_RECORD_BYTES = 512  # the lease record is padded and rewritten in place, so that a full disk cannot end it
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class FolderLease(lease.BaseLease):
    """Exclusive use of an existing folder. Call `take` first, `confirm` before each write, and `close` in any case."""

    def __init__(self, folder: Path, shown: object) -> None:
        super().__init__(str(shown))
        self.is_held = False
        self._folder, self._path = folder, folder / LEASE
        self._descriptor: int | None = None
        self._flock: str | None = None  # names the kernel and the file, if the kernel has granted the lock
        self._renewed_at = 0.0
        self._renewing, self._closing = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None

    def take(self, patience: float) -> None:
        self._lock(os.O_RDWR | os.O_CREAT, patience)
        while True:
            if self.require_free(patience):  # a job that died has left its record
                self._path.unlink(missing_ok=True)
            # Of two jobs that have both found the folder free, one creates the file and the other looks again.
            with contextlib.suppress(FileExistsError), self._path.open("xb") as file:
                file.write(self._content())
                break
        self.is_held, self._renewed_at = True, time.time()
        self._thread = threading.Thread(target=self._keep_renewing, name="lease", daemon=True)
        self._thread.start()

    def probe(self) -> None:
        """Raises an InputError if another job is using the folder, without writing to it or keeping a lock."""
        try:
            with contextlib.suppress(FileNotFoundError):
                self._lock(os.O_RDWR, 0)
        finally:
            self._unlock()
        self.require_free(0)

    def confirm(self) -> None:
        """Raises `Lost` if this job was paused for so long that another job has taken the folder."""
        if self.is_held and time.time() - self._renewed_at > lease.WATCH_SECONDS / 2:
            self._renew()

    def close(self) -> None:
        self._closing.set()
        if self._thread:
            self._thread.join()
        if self.is_held:
            self.is_held = False
            with contextlib.suppress(OSError, lease.Lost):
                self.check()
                self._path.unlink()
        self._unlock()

    @heartbeat.doing("patient", "waiting for the run's lock")
    def _lock(self, flags: int, patience: float) -> None:
        self._unlock()
        self._descriptor = os.open(self._folder / LOCK, flags, 0o666)
        deadline = time.monotonic() + patience
        while True:
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                status = os.fstat(self._descriptor)
                self._flock = f"{_BOOT_ID.read_text().strip()}:{status.st_dev}:{status.st_ino}"
                return
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise self._busy(None) from None
                time.sleep(0.1)
            except OSError:  # this file system has no locks, so the lease decides alone
                return

    def _unlock(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _is_abandoned(self, record: dict[str, Any]) -> bool:
        """Returns whether the lease's owner is dead.

        An owner that held the same flock that this job now holds must be dead, so a restart on one host never waits.
        """
        return (self._flock is not None and record.get("flock") == self._flock) or super()._is_abandoned(record)

    def _content(self) -> bytes:
        return json.dumps(self._record() | {"flock": self._flock}).encode().ljust(_RECORD_BYTES)

    def _read(self) -> dict[str, Any]:
        try:
            with self._path.open("rb") as file:
                return _parsed(file.read(_RECORD_BYTES)) or {"time": os.fstat(file.fileno()).st_mtime}
        except FileNotFoundError:
            return {}

    def _renew(self) -> None:
        """Refreshes the lease.

        It checks and writes through one open file, so it never overwrites a new owner's record.
        """
        with self._renewing:
            began = time.time()
            try:
                with self._path.open("r+b") as file:
                    self._require_own(_parsed(file.read(_RECORD_BYTES)))
                    file.seek(0)
                    file.write(self._content())
            except (FileNotFoundError, PermissionError):  # PermissionError means that another user has taken it
                self.check()
            self._renewed_at = began

    def _keep_renewing(self) -> None:
        while not self._closing.wait(lease.RENEW_SECONDS):
            with contextlib.suppress(OSError, lease.Lost):  # `confirm` raises these in the thread that writes
                self._renew()


def _parsed(content: bytes) -> dict[str, Any]:
    """Parses a lease record, and returns an empty dict for one that is only half written."""
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError):
        return {}
