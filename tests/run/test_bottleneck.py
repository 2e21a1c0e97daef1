from types import SimpleNamespace

import pytest
import torch

from hvdtrain import TrainConfig
from hvdtrain.run.bottleneck import Bottleneck
from hvdtrain.step.meter import Reading

HOSTS = ("a", "a", "b")


def reading(data=0.0, communication=0.0, paces=(1, 1, 1), seconds=10.0):
    return Reading(100, 1.0, None, seconds, data, communication, list(paces), [])


def warm():
    bottleneck = Bottleneck()
    bottleneck.add(reading(data=1, paces=(9, 1, 1), seconds=1000), HOSTS)  # start-up, which must not count
    return bottleneck


@pytest.mark.parametrize(
    ("shares", "device", "stored_as", "utilisation", "said", "unsaid"),
    [
        ((0.05, 0.05), "cuda", "files", 1, "Compute limits this run (data 5%, compute 90%, communication 5%)", "pack"),
        ((0.05, 0.05), "cuda", "files", 1, "--compile", "--precision"),
        ((0.5, 0.2), "cuda", "files", 1, "`hvdtrain pack`, --gpu-decode or more than 4 --loader-workers", "--raw"),
        ((0.5, 0.2), "cpu", "jpeg pack", 1, "pack --raw", "--gpu-decode"),
        ((0.5, 0.2), "cuda", "other", 1, "--loader-workers", "pack"),
        ((0.1, 0.4), "cuda", "files", 1, "--fp16-allreduce", "pack"),
        ((0.1, 0.4), "cuda", "files", 0.6, "Uneven work", "--fp16-allreduce"),
    ],
)
def test_the_summary_names_the_limit_and_only_remedies_that_apply(shares, device, stored_as, utilisation, said, unsaid):
    job = SimpleNamespace(
        config=TrainConfig(),
        hardware=SimpleNamespace(device=torch.device(device), precision="bf16"),
        data=SimpleNamespace(stored_as=stored_as),
        prefetcher=SimpleNamespace(processes=4),
    )
    bottleneck = warm()
    bottleneck.add(reading(*shares), HOSTS)
    (line,) = bottleneck.verdict(job, utilisation)
    assert said in line
    assert unsaid not in line


def test_a_worker_is_named_once_and_only_if_it_is_slow_time_after_time():
    bottleneck = warm()
    hiccups = [(1, 1, 2), (1, 1, 2), (1, 1, 1), (1, 1, 2), (2, 1, 1), (1, 1, 2), (1, 0, 0), (1, 1, 1.2)]
    assert not any(bottleneck.add(reading(paces=paces), HOSTS) for paces in hiccups)
    notices = [bottleneck.add(reading(paces=(1, 0, 2)), HOSTS) for _ in range(5)]
    assert [bool(notice) for notice in notices] == [False, False, True, False, False]
    assert notices[2].startswith("Worker 2 on b takes 2.0 times as long")


def test_one_long_stall_does_not_make_a_worker_slow():
    bottleneck = warm()
    assert not any(bottleneck.add(reading(paces=(1, 2, 1), seconds=seconds), HOSTS) for seconds in (0.1, 60, 0.1, 0.1))
