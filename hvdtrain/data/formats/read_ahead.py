"""Reads a batch's files several at a time where each read waits, as on a network file system."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_SLOW_SECONDS = 0.001  # a cached file takes a twentieth of that, and a thread would only add to it
_THREADS = 8


def read_ahead(read: Callable[[T], bytes], files: Iterable[T]) -> Iterator[Future[bytes]]:
    """Yields a future with each file's content, in order. From the first slow read on, threads read the rest."""
    waiting = iter(files)
    for file in waiting:
        began, content = time.monotonic(), Future[bytes]()
        try:
            content.set_result(read(file))
        except Exception as error:
            content.set_exception(error)
        if time.monotonic() - began > _SLOW_SECONDS:
            threads = ThreadPoolExecutor(_THREADS, "read")
            try:
                futures = (threads.submit(read, file) for file in waiting)
                ahead = deque([content, *itertools.islice(futures, 2 * _THREADS)])
                while ahead:
                    yield ahead.popleft()
                    ahead.extend(itertools.islice(futures, 1))
            finally:
                threads.shutdown(wait=False, cancel_futures=True)
            return
        yield content
