"""Prints lines and progress bars so that they stay readable on a terminal, in a log, and under a launcher."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TextIO, TypeVar

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, ProgressColumn, TaskProgressColumn, TimeRemainingColumn
from rich.text import Text

from hvdtrain.redaction.text import redacted
from hvdtrain.system import screen
from hvdtrain.system.text import printable
from hvdtrain.system.wrapping import wrapped

T = TypeVar("T")

SECONDS_OF_SILENCE = 10.0  # after which work that has no progress bar says how far it has got


def say_lines(
    lines: Iterable[str], stream: TextIO | None = None, *, indent: int | None = None, wraps: bool = True
) -> None:
    """Prints lines with their secrets masked and their control characters escaped, even a line break in a name.

    On a terminal a long line is broken between words, and `indent` says where its later pieces begin. In a file or a
    pipe it stays one line, so that it can be searched for.
    """
    stream = stream or sys.stdout
    width = screen.width_of(stream) if wraps else None
    encoding = stream.encoding or "utf-8"
    try:
        for line in lines:
            # Secrets are masked first, because one that is escaped or broken could not be recognised.
            shown = printable(redacted(line)).encode(encoding, "backslashreplace").decode(encoding)
            for piece in wrapped(shown, width, indent) if width else [shown]:
                stream.write(piece + "\n")  # in one write, because MPI prefixes every write
                stream.flush()
    except OSError:
        # The launcher has died and closed the pipe. Go on, because the checkpoint must still be saved.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say(text: str, stream: TextIO | None = None, *, wraps: bool = True) -> None:
    """Prints a text of one or more lines, as `say_lines` does."""
    if text:
        say_lines(redacted(text).removesuffix("\n").split("\n"), stream, wraps=wraps)


def note(text: str) -> None:
    say_lines([f"hvdtrain: note: {text}"], sys.stderr)


def is_live() -> bool:
    """Returns whether a progress bar can redraw itself. mpirun gives workers a terminal, but prefixes their output."""
    return sys.stdout.isatty() and "OMPI_COMM_WORLD_RANK" not in os.environ


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


class Bar(Progress):
    """A progress bar with a caption below it. Both vanish when it stops."""

    caption = ""

    def __init__(self, *columns: ProgressColumn) -> None:
        # While the bar is shown, rich prints all other lines too. Without soft_wrap it would cut long paths in two.
        super().__init__(BarColumn(), *columns, console=Console(soft_wrap=True), transient=True)

    def get_renderables(self) -> Iterator[RenderableType]:
        yield from super().get_renderables()
        if self.caption:
            yield Text("\n".join(wrapped(printable(redacted(self.caption)), self.console.width)))


@contextlib.contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Shows progress as a bar on a terminal, and elsewhere as a line every ten seconds.

    It yields a function to call with the amount done so far.
    """
    if not is_live():
        yield _progress_in_lines(title, total)
        return
    with Bar(TaskProgressColumn(), TimeRemainingColumn()) as bar:
        bar.caption, task = title, bar.add_task("", total=total)
        yield lambda done: bar.update(task, completed=done)


def with_progress(title: str, batches: Iterable[T], total: int) -> Iterator[T]:
    """Yields the batches, and prints a line every ten seconds. A `total` of 0 means that their number is unknown."""
    show = _progress_in_lines(title, total)
    for done, batch in enumerate(batches):
        show(done)
        yield batch


def _progress_in_lines(title: str, total: int) -> Callable[[int], None]:
    shown = time.monotonic()

    def show(done: int) -> None:
        nonlocal shown
        if time.monotonic() - shown >= SECONDS_OF_SILENCE:
            shown = time.monotonic()
            say_lines([f"{title}: {done / total:.0%}" if total else f"{title}: batch {done + 1:,}"])

    return show
