"""Loads batches ahead of training and validation, in loader processes that live as long as the run."""

import contextlib
import itertools
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch.utils import _pytree as pytree

from hvdtrain.cluster.stopping import signals_blocked
from hvdtrain.data.loading import wire
from hvdtrain.data.loading.fetcher import Fetcher, Lookahead, StreamUpdate
from hvdtrain.data.split import Loadable
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.plan.steps import BatchRequest
from hvdtrain.system import heartbeat, seeding
from hvdtrain.system.resources import Placement

_AHEAD_PER_LOADER, _LEAST_AHEAD = 2, 2
_BYTES_AHEAD = 1 << 30  # for each stream
# The stores' libraries are imported once before the fork, and not by each loader.
_IMPORTED_ON_USE = ("botocore.session", "google.auth.transport.requests", "obstore.store")


class Loader:
    """Loads batches in a pool of processes. With no processes, it loads each batch when it is asked for."""

    def __init__(
        self,
        splits: Sequence[Loadable],
        processes: int,
        device: torch.device | None = None,
        placement: Placement | None = None,
        sharers: int = 1,
    ) -> None:
        self._splits = list(splits)
        self.processes = processes
        self._fetcher = Fetcher(self._splits, sharers) if any(split.cache for split in splits) else None
        helpers = processes + bool(self._fetcher)
        self._pool = (
            _Pool(self._splits, self._fetcher, helpers, device, placement or Placement()) if processes else None
        )
        self._batch_bytes: dict[int, int] = {}
        self._is_closed = False

    @heartbeat.doing("loading", "waiting for a batch to load")
    def stream(self, split: Loadable, requests: Iterable[BatchRequest]) -> Iterator[Any]:
        """Yields the batch for each request, in order. Several such streams may be open at once."""
        if not (self._fetcher and split.cache):
            yield from self._loaded(split, requests)
            return
        with contextlib.closing(Lookahead(self._splits.index(split), requests, self._tell)) as lookahead:
            for batch in self._loaded(split, lookahead.requests):
                lookahead.one_done()
                yield batch

    def _tell(self, update: StreamUpdate) -> None:
        if not self._fetcher or self._is_closed:
            return
        if self._pool:
            self._pool.tell(update)
        else:
            self._fetcher.update(update)

    def _loaded(self, split: Loadable, requests: Iterable[BatchRequest]) -> Iterator[Any]:
        if not self._pool:
            yield from map(split.load, requests)
            return
        requests = iter(requests)
        # While the loaders are still importing torch, the worker downloads and loads the first batches itself.
        while self._fetcher and split.cache and not self._pool.has_answered and (early := next(requests, None)):
            if not self._fetcher.fetch_early(split, early):
                requests = itertools.chain([early], requests)
                break
            with seeding.preserved():
                batch = split.load(early)
            yield batch
        number = self._splits.index(split)
        futures = (self._pool.submit(number, request) for request in requests)
        ahead = deque(itertools.islice(futures, self._most_ahead(number)))
        while ahead:
            batch = ahead.popleft().result()
            self._batch_bytes[number] = max(self._batch_bytes.get(number, 1), _bytes_held_by(batch))
            ahead.extend(itertools.islice(futures, max(0, self._most_ahead(number) - len(ahead))))
            yield batch

    def _most_ahead(self, split: int) -> int:
        """Returns how many of a split's batches may be loaded ahead, by the size of its largest so far."""
        fitting = _BYTES_AHEAD // self._batch_bytes.get(split, _BYTES_AHEAD)
        return max(_LEAST_AHEAD, min(fitting, _AHEAD_PER_LOADER * self.processes))

    def close(self) -> None:
        self._is_closed = True
        if self._pool:
            self._pool.close()
        elif self._fetcher:
            self._fetcher.close()


def _bytes_held_by(batch: Any) -> int:
    """Counts each tensor as pinned memory does, which rounds up to a power of two."""
    tensors = (leaf for leaf in pytree.tree_leaves(batch) if isinstance(leaf, torch.Tensor) and not leaf.is_sparse)
    return sum(1 << (tensor.nbytes - 1).bit_length() for tensor in tensors)


class CannotSend(InputError):
    """The user's data set cannot be pickled and sent to the loader processes."""


class _Pool:
    @heartbeat.doing("working", "sending the data set to its loaders")
    def __init__(
        self,
        splits: list[Loadable],
        fetcher: Fetcher | None,
        size: int,
        device: torch.device | None,
        placement: Placement,
    ) -> None:
        """Starts `size` processes. If there is a fetcher, the last of them runs it, and the others are loaders."""
        try:
            pickled = cloudpickle.dumps((splits, fetcher))
        except Exception as error:
            raise CannotSend(
                f"The data set cannot be sent to loader processes ({error}). "
                "Open its files on first use, not in __init__, or set loader_workers=0."
            ) from None
        self._device, self._placement = device, placement
        ours, theirs = zip(*(socket.socketpair() for _ in range(size + 1)), strict=True)
        self._sharing = contextlib.ExitStack()
        signs = self._sharing.enter_context(heartbeat.shared_with(size))
        self._server = _start_server([signs, *(end.fileno() for end in theirs)])
        for end in theirs:
            end.close()
        self._control, *self._connections = ours
        self._inboxes: list[queue.SimpleQueue] = [queue.SimpleQueue() for _ in range(size)]
        self._turn = itertools.cycle(self._inboxes[: size - bool(fetcher)])
        self._cause: Future[str] = Future()
        self.has_answered = False
        self._threads = [threading.Thread(target=self._supervise, args=[pickled], daemon=True)]
        self._threads += [
            threading.Thread(target=self._fetch, args=pair, daemon=True)
            for pair in zip(self._connections, self._inboxes, strict=True)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, split: int, request: BatchRequest) -> Future[Any]:
        future: Future[Any] = Future()
        next(self._turn).put((future, (split, request)))
        return future

    def tell(self, update: StreamUpdate) -> None:
        """Sends an update to the fetcher's process.

        Errors are ignored, since a loader that needs the data reports them.
        """
        self._inboxes[-1].put((Future(), (None, update)))

    def _supervise(self, pickled: bytes) -> None:
        shared = [name for name in _IMPORTED_ON_USE if name in sys.modules]
        try:
            wire.send(self._control, (sys.path, shared, pickled, tuple(self._placement)))
            del pickled
            self._cause.set_result(wire.receive(self._control))
        except (EOFError, OSError):
            self._cause.set_result("the process that runs the loaders has gone")

    def _fetch(self, connection: socket.socket, inbox: queue.SimpleQueue) -> None:
        """Sends requests to one loader and receives its batches, in a thread.

        Receiving releases the interpreter lock.
        """
        pin = self._device is not None and self._device.type == "cuda"
        if pin:
            torch.cuda.set_device(self._device)
        for future, message in iter(inbox.get, None):
            try:
                wire.send(connection, message)
                answer = wire.receive(connection, pin=pin)
            except (EOFError, OSError):
                answer = HvdtrainError(
                    f"A loader process died: {self._cause.result()}. If memory ran out, lower --loader-workers. "
                    "With --loader-workers 0, a crash shows in the worker itself."
                )
            except Exception as error:
                answer = error
            self.has_answered = True
            if isinstance(answer, Exception):
                future.set_exception(answer)
            else:
                future.set_result(answer)

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._server.pid, signal.SIGKILL)
        self._server.wait()
        self._sharing.close()
        for inbox in self._inboxes:
            inbox.put(None)
        for end in (self._control, *self._connections):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        for end in (self._control, *self._connections):
            end.close()


def _start_server(descriptors: list[int]) -> subprocess.Popen[bytes]:
    here = str(Path(__file__).parents[3])
    program = (
        "import runpy, sys; sys.path.append(sys.argv.pop(1))\n"
        "from hvdtrain.system.resources import quick_imports\n"
        "with quick_imports(): import torch\n"
        "runpy.run_module('hvdtrain.data.loading.loader_process', run_name='__main__')"
    )
    # Loaders inherit the blocked signals, so one sent to the whole job leaves them to finish the step.
    with signals_blocked():
        return subprocess.Popen(
            [sys.executable, "-P", "-c", program, here, *map(str, descriptors)],
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        )
