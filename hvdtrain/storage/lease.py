"""Keeps two jobs from using one output address at the same time.

A bucket has no locks, so the owner rewrites a small lease record every few seconds.
"""

import json
import secrets
import socket
import time
from abc import ABC, abstractmethod
from typing import Any

from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.storage.stores.bucket import Bucket
from hvdtrain.system import heartbeat

NAME = ".lock"
RENEW_SECONDS = 3.0
WATCH_SECONDS = 10.0  # an owner that has not renewed for this long counts as gone
_LONG_GONE_SECONDS = 120.0  # a record this old is taken over at once; hosts' clocks may differ


class Lost(HvdtrainError):
    """Another job has taken over this job's output folder or address."""


class BaseLease(ABC):
    """The rules that the leases on folders and buckets share: when a place is free, and when it has been lost.

    An owner that was only slow sees the new owner's record before it writes again, so one of the two jobs always ends.
    """

    def __init__(self, shown: str) -> None:
        self._shown, self._token = shown, secrets.token_hex(8)

    @abstractmethod
    def _read(self) -> dict[str, Any]:
        """Returns the current owner's lease record, which is empty if there is no owner."""

    def _record(self) -> dict[str, Any]:
        return {"token": self._token, "host": socket.gethostname(), "time": time.time()}

    def _is_abandoned(self, record: dict[str, Any]) -> bool:
        return time.time() - record.get("time", 0) >= _LONG_GONE_SECONDS

    def _busy(self, host: str | None) -> InputError:
        where = f", on {host}," if host else ""
        return InputError(f"Another job{where} is using {self._shown}. Stop it, or choose another --output.")

    @heartbeat.doing("patient", "waiting for the run's lock")
    def require_free(self, patience: float) -> bool:
        """Waits until the owner releases the lease or stops renewing it, and returns whether its record is still there.

        It raises an InputError if the owner is still renewing after `patience` seconds.
        """
        seen, since = self._read(), time.monotonic()
        deadline = since + patience
        while seen and not self._is_abandoned(seen) and time.monotonic() < since + WATCH_SECONDS:
            time.sleep(RENEW_SECONDS / 6)
            latest = self._read()
            if latest != seen:
                seen, since = latest, time.monotonic()
                if latest and since > deadline:
                    raise self._busy(latest.get("host"))
        return bool(seen)

    def check(self) -> None:
        """Raises `Lost` unless the lease record is still this job's."""
        self._require_own(self._read())

    def _require_own(self, record: dict[str, Any]) -> None:
        if record.get("token") == self._token:
            return
        if host := record.get("host"):
            event = f"Another job, on {host}, has taken over {self._shown}"
        else:
            event = f"Another job has taken over {self._shown}, or it was moved or deleted"
        raise Lost(f"{event}, so this one writes there no more. Start only one job for each --output.")


class Lease(BaseLease):
    """Exclusive use of a folder in a bucket, which lasts for as long as `renew` is called every few seconds."""

    def __init__(self, store: Bucket, folder: str) -> None:
        super().__init__(store.address(folder))
        self._store, self._key = store, f"{folder}/{NAME}".lstrip("/")
        self.losses = 0  # how often the record has been found deleted, and the run's other objects perhaps with it

    def _read(self) -> dict[str, Any]:
        return _parsed(self._store.get(self._key))

    def check(self) -> None:
        """Raises `Lost` if another job has taken over. No job deletes the record, so a missing one is written again."""
        content = self._store.get(self._key)
        if content is None:
            self.losses += 1
            self._write(is_held=True)
        else:
            self._require_own(_parsed(content))

    def _write(self, *, is_held: bool) -> None:
        self._store.put(self._key, json.dumps(self._record() if is_held else {}).encode())

    def take(self, patience: float) -> None:
        self.require_free(patience)
        self._write(is_held=True)

    def require_writable(self) -> None:
        self._store.try_put(self._key)

    def renew(self) -> None:
        self.check()
        self._write(is_held=True)

    def release(self) -> None:
        self.check()
        self._write(is_held=False)


def _parsed(content: bytes | None) -> dict[str, Any]:
    try:
        return dict(json.loads(content or b"{}"))
    except (ValueError, TypeError):
        return {}
