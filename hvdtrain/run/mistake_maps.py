"""Adds heat maps to the worst mistakes in mistakes.json: after `eval`, and once for best.pt when a run ends.

The maps are made on rank 0 with a copy of the model, so they leave no trace in it. A failure costs only the maps.
"""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

from hvdtrain import checkpoint
from hvdtrain.data.images import ImageSplit
from hvdtrain.data.own.transform import TransformedImages
from hvdtrain.errors import one_line
from hvdtrain.evaluation.explaining import Explainer
from hvdtrain.models import state_dicts, weights
from hvdtrain.models.saliency import NoHeatMap
from hvdtrain.plan.steps import BatchRequest
from hvdtrain.reporting import classes, mistakes
from hvdtrain.run.assembly import Components
from hvdtrain.run.session import Session
from hvdtrain.system import heartbeat, seeding
from hvdtrain.system.notices import Notices

_LIBRARIES = ("hvdtrain.", "torch.", "torchvision.", "timm.", "transformers.")


def add_for_best(session: Session, components: Components) -> None:
    """Gives the mistakes of a run that has just ended their maps. All workers must call it together."""
    if not session.is_running:
        return
    session.checkpointer.finish_saving()
    if not session.team.is_leader or session.stop.is_requested:
        return
    folder = session.recorder.local_folder
    with _tolerating_failure(session.notices):
        if not ((folder / checkpoint.BEST).exists() and _can_have_maps(components, folder)):
            return
        tensors, origin = weights.read(str(folder / checkpoint.BEST))  # the moving average, if that scored better
        if origin.step != classes.read(folder)[-1]:  # a kill has come between the tables and their checkpoint
            return
        model = copy.deepcopy(components.model)
        state_dicts.load_state(model.train(), tensors)
        pictures = _pictures(components, model, folder)
        with session.recorder.writing():
            mistakes.add_heat_maps(folder, pictures)


def add_for_scored(components: Components, folder: Path, notices: Notices) -> None:
    """Gives the mistakes that the model has just made on the validation split their maps. Only rank 0 calls it."""
    with _tolerating_failure(notices):
        if _can_have_maps(components, folder):
            mistakes.add_heat_maps(folder, _pictures(components, copy.deepcopy(components.model), folder))


@contextlib.contextmanager
def _tolerating_failure(notices: Notices) -> Iterator[None]:
    try:
        with seeding.preserved():
            yield
    except NoHeatMap:
        pass
    except Exception as error:
        notices.add(f"The mistakes have no heat maps, since making them failed: {one_line(error)}")


def _can_have_maps(components: Components, folder: Path) -> bool:
    """Tells whether there are mistakes whose pixels we know, and a model that runs without the user's noticing."""
    split = components.data.val
    if not isinstance(split, ImageSplit) or isinstance(split, TransformedImages) or components.task.has_own_step:
        return False
    if components.task.flip_tta:  # a map would explain the answer for one side, which may be another
        return False
    has_mistakes = (folder / mistakes.WORST).exists() and bool(mistakes.read(folder)[1])
    return has_mistakes and not any(map(_is_tied_to_user_code, components.model.modules()))


def _is_tied_to_user_code(module: nn.Module) -> bool:
    """Tells whether a copy of a module would call the user's hooks, or a patched method that may use the original."""
    attributes = vars(module)
    if attributes.get("forward") or attributes.get("_compiled_call_impl"):
        return True
    tables = [table for name, table in attributes.items() if name.endswith("_hooks") and isinstance(table, dict)]
    hooks = (getattr(hook, "func", hook) for table in tables for hook in table.values())
    return not all(str(getattr(hook, "__module__", "")).startswith(_LIBRARIES) for hook in hooks)


@heartbeat.doing("working", "drawing the heat maps")
def _pictures(components: Components, model: nn.Module, folder: Path) -> dict[str, Image.Image]:
    """Returns a picture for each of the stored mistakes, by the name of its image."""
    split, hardware = components.data.val, components.hardware
    assert isinstance(split, ImageSplit)
    explainer = Explainer(model.eval(), components.task.form, len(components.data.classes), split)
    pictures = {}
    with torch.random.fork_rng([hardware.device] if hardware.device.type == "cuda" else []):
        for name, row in _rows(split, {one["file"] for one in mistakes.read(folder)[1]}).items():
            heartbeat.beat()
            batch = split.to_device(split.load(BatchRequest(np.array([row]))), hardware.device)
            if batch.size:
                pictures[name] = explainer.picture(hardware.lay_out(batch.inputs)[0], batch.targets[0])
    return pictures


def _rows(split: ImageSplit, names: set[str]) -> dict[str, int]:
    """Finds images by their names, and leaves out a name that several have, as members of a tar file can."""
    found = defaultdict(list)
    for row in range(len(split)):
        if (name := split.unique_name(row)) in names:
            found[name].append(row)
    return {name: rows[0] for name, rows in found.items() if len(rows) == 1}
