"""Lines and progress bars that stay readable under a launcher."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import TextIO

from rich.progress import Progress

from hvdtrain.redaction.text import redacted


def say(text: str, stream: TextIO | None = None) -> None:
    """Prints whole lines without secrets, one write each, because MPI puts its prefix before every write."""
    stream = stream or sys.stdout
    try:
        for line in redacted(text).splitlines():
            # File names need not be valid text, nor the locale able to show them.
            encoding = stream.encoding or "utf-8"
            stream.write(line.encode(encoding, "backslashreplace").decode(encoding) + "\n")
            stream.flush()
    except OSError:
        # A launcher that died took the pipe along, and the checkpoint is still to be saved.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def note(text: str) -> None:
    say(f"hvdtrain: note: {text}", sys.stderr)


def is_live() -> bool:
    """Whether a bar can redraw itself. mpirun gives its workers a terminal, but prefixes what they write."""
    return sys.stdout.isatty() and "OMPI_COMM_WORLD_RANK" not in os.environ


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


@contextlib.contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the amount done: a bar on a terminal, else a line every ten seconds."""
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
