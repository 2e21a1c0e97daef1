"""Which images are for training, validation and testing."""

import contextlib
import dataclasses
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hvdtrain.data import held_out
from hvdtrain.data.discovery.labelling import NoLabels
from hvdtrain.data.discovery.layout import DataSettings, Layout
from hvdtrain.data.discovery.nearby_tables import FEWEST_FOR_A_PATTERN
from hvdtrain.data.discovery.places import Place
from hvdtrain.data.formats.listing import is_number
from hvdtrain.data.formats.source import Source
from hvdtrain.data.tables import class_file
from hvdtrain.errors import InputError
from hvdtrain.plan import randomness
from hvdtrain.storage import remote_tree


class Part(NamedTuple):
    source: Source
    rows: NDArray[np.int32] | None = None  # if not all


@dataclasses.dataclass
class Parts:
    train: Part | None = None
    val: Part | None = None
    test: Part | None = None
    notices: list[str] = dataclasses.field(default_factory=list)

    @property
    def sources(self) -> list[Source]:
        return list(dict.fromkeys(part.source for part in (self.train, self.val, self.test) if part))


def hold_out(labels: NDArray[np.integer], share: float) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Rows to train on and rows to validate on. A class of two images or more has some on each side.

    The seed is its own, not --seed, so that runs with different seeds are scored on the same images.
    """
    shuffled = randomness.permutation(randomness.derive("hold-out"), len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    is_held, start = np.zeros(len(labels), bool), 0
    for count in np.bincount(labels).tolist():
        is_held[by_class[start : start + max(0, min(max(1, round(count * share)), count - 1))]] = True
        start += count
    return np.flatnonzero(~is_held).astype(np.int32), np.flatnonzero(is_held).astype(np.int32)


def _first_sentence(error: Exception) -> str:
    return str(error).partition(". ")[0]


def unscored_test(error: InputError, given: DataSettings) -> str:
    """A competition's test images have no labels, so only a test split that was asked for must be usable."""
    if given.test_dir:
        raise error
    return f"The test split will not be scored: {_first_sentence(error)}."


def _found_test(source: Source) -> Part:
    """Shards often have a placeholder where a test split's labels are kept secret."""
    if len(source.label_names) == 1 and len(source) >= FEWEST_FOR_A_PATTERN and source.shards():
        raise NoLabels("all its images have the same label")
    return Part(source)


def _numbered_classes(scored: Source | None, given: DataSettings) -> int:
    """How many there are, if that shows without the training labels. Or else 0."""
    if given.multi_label or (not all(map(is_number, scored.label_names)) if scored else given.hold_out):
        return 0
    if given.classes:  # its own numbers may not count from 0
        listed = class_file.read(given.classes)
        numbers = (sorted(map(int, x)) for x in (listed.names, *listed.aliases) if all(map(is_number, x)))
        return len(listed.names) * all(own == list(range(len(own))) for own in numbers)
    if given.num_classes:
        return given.num_classes
    names = scored.label_names if scored else []
    return len(names) * (names == list(map(str, range(len(names)))))


def _training_source(layout: Layout, given: DataSettings, parts: Parts, *, training: bool) -> Source:
    assert layout.train
    if not isinstance(layout.train, Place):
        return layout.train()
    place = layout.train.only("train") if parts.val else layout.train
    if not (training and remote_tree.holding(place.folder)):
        return place()
    scored = parts.val.source if parts.val else None
    with contextlib.suppress(NoLabels):
        scored = scored or (layout.val() if layout.val else None)
    return place.streamed(_numbered_classes(scored, given))


def open_parts(layout: Layout, given: DataSettings, *, training: bool, needs_classes: bool) -> Parts:
    """For scoring, the training images are opened only if validation is among them or needs their classes."""
    parts = Parts()
    if layout.val and not (layout.may_lack_val and layout.train):
        parts.val = Part(layout.val())
    if layout.train and (training or needs_classes or not parts.val):
        source = _training_source(layout, given, parts, training=training)
        own = {split: Part(source, rows) for split, rows in source.splits().items()}
        parts.train = own.get("train") if own else Part(source)
        parts.val = parts.val or own.get("val") or own.pop("test", None)
        parts.test = own.get("test") if training else None
    if layout.val and layout.may_lack_val and layout.train and (training or not parts.val):
        try:  # the test folder stands in, unless the training table has a validation split
            test = _found_test(layout.val())
            parts.val, parts.test = (parts.val, test) if parts.val else (test, None)
        except NoLabels as error:
            parts.notices.append(unscored_test(error, given))
    if training and not parts.train:
        raise InputError(
            f"There is nothing to train on in {layout.description}. Give --train-dir, or --data with train/. "
            "If its folders are classes, add --class-folders top."
        )
    try:
        if training and layout.test:
            parts.test = Part(layout.test()) if given.test_dir else _found_test(layout.test())
    except InputError as error:
        parts.notices.append(unscored_test(error, given))
    return parts


def with_hold_out(parts: Parts, share: float, recorded: str, *, training: bool, by_class: bool) -> Parts:
    """Holds out the images that a run has `recorded` if most of them are here, and otherwise a share of each class.

    Sets of labels are too many and too rare for a share of each, so those are not split `by_class`.
    """
    if parts.val or not (parts.train and (share or recorded)):
        return parts
    source, rows = parts.train
    rows = np.arange(len(source), dtype=np.int32) if rows is None else rows
    labels = source.labels()[rows] * by_class
    is_held, count = held_out.find(recorded, source) if recorded else (np.zeros(len(source), bool), 0)
    is_held = is_held[rows]
    if (found := int(is_held.sum())) and 2 * found >= count:
        if training and share:  # a class that is new gets its share
            new = np.flatnonzero(~np.isin(labels, labels[is_held]))
            is_held[new[hold_out(labels[new], share)[1]]] = True
        notice = f"The weights' run has held out {count:,} images, and the {found:,} of them that are here are " + (
            "held out again. --hold-out draws anew." if training else "scored. To score all, use --val-dir."
        )
    elif share:
        is_held = np.isin(np.arange(len(rows)), hold_out(labels, share)[1])
        whose = "each class" if by_class else "all"
        notice = f"There is no validation split, so {is_held.sum():,} images ({share:.0%} of {whose}) are held out" + (
            ". Give --val-dir, or change --hold-out." if training else " and scored. To score all, use --val-dir."
        )
    else:
        return parts
    val = Part(source, rows[is_held]) if is_held.any() else None
    return Parts(Part(source, rows[~is_held]), val, parts.test, [*parts.notices, notice])
