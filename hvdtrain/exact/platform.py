"""Describes the device and the library versions, which together with the settings decide how arithmetic rounds."""

import contextlib
import importlib.metadata
import os
import sys
from collections.abc import Mapping
from typing import Any

import torch

Platform = dict[str, str]

_LIBRARIES = ("hvdtrain", "torchvision", "numpy", "pillow", "simplejpeg", "imagecodecs", "opencv-python-headless")
_IF_IMPORTED = ("timm", "transformers", "torchcodec")
# Each of these variables makes oneDNN, MKL or cuBLAS choose other kernels.
_CPU_VARIABLES = (
    *(f"{prefix}_{name}" for prefix in ("ONEDNN", "DNNL") for name in ("MAX_CPU_ISA", "DEFAULT_FPMATH_MODE")),
    *("MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS"),
)
_GPU_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE")


def describe(device: torch.device) -> Platform:
    found = {"device": _gpu(device) if device.type == "cuda" else _cpu(), "torch": str(torch.__version__)}
    found["CPU kernels"] = torch.backends.cpu.get_cpu_capability()  # beside a GPU they still resize the images
    if device.type == "cuda":
        found |= {"CUDA": str(torch.version.cuda), "cuDNN": str(torch.backends.cudnn.version())}
    else:
        features = torch.cpu.get_capabilities()
        found["CPU features"] = " ".join(sorted(name for name, value in features.items() if value is True))
    for name in (*_LIBRARIES, *(name for name in _IF_IMPORTED if name in sys.modules)):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    variables = _GPU_VARIABLES if device.type == "cuda" else _CPU_VARIABLES
    return found | {name: os.environ.get(name, "unset") for name in variables}


def _gpu(device: torch.device) -> str:
    """Describes a GPU by its name and multiprocessor count, since cuBLAS repeats its bits only if both are equal."""
    gpu: Any = torch.cuda.get_device_properties(device)
    return f"{gpu.name} with {gpu.multi_processor_count} multiprocessors"


def _cpu() -> str:
    """Describes the CPU by its name and L2 cache, since MKL picks kernels by the maker and oneDNN by the cache size."""
    cpu = torch.cpu.get_capabilities()
    return f"{cpu.get('cpu_name') or cpu['architecture']} with {cpu.get('l2_cache_size', 0) >> 10} KiB of L2 cache"


def differences(first: Mapping[str, str], second: Mapping[str, str]) -> list[tuple[str, str, str]]:
    """Returns the name and both values of each entry in which two platform descriptions differ.

    An entry that only one has is ignored. Of the CPU features, each side lists only those that the other lacks.
    """
    found = []
    for name in first:
        mine = first[name]
        theirs = second.get(name, mine)
        if mine != theirs:
            if name == "CPU features":
                mine, theirs = _only_in(mine, theirs), _only_in(theirs, mine)
            found.append((name, mine, theirs))
    return found


def _only_in(words: str, others: str) -> str:
    return " ".join(word for word in words.split() if word not in others.split()) or "none besides"
