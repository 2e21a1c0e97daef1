"""Times work as the device sees it, without making the host wait for it."""

import time
from typing import Any

import torch


def mark(device: torch.device) -> Any:
    """Returns a timestamp for when the device reaches this point: a CUDA event on a GPU, and the clock on a CPU."""
    if device.type != "cuda":
        return time.perf_counter()
    return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))


def seconds_between(began: Any, ended: Any) -> float:
    """Returns the seconds between two timestamps from `mark`. On a GPU it waits until the later one is reached."""
    if isinstance(ended, float):
        return ended - began
    ended.synchronize()
    return began.elapsed_time(ended) / 1000


class Stopwatch:
    """Adds up the time that the device spends inside `with` blocks, without making the host wait for a GPU."""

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
        """Returns the seconds measured since the last call, and resets the sum.

        On a GPU it waits for the work to finish.
        """
        laps, self._laps = self._laps, []
        return sum(seconds_between(*lap) for lap in laps)
