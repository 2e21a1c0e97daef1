"""Prints lines and progress bars so that they stay readable under mpirun and other launchers."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import TextIO

from rich.progress import Progress

from hvdtrain.redaction.text import redacted


def say(text: str, stream: TextIO | None = None) -> None:
    """Prints text with its secrets masked, with one write for each line, because MPI prefixes every write."""
    stream = stream or sys.stdout
    try:
        for line in redacted(text).splitlines():
            # File names need not be valid text, nor the locale able to show them.
            encoding = stream.encoding or "utf-8"
            stream.write(line.encode(encoding, "backslashreplace").decode(encoding) + "\n")
            stream.flush()
    except OSError:
        # The launcher has died and closed the pipe. Go on, because the checkpoint must still be saved.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def note(text: str) -> None:
    say(f"hvdtrain: note: {text}", sys.stderr)


def is_live() -> bool:
    """Returns whether a progress bar can redraw itself. mpirun gives workers a terminal, but prefixes their output."""
    return sys.stdout.isatty() and "OMPI_COMM_WORLD_RANK" not in os.environ


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


@contextlib.contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Shows progress as a bar on a terminal, and elsewhere as a line every ten seconds.

    It yields a function to call with the amount done so far.
    """
    if is_live():
        with Progress(transient=True) as bar:
            task = bar.add_task(title, total=total)
            yield lambda done: bar.update(task, completed=done)
        return
    shown = time.monotonic()

    def show(done: int) -> None:
        nonlocal shown
        if time.monotonic() - shown >= 10:
            shown = time.monotonic()
            say(f"{title}: {done / total:.0%}")

    yield show
