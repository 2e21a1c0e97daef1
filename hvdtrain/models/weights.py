"""Reads weights from our own checkpoints, other trainers' and safetensors files. No code in a file is ever run."""

import argparse
import contextlib
import json
import os
import pickle
import posixpath
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import safetensors
import torch
from torch import Tensor

from hvdtrain import checkpoint, format_version, upgrade
from hvdtrain.data.augmentation.preprocessing import Preprocessing
from hvdtrain.errors import InputError
from hvdtrain.models import blur_pool, other_checkpoints, stand_ins
from hvdtrain.plan.steps import Progress
from hvdtrain.storage.file import download
from hvdtrain.storage.stores import locate
from hvdtrain.system import heartbeat, limits
from hvdtrain.system.address import inside, is_address
from hvdtrain.system.files import missing

# Whether to take the averaged weights. "if-saved" takes them if the file has any, and None leaves it to the file.
EmaChoice = bool | Literal["if-saved"] | None

_OF_A_RUN = (checkpoint.BEST, checkpoint.LAST)
_FILE_ENDINGS = (".pt", ".pth", ".tar", ".ckpt", ".bin", ".safetensors")
_DESCRIBE_THE_MODEL = ("arch", "model_kwargs", "multi_label", "regression", "hold_out", *Preprocessing._fields)


@dataclass(frozen=True)
class Origin:
    """What a checkpoint, an export or the Hugging Face hub says about a model, besides its weights."""

    settings: dict[str, Any] = field(default_factory=dict)  # that describe the model and its preprocessing
    classes: list[str] | None = None
    target_scale: dict[str, list[float]] | None = None  # of a regression model, whose targets `classes` names
    label_flags: dict[str, str] = field(default_factory=dict)  # with which its run has found the labels
    step: int = 0
    epoch: int = 0
    is_average: bool = False  # whether the weights are the moving average of a run
    unknown_preprocessing: tuple[str, ...] = ()  # settings whose values are mere defaults, since it had its own data
    run_settings: dict[str, Any] = field(default_factory=dict)  # all settings of the run, if it is a checkpoint
    held_out: str = ""  # the record of the images that it was validated on, if they lay among the training images
    validation_fingerprint: str | None = None
    image_sizes: dict[str, str] = field(default_factory=dict)  # of the files of a run that is resumed
    is_from_hub: bool = False
    trained: tuple[str, ...] | None = None  # the parameters in the optimizer of a run that is resumed
    predates_pixel_range: bool = False
    is_from_scratch: bool = False  # as far as another trainer's checkpoint says that it had no published weights
    has_blur_pool: bool | None = None  # None if no file was read
    notices: tuple[str, ...] = ()  # which file was read, and which weights in it

    @classmethod
    def of_run(cls, saved: Mapping[str, Any]) -> "Origin":
        """Describes the model in the checkpoint from which a run is resumed."""
        groups = saved["parameters"]["groups"] if saved["parameters"] else []
        return cls(
            settings=saved["settings"],
            classes=saved["classes"],
            target_scale=saved["target_scale"],
            unknown_preprocessing=tuple(saved["unknown_preprocessing"]),
            held_out=saved["held_out"],
            image_sizes=saved["image_sizes"],
            trained=tuple(name for group in groups for name in group),
        )


class _Exported(NamedTuple):
    tensors: dict[str, Tensor]
    origin: Origin


def file_of(path: str) -> str:
    """Returns the file of weights that a path or an address stands for.

    For a run's folder that is its best.pt, or its last.pt if it has no best. Anything else stands for itself.
    """
    if not is_address(path):
        files = (os.path.join(path, name) for name in _OF_A_RUN)
        return next(filter(os.path.isfile, files), path)
    if not path.endswith(_FILE_ENDINGS):
        store, key = locate(path)
        with contextlib.suppress(InputError):  # A signed address allows no request but for the file itself.
            return next((inside(path, name) for name in _OF_A_RUN if store.stat(posixpath.join(key, name))), path)
    return path


def read(path: str, ema: EmaChoice = None, *, flag: str = "--weights") -> tuple[dict[str, Tensor], Origin]:
    """Returns the state dict in a file, in a run's folder or at an address, and what the file says about its model.

    `ema` chooses between a checkpoint's own weights and their moving average. None takes those that scored better,
    and from another trainer's file those that it would load.
    """
    file = file_of(path)
    content = load_file(download(file, flag), flag, address=file) if is_address(file) else load_file(Path(file), flag)
    shown, is_ours = f"{flag} {file}", isinstance(content, dict) and {"format_version", "settings"} <= content.keys()
    if is_ours:
        checkpoint.require_readable_version(content["format_version"], Path(file))
    if isinstance(content, _Exported):
        tensors, origin = content
    elif is_ours and "state_dict" in content:  # a Loop's checkpoint has a list of models in its place
        tensors, origin = _of_our_checkpoint(content, ema, shown)
    else:
        tensors, origin = _of_another_file(content, ema, shown)
    if ema is True and not origin.is_average:
        raise InputError(f"{shown} has no averaged weights. Leave out --ema.")
    # Our own files may hold a module's extra state, which is no tensor.
    if not (isinstance(tensors, Mapping) and tensors and all(isinstance(name, str) for name in tensors)):
        containers = " or ".join(other_checkpoints.CONTAINERS[:2])
        raise InputError(f"{shown} holds no state dict, at the top or under {containers}.")
    if file != path:
        which = "best weights" if file.endswith(checkpoint.BEST) else "last weights, since it has no best ones"
        origin = replace(origin, notices=(f"{flag} takes the run's {which}: {file}", *origin.notices))
    return dict(tensors), replace(origin, has_blur_pool=blur_pool.is_in(tensors))


def _of_our_checkpoint(content: dict[str, Any], ema: EmaChoice, shown: str) -> tuple[dict[str, Tensor], Origin]:
    try:
        saved = upgrade.upgrade(content)
        is_average = bool(saved["ema_is_better"] if ema is None else ema and saved.get("state_dict_ema"))
        tensors, origin = saved["state_dict_ema" if is_average else "state_dict"], _origin(saved, is_average=is_average)
    except KeyError as key:
        raise InputError(f"{shown} is a checkpoint that lacks its {key}. Give the whole file.") from None
    if is_average and ema is not True:
        reason = "scored better, and are used" if ema is None else "are used"
        origin = replace(origin, notices=(f"The averaged weights {reason}. --no-ema takes the others.",))
    return tensors, origin


def _of_another_file(content: Any, ema: EmaChoice, shown: str) -> tuple[dict[str, Tensor], Origin]:
    saved = other_checkpoints.state_dicts(content)
    is_wanted = saved.is_average_usual or not saved.plain if ema is None else bool(ema)
    is_average = is_wanted and bool(saved.average)
    notices: tuple[str, ...] = ()
    if is_average and ema is not True:
        notices = (f"The averaged weights of {shown} are used. --no-ema takes the others.",)
    elif saved.average and ema is None:
        notices = (f"{shown} also has averaged weights, which --ema would take.",)
    origin = Origin(is_average=is_average, is_from_scratch=other_checkpoints.is_from_scratch(content), notices=notices)
    return saved.average if is_average else saved.plain, origin


def _label_flags(settings: Mapping[str, Any]) -> dict[str, str]:
    return {name: settings[name] for name in ("label_column", "label_pattern") if settings.get(name)}


def _origin(saved: Mapping[str, Any], *, is_average: bool) -> Origin:
    settings = {name: value for name, value in saved["settings"].items() if name in _DESCRIBE_THE_MODEL}
    for form in ("multi_label", "regression"):
        if not settings.get(form):  # the default must not overrule new data that asks for another form
            settings.pop(form, None)
    return Origin(
        settings=settings,
        epoch=Progress(saved["epoch"], saved["consumed"]).last_epoch,
        classes=saved["classes"],
        target_scale=saved["target_scale"],
        label_flags=_label_flags(saved["settings"]),
        step=saved["step"],
        is_average=is_average,
        unknown_preprocessing=tuple(saved["unknown_preprocessing"]),
        run_settings=dict(saved["settings"]),
        held_out=saved["held_out"],
        validation_fingerprint=saved.get("fingerprints", {}).get("validation data"),
        predates_pixel_range=upgrade.predates_pixel_range(settings),
    )


@heartbeat.doing("working", "reading weights")
def load_file(path: Path, flag: str = "--weights", *, address: str | None = None) -> Any:
    """Loads a PyTorch or safetensors file without running any code in it. Errors name a download by its `address`."""
    shown = f"{flag} {address or path}"
    if not path.exists():
        raise missing(path, flag)
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"{shown} is not a regular file. Save it as one.")
    if path.is_dir():
        inner = next((f", such as {file.parent}" for file in sorted(path.glob(f"*/{checkpoint.LAST}"))), "")
        problem = f"{shown} is a folder, but has no {' or '.join(_OF_A_RUN)}."
        raise InputError(f"{problem} Name a run's folder{inner}, or a file.")
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
            # An archive may claim far more than its own size.
            sizes = (
                [x.file_size for x in zipfile.ZipFile(file).infolist()]
                if not is_safetensors and zipfile.is_zipfile(file)
                else []
            )
        limits.require_memory(sum(sizes) or path.stat().st_size, shown, "Export its weights alone.")
        if is_safetensors:
            return _load_safetensors(path, shown)
        return _load_pickle(path)
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (needs := re.search(r"GLOBAL (\S+)", str(error))):
            raise InputError(
                f"{shown} holds a Python object ({needs[1]}), and loading that could run code. "
                "Save the weights alone: torch.save(model.state_dict(), path)."
            ) from None
        reason = error.strerror if isinstance(error, OSError) else "it is damaged, or of another kind"
        raise InputError(f"{shown} cannot be read as a PyTorch or safetensors file: {reason}.") from None


def _load_pickle(path: Path) -> Any:
    """Loads a PyTorch file with the restricted loader. Other libraries' objects beside the weights are passed over."""

    def load(*allowed: Any) -> Any:
        # timm and torchvision's reference save their flags beside the weights.
        with torch.serialization.safe_globals([argparse.Namespace, *allowed]):
            return torch.load(path, map_location="cpu", weights_only=True)

    try:
        return load()
    except pickle.UnpicklingError as refusal:
        with contextlib.suppress(pickle.UnpicklingError, TypeError, ValueError, AttributeError):
            content = load(*stand_ins.for_file(path))
            if any(other_checkpoints.state_dicts(content)):  # Otherwise the object was the model itself.
                return content
        raise refusal from None


def _load_safetensors(path: Path, shown: str) -> dict[str, Tensor] | _Exported:
    with safetensors.safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        description = (file.metadata() or {}).get("hvdtrain")
    if not description:
        return tensors
    about = json.loads(description)
    if about["format_version"] > format_version.NEWEST:
        raise InputError(f"{shown} was exported by a newer hvdtrain. Upgrade hvdtrain to use it.")
    settings = {name: value for name, value in (about | about["preprocessing"]).items() if name in _DESCRIBE_THE_MODEL}
    origin = Origin(
        settings=settings,
        classes=about["classes"],
        target_scale=about.get("target_scale"),
        label_flags=_label_flags(about),
        held_out=about.get("held_out", ""),
        predates_pixel_range=upgrade.predates_pixel_range(settings),
    )
    return _Exported(tensors, origin)
