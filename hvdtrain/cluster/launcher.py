"""Reads what the launcher says about the job from the environment and the process tree, without loading an engine."""

import contextlib
import functools
import os

import psutil

# Each launcher's variables for the world size, the local rank, the local size and the rank, in that order.
_VARIABLES = (
    ("HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE", "HOROVOD_RANK"),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", "PMI_RANK"),
    # srun's. A batch script's own shell has SLURM_NTASKS too, yet is one process.
    ("SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_NTASKS_PER_NODE", "SLURM_PROCID"),
)
_TORCHRUN = ("WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "RANK")
LAUNCH_NUMBER = "HVDTRAIN_LAUNCH"
_SLURMS_INTERACTIVE_STEP = str(0xFFFFFFFA)
_MPI_LAUNCHERS = ("mpirun", "mpiexec", "orterun", "orted", "prterun", "prted", "hydra_pmi_proxy")


def is_torchrun() -> bool:
    """Returns whether torchrun, or another launcher that sets its variables, has started this process.

    torchrun itself may have been started by mpirun or srun.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return True
    has_variables = {"WORLD_SIZE", "RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
    return has_variables and not {"HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE"} & os.environ.keys()


def _is_slurms_shell() -> bool:
    """Returns whether this process runs in the shell of `srun --pty bash`, which is one process whatever its task
    count.

    Steps that are started from that shell inherit SLURM_PTY_PORT, but have no terminal and their own step ids.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_PROCID", "0") != "0":
        return False
    is_first_step = os.environ.get("SLURM_STEP_ID", "0") in ("0", _SLURMS_INTERACTIVE_STEP)
    return psutil.Process().terminal() is not None or (
        is_first_step and not {"PMIX_RANK", "PMI_RANK"} & os.environ.keys()
    )


def kills_at_once() -> bool:
    """Returns whether the launcher leaves no time to save: Open MPI 5 sends SIGKILL 0.25 s after SIGTERM."""
    return os.environ.get("PRTE_LAUNCHED") == "1"


def _variable(column: int, default: int) -> int:
    for names in [_TORCHRUN] if is_torchrun() else _VARIABLES:
        if names[0] in os.environ and not (names[0].startswith("SLURM") and _is_slurms_shell()):
            value = os.environ.get(names[column], "")
            return int(value) if value.isdigit() else default
    return default


def size() -> int:
    return _variable(0, default=1)


def local_rank() -> int:
    return _variable(1, default=0)


def local_size() -> int:
    return _variable(2, default=1)


def rank() -> int:
    return _variable(3, default=0)


def is_launched() -> bool:
    return size() > 1 or bool({"HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE", "TORCHELASTIC_RUN_ID"} & os.environ.keys())


def is_on_one_host() -> bool:
    """Returns whether all of the job's workers are on this host, and will stay there."""
    if is_torchrun():
        if "LOCAL_WORLD_SIZE" not in os.environ:
            return os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1")
    elif is_elastic():
        return False
    elif not any(names[0] in os.environ for names in _VARIABLES[:-1]):  # srun need not say how many a host has
        return os.environ.get("SLURM_STEP_NUM_NODES") == "1"
    return local_size() == size()


def is_elastic() -> bool:
    return os.environ.get("HOROVOD_ELASTIC") == "1"


def launch_number() -> str | None:
    """In a worker of `hvdtrain.launch`, returns how many launches its caller has made so far.

    Elsewhere returns None.
    """
    return os.environ.get(LAUNCH_NUMBER)


def job_name() -> str | None:
    """Returns a name for this job that stays the same when Slurm or torchrun restarts it, or None without either."""
    if job := os.environ.get("SLURM_JOB_ID"):
        number = launch_number()
        return f"slurm{job}-launch{number}" if number else f"slurm{job}"
    job = os.environ.get("TORCHELASTIC_RUN_ID")
    if job == "none":  # torchrun's default, so its own process identifies the job
        return f"torchrun{os.getppid()}-{psutil.Process(os.getppid()).create_time():.0f}"
    return job and f"torchrun-{job}"


@functools.cache
def processes() -> tuple[psutil.Process, ...]:
    """Returns this worker's ancestor processes, up to its launcher.

    The shell above is left out: a logout may end it.
    """
    if not is_launched():
        return ()
    ancestors = psutil.Process().parents()
    if is_torchrun():
        return tuple(ancestors[:1]) if "TORCHELASTIC_RUN_ID" in os.environ else ()
    for depth, process in enumerate(ancestors, 1):
        with contextlib.suppress(psutil.Error):
            name, command = process.name(), " ".join(process.cmdline())
            if name.startswith(_MPI_LAUNCHERS):
                # `horovodrun --mpi` becomes a shell around mpirun, and a signal ends only that shell.
                above = " ".join(ancestors[depth].cmdline()) if depth < len(ancestors) else ""
                has_shell = above.startswith("/bin/sh -c mpirun --allow-run-as-root")
                return tuple(ancestors[: depth + 1] if has_shell else ancestors[:depth])
            if "--multiprocessing-fork" in command:  # the process between horovodrun --gloo and its worker
                return tuple(ancestors[: depth + 1])
            if name.startswith(("sshd", "slurmstepd")):
                return tuple(ancestors[:depth])
    return tuple(ancestors[:1])


def has_vanished() -> bool:
    """Returns whether the launcher, or a process between it and this worker, has died."""
    try:
        return any(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in processes())
    except psutil.NoSuchProcess:
        return True
