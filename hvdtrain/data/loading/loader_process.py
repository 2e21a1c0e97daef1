"""The program that runs a worker's loaders. It unpickles the splits once, then forks a loader for each socket.

It is a new program rather than a fork of the worker, because a fork would inherit MPI's registered memory, Gloo's
connections and CUDA's context. Unlike multiprocessing, it does not run the user's script again.
"""

import contextlib
import importlib
import os
import pickle
import select
import signal
import socket
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

import torch

from hvdtrain.data.loading import wire
from hvdtrain.data.loading.fetcher import Fetcher
from hvdtrain.data.split import Loadable
from hvdtrain.errors import HvdtrainError
from hvdtrain.redaction.output import redacting
from hvdtrain.system import heartbeat
from hvdtrain.system.resources import keep_freed_memory

Work = tuple[Sequence[Loadable], Fetcher]
_KEPT_BYTES = 256 << 20  # enough for the next batch, but not for the largest image that was ever decoded


def _load_until_closed(connection: socket.socket, work: Work) -> None:
    splits, fetcher = work
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            number, request = wire.receive(connection)
            try:
                handle = fetcher.update if number is None else splits[number].load
                wire.send(connection, handle(request))
            except HvdtrainError as error:
                wire.send(connection, error)
            except Exception as error:
                trace = traceback.format_exc().rstrip()
                wire.send(connection, HvdtrainError(f"Loading raised {type(error).__name__}: {error}\n{trace}"))


def _become_loader(mine: socket.socket, others: list[socket.socket], work: Work) -> NoReturn:
    try:
        for other in others:
            other.close()
        _load_until_closed(mine, work)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _ending(status: int) -> str:
    code = os.waitstatus_to_exitcode(status)
    return f"it was killed by {signal.Signals(-code).name}" if code < 0 else f"it exited with code {code}"


@redacting()
def main(signs: int, control: socket.socket, connections: list[socket.socket]) -> None:
    torch.set_num_threads(1)
    sys.path[:], shared, pickled, (cores, niceness) = wire.receive(control)
    with contextlib.suppress(OSError):  # they are only preferences
        os.nice(niceness)
        if cores:
            os.sched_setaffinity(0, cores)
    try:
        for name in shared:
            importlib.import_module(name)
        work = pickle.loads(pickled)
    except Exception as error:
        wire.send(control, f"it could not rebuild the data set ({type(error).__name__}: {error})")
        return
    del pickled
    keep_freed_memory(_KEPT_BYTES, large_blocks=True)
    for number, connection in enumerate(connections):
        if os.fork() == 0:
            heartbeat.attach(signs, number)
            _become_loader(connection, [c for c in (control, *connections) if c is not connection], work)
    for connection in connections:
        connection.close()
    # The control socket becomes readable when the worker closes it, or dies.
    closing = select.poll()  # select() cannot take a descriptor above 1,023, and a large job has that many
    closing.register(control, select.POLLIN)
    while not closing.poll(200):
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid:
            wire.send(control, _ending(status))
            return


if __name__ == "__main__":
    sockets = [socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[2:]]
    with contextlib.suppress(EOFError, ConnectionError):
        main(int(sys.argv[1]), sockets[0], sockets[1:])
    os.killpg(os.getpid(), signal.SIGKILL)  # kills the loaders too, even one that is stuck in a read
