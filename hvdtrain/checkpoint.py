"""The checkpoint format, and how its files are replaced so that a kill at any moment loses nothing."""

import contextlib
import os
import shutil
import zipfile
from pathlib import Path
from typing import Any

import torch

from hvdtrain.errors import InputError
from hvdtrain.system import files

FORMAT_VERSION = 1
LAST, PREVIOUS, BEST = "last.pt", "previous.pt", "best.pt"

Checkpoint = dict[str, Any]


def last_epoch(checkpoint: Checkpoint) -> int:
    """The epoch, from 0, of the checkpoint's last step."""
    return max(0, checkpoint["epoch"] - (checkpoint["consumed"] == 0))


def require_readable_version(checkpoint: Checkpoint, path: Path) -> None:
    if (version := checkpoint["format_version"]) not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format_version {version}, and this hvdtrain reads up to {FORMAT_VERSION}. "
            "Upgrade hvdtrain to use it."
        )


def write(folder: Path, checkpoint: Checkpoint, *, is_best: bool) -> None:
    """When this returns, the checkpoint is on the disk. Until then, the earlier ones are whole."""
    new = folder / ".new.pt"
    try:
        with files.replacing(new) as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:
                # Closing the archive after a failed write raises again, which hides the reason.
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        if is_best:  # first, so that last.pt never names a best score that best.pt lacks
            _also_name(new, folder / BEST)
        if (folder / LAST).exists():
            _also_name(folder / LAST, folder / PREVIOUS)
        new.replace(folder / LAST)
        files.sync(folder)
    finally:
        with contextlib.suppress(OSError):
            new.unlink()


def _also_name(source: Path, target: Path) -> None:
    link = target.with_name(".link.pt")
    link.unlink(missing_ok=True)
    try:
        os.link(source, link)
    except OSError:  # object stores and FAT have no hard links
        with files.replacing(target) as copy, source.open("rb") as original:
            shutil.copyfileobj(original, copy)
    else:
        link.replace(target)
        link.unlink(missing_ok=True)  # a rename does nothing if both names are of one file


def read_latest(folder: Path) -> tuple[Checkpoint | None, Path | None]:
    """The newest whole checkpoint and its path, or Nones if the run has never saved."""
    paths = [folder / name for name in (LAST, PREVIOUS, BEST) if (folder / name).exists()]
    for path in paths:
        if checkpoint := _read(path):
            return checkpoint, path
    if paths:
        raise InputError(
            f"Cannot resume: {', '.join(map(str, paths))} {'is' if len(paths) == 1 else 'are'} damaged. "
            "Restore a backup, or use another --output to start a new run."
        )
    return None, None


def _read(path: Path) -> Checkpoint | None:
    # A file that cannot be opened is not thereby damaged, so that error is left to the caller.
    with path.open("rb") as file:
        try:
            # torch.load checks no CRC, and would hand over flipped bits as weights.
            if zipfile.ZipFile(file).testzip():
                return None
        except Exception:
            return None
        file.seek(0)
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:
            checkpoint = None
    if not isinstance(checkpoint, dict) or "format_version" not in checkpoint:
        raise InputError(f"{path} is not an hvdtrain checkpoint. Use another --output, and --weights for its weights.")
    require_readable_version(checkpoint, path)
    return checkpoint
