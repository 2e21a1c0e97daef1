"""Numbers the groups, such as patients, whose images must stay in one split."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hvdtrain.data.formats.vocabulary import group_rank

NO_GROUP = -1


class Groups(NamedTuple):
    of_images: NDArray[np.int32]  # places in `names`, or NO_GROUP
    names: list[str]
    column: str  # the title of the column that they come from


def numbered(columns: Mapping[str, Sequence[str | None]]) -> Groups:
    """Groups the images by the widest of the columns, such as the patient. Where that is empty, the next one counts."""
    titles = sorted(columns, key=lambda title: (group_rank(title), title.lower()))
    values = list(columns[titles[0]])
    for title in titles[1:]:
        values = [known or (own and f"{title} {own}") for known, own in zip(values, columns[title], strict=True)]
    names = sorted(filter(None, set(values)))
    code_of: dict[str | None, int] = {name: code for code, name in enumerate(names)}
    return Groups(np.array([code_of.get(value, NO_GROUP) for value in values], np.int32), names, titles[0])
