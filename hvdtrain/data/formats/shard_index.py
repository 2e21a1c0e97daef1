"""What each archive holds. For those at an address it is found by one worker of the job, and kept on every host."""

import contextlib
import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from hvdtrain.cluster.team import Team
from hvdtrain.plan.steps import assign
from hvdtrain.storage import remote_tree
from hvdtrain.storage.cache import key_of
from hvdtrain.system import files, heartbeat
from hvdtrain.system.resources import cache_folder
from hvdtrain.system.terminal import progress

T = TypeVar("T")

_VERSION = 1  # of what the readers return
_AT_ONCE, _AT_ONCE_ON_A_DISK = 32, 8


class Survey(NamedTuple):
    read: Callable[[str], Any]  # returns what JSON can hold
    path: str
    kind: object  # all else that decides the result


class _Wanted(Exception):
    def __init__(self, surveys: dict[str, Survey]) -> None:
        self.surveys = surveys


_is_shared = False


def _key(survey: Survey) -> str:
    remote = remote_tree.remote_file(survey.path)
    assert remote
    return key_of(_VERSION, remote.store.root, *remote.listed, survey.kind)


def _kept_at(key: str) -> Path:
    return cache_folder("surveys") / key


def _keep(results: dict[str, bytes]) -> None:
    with files.locked(_kept_at("lock")):
        for key, content in results.items():
            if not _kept_at(key).exists():
                with files.replacing(_kept_at(key)) as file:
                    file.write(content)


@heartbeat.doing("working", "indexing the shards")
def _made(surveys: Sequence[Survey], threads: int, encode: Callable[[Any], T]) -> Iterator[T]:
    title = remote_tree.shown(f"Indexing {Path(surveys[0].path).parent}") if surveys else ""
    pool = ThreadPoolExecutor(threads, "index")
    try:
        with progress(title, len(surveys)) as show:
            for done, result in enumerate(pool.map(lambda one: encode(one.read(one.path)), surveys), 1):
                show(done)
                yield result
    finally:
        pool.shutdown(cancel_futures=True)


def _packed(surveys: dict[str, Survey]) -> dict[str, bytes]:
    results = _made(list(surveys.values()), _AT_ONCE, lambda result: zlib.compress(json.dumps(result).encode(), 1))
    return dict(zip(surveys, results, strict=True))


def results(surveys: Sequence[Survey]) -> Iterator[Any]:
    """In order. They are all on a disk, or all at an address."""
    if not (surveys and remote_tree.holding(surveys[0].path)):
        return _made(surveys, _AT_ONCE_ON_A_DISK, lambda result: result)
    keys = [_key(survey) for survey in surveys]
    missing = {key: survey for key, survey in zip(keys, surveys, strict=True) if not _kept_at(key).exists()}
    if missing and _is_shared:
        raise _Wanted(missing)
    _keep(_packed(missing))
    return (json.loads(zlib.decompress(_kept_at(key).read_bytes())) for key in keys)


@contextlib.contextmanager
def _sharing() -> Iterator[None]:
    global _is_shared
    _is_shared = True
    try:
        yield
    finally:
        _is_shared = False


def together(team: Team, open_data: Callable[[], T]) -> T:
    """`team.each`. When the opening meets unknown archives, the workers that want them share them out."""
    rank = team.cluster.rank

    def attempt() -> T | _Wanted:
        try:
            with _sharing():
                return open_data()
        except _Wanted as wanted:
            return wanted

    def my_part(mine: dict[str, Survey], everyones: list[list[str]]) -> dict[str, bytes]:
        alike = [other for other, keys in enumerate(everyones) if keys == everyones[rank]]
        with remote_tree.naming_addresses():
            return _packed({key: mine[key] for key in assign(everyones[rank], alike.index(rank), len(alike))})

    result: Any = _Wanted({})
    while True:
        with team.guard():
            result = attempt() if isinstance(result, _Wanted) else result
        wanted = result.surveys if isinstance(result, _Wanted) else {}
        if not any(everyones := team.gather(list(wanted))):
            return result
        parts = team.gather(team.each(partial(my_part, wanted, everyones)))
        team.each(partial(_keep, {key: content for part in parts for key, content in part.items()}))
