"""A GPU runs behind the program that feeds it. These helpers keep that lead, and work on a CPU too."""

import functools
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import psutil
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from hvdtrain.system.resources import free_memory

T = TypeVar("T")


def map_tensors(change: Callable[[Tensor], Any], tree: Any) -> Any:
    """pytree's general way would cost a step 0.1 ms each time, so the usual kinds of batch go round it."""
    if isinstance(tree, Tensor):
        return change(tree)
    if type(tree) in (list, tuple):
        return type(tree)([map_tensors(change, part) for part in tree])
    if isinstance(tree, tuple) and hasattr(tree, "_make"):
        return tree._make([map_tensors(change, part) for part in tree])
    return tree if tree is None or isinstance(tree, int | str) else pytree.tree_map_only(Tensor, change, tree)


def moved(tree: T, device: torch.device) -> T:
    """Starts copying the tensors to the device, without waiting."""
    return map_tensors(lambda x: x.to(device, non_blocking=True), tree)


def on_host(tree: T) -> T:
    """Half precision becomes float32, which NumPy and scikit-learn can read."""
    halves = (torch.float16, torch.bfloat16)
    return pytree.tree_map_only(
        Tensor, lambda x: x.detach().to("cpu", torch.float32 if x.dtype in halves else x.dtype), tree
    )


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """One for the process. The allocator keeps memory by stream, so each new one would begin with none."""
    return torch.get_device_module(device).Stream()


def one_ahead(
    prepare: Callable[[T], T], batches: Iterable[T], device: torch.device, *, in_thread: bool = False
) -> Iterator[T]:
    """`map`, with each batch prepared on a side stream while the one before it is being used."""
    streams, side = torch.get_device_module(device), _side_stream(device)

    def on_side_stream(batch: T) -> tuple[T, Any]:
        with streams.stream(side):
            return prepare(batch), side.record_event()

    def handed_over(batch: T, is_ready: Any) -> T:
        if device.type == "cuda":
            (stream := streams.current_stream()).wait_event(is_ready)
            # Or the side stream would reuse the memory too soon.
            map_tensors(lambda x: x.record_stream(stream) if x.is_cuda else None, batch)
        return batch

    with ThreadPoolExecutor(1, "prefetch", streams.set_device, (device,)) as thread:  # which starts on first use
        coming: deque[Any] = deque()
        for batch in itertools.chain(batches, [None]):
            if batch is not None:
                coming.append(thread.submit(on_side_stream, batch) if in_thread else on_side_stream(batch))
            if len(coming) > (batch is not None):
                yield handed_over(*(coming.popleft().result() if in_thread else coming.popleft()))


def mark(device: torch.device) -> Any:
    """The moment at which the device gets this far."""
    if device.type != "cuda":
        return time.perf_counter()
    return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))


def seconds_between(began: Any, ended: Any) -> float:
    """It waits for the device."""
    if isinstance(ended, float):
        return ended - began
    ended.synchronize()
    return began.elapsed_time(ended) / 1000


def room_to_grow(device: torch.device, sharers: int) -> float:
    """How many times the largest recent pass would fit in memory. On a CPU, all of the process counts as the pass."""
    if device.type != "cuda":
        return 1 + free_memory() / sharers / psutil.Process().memory_info().rss
    lasting, peak = torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)  # or one peak, as from cuDNN's autotuning, would count for ever
    ours = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return (0.9 * ours - lasting) / max(1, peak - lasting)


class Stopwatch:
    """Adds up how long the device spends in `with` blocks. The host's waiting does not count while a GPU has work."""

    def __init__(self, name: str, device: torch.device) -> None:
        self._name, self._device = name, device
        self._laps: list[tuple[Any, Any]] = []

    def __enter__(self) -> None:
        is_traced = torch.autograd._profiler_enabled()
        self._label = torch.profiler.record_function(self._name).__enter__() if is_traced else None
        self._began = mark(self._device)

    def __exit__(self, *error: Any) -> None:
        self._laps.append((self._began, mark(self._device)))
        if self._label:
            self._label.__exit__(*error)

    def take_seconds(self) -> float:
        """The sum since the last call. It waits for the device."""
        laps, self._laps = self._laps, []
        return sum(seconds_between(*lap) for lap in laps)
