"""Compiles the patched Horovod source into a wheel, which is cached for the next installation."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import psutil
import torch

from hvdtrain.errors import HvdtrainError
from hvdtrain.install import patches, source
from hvdtrain.install.process import PIP, tail
from hvdtrain.install.toolchain import Toolchain
from hvdtrain.system.resources import cache_folder, usable_cores
from hvdtrain.system.terminal import progress

_BYTES_PER_COMPILER = 2 << 30


def _wheel_folder(tools: Toolchain) -> Path:
    """Returns the cache folder for a Horovod wheel, which differs for each torch, Python, compiler, MPI and CUDA."""
    depends_on = (
        patches.revision(),
        torch.__version__,
        sysconfig.get_config_var("SOABI"),
        platform.libc_ver(),
        torch.backends.cpu.get_cpu_capability(),
        tools.compiler,
        tools.mpi,
        tools.cuda and (tools.cuda.release, os.environ.get("HOROVOD_BUILD_CUDA_CC_LIST")),
    )
    return cache_folder("horovod") / hashlib.sha256(repr(depends_on).encode()).hexdigest()[:16]


def cached_wheel(tools: Toolchain) -> Path | None:
    return next(_wheel_folder(tools).glob("horovod-*.whl"), None)


def _environment(tools: Toolchain, folder: Path) -> dict[str, str]:
    # Switches left over from earlier attempts to install Horovod would contradict ours.
    stale = ("HOROVOD_WITH", "HOROVOD_GPU", "HOROVOD_SKIP")
    env = {name: value for name, value in os.environ.items() if not name.startswith(stale)}
    jobs = max(1, min(usable_cores(), psutil.virtual_memory().available // _BYTES_PER_COMPILER))
    env.setdefault("MAKEFLAGS", f"-j{jobs}")
    env |= {
        "HOROVOD_WITH_PYTORCH": "1",
        "HOROVOD_WITH_GLOO": "1",
        "HOROVOD_WITH_MPI" if tools.mpi else "HOROVOD_WITHOUT_MPI": "1",
        "HOROVOD_WITHOUT_TENSORFLOW": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
        "HOROVOD_CMAKE": tools.cmake,
        "HOROVOD_LOCAL_VERSION": patches.revision(),
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",  # CMake 4 refuses Gloo's files without it
    }
    cuda = tools.cuda
    if not cuda:
        return env | {"HOROVOD_WITHOUT_NVTX": "1"}
    # NCCL's wheel lacks the unversioned name that a linker looks for. The link's folder ends up on the library's
    # search path, so it must not be in /tmp, where anyone could make it again.
    (folder / "libnccl.so").unlink(missing_ok=True)
    (folder / "libnccl.so").symlink_to(cuda.nccl_library)
    return env | {
        "HOROVOD_GPU_OPERATIONS": "NCCL",
        "HOROVOD_NCCL_LINK": "SHARED",
        "HOROVOD_NCCL_INCLUDE": str(cuda.nccl_include),
        "HOROVOD_NCCL_LIB": str(folder),
        "HOROVOD_CUDA_HOME": str(cuda.home),
        "CUDA_HOME": str(cuda.home),
        "PATH": os.pathsep.join([str(cuda.home / "bin"), env.get("PATH", os.defpath)]),
        "CPATH": os.pathsep.join(filter(None, [env.get("CPATH"), *map(str, cuda.extra_includes)])),
    }


def build_wheel(archive: Path, tools: Toolchain) -> Path:
    folder = _wheel_folder(tools)
    folder.mkdir(exist_ok=True)
    log = folder / "build.log"
    with tempfile.TemporaryDirectory(prefix="hvdtrain-build-") as name:
        scratch = Path(name)
        tree = source.unpack(archive, scratch)
        patches.apply(tree)
        options = ["-v", "--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir"]
        _compile([*PIP, "wheel", *options, "-w", name, str(tree)], _environment(tools, folder), log)
        built = next(scratch.glob("horovod-*.whl"))
        partial = Path(shutil.copy(built, folder / f"{os.getpid()}.partial"))
        return partial.replace(folder / built.name)


def _compile(command: list[str], env: dict[str, str], log: Path) -> None:
    with (
        log.open("w", buffering=1) as record,
        progress("Compiling Horovod", 100) as show,
        subprocess.Popen(
            command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        ) as build,
    ):
        for line in build.stdout or ():
            record.write(line)
            if percent := re.match(r"\s*\[ *(\d+)%\]", line):
                show(int(percent[1]))
    if build.returncode:
        output = log.read_text()
        first_error = re.search(r"^.*(?:error:|CMake Error).*(?:\n.*){0,5}", output, re.MULTILINE)
        excerpt = tail(first_error[0] if first_error else output)
        raise HvdtrainError(f"Horovod did not compile:\n{excerpt}\nThe whole log is in {log}.")
