"""A job on one host keeps to loopback, also where the host's name resolves to an address that others can reach."""

import ipaddress
import json
import os
import tempfile
from pathlib import Path

import pytest

from hvdtrain.cluster import launcher
from hvdtrain.cluster.engines import network
from tests.support import hosts, jobs, long_jobs
from tests.support.tiers import cases

_VARIABLES = "export WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=29500"
_BY_HAND = ["sh", "-c", f'{_VARIABLES}; RANK=1 "$@" & RANK=0 "$@" && wait $!', "sh"]

# For each way to start: the launcher, the worker's arguments, and the launcher's own program if it is not ours to bind.
WAYS = {
    "launch": (list, ["launch"], None),
    "tune": (list, ["tune"], None),
    "horovodrun --gloo": (lambda: jobs.launcher(2, "gloo"), [], None),
    "horovodrun --gloo by name": (lambda: [*jobs.launcher(2, "gloo"), "-H", "host0:1,debian:1"], [], None),
    "elastic": (lambda: long_jobs.elastic("localhost", "host0"), [], None),
    "horovodrun --mpi": (lambda: jobs.launcher(2, "mpi"), ["mpi4py"], "mpirun"),
    "mpirun": (lambda: jobs.launcher(2, "mpirun"), [], "mpirun"),
    "torchrun": (lambda: ["torchrun", "--standalone", "--nproc-per-node", 2, "--no-python"], [], "pt_elastic"),
    "torchrun's variables": (lambda: _BY_HAND, [], None),
}


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.mark.launch
@pytest.mark.parametrize("way", cases(["horovodrun --gloo"], WAYS))
def test_a_job_on_one_host_listens_on_loopback_alone(way):
    start, arguments, foreign = WAYS[way]
    with tempfile.TemporaryDirectory() as short:  # for Ray's sockets
        command = [*hosts.one_host(), *start(), *jobs.python("tests.workers.ports", *arguments)]
        jobs.run(command, env={"RAY_TMPDIR": short}, timeout=400)
    ours = [entry for entry in json.loads(Path("sockets.json").read_text()) if entry[0] != foreign]
    listening = [address for _, address, state in ours if state == "LISTEN"]
    assert len(listening) >= 2, "each worker's watchdog, at least"
    assert all(map(is_loopback, listening)), ours
    if not foreign:  # Horovod's Gloo listens only until it is connected, and its connections show where it did
        assert all(is_loopback(address) for _, address, _ in ours), ours


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=4", True),
        ("OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2 SLURM_STEP_NUM_NODES=1", False),
        ("HOROVOD_SIZE=2 HOROVOD_LOCAL_SIZE=2 HOROVOD_ELASTIC=1", False),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=1", True),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_NTASKS_PER_NODE=4 SLURM_STEP_NUM_NODES=2", False),
        ("WORLD_SIZE=4 RANK=0 MASTER_PORT=1 MASTER_ADDR=node1", False),
        ("WORLD_SIZE=4 RANK=0 MASTER_PORT=1 MASTER_ADDR=node1 LOCAL_WORLD_SIZE=4", True),
        ("WORLD_SIZE=4 RANK=0 MASTER_PORT=1 MASTER_ADDR=localhost LOCAL_WORLD_SIZE=2", False),
    ],
)
def test_a_job_that_has_or_may_get_another_host_is_not_taken_for_one(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", dict(word.split("=") for word in variables.split()))
    assert launcher.is_on_one_host() == expected


@pytest.mark.parametrize(
    ("given", "used"), [("^usnic", "^ofi,openib,tcp,uct,usnic"), ("self,tcp", "self,tcp"), ("^vader", "^vader")]
)
def test_a_users_choice_of_mpis_transports_is_kept(monkeypatch, given, used):
    monkeypatch.setattr(os, "environ", variables := {"OMPI_MCA_btl": given})
    network.stay_on_loopback()
    assert variables["OMPI_MCA_btl"] == used
