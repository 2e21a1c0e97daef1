"""Finds out whether a stream ends on a terminal, directly or through a launcher, and how wide that terminal is."""

import contextlib
import functools
import os
from typing import TextIO

import psutil

_USUAL_WIDTH, _LEAST_WIDTH = 80, 40
# These launchers copy each worker's output to their own, and horovodrun puts a prefix before each line.
_VARIABLES_OF_LAUNCHERS = {"HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"}
_PREFIX = len("[1,0]<stdout>: ")


def width_of(stream: TextIO) -> int | None:
    """Returns the columns that a line written to this stream may fill, or None if it goes to a file or a program."""
    try:
        descriptor = stream.fileno()
        if _VARIABLES_OF_LAUNCHERS.isdisjoint(os.environ):
            return _columns(descriptor)
        device = _terminal_of_launcher(descriptor)
        return _columns_of_device(device) - _PREFIX if device else None
    except (OSError, ValueError, AttributeError):  # It is no terminal, or not even a file.
        return None


def _columns(descriptor: int) -> int:
    return max(os.get_terminal_size(descriptor).columns or _USUAL_WIDTH, _LEAST_WIDTH)


def _columns_of_device(device: str) -> int:
    descriptor = os.open(device, os.O_WRONLY | os.O_NOCTTY | os.O_NONBLOCK)
    try:
        return _columns(descriptor)
    finally:
        os.close(descriptor)


@functools.cache
def _terminal_of_launcher(descriptor: int) -> str | None:
    """Returns the terminal to which the launcher copies one of this worker's streams, if it is on this host.

    The worker's own stream does not tell: mpirun gives it a terminal even if the job's output goes to a file, and Gloo
    always gives it a pipe. The launcher is the nearest ancestor whose stream is not the same as the worker's.
    """
    with contextlib.suppress(OSError, psutil.Error):
        own = f"/proc/self/fd/{descriptor}"
        if os.path.isfile(own):
            return None
        for ancestor in psutil.Process().parents():
            theirs = os.readlink(f"/proc/{ancestor.pid}/fd/{descriptor}")
            if theirs != os.readlink(own):
                return theirs if theirs.startswith(("/dev/pts/", "/dev/tty")) else None
    return None
