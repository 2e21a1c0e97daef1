"""The size limit of each kind of input, and checks against the free memory. docs/limits.md lists the limits."""

import contextlib
import resource
from pathlib import Path

import psutil

from hvdtrain.errors import InputError

CONFIG_BYTES = 1 << 20
CALIBRATION_BYTES = 16 << 20
README_BYTES = 16 << 20
CLASS_FILE_BYTES = 256 << 20
LABEL_FILE_BYTES = 2 << 30
LINE_CHARACTERS = 1 << 20
NESTING = 64
SIZES_COMPARED = 20_000
SEARCHED_FOR_DUPLICATES = 50_000
DUPLICATE_CLUSTER = 100
CLASSES = 5_000_000
IMAGE_BYTES = 1 << 30
IMAGE_VALUES = 500_000_000
BANDS = 1024
TAR_HEADER_BYTES = 1 << 20
NESTED_TARS = 4
ARRAY_BYTES = 16 << 30
ROW_GROUP_BYTES = 4 << 30
PARQUET_ROWS = 50_000_000
LEAST_CACHE_BYTES = 64 << 10
OBJECTS = 20_000_000
PATTERN_NAMES = 200_000
IMAGE_SIDE = 16_384
STREAM_BATCH = 1 << 24
FORECAST_WORKERS = 16_384
LAUNCHED_WORKERS = 256
LOADERS = 1024
THREADS = 1024
FOLDS = 100
REPEATS = 1024


def shown(size: float) -> str:
    """Formats a number of bytes for a message, such as "1.5 GiB"."""
    unit = min(4, max(1, (int(size).bit_length() - 1) // 10))
    return f"{size / 1024**unit:,.1f}".removesuffix(".0") + f" {'KMGT'[unit - 1]}iB"


def free_memory() -> int:
    """Returns the bytes of memory that this process can still use, within its container's and its own limits.

    The page cache counts as free.
    """
    free, cgroup = psutil.virtual_memory().available, Path("/sys/fs/cgroup")
    for folder, name, used in ((cgroup, "max", "anon"), (cgroup / "memory", "limit_in_bytes", "total_rss")):
        with contextlib.suppress(OSError, ValueError, KeyError):
            counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            free = min(free, int((folder / f"memory.{name}").read_text()) - int(counts[used]))
    for kind, used in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            free = min(free, limit - getattr(psutil.Process().memory_info(), used))
    return max(0, free)


def require_memory(needed: float, what: str, remedy: str, at_hand: float | None = None) -> None:
    """Raises an InputError that ends in `remedy` if `what` needs more bytes than are free, or than `at_hand`."""
    if at_hand is None:
        at_hand = free_memory()
    if needed > at_hand:
        raise InputError(
            f"{what} needs at least {shown(needed)}, and the limit is the {shown(at_hand)} of memory at hand. {remedy}"
        )
