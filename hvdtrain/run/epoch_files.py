"""Implements --checkpoint-format: one file for each epoch, as Horovod's ImageNet example writes and resumes them."""

import contextlib
import os
import re
from pathlib import Path

import torch

from hvdtrain.checkpoint import Checkpoint
from hvdtrain.config.schema import about
from hvdtrain.errors import InputError
from hvdtrain.models import state_dicts, weights
from hvdtrain.system import files


def default_folder(pattern: str) -> Path:
    """Derives a run's folder from its --checkpoint-format, so that repeating the command resumes the run."""
    stem = re.sub(r"[-_.]?\{epoch[^}]*\}", "", pattern)
    return Path(stem).with_name(f"{Path(stem).name.partition('.')[0] or 'checkpoint'}-run")


def write(pattern: str, snapshot: Checkpoint) -> None:
    """Saves an epoch's checkpoint under its own name. A file that is already there is never replaced."""
    path = Path(pattern.format(epoch=snapshot["epoch"]))
    if not os.path.lexists(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.draft_of(path) as draft:
            with files.open_syncing(draft) as file:
                torch.save({**snapshot, "model": snapshot.get("state_dict")}, file)
            files.sync(draft)
            with contextlib.suppress(OSError):
                os.link(draft, path)  # which fails, unlike a rename, if another job was first
                return
            if not os.path.lexists(path):  # this file system has no hard links
                draft.replace(path)
                return
    if _is_of_another_run(path, snapshot):
        raise FileExistsError(f"{path} belongs to another run; give this one another --checkpoint-format")


def _is_of_another_run(path: Path, snapshot: Checkpoint) -> bool:
    """Returns whether the file is a checkpoint of other data, or with settings that no resume can change."""
    try:
        content = weights.load_file(path)
    except InputError:
        return False
    if not (isinstance(content, dict) and {"format_version", "settings", "fingerprints"} <= content.keys()):
        return False
    fixed = [name for name in snapshot["settings"] if about(name).resume == "fixed" and name in content["settings"]]
    if any(content["settings"][name] != snapshot["settings"][name] for name in fixed):
        return True
    return any(content["fingerprints"].get(name, own) != own for name, own in snapshot["fingerprints"].items())


def latest(pattern: str, epochs: int) -> tuple[int, Path] | None:
    """Returns the number and the path of the last epoch that has a file, or None if none has."""
    paths = ((epoch, Path(pattern.format(epoch=epoch))) for epoch in range(epochs, 0, -1))
    return next(((epoch, path) for epoch, path in paths if path.exists()), None)


def adopt(path: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Loads the weights and SGD's momentum from a checkpoint that Horovod's ImageNet example has written."""
    content = weights.load_file(path)
    if not isinstance(content, dict) or "format_version" in content or "model" not in content:
        raise InputError(f"{path} belongs to another run. Give that run's --output, or another --checkpoint-format.")
    try:
        state_dicts.load_state(model, content["model"])
    except RuntimeError:
        raise InputError(
            f"{path} does not fit this model. Horovod's example always has --arch resnet50 --num-classes 1000; "
            "give those to resume it, or another --checkpoint-format."
        ) from None
    if not isinstance(optimizer, torch.optim.SGD):
        return
    states = content.get("optimizer", {}).get("state", {})
    has_momentum = {p for group in optimizer.param_groups if group.get("momentum") for p in group["params"]}
    for number, parameter in enumerate(model.parameters()):
        theirs = states.get(number, {}).get("momentum_buffer")
        if theirs is not None and parameter in has_momentum and theirs.shape == parameter.shape:
            optimizer.state[parameter]["momentum_buffer"] = torch.empty_like(parameter).copy_(theirs)
