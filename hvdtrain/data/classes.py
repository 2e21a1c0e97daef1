"""The class map: a list of names, in which a name's position is its index."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hvdtrain.data.augmentation.preprocessing import Channels
from hvdtrain.data.formats.source import Source
from hvdtrain.data.tables import class_file
from hvdtrain.data.targets.scale import TargetScale
from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.system.text import is_number, some

_UNUSED, _WORDNET_ID = re.compile(r"unused \d+"), re.compile(r"n\d{8}")


class Known(NamedTuple):
    """What the starting weights, or the run that is resumed, already settle about the data."""

    classes: list[str] | None = None
    target_scale: TargetScale | None = None  # if the classes are the names of a regression's targets
    outputs: int | None = None  # of the head, where no names come with it
    pixel_range: tuple[float, ...] | None = None
    predates_pixel_range: bool = False
    classes_of_weights: list[str] | None = None  # even if their head is not kept
    channels_of_weights: Channels | None = None
    range_of_weights: tuple[float, ...] | None = None  # `pixel_range` is that too, unless the user has given another
    stated: frozenset[str] = frozenset()  # the settings that the user has given
    is_resumed: bool = False
    may_overlap: bool = False  # training and validation may share images, since they are only being packed
    held_out: str = ""  # the record of the images that were validated on and not trained on
    predates_groups: bool = False  # a run without such a record has drawn its hold-out from this data, by image
    is_the_runs_data: bool = False  # the flags point at the data that the weights were trained on
    lacking_flags: tuple[str, ...] = ()  # that have named the run's labels, and are not given now
    validation_fingerprint: str | None = None  # of the images that this run has drawn
    is_from_hub: bool = False
    is_single_label: bool = False  # as the user has said, whatever the labels look like
    sorts_as_text: bool = False  # as ImageFolder does, with which Horovod's example began the run


class ClassMap(NamedTuple):
    names: list[str]
    origin: str  # for messages
    aliases: Sequence[list[str]] = ()  # other spellings of all the classes, such as their ids
    counts_from_zero: bool = False  # as the training labels show
    is_from_weights: bool = False  # a fine-tune has taken its numbered labels for the weights' classes


def named(classes: Sequence[str]) -> list[str]:
    """Returns the classes without the placeholders that only fill a larger head."""
    return [name for name in classes if not _UNUSED.fullmatch(name)]


def are_imagenet_ids(classes: Sequence[str]) -> bool:
    return bool(classes) and all(map(_WORDNET_ID.fullmatch, classes))


def order(classes: Sequence[str]) -> str:
    """Describes the order of the classes for a message, by the first three and the last."""
    shown = sorted({0, 1, 2, len(classes) - 1}.intersection(range(len(classes))))
    return ", ".join(f"output {index} is {classes[index]!r}" for index in shown)


def choose(source: Source, file: str | None, own: Sequence[str], known: Known, *, training: bool) -> ClassMap:
    """Returns the class map: from --classes `file`, the weights, the order `own` that the data fixes, or by sorting.

    Other splits may call the classes by the numbers that `source` gives them.
    """
    chosen = _choose(source, file, own, known, training=training)
    id_of = {name: number for number, name in source.names_by_id.items()}
    if not id_of and "0" in source.label_names and "0" not in chosen.names and source.numbers == "unsure":
        return chosen._replace(counts_from_zero=True)
    return chosen._replace(aliases=[*chosen.aliases, [id_of.get(name, "") for name in chosen.names]])


def _choose(source: Source, file: str | None, own: Sequence[str], known: Known, *, training: bool) -> ClassMap:
    labels = source.label_names
    numbers = sorted(map(int, labels)) if all(map(is_number, labels)) else []
    is_count = bool(numbers) and numbers == list(range(len(numbers)))
    if file:
        listed = class_file.read(file, labels)
        return ClassMap(listed.names, file, listed.aliases)
    if known.is_from_hub and are_imagenet_ids(labels) and not are_imagenet_ids(known.classes or ()):
        return ClassMap(list(own) or sorted(labels), "the training set")
    if known.classes and (known.is_resumed or not training):
        origin = "the run" if known.is_resumed else "the hub's model" if known.is_from_hub else "the checkpoint"
        return ClassMap(known.classes, origin)
    if known.sorts_as_text:
        return ClassMap(list(own) or labels, "the training set")
    if known.classes and numbers and _are_indices(numbers, known.classes):
        return ClassMap(known.classes, "the weights", is_from_weights=True)
    if numbers and known.outputs and len(numbers) < known.outputs > numbers[-1] and not (is_count and training):
        return ClassMap(list(map(str, range(known.outputs))), "the model's outputs")
    return ClassMap(list(own) or sorted(labels, key=int if numbers else str), "the training set")


def _are_indices(numbers: list[int], classes: list[str]) -> bool:
    """Returns whether labels that are numbers mean the weights' own classes, when those are fine-tuned.

    Folders 0 to 9 beside a thousand named classes do not: they count up from 0 or 1, and so are a task of their own.
    """
    is_own_count = numbers[0] <= 1 and numbers[-1] - numbers[0] < len(numbers) < len(classes)
    return numbers[-1] < len(classes) and not (is_own_count or all(map(is_number, named(classes))))


def class_indices(source: Source, classes: ClassMap, split: str) -> tuple[NDArray[np.int64], list[str]]:
    """Returns the class index of each of the source's labels, and a notice if numbers were taken as indices."""
    names, origin, labels = classes.names, classes.origin, source.label_names
    are_numbers = all(map(is_number, labels))
    for column in (names, *classes.aliases):
        for spelt in (labels, [str(int(label)) for label in labels]) if are_numbers else (labels,):
            if (counts := Counter(column)).keys() >= set(spelt):
                if twice := [label for label in spelt if counts[label] > 1]:
                    raise InputError(
                        f"{origin} lists {twice[0]} more than once, so it is unclear which class the {split} images of "
                        "that name are. Give each class its own name, or use the classes' indices as labels."
                    )
                indices = {name: index for index, name in enumerate(column)}
                return np.array([indices[label] for label in spelt]), []
    if not are_numbers or all(map(is_number, named(names))):
        unknown = sorted(set(labels) - set(names))
        raise InputError(
            f"The {split} data has a class that is not in {origin}: {some(unknown)}."
            f"{did_you_mean(unknown[0], names)} "
            "Correct its name, or list all classes with --classes FILE."
        )
    numbers = np.array([int(label) for label in labels], object)
    if numbers.max() >= len(names) or (
        source.numbers == "unsure" and numbers.min() > 0 and not classes.counts_from_zero
    ):
        raise InputError(
            f"The {split} labels run from {numbers.min()} to {numbers.max()}, but the classes in {origin} run "
            f"from 0 to {len(names) - 1}. Use the classes' names as labels, or number them from 0. "
            "Or put each class's number before its name, in --classes FILE."
        )
    notice = f"The {split} labels are taken as places in {origin}: 0 is {names[0]}, and so on."
    if classes.is_from_weights:
        notice += " If they are classes of their own, add --new-head."
    return numbers.astype(np.int64), [] if source.numbers == "positions" else [notice]


def for_head(classes: list[str], size: int | None) -> list[str]:
    """Returns a name for each output of a head of that size, with placeholders after the real classes."""
    if size and size < len(classes):
        raise InputError(f"--num-classes is {size}, but there are {len(classes)} classes. Leave the flag out.")
    return classes + [f"unused {index}" if classes else str(index) for index in range(len(classes), size or 0)]
