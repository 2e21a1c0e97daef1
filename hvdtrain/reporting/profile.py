"""Implements --profile, which writes a PyTorch trace of a few of rank 0's steps."""

import sys
from pathlib import Path

from torch import profiler

from hvdtrain.reporting.events import Reporter, Started
from hvdtrain.system import files
from hvdtrain.system.terminal import note

TRACE = "trace.json"
_SKIPPED, _TRACED = 5, 5


class Profile(Reporter):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._profiler: profiler.profile | None = None

    def started(self, event: Started) -> None:
        self._first = max(event.step, min(event.step + _SKIPPED, (event.last_step or sys.maxsize) - _TRACED))
        self.stepped(event.step)

    def stepped(self, step: int) -> None:
        if step == self._first:
            self._profiler = profiler.profile(record_shapes=True, acc_events=True)
            self._profiler.start()
        elif step == self._first + _TRACED:
            self.ended([], 0)

    def ended(self, summary: list[str], exit_code: int) -> None:
        if self._profiler:
            self._profiler.stop()
            with files.draft_of(self._path) as draft:
                self._profiler.export_chrome_trace(str(draft))
                files.put_in_place(draft, self._path)
            self._profiler = None
            note(f"Wrote a trace from step {self._first + 1} on to {self._path}. Open it in Perfetto.")
