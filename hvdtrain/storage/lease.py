"""Keeps two jobs out of one address. A store has no locks, so the owner writes a small object every few seconds."""

import json
import secrets
import socket
import time
from abc import ABC, abstractmethod
from typing import Any

from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.storage.store import Store
from hvdtrain.system import heartbeat

NAME = ".lock"
RENEW_SECONDS = 3.0
WATCH_SECONDS = 10.0  # an owner that is silent for so long has gone
_LONG_GONE_SECONDS = 120.0  # by another host's clock


class Lost(HvdtrainError):
    """Another job has the address now."""


class BaseLease(ABC):
    """An owner that was only slow finds the new one's mark before it writes again, so one of the two always ends."""

    def __init__(self, shown: str) -> None:
        self._shown, self._token = shown, secrets.token_hex(8)

    @abstractmethod
    def _read(self) -> dict[str, Any]:
        """Returns the present owner's mark, which is empty if there is no owner."""

    def _mark(self) -> dict[str, Any]:
        return {"token": self._token, "host": socket.gethostname(), "time": time.time()}

    def _is_abandoned(self, mark: dict[str, Any]) -> bool:
        return time.time() - mark.get("time", 0) >= _LONG_GONE_SECONDS

    def _busy(self, host: str | None) -> InputError:
        where = f", on {host}," if host else ""
        return InputError(f"Another job{where} is using {self._shown}. Stop it, or choose another --output.")

    @heartbeat.doing("patient", "waiting for the run's lock")
    def require_free(self, patience: float) -> bool:
        """Waits until the owner has left or is silent, and returns whether its mark is still there."""
        seen, since = self._read(), time.monotonic()
        deadline = since + patience
        while seen and not self._is_abandoned(seen) and time.monotonic() < since + WATCH_SECONDS:
            time.sleep(RENEW_SECONDS / 6)
            if (now := self._read()) != seen:
                seen, since = now, time.monotonic()
                if now and since > deadline:
                    raise self._busy(now.get("host"))
        return bool(seen)

    def check(self) -> None:
        self._require_own(self._read())

    def _require_own(self, mark: dict[str, Any]) -> None:
        if mark.get("token") == self._token:
            return
        if host := mark.get("host"):
            event = f"Another job, on {host}, has taken over {self._shown}"
        else:
            event = f"Another job has taken over {self._shown}, or it was moved or deleted"
        raise Lost(f"{event}, so this one writes there no more. Start only one job for each --output.")


class Lease(BaseLease):
    """The lease on a folder in a bucket."""

    def __init__(self, store: Store, folder: str) -> None:
        super().__init__(store.address(folder))
        self._store, self._key = store, f"{folder}/{NAME}".lstrip("/")

    def _read(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._store.get(self._key) or b"{}"))
        except (ValueError, TypeError):
            return {}

    def _write(self, *, is_held: bool) -> None:
        self._store.put(self._key, json.dumps(self._mark() if is_held else {}).encode())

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
