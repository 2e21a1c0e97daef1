import os
import random
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from hvdtrain import TrainConfig
from hvdtrain.errors import InputError
from hvdtrain.storage.cache import Cache, Piece, key_of


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HVDTRAIN_CACHE", str(tmp_path))
    return Cache(200_000)


def content(number):
    return random.Random(number).randbytes(5_000 + 700 * number)


def piece(number, made=None):
    def make():
        (made if made is not None else []).append(number)
        return [content(number)]

    return Piece(key_of(number), len(content(number)), make)


def read(cache, *arguments, **options):
    with cache.open(piece(*arguments), **options) as file:
        return file.read()


def on_disk(cache):
    return sum(path.stat().st_size for path in cache.folder.glob("?/*"))


def test_many_readers_make_a_piece_once(cache):
    made, together = [], threading.Barrier(8)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: (together.wait(), read(cache, 1, made))[1], range(8))) == {content(1)}
    assert made == [1]


def test_what_is_held_outlasts_newer_pieces_until_it_is_released(cache):
    read(cache, 0, is_held=True)
    for number in range(1, 30):
        read(cache, number)
    assert cache.has(piece(0)) and cache.has(piece(29)) and not cache.has(piece(1))
    cache.rank([], [piece(0).key])
    for number in range(1, 30):
        read(cache, number)
    assert not cache.has(piece(0))


def test_a_piece_larger_than_the_cache_is_read_and_not_kept(cache):
    assert read(cache, 400) == content(400)
    assert on_disk(cache) == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_that_are_killed_at_any_moment_leave_it_whole_and_within_its_bound(cache):
    def reader(seed):
        if not (pid := os.fork()):
            chance = random.Random(seed)
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.005, 0.05))
                while read(cache, number := chance.randrange(40)) == content(number):
                    pass
            finally:
                os._exit(1)
        return pid

    for turn in range(12):
        for pid in [reader(3 * turn + number) for number in range(3)]:
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGALRM
        assert on_disk(cache) <= cache.used() <= cache.limit
    assert on_disk(cache) > 0
    assert all(read(cache, number) == content(number) for number in range(40))


@pytest.mark.parametrize("start", [0, 4096, None], ids=["its header", "its tables", "all of it"])
def test_a_damaged_ledger_costs_the_pieces_and_none_of_the_users_files(start, cache):
    for number in range(2, 9):
        read(cache, number)
    users = [cache.folder / name for name in ("0/digit.png", f"a/{'b' * 32}", "a/deep/x.jpg", "x/y.jpg")]
    for path in users:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"mine")
    ledger = cache.folder / "ledger"
    whole = ledger.read_bytes()
    ledger.unlink()
    ledger.write_bytes(b"" if start is None else whole[:start].ljust(len(whole), b"?"))
    assert read(cache, 1) == content(1)
    assert [path.read_bytes() for path in users] == [b"mine"] * 4
    assert [number for number in range(9) if cache.has(piece(number))] == [1]


def test_the_cache_is_never_larger_than_its_disk(cache, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**9))
    small, large = Cache(10**8), Cache(200 * 10**9)
    assert (small.limit, small.is_cut_to_fit) == (10**8, False)
    assert (large.limit, large.is_cut_to_fit) == (9 * 10**8, True)


@pytest.mark.parametrize(
    ("text", "size"), [("200GB", 200 * 10**9), ("200g", 200 * 10**9), ("1.5 TiB", 3 << 39), ("64Mi", 64 << 20)]
)
def test_a_size_is_read_as_people_write_it(text, size):
    assert TrainConfig(cache_size=text).cache_size == size


@pytest.mark.parametrize("text", ["200", "lots", "-1GB", "8Gbit"])
def test_a_size_without_a_clear_unit_is_refused(text):
    with pytest.raises(InputError, match="such as 200GB"):
        TrainConfig(cache_size=text)
