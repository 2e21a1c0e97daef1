"""The class map: a list of names, in which a name's position is its index."""

import re
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from hvdtrain.data.indexing.listing import SYNSET, composed, is_number, some
from hvdtrain.data.sources.base import Source
from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.system.files import read_text

_HEADER = re.compile(r"(class|label|synset|wnid|name|categor(y|ie))e?s?([ _]?names?)?:?", re.IGNORECASE)


def read_class_file(path: str, in_data: list[str] | None = None) -> list[str]:
    """One name a line. A synset may be followed by its description."""
    lines = [line.strip(" \t\xa0,;").strip('"') for line in composed(read_text(path, "--classes")).split("\n")]
    names = [synset[0] if (synset := SYNSET.match(line)) else line for line in lines if line and line[0] != "#"]
    if names and in_data and _HEADER.fullmatch(names[0]) and names[0] not in in_data:
        del names[0]
    if not names:
        raise InputError(f"--classes {path} is empty. List one class a line, in index order.")
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"--classes {path} lists {twice[0]} more than once. Give each class one line.")
    return names


def class_indices(source: Source, classes: list[str], split: str, origin: str) -> tuple[NDArray[np.int64], list[str]]:
    """The class index of each of the source's labels, and a notice if numbers were taken as indices."""
    indices = {name: index for index, name in enumerate(classes)}
    labels = source.label_names
    if not (unknown := [label for label in labels if label not in indices]):
        return np.array([indices[label] for label in labels]), []
    if source.numbers == "names" or not all(map(is_number, labels)) or all(map(is_number, classes)):
        raise InputError(
            f"The {split} data has a class that is not in {origin}: {some(unknown)}."
            f"{did_you_mean(unknown[0], classes)} "
            "Correct its name, or list all classes with --classes FILE."
        )
    numbers = np.array([int(label) for label in labels])
    if numbers.max() >= len(classes) or (source.numbers == "unsure" and numbers.min() > 0):
        raise InputError(
            f"The {split} labels run from {numbers.min()} to {numbers.max()}, but the classes in {origin} run "
            f"from 0 to {len(classes) - 1}. Use the classes' names as labels, or number them from 0."
        )
    notice = f"The {split} labels are taken as places in {origin}: 0 is {classes[0]}, and so on."
    return numbers, [notice] if source.numbers == "unsure" else []


def for_head(classes: list[str], size: int | None) -> list[str]:
    """A name for each output of a head of that size."""
    if size and size < len(classes):
        raise InputError(f"--num-classes is {size}, but there are {len(classes)} classes. Leave the flag out.")
    return classes + [f"unused {index}" if classes else str(index) for index in range(len(classes), size or 0)]
