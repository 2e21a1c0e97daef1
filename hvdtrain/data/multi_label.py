"""--multi-label: each of a source's labels is a set of classes."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hvdtrain.data.formats.label_lists import is_list, parts
from hvdtrain.data.formats.listing import is_number
from hvdtrain.data.formats.source import Source
from hvdtrain.data.tables import tags
from hvdtrain.errors import InputError


class Tags:
    """Of all splits together, which must be read alike."""

    def __init__(self, sources: Sequence[Source], where: str, classes: Sequence[str], *, training: bool) -> None:
        labels = list({name: None for source in sources for name in source.label_names})
        self._of_label = tags.split(labels, where, classes)
        if training and all(len(own) == 1 for own in self._of_label.values()):
            raise InputError(
                f"--multi-label is set, but each image in {where} has one label, such as "
                f"{sources[0].label_names[0]!r}. Add --no-multi-label, or put a | between an image's labels."
            )

    def as_labels(self, source: Source) -> Source:
        """For the class map: the source, as if each tag were a label."""
        names = {tag for label in source.label_names for tag in self._of_label[label]}
        if not names:
            raise InputError(f"No image of {source.name(0)}'s split has a label. Check the label file.")
        view = copy.copy(source)
        view.label_names = sorted(names, key=int if all(map(is_number, names)) else str)
        return view

    def matrix(self, source: Source, class_of_tag: NDArray[np.int64], classes: int) -> Any:
        """Sparse, with a row for each of the source's labels."""
        from scipy.sparse import csr_array

        index = dict(zip(self.as_labels(source).label_names, class_of_tag.tolist(), strict=True))
        rows = [sorted({index[tag] for tag in self._of_label[label]}) for label in source.label_names]
        columns, starts = list(itertools.chain(*rows)), [0, *itertools.accumulate(map(len, rows))]
        return csr_array((np.ones(len(columns), np.float32), columns, starts), (len(rows), classes))


def require_single(sources: Sequence[Source], where: str) -> None:
    if label := next((name for source in sources for name in source.label_names if is_list(name)), None):
        raise InputError(f"The labels of {where} are lists, such as {parts(label)}. Add --multi-label.")
