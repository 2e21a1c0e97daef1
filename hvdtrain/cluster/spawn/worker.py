"""The program that a worker of `hvdtrain.launch` runs. It gets its function and returns its result through files."""

import contextlib
import os
import pickle
import shutil
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import cloudpickle

from hvdtrain.cluster import ending
from hvdtrain.errors import HvdtrainError, InputError, one_line

CALL, RESULT = "call", "result"
_SECONDS_AS_AN_ORPHAN = 60.0


def error_file(folder: Path, rank: int) -> Path:
    return folder / f"error-{rank}"


def is_echo(folder: Path, rank: int) -> bool:
    """Returns whether a worker's error was only the consequence of another worker's failure."""
    return (folder / f"echo-{rank}").exists()


def main(place: str, number: str) -> None:
    folder, rank = Path(place), int(number)
    threading.Thread(target=_end_with_parent, args=[os.dup(0), folder], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        with (folder / CALL).open("rb") as file:
            sys.path[:], sys.argv[:] = pickle.load(file)
            call = pickle.load(file)
        result = call()
        if not rank:
            _hand_over(result, folder)
    except Exception as error:
        _report(error, folder, rank)
        os._exit(1)  # an orderly exit would wait for the other workers


def _hand_over(result: object, folder: Path) -> None:
    try:
        with (folder / RESULT).open("wb") as file:
            cloudpickle.dump(result, file)
    except Exception as error:
        raise InputError(
            f"The function has run, but its result cannot be sent back ({one_line(error)}). "
            "Return plain values, such as what fit() returns, or a model."
        ) from None


def _report(error: Exception, folder: Path, rank: int) -> None:
    words, pickled = f"{type(error).__name__}: {error}", b""
    trace = "" if isinstance(error, HvdtrainError) else "".join(traceback.format_exception(error))
    with contextlib.suppress(Exception):
        pickled = cloudpickle.dumps(error)
    error_file(folder, rank).write_bytes(pickle.dumps((words, trace, pickled)))
    if ending.is_echo(error):
        (folder / f"echo-{rank}").touch()


def _end_with_parent(pipe: int, folder: Path) -> None:
    """Waits until the launching process has died, and then stops this worker, with a minute to save."""
    os.read(pipe, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os.kill(os.getpid(), signal.SIGTERM)  # a run saves a checkpoint on this signal
    time.sleep(_SECONDS_AS_AN_ORPHAN)
    os.killpg(0, signal.SIGKILL)
