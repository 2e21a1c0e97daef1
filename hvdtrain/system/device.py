"""Describes a worker's device, and moves tensors to and from it without making the host wait for the GPU."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from hvdtrain.system.limits import free_memory
from hvdtrain.system.resources import Placement
from hvdtrain.system.seeding import seed_generators

T = TypeVar("T")

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
KERNEL_REMEDY = "install a torch that is built for this GPU, and check that no other program has taken the GPU"


@dataclass
class Hardware:
    """A worker's device, and how it is used: precision, threads, loader processes and memory format."""

    device: torch.device
    precision: str
    validation_precision: str
    threads: int
    loaders: int
    hosts: tuple[str, ...]  # by rank
    autotunes: bool
    tf32: tuple[bool, bool]  # in training and in validation
    of_loaders: Placement  # the cores and niceness of the loader processes
    is_exact: bool = False
    channels_last: bool = False

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"

    def choose_kernels(self, *, training: bool, is_usual: bool) -> None:
        """Sets cuDNN's autotuning and TF32 for the coming forward pass. They stay set for its backward pass.

        `is_usual` says that the batch has the usual shape, and not that of a short last batch.
        """
        if self.device.type == "cuda":
            # A search for the fastest kernels costs seconds for each new shape, which an odd batch never repays.
            torch.backends.cudnn.benchmark = self.autotunes and is_usual
            _allow_tf32(self.tf32[0] if training else self.tf32[1])

    def computing(self, *, training: bool, is_usual: bool) -> contextlib.AbstractContextManager[Any]:
        """Chooses the kernels for a forward pass, and returns the autocast context to run it in."""
        self.choose_kernels(training=training, is_usual=is_usual)
        return self.autocast(training=training)

    def autocast(self, *, training: bool) -> contextlib.AbstractContextManager[Any]:
        dtype = _DTYPES.get(self.precision if training else self.validation_precision)
        return torch.autocast(self.device.type, dtype) if dtype else contextlib.nullcontext()

    def lay_out(self, tree: Any) -> Any:
        """Converts every 4-D tensor in a nested batch to the run's memory format, channels-last or contiguous."""
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        return map_tensors(lambda x: x.contiguous(memory_format=layout) if x.ndim == 4 else x, tree)

    def lay_out_model(self, model: nn.Module) -> None:
        # Module.to(memory_format=...) would refuse a model that also has 3-D convolutions.
        for parameter in model.parameters():
            parameter.data = self.lay_out(parameter.data)

    def seed(self, seed: int) -> None:
        seed_generators(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)


def _allow_tf32(is_allowed: bool) -> None:
    """Sets both of torch's kinds of switch for TF32, which it refuses to read while they disagree.

    The old `allow_tf32 = False` only makes an operator inherit `torch.backends.fp32_precision`, which a script may have
    set to TF32. So each operator's own precision is set after it.
    """
    cudnn: Any = torch.backends.cudnn
    mkldnn: Any = torch.backends.mkldnn
    cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = is_allowed
    for operator in (cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul):
        operator.fp32_precision = "tf32" if is_allowed else "ieee"
    # A script's choice covers the CPU's products too. Left there, it would break get_float32_matmul_precision().
    mkldnn.matmul.fp32_precision = "ieee"


def map_tensors(change: Callable[[Tensor], Any], tree: Any) -> Any:
    """Applies a function to every tensor in a nested batch, and returns the same structure.

    Tensors, lists and tuples are handled directly, because torch's pytree costs about 0.1 ms for each call.
    """
    if isinstance(tree, Tensor):
        return change(tree)
    if type(tree) in (list, tuple):
        return type(tree)([map_tensors(change, part) for part in tree])
    if isinstance(tree, tuple) and hasattr(tree, "_make"):
        return tree._make([map_tensors(change, part) for part in tree])
    return (
        tree if tree is None or isinstance(tree, int | str | np.ndarray) else pytree.tree_map_only(Tensor, change, tree)
    )


def moved(tree: T, device: torch.device) -> T:
    """Starts copying every tensor in a nested batch to the device, without waiting for the copies."""
    return map_tensors(lambda x: x.to(device, non_blocking=True), tree)


def on_host(tree: T) -> T:
    """Copies nested tensors to the CPU. Half precision becomes float32, which NumPy and scikit-learn can read."""
    halves = (torch.float16, torch.bfloat16)
    return map_tensors(lambda x: x.detach().to("cpu", torch.float32 if x.dtype in halves else x.dtype), tree)


def room_to_grow(device: torch.device, sharers: int) -> float:
    """Estimates by what factor the largest recent forward and backward pass could grow before memory runs out.

    On a CPU, the whole process counts as the pass, and `sharers` workers share the free memory.
    """
    if device.type != "cuda":
        return 1 + free_memory() / sharers / psutil.Process().memory_info().rss
    lasting, peak = torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)  # otherwise one peak, as from cuDNN's autotuning, would count for ever
    ours = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return (0.9 * ours - lasting) / max(1, peak - lasting)


def driver_problem() -> str | None:
    """Returns why torch cannot use this host's GPUs, or None if it can or there are none.

    torch counts GPUs through NVML, which works even with a driver that is too old for its CUDA.
    """
    if torch.cuda.is_available() or not (count := torch.cuda.device_count()):
        return None
    try:
        torch.cuda.init()
    except RuntimeError as error:
        reason = str(error).partition(". ")[0]
        return f"torch with CUDA {torch.version.cuda} cannot use this host's {count} GPUs ({reason})"
    return None


def kernel_problem(device: torch.device) -> str | None:
    """Runs one kernel on a GPU. Returns None if that works, and otherwise the reason.

    torch finds and names a GPU for which it has no kernels, such as a V100 under CUDA 13, and fails only at first use.
    """
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        gpu: Any = torch.cuda.get_device_properties(device)
        reason = str(error).partition("\n")[0]
        return (
            f"torch {torch.__version__} cannot compute on GPU {device.index}, {gpu.name} ({reason}). That GPU is "
            f"sm_{gpu.major}{gpu.minor}, and this torch is built for {', '.join(torch.cuda.get_arch_list())}"
        )
    return None
