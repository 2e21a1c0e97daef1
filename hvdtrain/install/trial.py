"""Tries a wheel from a temporary folder, so that one which does not work here never replaces the installed Horovod."""

import contextlib
import re
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import torch

from hvdtrain.errors import HvdtrainError
from hvdtrain.install import probe, toolchain
from hvdtrain.install.process import tail
from hvdtrain.install.wheel import BUILD_AGAIN, Unsuitable, Wheel
from hvdtrain.system.resources import cache_folder
from hvdtrain.system.terminal import say


@contextlib.contextmanager
def unpacked(wheel: Wheel) -> Iterator[Path]:
    """Yields a folder from which Python can import the wheel. It is in the cache, since /tmp may forbid programs."""
    with tempfile.TemporaryDirectory(prefix="trial-", dir=cache_folder("horovod"), ignore_cleanup_errors=True) as name:
        try:
            with zipfile.ZipFile(wheel.path) as archive:
                archive.extractall(name)
        except OSError as error:
            raise HvdtrainError(
                f"Cannot unpack {wheel.path.name} into {Path(name).parent}: {error.strerror}. Nothing was installed. "
                "Make room there, or set HVDTRAIN_CACHE to another folder."
            ) from None
        yield Path(name)


def require_suitable(wheel: Wheel, *, needs_nccl: bool) -> None:
    """Raises Unsuitable unless a wheel from another machine loads with this one's libraries, and adds correctly."""
    wheel.require_match()
    with unpacked(wheel) as folder:
        found = probe.examine_unpacked(folder)
        if found.problem:
            raise Unsuitable(wheel.path, *explain_load_failure(found.problem))
        if needs_nccl and "NCCL" not in found.backends:
            remedy = "Build the wheel again with --wheel DIR --gpu, or pass --no-gpu here to train on CPUs alone."
            raise Unsuitable(wheel.path, "was built without NCCL, so it cannot use GPUs.", remedy)
        if "MPI" in found.backends and not toolchain.mpi_version():
            raise Unsuitable(wheel.path, "was built with MPI, and there is no mpirun on the PATH.", _mpi_remedy())
        if failure := allreduce_failure(found, folder):
            raise Unsuitable(wheel.path, f"loads, but does not work here. {failure}")


def explain_load_failure(problem: str) -> tuple[str, str]:
    """Turns the loader's complaint about a wheel from another machine into a cause and a remedy."""
    if missing := re.search(r"([\w.+-]+): cannot open shared object file", problem):
        cause = f"needs the library {missing[1]}, which this machine does not find."
        if missing[1].startswith(("libmpi", "libopen-")):
            return cause, _mpi_remedy()
        if missing[1].startswith(("libnccl", "libcu", "libnv")):
            return cause, "Put the CUDA and NCCL that it was built with on LD_LIBRARY_PATH, or build it with --no-gpu."
        return cause, "Install that library, or put its folder on LD_LIBRARY_PATH."
    if too_new := re.search(r"([\w.+-]+): version `([\w.]+)' not found", problem):
        remedy = "Build the wheel again on the oldest system among the nodes, with that system's own compiler."
        return f"needs a newer {too_new[1]} than this machine has, one with {too_new[2]}.", remedy
    return f"does not work here: {problem}", BUILD_AGAIN


def _mpi_remedy() -> str:
    return (
        "Provide the MPI that it was built with: load its module, or for Open MPI run "
        f"`{toolchain.install_command('mpirun')}`. A wheel that is built on a machine without MPI needs none."
    )


def allreduce_failure(found: probe.Installed, folder: Path | None = None) -> str | None:
    """Runs a real allreduce under each controller that Horovod was built with, and describes the first that fails.

    It uses the Horovod that is unpacked in `folder`, or else the installed one.
    """
    trials = [(controller, 2) for controller in ("Gloo", "MPI") if controller in found.backends]
    if trials and "NCCL" in found.backends and torch.cuda.device_count() == 1:
        trials.append((trials[0][0], 1))  # two workers cannot share the GPU, so they add on the CPU
    for controller, workers in trials:
        trial = f"An allreduce on {'2 workers' if workers == 2 else 'the one GPU'}"
        if problem := probe.allreduce_problem(controller, workers, folder):
            return f"{trial} failed under {controller}:\n{tail(problem)}"
        say(f"{trial} gives the right sum under {controller}.")
    return None
