"""What --weights means on a resume. A run has one start, and its checkpoints go on naming that one."""

import hashlib
import os

from hvdtrain.checkpoint import Checkpoint
from hvdtrain.errors import InputError
from hvdtrain.system import files, heartbeat
from hvdtrain.system.terminal import note


@heartbeat.doing("working", "reading weights")
def digest(path: str | None) -> str | None:
    """Returns the SHA-256 of a file on this host's disk, or None for an address or a file that cannot be read."""
    if not (path and os.path.isfile(path) and os.access(path, os.R_OK)):
        return None
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def require_same(asked: str | None, saved: Checkpoint, folder: object) -> None:
    """Refuses weights that the run did not start from, and names those that cannot be compared with its start."""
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
        note(f"--weights {asked} has changed since the run started from it. The run goes on from its checkpoint.")
    elif not has_same_name and not (then and now):
        note(f"--weights {asked} is not used: the run started from {first}, and goes on from its checkpoint.")
