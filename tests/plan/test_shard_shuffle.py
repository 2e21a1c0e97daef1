import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain.plan.shard_shuffle import Lanes
from hvdtrain.plan.steps import Plan, Progress

shards = st.lists(st.integers(1, 3000), min_size=1, max_size=40).map(tuple)


def plan_of(lanes, **more):
    return Plan(sum(lanes.shards), lanes.batch_size, lanes.global_batch, 1, repeats=lanes.repeats, lanes=lanes, **more)


def read_by(lanes, rank, workers):
    return [request.indices for request in plan_of(lanes).requests(Progress(), rank, workers)]


@given(shards, st.integers(1, 70), st.integers(1, 300), st.integers(1, 4), st.integers(0, 3))
def test_an_epoch_has_each_image_once(sizes, batch_size, global_batch, repeats, epoch):
    order = Lanes(sizes, batch_size, global_batch, repeats).order(0, epoch)
    assert len(np.unique(order)) == len(order) == -(-sum(sizes) // repeats)
    assert 0 <= order.min() <= order.max() < sum(sizes)


@given(st.lists(st.integers(200, 400), min_size=8, max_size=40).map(tuple), st.sampled_from([1, 2, 3, 6]))
def test_workers_share_only_the_shards_at_the_ends_of_their_lanes(sizes, workers):
    """In whole steps. The last one may have fewer micro-batches, or a lone image more, and is then dealt out anew."""
    lanes, ends, own = Lanes(sizes, 32, 6 * 32), np.cumsum(sizes), (sum(sizes) - 2) // (6 * 32) * 6 // workers
    read = [set(ends.searchsorted(np.concatenate(read_by(lanes, r, workers)[:own]), "right")) for r in range(workers)]
    assert sum(map(len, read)) <= len(sizes) + lanes.count - 1


def test_a_lane_has_a_few_shards_open_at_a_time_and_never_comes_back_to_one():
    lanes = Lanes((1250,) * 256, 32, 256)
    assert lanes.shards_in_a_window == 4
    for rank in (0, 3):
        shards = np.concatenate(read_by(lanes, rank, 8)) // 1250
        spans = [np.flatnonzero(shards == shard)[[0, -1]] for shard in np.unique(shards)]
        assert max(last - first for first, last in spans) < 4 * 1250
        assert np.median([len(np.unique(batch)) for batch in shards[: 32 * 500].reshape(-1, 32)]) == 4


def test_the_order_follows_the_seed_and_the_epoch_and_stays_as_released():
    lanes = Lanes((5, 3, 7, 4), 2, 4)
    assert lanes.order(0, 0).tolist() == [6, 5, 15, 18, 7, 1, 16, 17, 0, 4, 12, 10, 3, 2, 11, 14, 9, 8, 13]
    assert len({tuple(lanes.order(seed, epoch)) for seed in range(3) for epoch in range(3)}) == 9
