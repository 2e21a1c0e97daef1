"""Chooses each worker's share of its machine: a device, a precision, and CPU cores for computing and loading."""

import os
import socket
from typing import Any, NamedTuple

import torch

from hvdtrain.cluster import launcher, nccl, numa
from hvdtrain.cluster.base import Cluster
from hvdtrain.cluster.team import Team
from hvdtrain.errors import InputError
from hvdtrain.system import deterministic
from hvdtrain.system.device import KERNEL_REMEDY, Hardware, driver_problem, kernel_problem
from hvdtrain.system.notices import Notices
from hvdtrain.system.resources import Placement, core_quota, cores_near, keep_freed_memory

_MOST_LOADERS = 16
_LOADERS_NICENESS = 5  # on a GPU run, so that the thread that feeds the GPU never waits for a core


class HardwareSettings(NamedTuple):
    device: str
    precision: str
    tf32: bool | None
    deterministic: bool
    loader_workers: int | None
    exact: bool = False
    threads: int | None = None


def share_cores(cores: int, *, on_gpu: bool, loaders: int | None) -> tuple[int, int]:
    """Divides a worker's cores, and returns the numbers of compute threads and of loader processes.

    A GPU needs one core to drive it, while training on the CPU needs nearly all of them.
    """
    if loaders is None:
        loaders = min(max(1, cores - 1), _MOST_LOADERS) if on_gpu else cores // 8
    # On a CPU, loaders sleep most of the time, so even many of them take only a part of the cores.
    return max(1, cores - (loaders if on_gpu else min(loaders, cores // 4))), loaders


def my_cores(mine: set[int], on_my_host: list[set[int]], quota: int | None) -> int:
    """Returns how many cores this worker may count on, given the affinity masks of its host's workers and a
    CPU quota.
    """
    share = len(mine) // sum(1 for theirs in on_my_host if theirs & mine)
    return max(1, min(share, quota // len(on_my_host)) if quota else share)


def claim(asked: HardwareSettings, team: Team, notices: Notices) -> Hardware:
    """Chooses this worker's hardware and sets torch up for it. All workers call it together."""
    device = team.each(lambda: _device(asked, team.cluster))
    on_gpu = device.type == "cuda"
    has_bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    gpu, near = _identify(device) if on_gpu else (None, set())
    numa.move_near_gpu(near, team, notices)
    host, allowed = socket.gethostname(), os.sched_getaffinity(0)
    problem = driver_problem() if asked.device == "auto" and not on_gpu else None
    everyones = team.gather((host, allowed, near & allowed, gpu, has_bf16, problem))
    hosts, affinities, nears, gpus, bf16, problems = zip(*everyones, strict=True)
    team.each(lambda: require_own_gpus(gpus))
    neighbours = [cores for name, cores in zip(hosts, affinities, strict=True) if name == host]
    if team.cluster.comm is not None:  # workers outside this communicator use the host's cores too
        neighbours += [allowed] * (team.cluster.local_size - len(neighbours))
    cores = my_cores(allowed, neighbours, core_quota())
    threads, loaders = share_cores(cores, on_gpu=on_gpu, loaders=asked.loader_workers)
    _set_threads(asked, threads)
    if asked.exact and asked.loader_workers is None and torch.get_num_threads() > 1:
        loaders = max(1, loaders)  # so that the data is prepared on one thread on any host
    _pin_kernels(asked)
    if not on_gpu:
        keep_freed_memory(large_blocks=False)
    precision, for_validation = precisions(asked.precision, on_gpu=on_gpu, has_bf16=all(bf16))
    tf32 = (asked.precision != "fp32", False) if asked.tf32 is None else (asked.tf32, asked.tf32)
    is_wasteful = asked.exact and not (on_gpu or asked.threads) and threads > 1
    threads = torch.get_num_threads()
    on_my_host = [theirs for name, theirs in zip(hosts, nears, strict=True) if name == host]
    placement = place_loaders(loaders, near & allowed, on_my_host) if on_gpu else Placement()
    for reason in set(problems) - {None}:
        notices.add(f"This run is on the CPU, since {reason}. Install a torch for this driver, or a newer driver.")
    if is_wasteful:
        notices.add(f"--exact computes on 1 of this worker's {cores} cores. Start more workers, or give --threads.")
    return Hardware(
        device=device,
        precision=precision,
        validation_precision=for_validation,
        threads=threads,
        loaders=loaders,
        hosts=hosts,
        autotunes=not (asked.deterministic or asked.exact),
        tf32=tf32,
        of_loaders=placement,
        is_exact=asked.exact,
    )


def _set_threads(asked: HardwareSettings, share: int) -> None:
    """Sets torch's thread count.

    It decides the order of additions, so in an exact run it must not depend on the host.
    """
    # torchrun sets the variable to 1 for any job with several workers on a host.
    is_unset = os.environ.get("OMP_NUM_THREADS") in ((None, "1") if launcher.is_torchrun() else (None,))
    if asked.threads or asked.exact or is_unset:
        torch.set_num_threads(asked.threads or (1 if asked.exact else share))


def _pin_kernels(asked: HardwareSettings) -> None:
    """Turns on torch's deterministic algorithms if the run asks for them, or off if only an earlier run did."""
    if asked.deterministic or asked.exact:
        # Filling costs a pass over every new tensor, and only helps code that reads memory before writing it.
        deterministic.turn_on(fills_new_tensors=asked.deterministic)
    else:
        deterministic.undo()
    if asked.deterministic:  # an exact run sums integers, whose order does not matter
        nccl.sum_in_fixed_order()


def _identify(device: torch.device) -> tuple[str, set[int]]:
    """Returns a GPU's identity as NCCL sees it, and the CPU cores on its NUMA node."""
    gpu: Any = torch.cuda.get_device_properties(device)
    near = cores_near(f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0")
    return f"{gpu.uuid}{os.environ.get('NCCL_HOSTID', '')}", near


def place_loaders(loaders: int, near: set[int], on_my_host: list[set[int]]) -> Placement:
    """Places the loaders on the cores of their GPU's NUMA node, unless those are too few for the workers
    sharing them.
    """
    has_room = bool(near) and my_cores(near, on_my_host, None) >= loaders
    return Placement(frozenset(near if has_room else ()), _LOADERS_NICENESS)


def precisions(asked: str, *, on_gpu: bool, has_bf16: bool) -> tuple[str, str]:
    """Resolves --precision, and returns the precision for training and the one for validation."""
    if asked != "auto":
        return asked, asked
    if not on_gpu:
        return "fp32", "fp32"
    return "bf16" if has_bf16 else "fp16", "fp32"


def require_own_gpus(gpus: tuple[str | None, ...]) -> None:
    for rank, gpu in enumerate(gpus):
        if (gpu is None) != (gpus[0] is None):
            raise InputError(f"Only one of workers 0 and {rank} has a GPU. Check both hosts, or use --device cpu.")
        if gpu and gpus.index(gpu) != rank:
            raise InputError(
                f"Workers {gpus.index(gpu)} and {rank} would share a GPU, which NCCL refuses. "
                "Start one worker for each GPU, or use --device cpu."
            )


def _device(asked: HardwareSettings, cluster: Cluster) -> torch.device:
    if asked.deterministic and not cluster.sums_in_fixed_order:
        raise InputError(
            "--deterministic needs Horovod's tensor fusion off, but Horovod was started with it on. "
            "Set HOROVOD_FUSION_THRESHOLD=0."
        )
    if asked.device == "cpu" or (asked.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        reason = driver_problem() or "torch finds no GPU"
        raise InputError(f"--device cuda was given, but {reason}. `hvdtrain doctor` names the remedy.")
    if not cluster.reduces_on_gpus and (cluster.size > 1 or cluster.elastic):
        raise InputError("This Horovod was built for CPUs. Run `hvdtrain install-horovod --gpu`, or use --device cpu.")
    if asked.exact and cluster.rounds_integers_on_gpus and (cluster.size > 1 or cluster.elastic):
        raise InputError(
            "--exact needs Horovod's tensor fusion off on GPUs, where it rounds 64-bit integers, but Horovod was "
            "started with it on. Set HOROVOD_FUSION_THRESHOLD=0."
        )
    # A scheduler may show each worker only its own GPU.
    device = torch.device("cuda", cluster.local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    if problem := kernel_problem(device):
        raise InputError(f"{problem}. Use --device cpu, or {KERNEL_REMEDY}.")
    nccl.allow_locked_memory()
    return device
