"""Runs a function on local worker processes, and returns its result or raises its error."""

import contextlib
import itertools
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from hvdtrain.cluster import launcher
from hvdtrain.cluster.spawn import worker
from hvdtrain.cluster.spawn.processes import Workers
from hvdtrain.errors import HvdtrainError, InputError, one_line
from hvdtrain.redaction.output import redacting
from hvdtrain.system import limits
from hvdtrain.system.address import with_secrets

T = TypeVar("T")

_SECONDS_FOR_THE_CAUSE = 5.0  # to wait for the real error, after a worker has only reported that another failed
_numbers = itertools.count(1)


@redacting()
def launch(function: Callable[..., T], workers: int, *, args: Iterable[Any] = ()) -> T:
    """Calls `function(*args)` on `workers` new processes of this host, as one job, and returns rank 0's result.

    It shows their output, and raises the error of the first that fails. An interrupt lets a run save, and then ends all
    workers.
    """
    if not callable(function):
        raise InputError("launch takes a function, not what it returns. Write launch(train, workers=2, args=(x,)).")
    if type(workers) is not int or not 1 <= workers <= limits.LAUNCHED_WORKERS:
        raise InputError(f"workers is {workers!r}, but should be a whole number from 1 to {limits.LAUNCHED_WORKERS}.")
    if launcher.size() > 1 or launcher.launch_number():
        raise InputError(
            "launch was called in a worker, so each worker would start a job of its own. Run this script without a "
            'launcher, and in a module that is imported, put the call under `if __name__ == "__main__":`.'
        )
    with tempfile.TemporaryDirectory(prefix="hvdtrain-") as scratch, _meeting(workers) as variables:
        folder, number = Path(scratch), {launcher.LAUNCH_NUMBER: str(next(_numbers))}
        _send(with_secrets(partial(function, *args)), folder)
        with Workers([own | number for own in variables], worker.__name__, folder) as job:
            failed: list[int] = []
            while job.running and all(worker.is_echo(folder, rank) for rank in failed):
                ended = job.wait(_SECONDS_FOR_THE_CAUSE if failed else None)
                if not ended:
                    break
                failed += [rank for rank in ended if job.code(rank)]
            if failed:
                rank = min(failed, key=partial(worker.is_echo, folder))
                raise _error(folder, rank, job.code(rank))
        result = folder / worker.RESULT
        if not result.exists():
            raise HvdtrainError("Worker 0 exited before its function returned, so there is no result.")
        with result.open("rb") as file:  # our own worker has written it, in a folder that only this user can enter
            return pickle.load(file)


def _meeting(workers: int) -> contextlib.AbstractContextManager[list[dict[str, str]]]:
    if workers == 1:
        return contextlib.nullcontext([{}])
    try:
        from hvdtrain.cluster.engines.rendezvous import local_meeting
    except ImportError:
        raise InputError(f"Several workers need Horovod. Run: {sys.executable} -m hvdtrain install-horovod") from None
    return local_meeting(workers)


def _send(call: Callable[[], Any], folder: Path) -> None:
    with (folder / worker.CALL).open("wb") as file:
        pickle.dump((sys.path, sys.argv), file)
        try:
            cloudpickle.dump(call, file)
        except Exception as error:
            raise InputError(
                f"The function, or something that it uses, cannot be sent to the workers ({one_line(error)}). "
                "Make that object inside the function."
            ) from None


def _error(folder: Path, rank: int, code: int) -> BaseException:
    """Returns the exception that a failed worker raised, or one that says how its process ended."""
    path = worker.error_file(folder, rank)
    if not path.exists():
        if code == 128 + signal.SIGTERM:
            return HvdtrainError(f"Worker {rank} was asked to stop. A run resumes if it is given the same output.")
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        hint = "If memory ran out, start fewer workers." if code == -signal.SIGKILL else "Its output may say why."
        return HvdtrainError(f"Worker {rank} {how}. {hint}")
    words, trace, pickled = pickle.loads(path.read_bytes())
    try:
        error = pickle.loads(pickled)
    except Exception:  # unpickling fails if the exception's constructor does not take its `args`
        error = HvdtrainError(words)
    error.add_note(f"It was raised on worker {rank}.\n{trace}".rstrip())
    return error
