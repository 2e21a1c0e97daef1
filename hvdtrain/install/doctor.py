"""Checks torch, Horovod, MPI, the GPUs, the cores and shared memory for `hvdtrain doctor`."""

import ctypes
import importlib.metadata
import importlib.util
import os
import platform
import shutil
import sys
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch

from hvdtrain.install import probe, toolchain
from hvdtrain.install.process import run
from hvdtrain.system.device import KERNEL_REMEDY, driver_problem, kernel_problem
from hvdtrain.system.resources import usable_cores

# A decoding core feeds a few hundred images a second, and one GPU takes a few thousand.
_CORES_PER_GPU = 6
# NCCL and Open MPI pass data between local workers through /dev/shm. Docker's default is 64 MiB.
_SHARED_MEMORY = 1 << 30


class Finding(NamedTuple):
    """One line of `hvdtrain doctor`: what was checked, how it is, and what to do about it."""

    level: Literal["ok", "warning", "problem"]
    subject: str
    text: str
    remedy: str = ""


def examine() -> Iterator[Finding]:
    gpus, mpi = torch.cuda.device_count(), toolchain.mpi_version()
    yield _torch()
    yield from judge_horovod(probe.examine(), gpus=gpus, mpi=mpi)
    yield Finding("ok", "MPI", mpi or "none; horovodrun uses Gloo")
    yield _gpus(gpus)
    if gpus and importlib.util.find_spec("torchcodec"):
        yield judge_jpeg_decoder()
    yield judge_cores(usable_cores(), gpus)
    yield judge_shared_memory(shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0)


def _torch() -> Finding:
    text = f"{torch.__version__} on Python {platform.python_version()}"
    works, output = run(sys.executable, "-c", "import torchvision")
    if works:
        return Finding("ok", "torch", f"{text}, torchvision {importlib.metadata.version('torchvision')}")
    problem = f"{text}, but torchvision does not load: {output.splitlines()[-1:]}"
    return Finding("problem", "torch", problem, "pip install --force-reinstall torch torchvision")


def judge_horovod(found: probe.Installed | None, *, gpus: int, mpi: str | None) -> Iterator[Finding]:
    install = "hvdtrain install-horovod"
    if found is None or found.problem:
        text = f"{found.version} does not work: {found.problem}" if found else "not installed"
        yield Finding("problem", "Horovod", text, install)
        return
    yield Finding("ok", "Horovod", f"{found.version} with {', '.join(found.backends)}")
    if gpus and "NCCL" not in found.backends:
        yield Finding("problem", "Horovod", "built without NCCL, so it cannot use the GPUs", f"{install} --gpu")
    if "MPI" in found.backends and not mpi:
        remedy = f"{toolchain.install_command('mpi')}, or pass --gloo to horovodrun"
        yield Finding("problem", "Horovod", "built for MPI, but there is no mpirun on PATH", remedy)
    if mpi and "MPI" not in found.backends:
        remedy = f"{toolchain.install_command('mpi')}, then {install} --force"
        yield Finding("warning", "Horovod", "built without MPI, so mpirun cannot start it", remedy)
    if "Gloo" not in found.backends:
        yield Finding("warning", "Horovod", "built without Gloo, which elastic jobs need", f"{install} --force")
    if not found.guards_its_ports:
        text = "its launcher listens on every interface, and takes requests from anyone"
        yield Finding("warning", "Horovod", text, f"{install} --force")


def _gpus(count: int) -> Finding:
    if problem := driver_problem():
        return Finding(
            "problem", "GPUs", problem, "update the driver, or install a torch whose CUDA version it supports"
        )
    for index in range(count):
        if problem := kernel_problem(torch.device("cuda", index)):
            return Finding("problem", "GPUs", problem, KERNEL_REMEDY)
    if count:
        names = sorted({torch.cuda.get_device_name(index) for index in range(count)})
        return Finding("ok", "GPUs", f"{count} x {', '.join(names)}, CUDA {torch.version.cuda}")
    if run("nvidia-smi", "-L")[0]:
        remedy = "check CUDA_VISIBLE_DEVICES, and install a torch whose CUDA version the driver supports"
        return Finding("problem", "GPUs", "the driver sees GPUs, but torch does not", remedy)
    return Finding("ok", "GPUs", "none; training runs on the CPU")


def judge_jpeg_decoder(library: str = "libnvcuvid.so.1") -> Finding:
    """Checks for the driver's video library. Without it, torchcodec quietly does without nvJPEG's hardware decoder."""
    try:
        ctypes.CDLL(library)
    except OSError:
        text = f"the driver's {library} is missing, so --gpu-decode would decode one image at a time"
        remedy = "in a container, add video to NVIDIA_DRIVER_CAPABILITIES; on a host, install the whole driver"
        return Finding("warning", "GPU decoding", text, remedy)
    return Finding("ok", "GPU decoding", f"the driver has {library}")


def judge_cores(cores: int, gpus: int) -> Finding:
    if cores < gpus * _CORES_PER_GPU:
        remedy = f"give the job {gpus * _CORES_PER_GPU} cores or more, or resize the images once with hvdtrain pack"
        return Finding("warning", "Cores", f"{cores} for {gpus} GPUs, which may wait for images", remedy)
    return Finding("ok", "Cores", str(cores))


def judge_shared_memory(free: int) -> Finding:
    text = f"{free >> 20:,} MiB free in /dev/shm"
    if free < _SHARED_MEMORY:
        remedy = "docker run --shm-size=1g, or a memory-backed volume at /dev/shm"
        return Finding("warning", "Shared memory", f"{text}; NCCL and MPI may need more", remedy)
    return Finding("ok", "Shared memory", text)
