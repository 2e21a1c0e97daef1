"""A script's error is printed once and ends the job, whoever else has set an excepthook."""

from pathlib import Path

import pytest

from hvdtrain.cluster import ending
from hvdtrain.cluster.engines.torch_distributed import PeerLost, TorchCluster
from tests.support import jobs
from tests.support.tiers import extended


@pytest.mark.launch
@pytest.mark.parametrize(
    ("how", "fault", "hooked"),
    [
        extended("torchrun", "input", "never"),
        extended("torchrun", "model", "before"),
        extended("torchrun", "script", "during"),
        ("mpirun", "input", "before"),
        extended("mpirun", "script", "never"),
        ("mpirun", "one worker's script", "after"),
        ("gloo", "model", "during"),
    ],
)
def test_the_error_is_printed_once(how, fault, hooked):
    command = [*jobs.launcher(2, how), *jobs.python("tests.workers.errors", fault, hooked)]
    output = jobs.run(command, expect=2 if fault == "input" and how != "torchrun" else 1, timeout=60)
    if fault == "input":
        assert output.count("give --ema-decay") == 1, output
    else:
        assert output.count("in <lambda>" if fault == "model" else "raise ZeroDivisionError") == 1, output
        assert output.count("failed: ZeroDivisionError") == (hooked != "after"), output
    assert Path("hook was called").exists() == (hooked != "never")


def test_a_failed_collective_keeps_nccls_own_words(monkeypatch):
    from hvdtrain.cluster.engines.horovod import HorovodCluster, hvd

    engines = [
        (TorchCluster, PeerLost, "[pair.cc:547] Connection closed by peer [10.0.0.2]:4000"),
        (HorovodCluster, hvd.HorovodInternalError, "Horovod has been shut down. This was caused by an exception"),
    ]
    for engine, error, of_a_lost_peer in engines:
        monkeypatch.setattr(ending, "cluster", engine.__new__(engine))
        assert "Another worker has gone" in ending.Failure.of(error(of_a_lost_peer)).message
        assert "unhandled cuda error" in ending.Failure.of(error("ncclAllReduce failed: unhandled cuda error")).message
