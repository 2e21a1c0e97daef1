"""Sets up what NCCL needs of a process, and works out what to advise when one of its collectives has failed."""

import os
import resource
from pathlib import Path

_INFINIBAND = Path("/dev/infiniband")


def allow_locked_memory() -> None:
    """Raises the limit on locked memory as far as this user may, since InfiniBand locks every buffer that it sends.

    Slurm gives a job the soft limit of the shell that submitted it, which is often a few megabytes.
    """
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))


def sum_in_fixed_order() -> None:
    """Keeps NCCL from summing inside NVLink switches, whose order of additions varies from call to call.

    torch's own NCCL_ALGO=^NVLS does not reach Horovod, and leaves NVLSTree on. NCCL reads the variable at the process's
    first collective on a GPU. It is overwritten, because some clouds' images set it to 1 for every job.
    """
    os.environ["NCCL_NVLS_ENABLE"] = "0"


def advice(workers_on_host: int) -> str:
    """Returns what to do about a failed collective, judging by what this worker can see of its host."""
    import torch  # the command line imports this module before it knows that it needs torch

    gpus = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    if not gpus:
        return "Check the network."
    suspects = []
    # Hidden GPUs are not refused at the start: NCCL copes if only CUDA_VISIBLE_DEVICES hides them, or without P2P.
    if gpus < workers_on_host:
        remedy = "Give srun --gpu-bind=none" if "SLURM_STEP_ID" in os.environ else "Show every worker all of them"
        suspects.append(
            f"This worker sees {gpus} of the GPUs of its host's {workers_on_host} workers, and NCCL cannot reach one "
            f"that a cgroup hides, as srun's --gpus-per-task does. {remedy}."
        )
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if _INFINIBAND.exists() and limit != resource.RLIM_INFINITY:
        suspects.append(
            f"This worker may lock only {limit >> 10:,} KiB of memory, and InfiniBand needs that unlimited. "
            "Raise the hard limit of `ulimit -l`, or give Docker --ulimit memlock=-1."
        )
    return " ".join([*(suspects or ["Check the GPUs and the network."]), "NCCL_DEBUG=INFO shows what NCCL tried."])
