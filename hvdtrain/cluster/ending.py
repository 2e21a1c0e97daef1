"""Ends a failed job with one error message, a non-zero exit code on every worker, and no worker left waiting."""

import atexit
import contextlib
import os
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import TracebackType
from typing import TYPE_CHECKING, NoReturn

from hvdtrain.cluster import launcher, nccl
from hvdtrain.errors import HvdtrainError, InputError, is_out_of_memory, nondeterministic_operator
from hvdtrain.redaction.output import redacting
from hvdtrain.redaction.text import redacted
from hvdtrain.system import heartbeat
from hvdtrain.system.terminal import say

if TYPE_CHECKING:
    from hvdtrain.cluster.base import Cluster

cluster: "Cluster | None" = None  # set once this process has joined its job

# A launcher kills all workers when the first one exits, so the others wait this long for the one that prints the error.
_SECONDS_TO_REPORT = 5.0


@dataclass(frozen=True)
class Failure:
    """An error in a form that can travel between workers and be written to status.json. It holds no secret."""

    message: str
    exit_code: int
    trace: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """Describes an exception for the user. One that the workers have already agreed on keeps that description."""
        if agreed := getattr(error, "_hvdtrain_failure", None):
            return agreed
        if isinstance(error, HvdtrainError):
            return cls(str(error), error.exit_code)
        if cluster and cluster.is_peer_loss(error):
            if fault := cluster.network_fault(error):
                return cls(f"A collective failed: {fault}\n{nccl.advice(cluster.local_size)}", 1)
            return cls("Another worker has gone; the launcher's output says which and why.", 1)
        if operator := nondeterministic_operator(error):
            return cls(
                f"The model or its loss uses {redacted(operator)}, for which torch has no deterministic kernel on this "
                "device. Replace that layer, or leave out --deterministic and --exact.",
                InputError.exit_code,
            )
        message = f"{type(error).__name__}: {error}"
        if is_out_of_memory(error):
            marks = (heartbeat.activities.get(frame.f_code) for frame, _ in traceback.walk_tb(error.__traceback__))
            work = [mark.words for mark in marks if mark and mark.kind == "working"]
            if work:
                message += (
                    f"\nMemory ran out while {work[-1]}, whatever the batch size. Run fewer workers on this host."
                )
            else:
                message += (
                    "\nLower --batch-size, or in an adaptive run --max-batch-size. "
                    "The run can resume with it, and keeps its global batch."
                )
        return cls(redacted(message), 1, redacted("".join(traceback.format_exception(error))))

    def on_worker(self, rank: int, host: str) -> "Failure":
        return Failure(f"Worker {rank} on {host} failed: {self.message}", self.exit_code, self.trace)

    def as_error(self) -> HvdtrainError:
        return (InputError if self.exit_code == InputError.exit_code else HvdtrainError)(self.message)

    def show(self) -> None:
        say(self.trace, sys.stderr, wraps=False)
        say(f"hvdtrain: error: {self.message}", sys.stderr)


def is_echo(error: BaseException) -> bool:
    """Returns whether an error is only the consequence of another worker's failure.

    A HorovodInternalError counts too, since it may come from a collective in the user's own code.
    """
    return hasattr(error, "_hvdtrain_echo") or type(error).__name__ == "HorovodInternalError"


def abort(error: BaseException) -> NoReturn:
    """Prints an error that the other workers do not know of, and kills the whole job."""
    assert cluster
    failure = Failure.of(error).on_worker(cluster.rank, socket.gethostname())
    failure.show()
    cluster.abort(failure.exit_code)


def report(error: BaseException) -> int:
    """Prints an error once for the whole job, and returns this worker's exit code."""
    failure = Failure.of(error)
    if cluster is None or not launcher.is_launched():
        if launcher.local_rank() == 0:
            failure.show()
        else:
            time.sleep(_SECONDS_TO_REPORT)
        return failure.exit_code
    is_known = hasattr(error, "_hvdtrain_failure") or (cluster.is_peer_loss(error) and not cluster.network_fault(error))
    if cluster.size > 1 and not is_known:
        if cluster.rank:  # a bug in the script usually hits all workers, so let rank 0 report it and end the job
            time.sleep(_SECONDS_TO_REPORT)
        abort(error)
    if cluster.rank == 0:
        failure.show()
    _wait_for_all(cluster)
    if cluster.comm is not None:  # the launcher's other workers may be waiting for this subset
        cluster.abort(failure.exit_code)
    return failure.exit_code


def _wait_for_all(cluster: "Cluster") -> None:
    import torch

    deadline = time.monotonic() + _SECONDS_TO_REPORT
    with contextlib.suppress(Exception):
        everyone = cluster.start_sum(torch.zeros(1), "ending")
        while not everyone.is_ready() and time.monotonic() < deadline:
            time.sleep(0.01)


class _Excepthook:
    """An excepthook that calls the previous hook, and then reports the error and ends the job as the command
    line does.
    """

    _hvdtrain_redacts = True  # tells the redaction code that this hook masks secrets itself
    is_running = False  # other libraries' hooks call the one before them, which may be an earlier one of ours

    def __init__(self, before: Callable[..., object]) -> None:
        self._before = before

    def __call__(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if _Excepthook.is_running:
            return
        _Excepthook.is_running = True
        # If torch's hook wraps this one, it buffers sys.stderr, and loses that output when this hook raises.
        with contextlib.redirect_stderr(sys.__stderr__), redacting():
            with contextlib.suppress(OSError):  # as on a full disk, which may be the very error to report
                printed = _output_of(lambda: self._before(kind, error, trace))
                if not any(word and word in printed for word in (kind.__name__, str(error))):
                    say(printed, sys.stderr, wraps=False)
            raise SystemExit(report(error))


def _output_of(hook: Callable[[], object]) -> str:
    """Calls a function and returns what it prints, which is kept off the screen.

    It redirects the file descriptors, because logging handlers hold on to the original streams.
    """
    with tempfile.TemporaryFile("w+", errors="replace") as caught, contextlib.ExitStack() as undo:
        for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
            stream.flush()
            undo.callback(os.dup2, os.dup(descriptor), descriptor)
            undo.callback(stream.flush)
            os.dup2(caught.fileno(), descriptor)
        with contextlib.suppress(Exception, SystemExit):
            hook()
        undo.close()
        caught.seek(0)
        return caught.read()


def take_over_uncaught_errors() -> None:
    """Installs the excepthook with which an uncaught error in a user's script ends the whole job.

    It does nothing without a launcher, and may be called again.
    """
    if launcher.is_launched() and not isinstance(sys.excepthook, _Excepthook):
        sys.excepthook = _Excepthook(sys.excepthook)
        atexit.unregister(_end_job_after_foreign_hook)
        atexit.register(_end_job_after_foreign_hook)  # last, so that it runs before the engine's wait for the others


def _end_job_after_foreign_hook() -> None:
    """Aborts the job at exit if another library's excepthook has handled an error and left the other workers
    waiting.
    """
    is_interactive = hasattr(sys, "ps1") or "pytest" in sys.modules  # these set last_value, and go on
    error = getattr(sys, "last_value", None)
    if cluster and cluster.size > 1 and error and not (_Excepthook.is_running or is_interactive):
        sys.stdout.flush()
        cluster.abort(Failure.of(error).exit_code)


@contextlib.contextmanager
def reported_once() -> Iterator[None]:
    """Masks secrets in a run's output, and has an error that ends the run printed once for the whole job.

    Our excepthook is installed afterwards, because libraries that start during the run, such as wandb, set their own.
    """
    try:
        with redacting():
            yield
    finally:
        take_over_uncaught_errors()
