"""Fetches the records of a run in a bucket, for its report."""

from pathlib import Path

from hvdtrain.errors import InputError
from hvdtrain.reporting import classes, mistakes, outcomes, suspects
from hvdtrain.reporting.records import METRICS, STARTS, STATUS
from hvdtrain.storage.stores import locate


def copy_of_logs(address: str, folder: Path) -> Path:
    """Downloads the records of a run in a bucket, which may still be training, into a new local folder."""
    store, key = locate(address)
    folder.mkdir()
    for name in (
        METRICS,
        STARTS,
        STATUS,
        "config.yaml",
        classes.CONFUSION,
        mistakes.WORST,
        outcomes.FILE,
        suspects.WORST,
    ):
        if (content := store.get(f"{key}/{name}".lstrip("/"))) is not None:
            (folder / name).write_bytes(content)
    if not (folder / METRICS).exists():
        raise InputError(f"{address} has no {METRICS}. Name the address that --output was given.")
    return folder
