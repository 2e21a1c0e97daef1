"""Downloads remote data into the cache before the loaders need it.

It runs in a process of its own if there are loader processes, so that its threads never hold up training.
"""

import contextlib
import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from hvdtrain.data.split import Loadable
from hvdtrain.plan.steps import BatchRequest
from hvdtrain.storage import retries
from hvdtrain.storage.cache import Cache, Piece

_IMAGES_AHEAD = 32_768
_REQUESTS_PER_UPDATE = 8  # requests in one update, so that looking far ahead does not delay the first batch
_THREADS = {1 << 20: 32, 16 << 20: 8, 1 << 62: 2}  # download threads for pieces of up to this size
_SHARE_OF_FIRST, _SHARE_OF_OTHERS = 0.75, 0.25  # shares of the cache; training's stream stays open during validation
_RETRY_SECONDS = 5.0  # seconds; a loader that needs the piece retries for longer, and reports the error


class StreamUpdate(NamedTuple):
    """A worker's message to the fetcher: which batch requests are coming up in one stream, and how many are done."""

    stream: int
    split: int
    coming: list[BatchRequest] | None  # None when the stream has ended
    done: int = 0  # how many of the oldest requests have been loaded since the last update


@dataclass
class _Stream:
    """The fetcher's record of one stream of batch requests, such as an epoch or a validation pass."""

    room: float  # the bytes of cache that it may hold
    waiting: deque[BatchRequest] = field(default_factory=deque)  # requests for which there is no room yet
    next_pieces: list[Piece] | None = None  # the pieces of the first waiting request
    admitted: deque[list[Piece]] = field(default_factory=deque)  # the pieces of each request that is being fetched
    held: Counter[str] = field(default_factory=Counter)  # how many admitted requests need each piece
    nbytes: int = 0


class Fetcher:
    """Downloads the pieces that upcoming batches need, as far ahead as this worker's share of the cache allows."""

    def __init__(self, splits: Sequence[Loadable], sharers: int) -> None:
        """Creates the fetcher of one worker, which shares the host's cache equally among `sharers` workers."""
        self._splits, self._sharers = splits, sharers
        self._streams: dict[int, _Stream] = {}
        self._pools: dict[int, ThreadPoolExecutor] = {}
        self._ended: deque[StreamUpdate] = deque()
        self._fetched_early = 0

    def update(self, update: StreamUpdate) -> None:
        """Releases the cached pieces of finished requests, and starts downloads for the upcoming ones."""
        if update.coming is None:
            # The garbage collector may end a stream in a thread that holds the cache's lock, so release it later.
            self._ended.append(update)
            return
        self._release_ended()
        split = self._splits[update.split]
        assert split.cache
        if update.stream not in self._streams:
            share = _SHARE_OF_OTHERS if self._streams else _SHARE_OF_FIRST
            self._streams[update.stream] = _Stream(share * split.cache.limit / self._sharers)
        stream = self._streams[update.stream]
        stream.waiting += update.coming
        released = [key for _ in range(update.done) for key in _finish_oldest(stream)]
        new = list(_admit(stream, split))
        split.cache.rank((piece.key for piece in new), released)
        for piece in itertools.filterfalse(split.cache.has, new):
            size = _size_class(piece)
            pool = self._pools[size] = self._pools.get(size) or ThreadPoolExecutor(_THREADS[size], "fetch")
            pool.submit(_fetch, piece, split.cache, stream)

    def fetch_early(self, split: Loadable, request: BatchRequest) -> bool:
        """Downloads one request's pieces while the loaders are still starting.

        Nothing releases these pieces yet, so it returns False, and downloads nothing, once they would fill a quarter of
        this worker's share of the cache.
        """
        assert split.cache
        missing = list(itertools.filterfalse(split.cache.has, split.pieces(request)))
        self._fetched_early += sum(piece.size for piece in missing)
        if self._fetched_early > _SHARE_OF_OTHERS * split.cache.limit / self._sharers:
            return False
        with ThreadPoolExecutor(min((_THREADS[_size_class(piece)] for piece in missing), default=1), "fetch") as pool:
            pool.map(_try_to_cache, missing, itertools.repeat(split.cache))
        return True

    def _release_ended(self) -> None:
        while self._ended:
            update = self._ended.popleft()
            held, cache = self._streams.pop(update.stream).held, self._splits[update.split].cache
            assert cache
            cache.rank((), list(held))
            held.clear()

    def close(self) -> None:
        self._release_ended()
        for pool in self._pools.values():
            pool.shutdown(cancel_futures=True)


def _finish_oldest(stream: _Stream) -> Iterator[str]:
    """Drops a stream's oldest request, and yields the keys of the pieces that no other request needs."""
    if not stream.admitted:
        stream.waiting.popleft()
        stream.next_pieces = None
        return
    for piece in stream.admitted.popleft():
        stream.held[piece.key] -= 1
        if not stream.held[piece.key]:
            del stream.held[piece.key]
            stream.nbytes -= piece.size
            yield piece.key


def _admit(stream: _Stream, split: Loadable) -> Iterator[Piece]:
    """Admits waiting requests while the stream has room in the cache, and yields the pieces that they newly need."""
    while stream.waiting:
        pieces = stream.next_pieces = stream.next_pieces or list(split.pieces(stream.waiting[0]))
        new = [piece for piece in pieces if piece.key not in stream.held]
        if stream.admitted and new and stream.nbytes + sum(piece.size for piece in new) > stream.room:
            return
        stream.waiting.popleft()
        stream.admitted.append(pieces)
        stream.next_pieces = None
        stream.held.update(piece.key for piece in pieces)
        stream.nbytes += sum(piece.size for piece in new)
        yield from new


def _size_class(piece: Piece) -> int:
    return next(size for size in _THREADS if piece.size <= size)


def _fetch(piece: Piece, cache: Cache, stream: _Stream) -> None:
    if piece.key in stream.held:  # otherwise training has already gone past it
        _try_to_cache(piece, cache)


def _try_to_cache(piece: Piece, cache: Cache) -> None:
    with contextlib.suppress(Exception), retries.time_limit(_RETRY_SECONDS):
        cache.open(piece, is_held=True).close()


_numbers = itertools.count()


class Lookahead:
    """Passes a stream of batch requests through unchanged, and tells the fetcher about them well in advance."""

    def __init__(self, split: int, requests: Iterable[BatchRequest], tell: Callable[[StreamUpdate], object]) -> None:
        self._stream, self._split, self._tell = next(_numbers), split, tell
        self._further, self.requests = itertools.tee(requests)
        self._sizes: deque[int] = deque()
        self._images = 0
        self._advance(0)

    def _advance(self, done: int) -> None:
        coming = list(itertools.islice(self._further, _REQUESTS_PER_UPDATE if self._images < _IMAGES_AHEAD else done))
        self._sizes += (len(request.indices) for request in coming)
        self._images += sum(len(request.indices) for request in coming) - (self._sizes.popleft() if done else 0)
        self._tell(StreamUpdate(self._stream, self._split, coming=coming, done=done))

    def one_done(self) -> None:
        self._advance(1)

    def close(self) -> None:
        self._tell(StreamUpdate(self._stream, self._split, coming=None))
