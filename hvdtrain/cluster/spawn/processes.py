"""Starts the worker processes of `hvdtrain.launch`, relays their output, and makes sure that none is left behind."""

import codecs
import contextlib
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import psutil

_SECONDS_TO_SAVE = 60.0
_LONGEST_LINE = 1 << 16


class _Output:
    """Copies a worker's pipe to our `sys.stdout` or `sys.stderr`, since a notebook shows only what goes
    through those.
    """

    def __init__(self, rank: int, stream: str) -> None:
        self._prefix = f"[{rank}] " if rank else ""
        self._stream, self._unfinished = stream, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, content: bytes) -> None:
        """Prints a worker's output in whole lines, so that workers do not mix. A carriage return also ends a line."""
        lines = (self._unfinished + self._decoder.decode(content, not content)).splitlines(keepends=True)
        is_unfinished = content and lines and lines[-1][-1] not in "\r\n" and len(lines[-1]) < _LONGEST_LINE
        self._unfinished = lines.pop() if is_unfinished else ""
        print(*(self._prefix + line for line in lines), sep="", end="", file=getattr(sys, self._stream), flush=True)


class Workers:
    """The worker processes of one launch. They start when the `with` block begins, and are killed when it ends."""

    def __init__(self, variables: Sequence[dict[str, str]], module: str, folder: Path) -> None:
        self._variables, self._module, self._folder = variables, module, folder
        self._processes: list[subprocess.Popen[bytes]] = []
        self._pipes = selectors.DefaultSelector()
        self.running: set[int] = set()

    def __enter__(self) -> Self:
        try:
            for rank, variables in enumerate(self._variables):
                self._start(rank, variables)
        except BaseException:
            self._kill()
            raise
        return self

    def _start(self, rank: int, variables: dict[str, str]) -> None:
        program = f"import sys; sys.path.append(sys.argv[1]); from {self._module} import main; main(*sys.argv[2:])"
        process: Any = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", program, Path(__file__).parents[3], self._folder, str(rank)],
            stdin=subprocess.PIPE,  # it closes when this process dies, however that happens
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | variables | {"PYTHONIOENCODING": "utf-8"},
            start_new_session=True,
        )
        self._processes.append(process)
        self.running.add(rank)
        for stream in ("stdout", "stderr"):
            self._pipes.register(getattr(process, stream), selectors.EVENT_READ, _Output(rank, stream))

    def code(self, rank: int) -> int:
        return self._processes[rank].returncode

    def _show(self, timeout: float) -> bool:
        ready = self._pipes.select(timeout)
        for pipe, _ in ready:
            content = os.read(pipe.fd, _LONGEST_LINE)
            pipe.data.add(content)
            if not content:
                self._pipes.unregister(pipe.fileobj)
        return bool(ready)

    def wait(self, timeout: float | None) -> list[int]:
        """Relays output until at least one worker has exited, and returns those ranks.

        After `timeout` it returns none.
        """
        began = time.monotonic()
        while timeout is None or time.monotonic() - began < timeout:
            self._show(0.05)
            if ended := sorted(rank for rank in self.running if self._processes[rank].poll() is not None):
                self.running.difference_update(ended)
                return ended
        return []

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Kills the workers. After Ctrl-C they first get a minute to save, which a second Ctrl-C cuts short."""
        try:
            if kind and issubclass(kind, KeyboardInterrupt):
                for rank in self.running:
                    self._processes[rank].terminate()
                deadline = time.monotonic() + _SECONDS_TO_SAVE
                while self.running and self.wait(deadline - time.monotonic()):
                    pass
        finally:
            self._kill()

    def _kill(self) -> None:
        descendants: list[psutil.Process] = []  # loaders have sessions of their own
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                if process.poll() is None:
                    descendants += psutil.Process(process.pid).children(recursive=True)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        for descendant in descendants:
            with contextlib.suppress(psutil.Error):
                descendant.kill()
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._pipes.close)
            for process in self._processes:
                cleanup.enter_context(process).wait()
            deadline = time.monotonic() + 1  # a process that escaped the kill could write for ever
            while self._show(0) and time.monotonic() < deadline:
                pass
