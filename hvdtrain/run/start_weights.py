"""Checks --weights on a resume against the file that the run first started from."""

import hashlib
import os

from hvdtrain.checkpoint import Checkpoint
from hvdtrain.errors import InputError
from hvdtrain.models import weights
from hvdtrain.system import files, heartbeat
from hvdtrain.system.notices import Notices


@heartbeat.doing("working", "reading weights")
def digest(path: str | None) -> str | None:
    """Returns the SHA-256 of a file on this host's disk, or None for an address or a file that cannot be read."""
    if path and os.path.isdir(path):
        path = weights.file_of(path)
    if not (path and os.path.isfile(path) and os.access(path, os.R_OK)):
        return None
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def require_same(asked: str | None, saved: Checkpoint, folder: object, notices: Notices) -> None:
    """Refuses a resume with other --weights than the run started from, and says so if the two cannot be compared."""
    if not asked:
        return
    first = saved["settings"].get("weights")
    has_same_name = first is not None and files.is_same(asked, first)
    then, now = saved["weights_digest"] or digest(first), digest(asked)
    differs = bool(then and now and then != now)
    if not first or (differs and not has_same_name):
        start = f"from --weights {first}" if first else "without --weights"
        raise InputError(
            f"{folder} holds a run that started {start}, and not from {asked}. "
            "Leave out --weights to resume it, or choose another --output to start a new run."
        )
    if differs:  # such as another run's last.pt. The same command must still resume
        notices.add(
            f"--weights {asked} has changed since the run started from it. The run goes on from its checkpoint."
        )
    elif not has_same_name and not (then and now):
        notices.add(f"--weights {asked} is not used: the run started from {first}, and goes on from its checkpoint.")
