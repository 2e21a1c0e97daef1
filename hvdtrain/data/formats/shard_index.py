"""Reads the table of contents of each shard. For shards at an address, the workers share that work and keep the result.

`share` is a step of its own, before the data is opened. Opening then finds the tables in the cache.
"""

import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from hvdtrain.cluster.team import Team
from hvdtrain.data.formats.index_cache import code_version
from hvdtrain.plan.steps import assign
from hvdtrain.storage.cache import key_of
from hvdtrain.storage.remote_tree import RemoteTree
from hvdtrain.storage.tree import Tree
from hvdtrain.system import files, heartbeat
from hvdtrain.system.resources import cache_folder
from hvdtrain.system.terminal import progress

_THREADS_AT_AN_ADDRESS, _THREADS_ON_A_DISK = 32, 8


class ShardScan(NamedTuple):
    """The task of reading one shard's table of contents."""

    shard: Tree
    read: Callable[[Tree], Any]  # returns what JSON can hold
    options: object  # whatever else the result depends on


def results(scans: Sequence[ShardScan]) -> Iterator[Any]:
    """Yields the table of contents of each shard, in order. The shards are all on a disk, or all at an address."""
    if not (scans and isinstance(scans[0].shard, RemoteTree)):
        return _run(scans, _THREADS_ON_A_DISK, lambda result: result)
    _save(_compressed(_unsaved(scans)))
    return (json.loads(zlib.decompress(_saved_at(_key(scan)).read_bytes())) for scan in scans)


def share(team: Team, wanted: Callable[[], Sequence[ShardScan]]) -> None:
    """Has each worker read a part of the wanted shards, and gives every host all results. All workers call it."""
    mine = team.each(lambda: _unsaved(wanted()))
    everyones = team.gather(list(mine))
    if not any(everyones):
        return
    # Hosts' caches may lack different shards. The workers that lack the same ones divide those among them.
    alike = [rank for rank, keys in enumerate(everyones) if keys == list(mine)]
    my_keys = assign(list(mine), alike.index(team.cluster.rank), len(alike))
    parts = team.gather(team.each(lambda: _compressed({key: mine[key] for key in my_keys})))
    team.each(lambda: _save({key: content for part in parts for key, content in part.items()}))


def _key(scan: ShardScan) -> str:
    assert isinstance(scan.shard, RemoteTree)
    return key_of(code_version(), scan.shard.store.root, *scan.shard.remote_file().listed, scan.options)


def _saved_at(key: str) -> Path:
    return cache_folder("shard-contents") / key


def _unsaved(scans: Sequence[ShardScan]) -> dict[str, ShardScan]:
    by_key = {_key(scan): scan for scan in scans if isinstance(scan.shard, RemoteTree)}
    return {key: scan for key, scan in by_key.items() if not _saved_at(key).exists()}


def _save(contents: dict[str, bytes]) -> None:
    with files.locked(_saved_at("lock")):
        for key, content in contents.items():
            if not _saved_at(key).exists():
                with files.replacing(_saved_at(key)) as file:
                    file.write(content)


def _compressed(scans: dict[str, ShardScan]) -> dict[str, bytes]:
    done = _run(list(scans.values()), _THREADS_AT_AN_ADDRESS, lambda x: zlib.compress(json.dumps(x).encode(), 1))
    return dict(zip(scans, done, strict=True))


@heartbeat.doing("working", "indexing the shards")
def _run(scans: Sequence[ShardScan], threads: int, encode: Callable[[Any], Any]) -> Iterator[Any]:
    if not scans:
        return
    pool = ThreadPoolExecutor(threads, "index")
    try:
        with progress(f"Indexing {scans[0].shard.parent}", len(scans)) as show:
            for done, result in enumerate(pool.map(lambda scan: encode(scan.read(scan.shard)), scans), 1):
                show(done)
                yield result
    finally:
        pool.shutdown(cancel_futures=True)
