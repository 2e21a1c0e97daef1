import contextlib
import gc
import os
import resource
import socket
import threading
import time
import weakref

import psutil
import pytest
import torch

from hvdtrain import HvdtrainError, InputError
from hvdtrain.data.loading import wire
from hvdtrain.data.loading.loader import Loader
from hvdtrain.data.own.dataset import UserSplit
from hvdtrain.plan.steps import Plan, Progress, validation_requests
from hvdtrain.system.resources import Placement
from tests.support import toy


def test_loader_processes_give_the_workers_own_batches_and_pass_errors_on():
    class Odd(toy.Images):  # local, so that it has to travel by value like a script's class
        def __getitem__(self, index):
            if index == 40:
                raise KeyError("row forty")
            return {"half": self.images[index].bfloat16(), "none": torch.empty(0), "name": str(index)}, index > 3

    train, odd = UserSplit(toy.Images(), "train"), UserSplit(Odd(), "val")
    requests, others = list(Plan(toy.SIZE, 8, 32, 2).requests(Progress(), 0, 1)), validation_requests(48, 8, 0, 1)
    before = psutil.Process().children(recursive=True)
    with contextlib.closing(Loader([train, odd], 2, torch.device("cpu"))) as loader:
        batches, interleaved = loader.stream(train, requests), loader.stream(odd, others)
        for number, request in enumerate(requests):
            torch.testing.assert_close(next(batches), train.load(request), rtol=0, atol=0)
            if number < 5:
                got, expected = next(interleaved), odd.load(others[number])
                assert got.inputs.whole[0].pop("name") == expected.inputs.whole[0].pop("name")
                torch.testing.assert_close(got, expected, rtol=0, atol=0)
        with pytest.raises(HvdtrainError, match="KeyError: 'row forty'"):
            next(interleaved)
        started = [child for child in psutil.Process().children(recursive=True) if child not in before]
    assert len(started) == 3
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in psutil.wait_procs(started, 5)[1])


def test_a_batch_is_freed_on_both_sides_without_the_cycle_collector():
    here, there = socket.socketpair()
    gc.disable()
    try:
        wire.send(here, [sent := torch.ones(4)])
        (received,) = wire.receive(there)
        storages = [weakref.ref(tensor.untyped_storage()) for tensor in (sent, received)]
        assert all(storage() is not None for storage in storages)
        del sent, received
        assert [storage() for storage in storages] == [None, None]
    finally:
        gc.enable()
        here.close()
        there.close()


def test_loaders_run_where_they_are_placed_in_a_worker_with_over_1024_open_files():
    class Whereabouts(toy.Images):
        def __getitem__(self, index):
            time.sleep(0.3)  # so that the loaders' parent has begun to watch its socket
            return len(os.sched_getaffinity(0)), os.nice(0)

    split, limits = UserSplit(Whereabouts(), "train"), resource.getrlimit(resource.RLIMIT_NOFILE)
    placement = Placement(frozenset([min(os.sched_getaffinity(0))]), 5)
    with contextlib.ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        for _ in range(1030):
            stack.enter_context(open(os.devnull))
        loader = stack.enter_context(contextlib.closing(Loader([split], 1, None, placement)))
        batches = list(loader.stream(split, validation_requests(2, 1, 0, 1)))
    assert [int(value) for value in batches[-1].inputs.whole] == [1, min(19, os.nice(0) + 5)]


def test_a_data_set_that_cannot_travel_is_refused_with_the_remedy():
    data = toy.Images()
    data.handle = threading.Lock()
    with pytest.raises(InputError, match="loader_workers=0"):
        toy.trainer(train=data, loader_workers=1).fit()


@pytest.mark.parametrize(("room", "ahead"), [(1, 2), (3 * 4200, 3), (1 << 30, 4)])
def test_the_batches_ahead_are_bounded_by_their_bytes(room, ahead, monkeypatch):
    monkeypatch.setattr("hvdtrain.data.loading.loader._BYTES_AHEAD", room)  # a batch takes 4,096 + 64
    split, asked = UserSplit(toy.Images(), "train"), []
    requests = Plan(200, 8, 8, 1000).requests(Progress(), 0, 1)
    with contextlib.closing(Loader([split], 2, torch.device("cpu"))) as loader:
        batches = loader.stream(split, (asked.append(request) or request for request in requests))
        taken = 0
        while not loader._pool.has_answered:  # until then the worker loads for itself
            taken += bool(next(batches))
            time.sleep(0.02)
        taken += sum(bool(next(batches)) for _ in range(10))
    assert len(asked) - taken == ahead
