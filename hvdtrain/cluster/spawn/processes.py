"""A launch's processes: their output, their exits, and that none is left behind."""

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
    """Copies a worker's pipe to a stream of ours. A notebook shows only what goes through `sys.stdout`."""

    def __init__(self, rank: int, stream: str) -> None:
        self._prefix, self._stream, self._unfinished = f"[{rank}] " * bool(rank), stream, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, content: bytes) -> None:
        """In whole lines, so that workers do not mix. A progress bar's carriage return ends one too."""
        lines = (self._unfinished + self._decoder.decode(content, not content)).splitlines(keepends=True)
        is_unfinished = content and lines and lines[-1][-1] not in "\r\n" and len(lines[-1]) < _LONGEST_LINE
        self._unfinished = lines.pop() if is_unfinished else ""
        print(*(self._prefix + line for line in lines), sep="", end="", file=getattr(sys, self._stream), flush=True)


class Workers:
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
            pipe.data.add(content := os.read(pipe.fd, _LONGEST_LINE))
            if not content:
                self._pipes.unregister(pipe.fileobj)
        return bool(ready)

    def wait(self, timeout: float | None) -> list[int]:
        """Shows the output until workers have ended, and returns their ranks."""
        began = time.monotonic()
        while timeout is None or time.monotonic() - began < timeout:
            self._show(0.05)
            if ended := sorted(rank for rank in self.running if self._processes[rank].poll() is not None):
                self.running.difference_update(ended)
                return ended
        return []

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """A second interrupt does not wait."""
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
                descendants += psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        for descendant in descendants:
            with contextlib.suppress(psutil.Error):
                descendant.kill()
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._pipes.close)
            for process in self._processes:
                cleanup.enter_context(process).wait()
            deadline = time.monotonic() + 1  # something that has escaped may write for ever
            while self._show(0) and time.monotonic() < deadline:
                pass
