"""Numbers the groups, such as patients, whose images must stay in one split."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

NO_GROUP = -1


class Groups(NamedTuple):
    of_images: NDArray[np.int32]  # places in `names`, or NO_GROUP
    names: list[str]
    columns: list[str]  # the titles of the columns that they come from


def numbered(columns: Mapping[str, Sequence[str | None]]) -> Groups:
    """Makes one group of the images that share a value in any of the columns, such as a patient or a lesion."""
    # A group takes its name from the column with the fewest values, since a patient has several lesions.
    titles = sorted(columns, key=lambda title: len(set(columns[title])))
    names: list[str] = []
    codes = []
    for title in titles:
        values = sorted(filter(None, set(columns[title])))
        code_of: dict[str | None, int] = {value: code for code, value in enumerate(values, len(names))}
        codes.append(np.array([code_of.get(value, NO_GROUP) for value in columns[title]], np.int32))
        names += [f"{title} {value}" for value in values] if len(codes) > 1 else values
    return Groups(codes[0] if len(codes) == 1 else _merged(np.stack(codes), len(names)), names, titles)


def _merged(codes: NDArray[np.int32], count: int) -> NDArray[np.int32]:
    """Takes a row of codes for each column, and gives each image the lowest code that it is connected with."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    highest = codes.max(axis=0)
    is_known = codes != NO_GROUP
    links = codes[is_known], np.broadcast_to(highest, codes.shape)[is_known]
    _, component = connected_components(coo_array((np.ones(len(links[0]), bool), links), (count, count)), False)
    lowest = np.unique(component, return_index=True)[1][component]
    return np.append(lowest, NO_GROUP)[highest].astype(np.int32)
