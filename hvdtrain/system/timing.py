"""Times work as the device sees it, without making the host wait for it."""

import time
from typing import Any

import torch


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
