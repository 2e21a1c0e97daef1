"""Defines what a checkpoint holds, and replaces its files in such a way that a kill at any moment loses nothing."""

import contextlib
import copy
import io
import os
import pickle
import shutil
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict, cast

import numpy as np
import torch
from torch import Tensor

from hvdtrain import format_version
from hvdtrain.errors import InputError
from hvdtrain.system import files, heartbeat
from hvdtrain.upgrade import upgrade

LAST, PREVIOUS, BEST = "last.pt", "previous.pt", "best.pt"
_NEW = ".new.pt"

StateDict = dict[str, Any]  # as some object's state_dict() has made it


class ParametersState(TypedDict):
    """Which parameters an optimizer trains, and what the run has frozen or unfrozen since it began."""

    groups: list[list[str]]
    outside: dict[str, Tensor]
    requires_grad: dict[str, bool]
    training: dict[str, bool]


class Checkpoint(TypedDict, total=False):
    """The whole state of a run, as it is saved to disk and sent to other workers. docs/formats.md has each key."""

    format_version: int
    epoch: int
    consumed: int
    step: int
    stream_positions: list[int]
    lane_width: int | None
    adaptive: StateDict | None
    exact: StateDict | None
    settings: dict[str, Any]
    fingerprints: dict[str, str | None]
    weights_digest: str | None
    # A Trainer's, with the fields of BestTracker.
    arch: str
    classes: list[str]
    target_scale: dict[str, list[float]] | None
    unreadable: list[str]
    margins: dict[str, Tensor] | None
    state_dict: StateDict
    state_dict_ema: StateDict
    optimizer: StateDict
    parameters: ParametersState | None
    scaler: StateDict
    scheduler: StateDict | None
    unlogged: list[float] | None
    held_out: str
    image_sizes: dict[str, str]
    measures_divisors: bool
    unknown_preprocessing: list[str]
    sampled_targets: dict[str, list[float]]
    callbacks: dict[str, StateDict]
    validated_step: int
    tested_step: int
    best_step: int
    # A Loop's.
    finished_epochs: int
    models: list[StateDict]
    optimizers: list[StateDict]
    parameter_lists: list[ParametersState | None]
    scalers: list[StateDict | None]
    kept: dict[str, StateDict]


def _contiguous_copy(tensor: Tensor) -> Tensor:
    heartbeat.beat()
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def copied(value: Any, copy_tensor: Callable[[Tensor], Tensor] = _contiguous_copy) -> Any:
    """Returns a deep copy with plain numbers and contiguous CPU tensors, which further training cannot change."""
    if isinstance(value, Tensor):
        return copy_tensor(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, dict):
        result = copy.copy(value)  # keeps the layers' versions, which are an attribute of a state dict
        for key, item in value.items():
            result[key] = copied(item, copy_tensor)
        return result
    if type(value) in (list, tuple):
        return type(value)(copied(item, copy_tensor) for item in value)
    return value


def plain_state(owner: Any) -> Any:
    """Returns a copy of an object's `state_dict()`, and refuses one that would make a checkpoint unreadable."""
    state, buffer = copied(owner.state_dict()), io.BytesIO()
    try:
        torch.save(state, buffer)
        return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError):
        raise InputError(
            f"{type(owner).__name__}.state_dict() holds an object that a checkpoint cannot. "
            "Return only tensors, numbers, strings, lists and dicts."
        ) from None


def require_readable_version(version: object, path: Path) -> None:
    if version not in range(1, format_version.NEWEST + 1):
        raise InputError(
            f"{path} has format_version {version}, and this hvdtrain reads up to {format_version.NEWEST}. "
            "Upgrade hvdtrain to use it."
        )


def write(folder: Path, checkpoint: Checkpoint, *, is_best: bool) -> None:
    """Saves a checkpoint as last.pt, and keeps the one before as previous.pt. Until it returns, both stay whole."""
    with files.draft_of(folder / _NEW) as new:
        with files.open_syncing(new) as file:
            files.keep_permissions(new, folder / LAST)
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:
                # Closing the archive after a failed write raises again, which hides the reason.
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        files.sync(new)
        if is_best:  # first, so that last.pt never names a best score that best.pt lacks
            _also_name(new, folder / BEST)
        if (folder / LAST).exists():
            _also_name(folder / LAST, folder / PREVIOUS)
        new.replace(folder / LAST)
        files.sync(folder)


def remove_drafts(folder: Path) -> None:
    """Deletes the half-written checkpoints of jobs that were killed."""
    for name in (_NEW, PREVIOUS, BEST):
        files.remove_drafts(folder / name)


def _also_name(source: Path, target: Path) -> None:
    """Gives a file a second name by a hard link, or by a copy if the two names must keep different permissions."""
    if not target.exists() or files.permissions(target) == files.permissions(source):
        link = target.with_name(".link.pt")
        link.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # object stores and FAT have no hard links
            os.link(source, link)
        if link.exists():
            link.replace(target)
            link.unlink(missing_ok=True)  # a rename does nothing if both names are of one file
            return
    with files.replacing(target) as duplicate, source.open("rb") as original:
        shutil.copyfileobj(original, duplicate)


def read_latest(folder: Path) -> tuple[Checkpoint | None, Path | None]:
    """Returns the newest undamaged checkpoint in a folder and its path, or two Nones if the run has never saved."""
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
    """Loads and upgrades one checkpoint, or returns None if the file is damaged."""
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
    require_readable_version(checkpoint["format_version"], path)
    return cast(Checkpoint, upgrade(checkpoint))
