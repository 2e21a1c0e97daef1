"""Works out which layout the data flags point at. It looks only at the top folders, and indexes nothing."""

import dataclasses
import importlib
from types import ModuleType

from hvdtrain.data.discovery import unpacking
from hvdtrain.data.discovery.layout import Candidate, DataSettings, Layout, Recognised
from hvdtrain.data.discovery.places import Place, place
from hvdtrain.data.discovery.request import Conventions
from hvdtrain.data.formats import archives
from hvdtrain.data.formats.listing import SPLITS
from hvdtrain.data.layouts import demo, named_splits, one_folder, torchvision_sets
from hvdtrain.errors import InputError
from hvdtrain.storage.access import Storage
from hvdtrain.storage.tree import Tree, local
from hvdtrain.system import heartbeat

# The modules of this folder that recognise data by a signature. Their order does not matter, since data that two of
# them recognise is refused. What none recognises goes to `named_splits.py`, and then to `one_folder.py`.
LAYOUTS = (
    "archive",
    "cub",
    "hub_configs",
    "idx",
    "imagenet",
    "img2dataset",
    "manifest_file",
    "npz",
    "oxford_pets",
    "pack",
)


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{name}")


@heartbeat.doing("working", "opening the data")
def detect(settings: DataSettings, storage: Storage) -> Layout:
    if settings.is_demo:
        if settings.train_labels or settings.val_labels:
            raise InputError("A label file was given, but no images. Add --data DIR.")
        layout = _layout_of(Candidate(local(demo.folder()), settings, storage))
        return dataclasses.replace(layout, settings=demo.DEFAULTS)
    layout = _of_data_flag(settings.data, settings, storage) if settings.data else Layout("")
    places, descriptions = {}, [layout.description]
    for split, text in zip(SPLITS, (settings.train_dir, settings.val_dir, settings.test_dir), strict=True):
        if text:
            candidate = _of_split_flag(text, f"--{split}-dir", settings, storage)
            places[split] = place(candidate, candidate.tree, split)
            descriptions.append(text)
    layout = dataclasses.replace(
        layout,
        description=" and ".join(filter(None, descriptions)),
        train=places.get("train", layout.train),
        val=places.get("val", layout.val),
        test=places.get("test", layout.test),
        val_is_a_test_set=layout.val_is_a_test_set and not settings.val_dir,
    )
    _require_flags_to_apply(layout, settings)
    if settings.excluded_globs and (
        layout.pixels.array_shape or layout.pixels.packed_side or layout.pixels.keeps_originals
    ):
        notice = "--exclude leaves no image out of a pack or an array. To do that, edit a manifest."
        return dataclasses.replace(layout, notices=[*layout.notices, notice])
    return layout


def _of_data_flag(text: str, settings: DataSettings, storage: Storage) -> Layout:
    found = torchvision_sets.recognise_name(text) or _existing(text, "--data", settings, storage)
    if isinstance(found, Layout):
        return found
    return _layout_of(Candidate(found.excluding(settings.excluded_globs), settings, storage))


def _of_split_flag(text: str, flag: str, settings: DataSettings, storage: Storage) -> Candidate:
    """A flag such as --val-dir names the split itself, so of the layouts only their conventions apply."""
    candidate = Candidate(_existing(text, flag, settings, storage), settings, storage)
    if candidate.tree.is_file() and not archives.is_archive(candidate.tree.name):
        raise InputError(f"{flag} {text} is a file, but should be a folder, or a tar or Parquet file.")
    for layout in map(_module, LAYOUTS):
        if hasattr(layout, "conventions_of") and (conventions := layout.conventions_of(candidate)):
            candidate.conventions = conventions
    return candidate


def _existing(text: str, flag: str, settings: DataSettings, storage: Storage) -> Tree:
    tree = storage.existing(text, flag).excluding(settings.excluded_globs)
    if tree.is_file() and unpacking.is_needed_for(tree):
        raise unpacking.refusal_of_file(tree)
    return tree


def _layout_of(candidate: Candidate) -> Layout:
    found = _by_signature(candidate)
    if isinstance(found, Conventions):
        candidate.conventions, found = found, None
    if not found and not candidate.tree.is_folder():
        raise InputError(
            f"--data {candidate.tree} is a file, but should be a folder, a manifest, or a tar, Parquet or .npz file. "
            "Unpack it, or name its folder."
        )
    found = found or named_splits.recognise(candidate) or one_folder.recognise(candidate)
    if isinstance(found, Layout):
        return found
    inner = dataclasses.replace(candidate, tree=found, above=(candidate.tree, *candidate.above))
    return _layout_of(inner)


def _by_signature(candidate: Candidate) -> Recognised:
    answers: dict[str, Recognised] = {name: _module(name).recognise(candidate) for name in LAYOUTS}
    found = {name: answer for name, answer in answers.items() if answer is not None}
    if len(found) > 1:
        names = " and ".join(found)
        raise InputError(
            f"{candidate.tree} fits two layouts, {names}. Keep one data set in a folder, or leave the other's files "
            "out with --exclude GLOB."
        )
    return next(iter(found.values()), None)


def _require_flags_to_apply(layout: Layout, settings: DataSettings) -> None:
    for split, labels in (("train", settings.train_labels), ("val", settings.val_labels)):
        if labels and not isinstance(getattr(layout, split), Place):
            raise InputError(f"--{split}-labels has no images to label. Name their folder with --{split}-dir.")
    if settings.label_pattern and not any(isinstance(split, Place) for split in (layout.train, layout.val)):
        raise InputError(f"--label-pattern does not apply to {layout.description}, which has labels of its own.")
