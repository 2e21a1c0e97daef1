"""Lists the pairs of near-duplicates that `check-data` reports."""

from typing import NamedTuple

import numpy as np

from hvdtrain.data.duplicates.search import search
from hvdtrain.data.images import ImageSplit
from hvdtrain.data.manifest import Part
from hvdtrain.data.split import Data


class Pair(NamedTuple):
    """Two near-duplicates. If they are in different splits, `file` is the one that is scored."""

    file: str
    other: str
    joins_splits: bool


def find(data: Data[ImageSplit]) -> list[Pair]:
    """Returns the pairs within and between all splits, the closest first. Images are named as in a manifest."""
    parts = {title: Part(split.source, split.rows) for title, split in data.splits.items()}
    pairs = np.sort(search(list(parts.values())).within(*parts.values()))
    names, titles = list[str](), list[str]()
    for title, part in parts.items():
        of_source = list(part.source.unique_names())
        names += [of_source[row] for row in part.all_rows.tolist()]
        titles += [title] * len(part.all_rows)
    return [Pair(names[later], names[first], titles[later] != titles[first]) for first, later in pairs.tolist()]
