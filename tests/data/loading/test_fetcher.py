"""The fetcher downloads what the coming batches need, once each, and only as far ahead as the cache has room."""

import contextlib
import itertools
import time

import numpy as np
import pytest

from hvdtrain.data.loading.fetcher import Fetcher, Lookahead
from hvdtrain.plan.steps import BatchRequest
from hvdtrain.storage.cache import Cache, Piece, key_of

SHARD_BYTES = 40_000
CACHE_BYTES = 340_000  # holds 8 shards: 6 in the three quarters for training, and 2 in the quarter for validation


class Shards:
    """A split in which row n lies in shard n // 10. `downloads` lists the shards in the order of their downloads."""

    def __init__(self, broken=()):
        self.cache = Cache(CACHE_BYTES)
        self.downloads = []
        self._broken = broken

    def piece(self, shard):
        def download():
            self.downloads.append(shard)
            if shard in self._broken:
                raise ConnectionError("the planted fault")
            return [bytes(SHARD_BYTES)]

        return Piece(key_of(shard), SHARD_BYTES, download)

    def pieces(self, request):
        return [self.piece(shard) for shard in sorted(set((request.indices // 10).tolist()))]

    def cached(self):
        return {shard for shard in range(200) if self.cache.has(self.piece(shard))}

    def wait_for(self, shards):
        deadline = time.monotonic() + 30
        while not self.cached() >= set(shards):
            assert time.monotonic() < deadline, f"{sorted(self.cached())} are cached, but {list(shards)} are needed"
            time.sleep(0.002)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HVDTRAIN_CACHE", str(tmp_path))


def requests_for(shards, rows_each=10):
    rows = [10 * shard + row for shard in shards for row in range(10)]
    return [BatchRequest(np.array(rows[start : start + rows_each])) for start in range(0, len(rows), rows_each)]


def fetching(split, workers_on_host=1):
    return contextlib.closing(Fetcher([split], workers_on_host))


def stream(fetcher, requests):
    return Lookahead(0, requests, fetcher.update)


@pytest.mark.parametrize(("workers_on_host", "ahead"), [(1, 6), (2, 3), (50, 1)])
def test_it_fetches_as_far_ahead_as_this_workers_share_of_the_cache_allows(workers_on_host, ahead):
    split = Shards()
    with fetching(split, workers_on_host) as fetcher:
        lookahead = stream(fetcher, requests_for(range(30)))
        for done in range(5):
            if done:
                lookahead.one_done()
            split.wait_for(range(done, done + ahead))
    assert sorted(split.downloads) == list(range(4 + ahead))


@pytest.mark.parametrize("rows_each", [4, 10, 25])
def test_an_epoch_that_is_larger_than_the_cache_finds_each_shard_there_and_downloads_it_once(rows_each):
    split = Shards()
    order = np.random.default_rng(0).permutation(24).tolist()
    with fetching(split) as fetcher:
        lookahead = stream(fetcher, requests_for(order, rows_each))
        for request in lookahead.requests:
            split.wait_for(set((request.indices // 10).tolist()))
            lookahead.one_done()
    assert sorted(split.downloads) == list(range(24))


def test_a_validation_pushes_out_nothing_that_training_is_about_to_read():
    split = Shards()
    with fetching(split) as fetcher:
        stream(fetcher, requests_for(range(30)))
        split.wait_for(range(6))
        validation = stream(fetcher, requests_for(range(100, 112)))
        for shard in range(100, 112):
            split.wait_for([shard])
            validation.one_done()
    assert split.cached() == {*range(6), 110, 111}
    assert sorted(split.downloads) == [*range(6), *range(100, 112)]


def test_a_streams_shards_outlast_other_downloads_only_until_it_is_closed():
    split = Shards()
    with fetching(split) as fetcher:
        lookahead = stream(fetcher, requests_for(range(3)))
        split.wait_for(range(3))
        for shard in range(100, 110):
            split.cache.open(split.piece(shard)).close()
        assert split.cached() == {0, 1, 2, *range(105, 110)}
        lookahead.close()
    for shard in range(110, 120):
        split.cache.open(split.piece(shard)).close()
    assert split.cached() == set(range(112, 120))


def test_a_download_that_fails_is_left_to_the_loader_and_holds_up_no_other():
    split = Shards(broken={1})
    with fetching(split) as fetcher:
        assert fetcher.fetch_early(split, *requests_for([1]))
        stream(fetcher, requests_for(range(4)))
        split.wait_for([0, 2, 3])
    assert split.cached() == {0, 2, 3}


def test_before_the_loaders_have_started_it_fills_a_quarter_of_the_cache_at_most():
    split = Shards()
    with fetching(split) as fetcher:
        was_fetched = [fetcher.fetch_early(split, request) for request in requests_for([0, 1, 0, 2])]
    assert was_fetched == [True, True, True, False]
    assert split.downloads == [0, 1]


def test_an_endless_stream_comes_back_in_order_and_is_announced_a_bounded_way_ahead():
    announced = []
    endless = (BatchRequest(np.full(1024, number)) for number in itertools.count())
    lookahead = Lookahead(0, endless, lambda message: announced.extend(message.coming))
    leads = []
    for number, request in enumerate(itertools.islice(lookahead.requests, 100)):
        assert request.indices[0] == number
        assert announced[number] is request
        leads.append(len(announced) - number)
        lookahead.one_done()
    assert leads[0] == 8  # Looking far ahead must not delay the first batch.
    assert all(32 <= lead <= 40 for lead in leads[10:])  # 32,768 images, and at most one announcement more
