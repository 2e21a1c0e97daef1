"""A folder or shards for each split, known by their names: train/ and val/, or ILSVRC2012's archives."""

import dataclasses
import re

from hvdtrain.data.indexing import devkit
from hvdtrain.data.sources.layout import Candidate, Layout
from hvdtrain.data.sources.places import Place, archives_among, layout_of, place
from hvdtrain.errors import InputError

_TEST_NAMES = ("test", "testing")
_SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation", *_TEST_NAMES)}


def recognise(candidate: Candidate) -> Layout | None:
    root, settings, folders = candidate.path, candidate.settings, candidate.contents.folders
    train, val = (_find(candidate, split) for split in _SPLIT_NAMES)
    if not (train or val):
        return None
    others = [name for name in folders if not any(name.lower() in names for names in _SPLIT_NAMES.values())]
    if not train and not settings.train_dir and (settings.train_labels or len(others) > 1):
        raise InputError(
            f"{root} has validation images but no train/, so it is unclear what the rest is. "
            "Say which is which with --train-dir and --val-dir."
        )
    tests = [place(root / name, "test", settings) for name in folders if name.lower() in _TEST_NAMES]
    is_third = train and val and tests and tests[0].folder != val.folder
    return layout_of(candidate, train, val, tests[0] if is_third else None)


def _find(candidate: Candidate, split: str) -> Place | None:
    root, folders, archives = candidate.path, candidate.contents.folders, archives_among(candidate.contents.files)
    for wanted in _SPLIT_NAMES[split]:
        found = [name for name in folders if name.lower() in (wanted, f"ilsvrc2012_img_{wanted}")]
        if len(found) > 1:
            raise InputError(f"{root} has both {found[0]}/ and {found[1]}/. Choose one with --{split}-dir.")
        if found:
            return place(root / found[0], split, candidate.settings)
        # ILSVRC2012 has a second training archive, of dogs only, and shards have their split among their words.
        shards = [n for n in archives if wanted in re.findall("[a-z]+", n.lower()) and "_train_t3" not in n.lower()]
        if shards and (not folders or shards[0].startswith("ILSVRC") or all(map(devkit.is_devkit, folders))):
            return dataclasses.replace(place(root / shards[0], split, candidate.settings), archives=tuple(shards))
    return None
