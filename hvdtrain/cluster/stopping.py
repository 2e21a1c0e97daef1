"""Detects that the job has been asked to stop. The training loops act on that between batches."""

import contextlib
import signal
import socket
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any, Self

from hvdtrain.cluster import launcher

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_LOOK_EVERY = 0.25


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """Blocks the stop signals inside the block. A process that is started there inherits the blocked signals."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class StopRequests:
    """A context in which SIGTERM, SIGINT, SIGUSR1 and the launcher's death only set `is_requested`."""

    def __init__(self) -> None:
        self._requested_at: float | None = None
        self._looked_at = 0.0
        self._previous: dict[int, Any] = {}
        self._wakeup: tuple[socket.socket, socket.socket] | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in SIGNALS}
            self._listen_for_wakeups()
        return self

    def _listen_for_wakeups(self) -> None:
        """Has signals written to a socket, which works even while the main thread is stuck and runs no handler."""
        ends = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._wakeup = ends
        previous = signal.set_wakeup_fd(ends[1].fileno(), warn_on_full_buffer=False)
        if previous != -1:  # an event loop is using it, so give it back
            self._stop_listening(previous)

    def _stop_listening(self, before: int = -1) -> None:
        if ends := self._wakeup:
            signal.set_wakeup_fd(before)
            self._wakeup = None
            for end in ends:
                end.close()

    def __exit__(self, *_: object) -> None:
        self._stop_listening()
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _frame: FrameType | None) -> None:
        if self._requested_at is None:
            self._requested_at = time.monotonic()
        # One Ctrl-C can arrive twice, through the launcher too. A later one means "do not wait".
        elif number == signal.SIGINT and time.monotonic() - self._requested_at > 2:
            raise KeyboardInterrupt

    @property
    def has_arrived(self) -> bool:
        """Whether a stop was requested.

        Unlike `is_requested`, another thread sees this while the main thread is stuck.
        """
        with contextlib.suppress(OSError):
            if self._wakeup and set(self._wakeup[0].recv(4096)) & set(SIGNALS):
                return True
        return self.is_requested

    @property
    def is_requested(self) -> bool:
        now = time.monotonic()
        if self._requested_at is None and now - self._looked_at > _LOOK_EVERY:
            self._looked_at = now
            if launcher.has_vanished():
                self._requested_at = now
        return self._requested_at is not None
