"""Joins near-duplicates into clusters, which a split treats as it treats groups."""

import numpy as np
from numpy.typing import NDArray

from hvdtrain.data.duplicates.neighbours import Indices
from hvdtrain.system import limits

_FEWEST_CLUSTERS = 4


def joined(codes: NDArray[np.integer], pairs: Indices) -> Indices:
    """Merges the groups that pairs connect. Both the given codes and the returned ones count from 0 without gaps.

    A chain of pairs, as in the frames of a video, could tie a whole data set together. So the closest pairs are taken
    first, and no cluster takes in more than a quarter of the groups, or more than a fixed number.
    """
    count = int(codes.max(initial=-1)) + 1
    largest = min(max(2, count // _FEWEST_CLUSTERS), limits.DUPLICATE_CLUSTER)
    cluster_of, members = np.arange(count), dict[int, list[int]]()
    for pair in codes[pairs].tolist():
        one, other = sorted(cluster_of[pair].tolist())
        together = members.get(one, [one]) + members.get(other, [other])
        if one != other and len(together) <= largest:
            members[one], cluster_of[together] = together, one
            members.pop(other, None)
    return np.unique(cluster_of[codes], return_inverse=True)[1]
