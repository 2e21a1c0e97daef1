"""NCCL is really called, even where there is only one GPU."""

import re

import pytest
import torch

from hvdtrain.install import probe
from tests.support import jobs, toy
from tests.support.plain import plain_loop

pytestmark = pytest.mark.gpu


@pytest.mark.launch
def test_the_installers_probe_runs_nccl_and_the_fusion_kernel(monkeypatch, tmp_path):
    for name, value in jobs.nccl_log(tmp_path).items():
        monkeypatch.setenv(name, value)
    assert probe.allreduce_problem("Gloo", min(2, torch.cuda.device_count())) is None
    assert jobs.has_called_nccl(tmp_path)


@pytest.mark.launch
@pytest.mark.parametrize("how", ["gloo", "mpirun", "torchrun"])
def test_two_workers_sum_through_nccl_and_match_a_plain_loop(how, tmp_path):
    command = [*jobs.launcher(2, how), *jobs.sharing_a_gpu(), *jobs.python("tests.workers.options", "cuda", "clipped")]
    jobs.run(command, gpus=True, env=jobs.nccl_log(tmp_path))
    toy.assert_same_state(jobs.load("rank1.pt")["clipped"], plain_loop(clip=0.2)[0])
    assert jobs.has_called_nccl(tmp_path)


@pytest.mark.launch
def test_a_fault_in_nccl_ends_the_job_with_its_reason():
    command = [
        *jobs.launcher(2, "gloo"),
        *jobs.sharing_a_gpu(),
        *jobs.python("tests.workers.options", "cuda", "clipped"),
    ]
    output = jobs.run(command, gpus=True, env={"NCCL_NET": "Absent"}, expect=1, timeout=90)
    # NCCL 2.30 says "Failed to initialize any NET plugin", and older ones name the network.
    assert re.search("NCCL's last warning: .*(NET plugin|Absent)", output), output
    assert "Segmentation fault" not in output and "terminate called" not in output
