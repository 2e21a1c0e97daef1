"""Examines a Horovod in child processes, since a broken one can crash the process that imports it."""

import importlib.metadata
import importlib.util
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from hvdtrain.install.process import run

_MARK = "hvdtrain-probe:"


@dataclass(frozen=True)
class Installed:
    version: str
    backends: tuple[str, ...] = ()
    problem: str | None = None
    guards_its_ports: bool = False


def examine() -> Installed | None:
    """Returns the installed Horovod's version, back ends and any import problem, or None if there is no Horovod."""
    try:
        version = importlib.metadata.version("horovod")
    except importlib.metadata.PackageNotFoundError:
        return None
    return _examine(version, None)


def examine_unpacked(folder: Path) -> Installed:
    """Examines the Horovod of a wheel that is unpacked in `folder`, in place of the installed one."""
    return _examine(next(iter(importlib.metadata.distributions(path=[str(folder)]))).version, folder)


def _importing_from(folder: Path | None) -> dict[str, str] | None:
    """Returns the environment of a child process that finds the packages in `folder` before the installed ones."""
    if folder is None:
        return None
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def _examine(version: str, folder: Path | None) -> Installed:
    _, output = run(sys.executable, "-m", __name__, "describe", env=_importing_from(folder))
    if _MARK not in output:
        return Installed(version, problem=(output.splitlines() or ["importing it crashes Python"])[-1])
    backends, guarded = json.loads(output.partition(_MARK)[2].splitlines()[0])
    return Installed(version, tuple(backends), guards_its_ports=guarded)


def allreduce_problem(controller: str, workers: int = 2, folder: Path | None = None) -> str | None:
    """Runs a test allreduce under horovodrun. Returns None if the sum is right, and otherwise the launcher's output."""
    launcher = (sys.executable, "-m", "horovod.runner.launch", "-np", workers, f"--{controller.lower()}")
    worked, output = run(*launcher, sys.executable, "-m", __name__, "add", timeout=180, env=_importing_from(folder))
    is_right = output.count(f"{_MARK}[{workers * (workers + 1) / 2}]") == workers
    return None if worked and is_right else output or "no output"


def _describe() -> str:
    from hvdtrain.cluster.start import import_problem

    if problem := import_problem():
        raise SystemExit(f"it {problem}")
    import horovod.torch as hvd

    built = {"Gloo": hvd.gloo_built(), "MPI": hvd.mpi_built(), "NCCL": hvd.nccl_built()}
    guarded = importlib.util.find_spec("horovod.runner.common.util.signing") is not None
    return json.dumps([[name for name in built if built[name]], guarded])


def _add() -> str:
    import horovod.torch as hvd
    import torch

    hvd.init()
    gpus = torch.cuda.device_count() if hvd.nccl_built() and torch.cuda.is_available() else 0
    device = f"cuda:{hvd.local_rank()}" if gpus >= hvd.size() else "cpu"
    # A grouped allreduce is fused by a GPU kernel of Horovod's own, which fails if it was compiled for other GPUs.
    mine = [torch.full([length], hvd.rank() + 1.0, device=device) for length in (3, 1000)]
    return str(torch.cat(hvd.grouped_allreduce(mine, op=hvd.Sum)).unique().tolist())


if __name__ == "__main__":
    sys.stdout.write(f"{_MARK}{_add() if sys.argv[1] == 'add' else _describe()}\n")
