"""What the launcher says about the job, before any library is loaded."""

import contextlib
import functools
import os

import psutil

# A launcher's variables for the job's size, this worker's place on its host, the workers on that host, and its rank.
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
    """Or something else that sets its variables. torchrun itself may have been started by mpirun or srun."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return True
    has_variables = {"WORLD_SIZE", "RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
    return has_variables and not {"HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE"} & os.environ.keys()


def _is_slurms_shell() -> bool:
    """`srun --pty bash` is one shell, whatever number of tasks it was given.

    The steps that are started from it inherit its variable. But they have no terminal, and their own numbers.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_PROCID", "0") != "0":
        return False
    is_first_step = os.environ.get("SLURM_STEP_ID", "0") in ("0", _SLURMS_INTERACTIVE_STEP)
    return psutil.Process().terminal() is not None or (
        is_first_step and not {"PMIX_RANK", "PMI_RANK"} & os.environ.keys()
    )


def kills_at_once() -> bool:
    """Open MPI 5 follows its SIGTERM with SIGKILL after a quarter of a second, and has no setting for that."""
    return os.environ.get("PRTE_LAUNCHED") == "1"


def _variable(column: int, default: int) -> int:
    for names in (_TORCHRUN,) if is_torchrun() else _VARIABLES:
        if names[0] in os.environ and not (names[0].startswith("SLURM") and _is_slurms_shell()):
            value = os.environ.get(names[column], "")
            return int(value) if value.isdigit() else default
    return default


size, local_rank, local_size, rank = (functools.partial(_variable, *place) for place in enumerate((1, 0, 1, 0)))


def is_launched() -> bool:
    return size() > 1 or bool({"HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE", "TORCHELASTIC_RUN_ID"} & os.environ.keys())


def is_on_one_host() -> bool:
    """Whether all of the job's workers are on this host, and will stay there."""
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
    """In a worker of `hvdtrain.launch`: which of its caller's launches this is."""
    return os.environ.get(LAUNCH_NUMBER)


def job_name() -> str | None:
    """A name that a scheduler keeps when it restarts the job."""
    if job := os.environ.get("SLURM_JOB_ID"):
        return f"slurm{job}" + (f"-launch{number}" if (number := launch_number()) else "")
    if (job := os.environ.get("TORCHELASTIC_RUN_ID")) == "none":  # then torchrun's own process is what lasts
        return f"torchrun{os.getppid()}-{psutil.Process(os.getppid()).create_time():.0f}"
    return job and f"torchrun-{job}"


@functools.cache
def processes() -> tuple[psutil.Process, ...]:
    """This worker's ancestors up to its launcher. Not the shell above that, which a logout may end."""
    if not is_launched():
        return ()
    ancestors = psutil.Process().parents()
    if is_torchrun():
        return tuple(ancestors[: "TORCHELASTIC_RUN_ID" in os.environ])
    for depth, process in enumerate(ancestors, 1):
        with contextlib.suppress(psutil.Error):
            name, command = process.name(), " ".join(process.cmdline())
            if name.startswith(_MPI_LAUNCHERS):
                # `horovodrun --mpi` becomes a shell around mpirun, and a signal ends only that shell.
                above = " ".join(ancestors[depth].cmdline()) if depth < len(ancestors) else ""
                return tuple(ancestors[: depth + above.startswith("/bin/sh -c mpirun --allow-run-as-root")])
            if "--multiprocessing-fork" in command:  # the Gloo launcher's go-between
                return tuple(ancestors[: depth + 1])
            if name.startswith(("sshd", "slurmstepd")):
                return tuple(ancestors[:depth])
    return tuple(ancestors[:1])


def has_vanished() -> bool:
    try:
        return any(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in processes())
    except psutil.NoSuchProcess:
        return True
