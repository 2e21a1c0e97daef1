import resource

import pytest
import torch

from hvdtrain.cluster import ending, nccl
from hvdtrain.cluster.engines.torch_distributed import PeerLost, TorchCluster


@pytest.fixture
def advice(monkeypatch, tmp_path):
    """Gives the message for a failed allreduce on a host with eight workers and InfiniBand."""
    cluster = TorchCluster.__new__(TorchCluster)
    cluster.local_size = 8
    monkeypatch.setattr(ending, "cluster", cluster)
    monkeypatch.setattr(nccl, "_INFINIBAND", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setenv("SLURM_STEP_ID", "0")

    def message(gpus=8, lockable=resource.RLIM_INFINITY):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(resource, "getrlimit", lambda _: (lockable, lockable))
        return ending.Failure.of(PeerLost("ncclAllReduce failed: unhandled cuda error")).message

    return message


def test_a_worker_that_slurm_shows_one_gpu_is_not_sent_to_check_the_network(advice):
    assert "--gpu-bind=none" in advice(gpus=1) and "network" not in advice(gpus=1)
    assert "--gpu-bind" not in advice() and "network" in advice()


def test_a_limit_on_locked_memory_is_named(advice):
    assert "may lock only 8,192 KiB" in advice(lockable=8 << 20)
    assert "lock" not in advice()


def test_the_soft_limit_on_locked_memory_is_raised_to_the_hard_one():
    _, hard = before = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, hard))
    try:
        nccl.allow_locked_memory()
        assert resource.getrlimit(resource.RLIMIT_MEMLOCK) == (hard, hard)
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, before)
