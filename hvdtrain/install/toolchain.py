"""Finds the compilers and libraries that building Horovod needs, and lists any that are missing before it starts."""

import os
import re
import shlex
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import torch

from hvdtrain.errors import InputError
from hvdtrain.install.process import run

# What to install, for apt-get and for dnf.
_PACKAGES = {
    "compiler": ("g++", "gcc-c++"),
    "make": ("make", "make"),
    "cmake": ("cmake", "cmake"),
    "python": (f"python3.{sys.version_info.minor}-dev", f"python3.{sys.version_info.minor}-devel"),
    "mpi": ("openmpi-bin libopenmpi-dev", "openmpi openmpi-devel"),
    "mpirun": ("openmpi-bin", "openmpi"),
    "nccl": ("libnccl-dev", "libnccl-devel"),
}


@dataclass(frozen=True)
class Cuda:
    home: Path
    release: str
    nccl_include: Path
    nccl_library: Path
    # torch's headers include cuBLAS's and cuSPARSE's, which a slim toolkit lacks and torch's wheels have.
    extra_includes: tuple[Path, ...]


@dataclass(frozen=True)
class Toolchain:
    compiler: str
    cmake: str
    mpi: str | None
    cuda: Cuda | None


def install_command(need: str) -> str:
    apt, dnf = _PACKAGES.get(need, (need, need))
    return f"sudo dnf install {dnf}" if shutil.which("dnf") else f"sudo apt-get install {apt}"


def mpi_version() -> str | None:
    found, output = run("mpirun", "--version")
    return output.splitlines()[0] if found and output else None


def find(gpu: bool) -> Toolchain:
    """Returns the tools for building Horovod, or raises one InputError that lists everything that is missing."""
    missing = []
    cxx = shlex.split(os.environ.get("CXX") or "c++")
    if not run(*cxx, "-std=c++20", "-fsyntax-only", "-x", "c++", "-", stdin="#include <concepts>")[0]:
        missing.append(f"a C++20 compiler (tried {shlex.join(cxx)}): {install_command('compiler')}")
    if not shutil.which("make"):
        missing.append(f"make: {install_command('make')}")
    cmake = _cmake()
    if not cmake:
        missing.append(f"CMake 3.13 or newer: {install_command('cmake')}, or pip install cmake")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        missing.append(f"Python's headers: {install_command('python')}")
    cuda = _cuda(missing) if gpu else None
    if missing or not cmake:
        raise InputError("Building Horovod needs " + "".join(f"\n  - {need}" for need in missing))
    has_mpi_headers = run("mpicxx", "-E", "-x", "c++", "-", stdin="#include <mpi.h>")[0]
    compiler = run(*cxx, "--version")[1].splitlines()[0]
    return Toolchain(compiler, cmake, mpi_version() if has_mpi_headers else None, cuda)


def _cmake() -> str | None:
    beside_python = str(Path(sys.executable).with_name("cmake"))  # pip's, in a venv that is not activated
    for program in filter(None, (os.environ.get("HOROVOD_CMAKE"), "cmake", beside_python)):
        version = re.match(r"cmake3? version (\d+)\.(\d+)", run(program, "--version")[1])
        if version and (int(version[1]), int(version[2])) >= (3, 13):
            return shutil.which(program)
    return None


def _cuda(missing: list[str]) -> Cuda | None:
    if torch.version.cuda is None:
        missing.append(f"a CUDA build of torch, which {torch.__version__} is not: see pytorch.org/get-started")
        return None
    toolkit = _toolkit(torch.version.cuda.split(".")[0])
    if not toolkit:
        package = "cuda-toolkit-" + torch.version.cuda.replace(".", "-")
        missing.append(
            f"the CUDA {torch.version.cuda} toolkit, to match torch: {install_command(package)} "
            "(from NVIDIA's repository), or set CUDA_HOME to it. For CPUs alone, pass --no-gpu"
        )
    wheels = Path(torch.__file__).parents[1] / "nvidia"
    # torch's own NCCL comes before the system's: both would be loaded under one name.
    nccl = _nccl([*_from_environment("HOROVOD_NCCL_HOME"), wheels / "nccl", Path(sys.prefix), Path("/usr")])
    if not nccl:
        missing.append(f"NCCL and its header: {install_command('nccl')}, or set HOROVOD_NCCL_HOME")
    if not toolkit or not nccl:
        return None
    return Cuda(*toolkit, *nccl, tuple(sorted(wheels.glob("cu*/include"))))


def _from_environment(*names: str) -> list[Path]:
    return [Path(os.environ[name]) for name in names if os.environ.get(name)]


def _toolkit(major: str) -> tuple[Path, str] | None:
    homes = _from_environment("HOROVOD_CUDA_HOME", "CUDA_HOME")
    if not homes:
        # The nvcc on PATH may be a wrapper script, but nvcc itself knows where it lives.
        here = re.search(r"_HERE_=(.+)", run("nvcc", "--dryrun", "-E", "-x", "cu", os.devnull)[1])
        homes = [Path(here[1]).parent] if here else []
        homes += sorted(Path("/usr/local").glob("cuda*"))
    for home in homes:
        if release := re.search(rf"release ({major}\.\d+)", run(home / "bin/nvcc", "--version")[1]):
            return home.resolve(), release[1]
    return None


def _nccl(homes: list[Path]) -> tuple[Path, Path] | None:
    for home in homes:
        libraries = [*home.glob("lib*/libnccl.so.2"), *home.glob("lib/*/libnccl.so.2")]
        if libraries and (home / "include/nccl.h").exists():
            return home / "include", libraries[0]
    return None
