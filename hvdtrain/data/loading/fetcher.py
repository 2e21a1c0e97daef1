"""Fills the cache ahead of the loaders. It runs beside them, so that its threads never hold up training."""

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
_TOLD_AT_ONCE = 8  # requests, so that looking far ahead does not delay the first batch
_THREADS = {1 << 20: 32, 16 << 20: 8, 1 << 62: 2}  # by the pieces' size, up to that
_SHARE_OF_FIRST, _SHARE_OF_OTHERS = 0.75, 0.25  # training's stream stays open during a validation
_PATIENCE = 5.0  # a loader that needs the piece tries for longer, and says what is wrong


class News(NamedTuple):
    """Of one stream of requests."""

    stream: int
    split: int
    coming: list[BatchRequest] | None  # None when it has ended
    done: int = 0  # of the oldest


@dataclass
class _Stream:
    room: float
    waiting: deque[BatchRequest] = field(default_factory=deque)
    next_pieces: list[Piece] | None = None  # of the first that waits
    admitted: deque[list[Piece]] = field(default_factory=deque)
    held: Counter[str] = field(default_factory=Counter)
    nbytes: int = 0


class Fetcher:
    def __init__(self, splits: Sequence[Loadable], sharers: int) -> None:
        """`sharers` is the number of workers that use this cache."""
        self._splits, self._sharers = splits, sharers
        self._streams: dict[int, _Stream] = {}
        self._pools: dict[int, ThreadPoolExecutor] = {}
        self._ended: deque[News] = deque()
        self._fetched_early = 0

    def hear(self, news: News) -> None:
        if news.coming is None:  # perhaps from the garbage collector, in a thread that has locked the cache
            return self._ended.append(news)
        self._release_ended()
        split = self._splits[news.split]
        assert split.cache
        if news.stream not in self._streams:
            share = _SHARE_OF_OTHERS if self._streams else _SHARE_OF_FIRST
            self._streams[news.stream] = _Stream(share * split.cache.limit / self._sharers)
        stream = self._streams[news.stream]
        stream.waiting += news.coming
        released = [key for _ in range(news.done) for key in _finish_oldest(stream)]
        new = list(_admit(stream, split))
        split.cache.rank((piece.key for piece in new), released)
        for piece in itertools.filterfalse(split.cache.has, new):
            size = _size_class(piece)
            pool = self._pools[size] = self._pools.get(size) or ThreadPoolExecutor(_THREADS[size], "fetch")
            pool.submit(_fetch, piece, split.cache, stream)

    def fetch_early(self, split: Loadable, request: BatchRequest) -> bool:
        """For a worker whose loaders are still starting. Nothing releases these pieces yet, so only a few may come."""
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
            news = self._ended.popleft()
            held, cache = self._streams.pop(news.stream).held, self._splits[news.split].cache
            assert cache
            cache.rank((), list(held))
            held.clear()

    def close(self) -> None:
        self._release_ended()
        for pool in self._pools.values():
            pool.shutdown(cancel_futures=True)


def _finish_oldest(stream: _Stream) -> Iterator[str]:
    if not stream.admitted:
        stream.waiting.popleft()
        stream.next_pieces = None
    for piece in stream.admitted.popleft() if stream.admitted else ():
        stream.held[piece.key] -= 1
        if not stream.held[piece.key]:
            del stream.held[piece.key]
            stream.nbytes -= piece.size
            yield piece.key


def _admit(stream: _Stream, split: Loadable) -> Iterator[Piece]:
    """Further requests' pieces, for as long as they would push out none that is needed sooner."""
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
    if piece.key in stream.held:  # or training has gone past it
        _try_to_cache(piece, cache)


def _try_to_cache(piece: Piece, cache: Cache) -> None:
    with contextlib.suppress(Exception), retries.at_most(_PATIENCE):
        cache.open(piece, is_held=True).close()


_numbers = itertools.count()


class Lookahead:
    """A worker's side of one stream: it gives the requests back in order, and tells the fetcher of them early."""

    def __init__(self, split: int, requests: Iterable[BatchRequest], tell: Callable[[News], object]) -> None:
        self._news, self._tell = News(next(_numbers), split, None), tell
        self._further, self.requests = itertools.tee(requests)
        self._sizes: deque[int] = deque()
        self._images = 0
        self._go_on(0)

    def _go_on(self, done: int) -> None:
        coming = list(itertools.islice(self._further, _TOLD_AT_ONCE if self._images < _IMAGES_AHEAD else done))
        self._sizes += (len(request.indices) for request in coming)
        self._images += sum(len(request.indices) for request in coming) - (self._sizes.popleft() if done else 0)
        self._tell(self._news._replace(coming=coming, done=done))

    def one_done(self) -> None:
        self._go_on(1)

    def close(self) -> None:
        self._tell(self._news)
