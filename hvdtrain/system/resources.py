"""Finds this machine's usable cores and its cache folder, and tunes the memory allocator."""

import contextlib
import ctypes
import gc
import math
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import platformdirs

from hvdtrain.errors import InputError
from hvdtrain.system import files

LARGE_BLOCK = 16 << 20  # bytes
_DEFAULT_MOST_MAPPED = 65536


class Placement(NamedTuple):
    """The CPU cores that a process may run on, and its niceness."""

    cores: frozenset[int] = frozenset()  # if empty, it keeps its parent's cores
    niceness: int = 0


def core_quota() -> int | None:
    """Returns how many cores' worth of time the container's cgroup allows, or None if it has no CPU quota."""
    cgroup = Path("/sys/fs/cgroup")
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in names).split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return math.ceil(quota / period)
    return None


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0))
    return min(allowed, core_quota() or allowed)


def cores_near(pci_address: str, devices: Path = Path("/sys/bus/pci/devices")) -> set[int]:
    """Returns the cores on the same NUMA node as a PCI device, or an empty set if the kernel does not say."""
    try:
        spans = [part.split("-") for part in (devices / pci_address / "local_cpulist").read_text().split(",")]
        return {core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)}
    except (OSError, ValueError):
        return set()


@contextlib.contextmanager
def quick_imports() -> Iterator[None]:
    """Turns the garbage collector off while torch is imported, and exempts what was imported from later collections.

    Those objects never become garbage, but scanning them costs seconds at the start and at exit. Use it only in a
    process that hvdtrain owns.
    """
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def keep_freed_memory(most: int = -1, *, large_blocks: bool) -> None:
    """Makes glibc keep freed memory, so that each step or batch need not fault in and zero all of its pages again.

    Up to `most` bytes stay at the heap's end, or with -1 all of them. Such a heap becomes fragmented, the more so with
    `large_blocks`, which lets in those above LARGE_BLOCK. Fast bins are turned off, because their small blocks keep
    freed neighbours from merging.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    is_tuned = "malloc" in tunables or any(name.startswith("MALLOC_") for name in os.environ)
    if mallopt and not is_tuned:
        largest_fast, trim_threshold, mmap_threshold, most_mapped = 1, -1, -3, -4  # from malloc.h
        mallopt(largest_fast, 0)
        mallopt(trim_threshold, most)
        mallopt(mmap_threshold, LARGE_BLOCK)
        mallopt(most_mapped, 0 if large_blocks else _DEFAULT_MOST_MAPPED)


def made_once(folder: Path, make: Callable[[Path], object]) -> Path:
    """Creates a cached folder by calling `make`, unless it exists, and returns its path.

    One process fills it while the others wait. It gets its name only when it is complete.
    """
    with files.locked(folder.with_suffix(".lock")) as has_lock:
        if not folder.exists():
            # Without a lock, several processes may get here, so each needs a draft of its own.
            draft = folder.with_suffix(".partial" if has_lock else f".{secrets.token_hex(4)}")
            shutil.rmtree(draft, ignore_errors=True)
            make(draft)
            if folder.exists():
                shutil.rmtree(draft)
            else:
                draft.rename(folder)
    return folder


def _private_folder(folder: Path) -> Path:
    """Creates a folder that only this user can enter. If another user owns the name, our user id is appended."""
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.stat().st_uid != os.getuid():
        folder = folder.with_name(f"{folder.name}-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
    if folder.stat().st_mode & 0o077:
        folder.chmod(0o700)
    return folder


def cache_folder(name: str) -> Path:
    """Returns a writable subfolder of the cache, for files that can be made again.

    Only this user can enter it, because it may hold copies of private images and weights.
    """
    root: Path | str = "~/.cache/hvdtrain"
    # platformdirs raises RuntimeError for a user without a home.
    with contextlib.suppress(OSError, RuntimeError):
        root = Path(os.environ.get("HVDTRAIN_CACHE") or platformdirs.user_cache_dir("hvdtrain"))
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = _private_folder(root / name)
        if os.access(folder, os.W_OK):
            return folder
    raise InputError(f"Cannot write to the cache folder {root}. Set HVDTRAIN_CACHE to a writable folder.")
