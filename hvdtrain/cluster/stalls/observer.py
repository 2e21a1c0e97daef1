"""Observes the training thread from another thread: how long it has made no progress, and what it is doing."""

import contextlib
import gc
import os
import sys
import threading
import time
import traceback
from types import FrameType

import psutil

from hvdtrain.system import heartbeat
from hvdtrain.system.heartbeat import Activity

_PACKAGE = os.path.dirname(os.path.dirname(heartbeat.__file__)) + os.sep
_ENGINES = os.path.join(_PACKAGE, "cluster", "engines", "")
_COMPILER = tuple(
    os.path.join("torch", *name.split("/"))
    for name in ("_dynamo/convert_frame.py", "_inductor/compile_fx.py", "_inductor/async_compile.py")
)
_COMPILING = Activity("working", "compiling")
_STARTING_LOADERS = Activity("working", "starting its loaders")
_OUR_THREADS = ("checkpoint", "index")
_SHOWN_FRAMES = 8


def _stacks() -> dict[int, list[FrameType]]:
    """Returns each thread's stack by its id, with the innermost frame first."""
    # Python 3.11 may collect garbage while it makes a frame's object, and a finalizer lets that frame's thread run on.
    collects = gc.isenabled()
    gc.disable()
    try:
        return {thread: [x for x, _ in traceback.walk_stack(top)] for thread, top in sys._current_frames().items()}
    finally:
        if collects:
            gc.enable()


def _activity(frames: list[FrameType]) -> Activity:
    """Works out from a thread's stack what it is doing. The innermost frame that says anything decides."""
    marked = [heartbeat.activities[frame.f_code] for frame in frames if frame.f_code in heartbeat.activities]
    for frame in frames:
        if known := heartbeat.activities.get(frame.f_code):
            return known
        if frame.f_code.co_filename.startswith("<frozen importlib"):  # which takes minutes on some file systems
            return Activity("working", "importing a library")
        if frame.f_code.co_filename.startswith(_ENGINES):
            patient = [one for one in marked if one.kind == "patient"]
            return patient[0] if patient else Activity("waiting", "waiting for the other workers")
    if any(frame.f_code.co_filename.startswith(_PACKAGE) for frame in frames):
        return Activity("computing", "computing, or waiting for its device")
    return Activity("users", "in your own code")


class Observer:
    """Tracks the progress and the activity of the thread that created it, and of that worker's loaders."""

    def __init__(self) -> None:
        self._thread, self._native_id = threading.get_ident(), threading.get_native_id()
        self._advanced_at = time.monotonic()
        self._used = 0.0
        self.activity = Activity("computing", "starting")

    def reset_idle(self) -> None:
        """Counts this moment as progress, so that the idle time starts again from zero."""
        self._advanced_at = time.monotonic()

    @property
    def idle(self) -> float:
        """The seconds since this worker or one of its loaders last made progress."""
        beats = (process.last_beat for process in (heartbeat.own, *heartbeat.of_loaders))
        return max(0.0, time.monotonic() - max(self._advanced_at, *beats))

    def look(self) -> None:
        """Updates `activity` from the thread's stack. Long work that has used processor time counts as progress."""
        stacks = _stacks()
        before, self.activity = self.activity, _activity(stacks.get(self._thread, []))
        # On a GPU, the backward pass is compiled in autograd's thread.
        if any(frame.f_code.co_filename.endswith(_COMPILER) for stack in stacks.values() for frame in stack):
            self.activity = _COMPILING
        elif self.activity.kind == "loading" and not all(process.last_beat for process in heartbeat.of_loaders):
            self.activity = _STARTING_LOADERS
        used, is_working = self._used, self.activity.kind == "working"
        self._used = self._processor_time() if is_working else used
        if self._used != used or (before.kind in ("users", "patient") and before != self.activity):
            self.reset_idle()
        reads = [what for process in (heartbeat.own, *heartbeat.of_loaders) for what in process.reads()]
        if reads and self.activity.kind not in ("users", "waiting"):
            more = f" and {len(reads) - 1} more" if len(reads) > 1 else ""
            self.activity = Activity("loading", f"blocked in reading {reads[0]}{more}")

    def _processor_time(self) -> float:
        """Returns the processor time of the training thread and our helper threads. The engine's threads never rest.

        While compiling or starting loaders, the time of child processes counts too.
        """
        helpers = [thread.native_id or 0 for thread in threading.enumerate() if thread.name.startswith(_OUR_THREADS)]
        used = 0.0
        for native_id in (self._native_id, *helpers):
            # Linux's id of a thread's clock. pthread_getcpuclockid would crash on a thread that has just ended.
            with contextlib.suppress(OSError):
                used += time.clock_gettime(~native_id << 3 | 6)
        if self.activity in (_COMPILING, _STARTING_LOADERS):
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    if "sentinel" not in " ".join(child.cmdline()):
                        used += sum(child.cpu_times()[:2])
        return used

    def stack(self) -> str:
        frames = _stacks().get(self._thread, [])[:_SHOWN_FRAMES]
        # No source lines: reading them could block on the very mount that has died.
        return "\n".join(f"    {f.f_code.co_filename}:{f.f_lineno} in {f.f_code.co_name}" for f in reversed(frames))
