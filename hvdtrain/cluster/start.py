"""Connects this process to the other workers of its job, through Horovod or torch.distributed."""

import contextlib
import importlib
import importlib.metadata
import os
import sys
import warnings
from typing import Any

import torch

from hvdtrain.cluster import ending, launcher
from hvdtrain.cluster.base import Cluster
from hvdtrain.cluster.engines import network
from hvdtrain.cluster.stalls.watchdog import Watchdog
from hvdtrain.errors import InputError
from hvdtrain.system import heartbeat
from hvdtrain.system.resources import usable_cores

_connected: Cluster | None = None


def connect(
    *, deterministic: bool = False, device: str = "auto", comm: Any = None, stall_timeout: float | None = None
) -> Cluster:
    """Returns this process's cluster, and joins the launcher's job on the first call.

    A call with a new MPI communicator `comm` joins that subset of the workers instead.
    """
    global _connected
    if comm is not None:
        _require_usable(comm)
    if _connected is None or (comm is not None and comm is not _connected.comm and launcher.is_launched()):
        with ending.reported_once(), Watchdog(stall_timeout) if launcher.is_launched() else contextlib.nullcontext():
            _connected = _join(deterministic, device, comm) if launcher.is_launched() else Cluster()
        ending.cluster = _connected
    return _connected


def _require_usable(comm: Any) -> None:
    mpi = sys.modules.get("mpi4py.MPI")
    if not mpi or not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL:
        raise InputError("comm= takes an mpi4py communicator that this process is in, such as COMM_WORLD.Split(color).")
    if launcher.is_launched() and (launcher.is_torchrun() or os.environ.get("HOROVOD_CONTROLLER") == "gloo"):
        raise InputError("comm= needs an MPI job. Launch with mpirun, srun or horovodrun --mpi.")


def _join(deterministic: bool, device: str, comm: Any) -> Cluster:
    launcher.processes()  # cached now, while the launcher is certainly alive
    if launcher.is_on_one_host():
        network.stay_on_loopback()
    on_gpu = device != "cpu" and torch.cuda.is_available()
    if not launcher.is_torchrun():
        return _start_horovod(tuning(on_gpu=on_gpu, deterministic=deterministic), comm)
    from hvdtrain.cluster.engines.torch_distributed import TorchCluster

    return TorchCluster(on_gpu=on_gpu, deterministic=deterministic)


def tuning(*, on_gpu: bool, deterministic: bool) -> dict[str, str]:
    """Returns the Horovod and Open MPI environment variables that suit this job. Those that the user has set win."""
    chosen = {"HOROVOD_STALL_CHECK_DISABLE": "1"}  # Horovod mistakes long indexing for a stall
    # Horovod's coordinator wakes every millisecond, on the cores that a CPU run computes on.
    if not on_gpu and _is_our_build():
        if "HOROVOD_CYCLE_TIME" not in os.environ:  # our build can cut a long cycle short when a worker waits
            chosen |= {"HOROVOD_CYCLE_TIME": "20", "HOROVOD_HURRY": "1"}
        # Fusing copies each gradient twice, which on a CPU pays only for small ones.
        chosen["HOROVOD_FUSION_THRESHOLD"] = str(1 << 20)
    elif not on_gpu and not deterministic and "HOROVOD_FUSION_THRESHOLD" not in os.environ:
        chosen["HOROVOD_CYCLE_TIME"] = "5"  # stock Horovod crashes at a resize if the threshold is set too
    if on_gpu and (_is_our_build() or "HOROVOD_CYCLE_TIME" not in os.environ):
        # Gradients already travel in buckets. Fusing would copy them twice more, and round the integers of --exact.
        chosen["HOROVOD_FUSION_THRESHOLD"] = "0"
    if not on_gpu or launcher.local_size() * 2 > usable_cores():
        # Open MPI spins while it waits, and the worker that it waits for may need that core.
        chosen["OMPI_MCA_mpi_yield_when_idle"] = "1"
    if launcher.is_elastic() and _is_our_build():
        # This is how long a silent host takes to count as dead. A slow step is not silence, since Horovod's own thread
        # answers. On a GPU, though, that thread blocks while NCCL starts or cuDNN tunes. Stock Horovod is left alone,
        # because it would also give a joining worker no longer than this to start.
        chosen["HOROVOD_GLOO_TIMEOUT_SECONDS"] = "60" if on_gpu else "5"
    if deterministic:
        chosen["HOROVOD_FUSION_THRESHOLD"] = "0"
    return chosen


def _is_our_build() -> bool:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return "+hvdtrain" in importlib.metadata.version("horovod")
    return False


def _start_horovod(variables: dict[str, str], comm: Any) -> Cluster:
    if problem := import_problem():
        raise InputError(
            f"A launcher started this process, but Horovod {problem}. Run: {sys.executable} -m hvdtrain install-horovod"
        )
    from hvdtrain.cluster.engines.horovod import HorovodCluster

    if comm is None and sys.modules["horovod.torch"].is_initialized():
        # The script has started Horovod. Our value would come too late, and would hide the one that is in force.
        variables.pop("HOROVOD_FUSION_THRESHOLD", None)
    for name, value in variables.items():
        os.environ.setdefault(name, value)
    cluster = HorovodCluster(comm)
    if cluster.size == 1 and launcher.size() > 1 and not cluster.elastic and comm is None:
        raise InputError(
            f"The launcher started {launcher.size()} workers, but Horovod does not connect them, so each would "
            "train alone. Start the job with horovodrun. For mpirun or srun, build Horovod against that MPI: "
            "hvdtrain install-horovod --force"
        )
    return cluster


@heartbeat.doing("working", "importing Horovod")
def import_problem() -> str | None:
    """Tries to import Horovod. Returns None if it works, and otherwise the reason, such as "is not installed"."""
    try:
        # Horovod only warns when it was built for another torch, and only prints when it was built for none.
        with warnings.catch_warnings(), contextlib.redirect_stdout(None):
            warnings.filterwarnings("error", message="Framework pytorch installed with version")
            module = importlib.import_module("horovod.torch")
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "horovod":
            return "is not installed"
        reason = str(error).partition("\n")[0]
        return f"does not load with torch {torch.__version__} ({reason})"
    return None if hasattr(module, "init") else "was built without PyTorch support"
