"""Checks a manifest, whatever layout it has come from. Each check refuses data that would give a wrong result."""

import os
import re
from collections.abc import Iterator

import numpy as np

from hvdtrain.data.classes import Known
from hvdtrain.data.discovery.layout import DataSettings
from hvdtrain.data.formats.groups import NO_GROUP
from hvdtrain.data.formats.source import Source
from hvdtrain.data.formats.vocabulary import NONE
from hvdtrain.data.manifest import Manifest, Part
from hvdtrain.data.tables import tags
from hvdtrain.errors import InputError
from hvdtrain.system.text import some

_FRACTION = re.compile(r"[-+]?\d*[.,]\d+([eE][-+]?\d+)?")
_NUMBER = re.compile(r"[-+]?(\d+|\d*[.,]\d+)([eE][-+]?\d+)?")
_FEWEST_CLASSES = 20  # with fewer, a tiny data set or a scale of grades could look the same
_IMAGES_A_CLASS, _IMAGES_A_VALUE = 1.25, 10
_OVERRULE = "If they really are classes, list them with --classes FILE."


def with_everything_explained(manifest: Manifest, settings: DataSettings, known: Known) -> Manifest:
    """Refuses files and columns that could change a label or a split. A resumed run goes on as it began."""
    for part in filter(None, (manifest.train, manifest.val)):
        for problem in part.source.unexplained:
            if not known.is_resumed:
                raise InputError(problem)
            manifest = manifest.with_notice(f"The run goes on with the data as it began. {problem}")
    if manifest.test and manifest.test.source.unexplained and not known.is_resumed:
        manifest = manifest.without_test(InputError(manifest.test.source.unexplained[0]), settings)
    asked = settings.group_column
    if manifest.train and asked and asked.lower() != NONE and not _group_names(manifest.train):
        raise InputError(
            f"--group-column {asked}: no table, Parquet file or JSON file of {manifest.description} has that column. "
            "Check its title, or name the table with --train-labels."
        )
    return manifest


def with_splits_apart(manifest: Manifest, settings: DataSettings, known: Known, *, training: bool) -> Manifest:
    """Refuses an image or a group that is in the training split and in another one."""
    if not manifest.train:
        return manifest
    if manifest.test and (problem := _overlap(manifest.train, manifest.test, "test")):
        manifest = manifest.without_test(InputError(problem), settings)
    if manifest.train and manifest.val and (problem := _overlap(manifest.train, manifest.val, "validation")):
        if training and not (known.is_resumed or known.may_overlap):
            raise InputError(problem)
        manifest = manifest.with_notice(problem, overlap=problem)
    return manifest


def _overlap(train: Part, other: Part, split: str) -> str | None:
    if images := _shared_images(train, other):
        return (
            f"{split.capitalize()} images are in the training split too, such as {images[0]}, so the score would be "
            "too high. Give each split its own images, or leave one out with --exclude GLOB."
        )
    groups = train.source.groups()
    shared = sorted(_group_names(train) & _group_names(other)) if groups else []
    if not (groups and shared):
        return None
    remedy = "Move each into one split"
    if train.source is other.source:
        remedy += f", or ignore this split with --val-split {NONE}"
    return (
        f"{len(shared):,} values of {groups.column}, such as {some(shared)}, have images in both "
        f"training and {split}, so the score would be too high. {remedy}. If they are no groups to keep together, "
        f"add --group-column {NONE}."
    )


def _group_names(part: Part) -> set[str]:
    groups = part.source.groups()
    if not groups:
        return set()
    return {groups.names[code] for code in np.unique(groups.of_images[part.all_rows]).tolist() if code != NO_GROUP}


def _shared_images(train: Part, other: Part) -> list[str]:
    """Compares paths only if one split's folder lies in the other's, so that a large set costs nothing."""
    if train.source is other.source or not (train.source.root and other.source.root):
        return []
    first, second = _real_folder(train.source), _real_folder(other.source)
    if not (first.startswith(second) or second.startswith(first)):
        return []
    archives = [set(map(_real_path, part.source.archive_names())) for part in (train, other)]
    if any(archives) and archives[0].isdisjoint(archives[1]):
        return []
    if len(train.source.known_labels()) < len(train.source):  # streamed shards, whose members are not known yet
        return sorted(archives[0] & archives[1])
    theirs = set(_real_names(other))
    return [name for name in _real_names(train) if name in theirs]


def _real_path(path: str) -> str:
    return os.path.realpath(path) if path.startswith("/") else path


def _real_folder(source: Source) -> str:
    return os.path.join(_real_path(str(source.root)), "")


def _real_names(part: Part) -> Iterator[str]:
    folder, names = _real_folder(part.source), list(part.source.relative_names())
    return (folder + os.fsdecode(names[row]) for row in part.all_rows.tolist())


def require_classes(source: Source, where: str, *, is_single_label: bool) -> list[str]:
    """Refuses labels that are measurements or identifiers, and tags unless the user has said `is_single_label`.

    Returns a notice for labels that may or may not be tags.
    """
    labels, table = source.label_names, next(iter(source.tables), None)
    doubt = tags.doubt(labels, table) if table and not is_single_label else None
    if doubt and tags.are_plainly_lists(labels):
        raise InputError(doubt)
    if len(labels) >= _FEWEST_CLASSES:
        _require_repeated(labels, len(source), table, where)
    return [doubt] if doubt else []


def _require_repeated(labels: list[str], images: int, table: str | None, where: str) -> None:
    fractions = [label for label in labels if _FRACTION.fullmatch(label)]
    are_fractions = 2 * len(fractions) > len(labels) and all(map(_NUMBER.fullmatch, labels))
    if are_fractions and images < _IMAGES_A_VALUE * len(labels):
        raise InputError(
            f"The labels in {table or where} look like measurements, such as {some(labels)}, and each value would be a "
            "class. To learn them as numbers, add --regression. Or name a column of classes with --label-column. "
            f"{_OVERRULE}"
        )
    if images < _IMAGES_A_CLASS * len(labels):
        flag = "--label-column" if table else "--train-labels FILE, --label-pattern or --class-folders"
        as_numbers = " To learn them as numbers, add --regression." if all(map(_NUMBER.fullmatch, labels)) else ""
        raise InputError(
            f"{table or where} gives {len(labels):,} classes to {images:,} images, nearly one each, such as "
            f"{some(labels)}. Say where the classes are with {flag}.{as_numbers} {_OVERRULE}"
        )
