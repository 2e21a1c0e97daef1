"""Runs `hvdtrain export`, which writes a model for other programs, with its classes and preprocessing."""

import contextlib
import copy
import io
import json
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from hvdtrain import format_version
from hvdtrain.cluster.base import Cluster
from hvdtrain.cluster.team import Team
from hvdtrain.config.inputs import input_paths
from hvdtrain.config.schema import TrainConfig, part
from hvdtrain.data import channels
from hvdtrain.data.augmentation.preprocessing import Preprocessing
from hvdtrain.data.classes import Known
from hvdtrain.data.decoding.sizes import sides
from hvdtrain.data.split import Data
from hvdtrain.data.targets.scale import TargetScale, Units
from hvdtrain.errors import HvdtrainError, InputError, extra
from hvdtrain.inference import evaluate, folders
from hvdtrain.inference.export_files import KEY, ExportedFile, ExportedFolder
from hvdtrain.inference.folders import Forward
from hvdtrain.models import modes, state_dicts, weights
from hvdtrain.models.outputs import Logits
from hvdtrain.models.own_units import InOwnUnits
from hvdtrain.step.overrides import Overrides
from hvdtrain.system import files
from hvdtrain.system.notices import Notices
from hvdtrain.system.terminal import note, say

_TOLERANCE = 1e-3  # of the largest output
_ANY_BATCH = ({0: torch.export.Dim.DYNAMIC},)


def export(config: TrainConfig, output: Path) -> None:
    write = {".safetensors": _safetensors, ".pt2": _program, ".onnx": _onnx}.get(output.suffix)
    if output.suffix == ".onnx":
        for module in ("onnxscript", "onnxruntime"):
            extra(module, "onnx", "ONNX")
    destination = (ExportedFile if write else ExportedFolder)(output)
    destination.require_free(input_paths(config))
    overrides = Overrides(open_data=_without_images)
    notices = Notices()
    components = evaluate.assemble_for_scoring(config, overrides, Team(Cluster()), notices)
    model, preprocessing = components.model.eval(), part(components.config, Preprocessing)
    # An export of old weights leaves the key out too, so that it is read as they are.
    is_range_unknown = components.origin.predates_pixel_range and not components.config.pixel_range
    unknown = {"pixel_range"} if is_range_unknown else set()
    scale = components.data.target_scale
    about = {
        "format_version": format_version.needed_for(preprocessing._asdict() | {"regression": bool(scale)}),
        "arch": components.config.arch,
        **components.config.model_dump(include={"model_kwargs", "multi_label", "hold_out"}, exclude_defaults=True),
        **({"held_out": components.origin.held_out} if components.origin.held_out and write is _safetensors else {}),
        "classes": components.data.classes,
        **({"regression": True, "target_scale": scale._asdict(), **components.origin.label_flags} if scale else {}),
        "preprocessing": {name: value for name, value in preprocessing._asdict().items() if name not in unknown},
    }
    shape = (preprocessing.channel_count, *sides(preprocessing.image_size))
    images = torch.randn(5, *shape, generator=torch.Generator().manual_seed(0))
    scoring = (InOwnUnits(model, scale) if scale else Logits(model, len(components.data.classes))).eval()
    if not write:
        folders.require_library(components.config.arch, preprocessing, has_blur_pool=components.config.blur_pool)
    beside = os.path.dirname(os.path.realpath(output))
    with files.writing(output), tempfile.TemporaryDirectory(dir=beside, prefix=".export-") as folder:
        trial = Path(folder, output.name)
        with (
            _quietly(f"{components.config.arch} cannot be exported as {output.suffix if write else 'a folder'}"),
            torch.no_grad(),
        ):
            if write:
                exported = write(scoring, images[:2].clone(), json.dumps(about), trial)
            else:
                exported = folders.write(scoring, components.config, components.data.classes, trial)
            # Other batch sizes than the traced one.
            difference = max(_difference(exported(batch), scoring(batch), scale) for batch in (images[:1], images[2:]))
        if not difference <= _TOLERANCE:
            raise HvdtrainError(
                f"The exported model's outputs differ from the original's by {difference:.2g} of their size, so "
                f"{output} was not written. Try another format."
            )
        destination.put_in_place(trial)
    notices.show_with(note)
    say(f"Wrote {output}. Its outputs are within {difference:.1e} of the original's.")
    if not write:
        say(f"Load it with {folders.usage(components.config.arch, output)}")


def _without_images(asked: Preprocessing, classes: list[str], known: Known) -> Data:
    preprocessing = channels.with_statistics(channels.counted(asked), None, known)
    return Data(None, None, classes, "", preprocessing=preprocessing, is_numbered=True)


def _difference(actual: Tensor, expected: Tensor, scale: TargetScale | None) -> float:
    if scale:  # in standard deviations, since beside a large mean any error would look small
        actual, expected = map(Units(scale, expected.device).standardised, (actual, expected))
        return float(((actual - expected).abs() / expected.abs().clamp_min(1)).max().nan_to_num(float("inf")))
    return float(((actual - expected).abs().max() / expected.abs().max().clamp_min(1e-6)).nan_to_num(float("inf")))


@contextlib.contextmanager
def _quietly(failure: str) -> Iterator[None]:
    """Silences the logs and warnings of torch's exporters, and turns their errors into one line after `failure`."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    except (OSError, MemoryError, InputError):
        raise
    except Exception as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        raise HvdtrainError(f"{failure}: {reason} Any model can be written as .safetensors.") from None
    finally:
        logging.disable(logging.NOTSET)


def _safetensors(scoring: Logits, _example: Tensor, about: str, path: Path) -> Forward:
    model = scoring.model
    with modes.training(model):
        # Copies, because safetensors refuses tied weights.
        tensors = {name: x.clone(memory_format=torch.contiguous_format) for name, x in model.state_dict().items()}
    path.write_bytes(safetensors.torch.save(tensors, {KEY: about}))
    reloaded = copy.deepcopy(scoring).train()
    for parameter in reloaded.parameters():
        parameter.zero_()
    state_dicts.load_state(reloaded.model, weights.read(str(path))[0])
    return reloaded.eval()


def _traced(scoring: Logits, example: Tensor) -> nn.Module:
    """Chooses the module to trace: the bare model if it returns a plain tensor, so that parameters keep their names."""
    is_bare = isinstance(scoring.model(example), Tensor) and not isinstance(scoring, InOwnUnits)
    return scoring.model if is_bare else scoring


def _program(scoring: Logits, example: Tensor, about: str, path: Path) -> Forward:
    program = torch.export.export(_traced(scoring, example), (example,), dynamic_shapes=_ANY_BATCH)
    torch.export.save(program, path, extra_files={KEY: about})
    return torch.export.load(path).module()


def _onnx(scoring: Logits, example: Tensor, about: str, path: Path) -> Forward:
    names: dict[str, Any] = {"input_names": ["images"], "output_names": [scoring.output_name]}
    model = _traced(scoring, example)
    program = torch.onnx.export(model, (example,), dynamic_shapes=({0: "batch"},), verbose=False, **names)
    assert program
    program.model.metadata_props[KEY] = about
    program.save(path)
    session = extra("onnxruntime", "onnx", "ONNX").InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])
