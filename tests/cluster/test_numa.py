import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain.cluster import numa
from hvdtrain.cluster.team import Team
from hvdtrain.system.notices import Notices
from tests.support.threads import on_workers


def socket_cores(number):
    return set(range(48 * number, 48 * (number + 1)))


def dealt_in_turn(sockets, workers):
    """Returns four cores for each worker, as srun binds them by default."""
    return [set(sorted(socket_cores(n % sockets))[4 * (n // sockets) :][:4]) for n in range(workers)]


@given(st.sampled_from([1, 2, 4, 8]), st.permutations(range(8)))
def test_workers_trade_their_cores_until_each_is_near_its_gpu(sockets, order):
    bound, near = dealt_in_turn(sockets, 8), [socket_cores(gpu * sockets // 8) for gpu in order]
    after = numa.traded(bound, near)
    assert all(cores <= wanted for cores, wanted in zip(after, near, strict=True))
    assert sorted(map(sorted, after)) == sorted(map(sorted, bound))
    assert all(new == old for new, old, wanted in zip(after, bound, near, strict=True) if old <= wanted)


@pytest.mark.parametrize("may_move", [True, False], ids=["affinity", "cgroup"])
def test_a_job_moves_its_workers_or_says_that_it_cannot(monkeypatch, may_move):
    own = threading.local()

    def bind(_, cores):
        if not may_move:
            raise OSError("Invalid argument")
        own.cores = cores

    def work(cluster):
        own.cores, notices, shown = dealt_in_turn(2, 4)[cluster.rank], Notices(), []
        notices.show_with(shown.append)
        numa.move_near_gpu(near := socket_cores(cluster.rank // 2), Team(cluster), notices)
        return own.cores <= near, shown

    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    monkeypatch.setattr(numa.os, "sched_getaffinity", lambda _: own.cores)
    monkeypatch.setattr(numa.os, "sched_setaffinity", bind)
    is_near, (notices, *_) = zip(*on_workers(4, work), strict=True)
    assert is_near == (True, may_move, may_move, True)
    assert [text[:18] for text in notices] == ([] if may_move else ["2 of the 4 workers"])
