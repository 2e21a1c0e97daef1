"""Decides which thumbnails are copies of each other, and which only look alike, as all X-rays or digits do."""

import numpy as np
from numpy.typing import NDArray

from hvdtrain.data.duplicates import alignment, neighbours
from hvdtrain.data.duplicates.neighbours import Indices
from hvdtrain.data.duplicates.sampling import Floats
from hvdtrain.data.duplicates.thumbnails import Thumbnails
from hvdtrain.system import heartbeat

_LEAST_CONTRAST = 8  # grey levels. A flatter image has nothing to be recognised by
_LEAST_SIMILARITY, _LEAST_AGREEMENT = 0.6, 0.88
# An image's room is how much it differs from the last of its neighbours. A copy must differ by far less: first in its
# coarse pattern, and then, once it is aligned, in its edges.
_COARSE_SHARE_OF_ROOM, _FINE_SHARE_OF_ROOM = 0.8, 0.25
_LEAST_ROOM = 0.008  # so that an image with more copies than neighbours still finds the closest ones
_AT_ONCE = 128


def among(thumbnails: Thumbnails) -> Indices:
    """Returns the pairs of near-duplicates as rows of two indices, the lower first. The closest pairs come first."""
    usable = np.flatnonzero(np.ptp(thumbnails, axis=(1, 2)) >= _LEAST_CONTRAST)
    if len(usable) < 2:
        return np.empty((0, 2), np.int64)
    if len(usable) < len(thumbnails):
        thumbnails = thumbnails[usable]
    described = neighbours.descriptors(thumbnails)
    others, similarity = neighbours.nearest(described)
    own_room = (1 - similarity[:, -1]).clip(min=_LEAST_ROOM)
    room = np.minimum(own_room[:, None], own_room[others])
    is_likely = (similarity > _LEAST_SIMILARITY) & (1 - similarity < _COARSE_SHARE_OF_ROOM * own_room[:, None])
    likely = np.column_stack([np.nonzero(is_likely)[0], others[is_likely]])
    agreement = np.empty(len(likely))
    for start in range(0, len(likely), _AT_ONCE):
        agreement[start : start + _AT_ONCE] = _agreement(thumbnails, described, *likely[start : start + _AT_ONCE].T)
        heartbeat.beat()
    is_copy = (agreement > _LEAST_AGREEMENT) & (1 - agreement < _FINE_SHARE_OF_ROOM * room[is_likely])
    ranked = np.sort(usable[likely[is_copy]])[np.argsort(-agreement[is_copy], kind="stable")]
    pairs: Indices = ranked[np.sort(np.unique(ranked, axis=0, return_index=True)[1])]
    return pairs


def _agreement(thumbnails: Thumbnails, described: Floats, copies: Indices, originals: Indices) -> NDArray[np.float64]:
    """Aligns each copy with its original, starting from the window and the flip that fit best."""
    kept, turned = np.einsum("nhv,nwhv->hnw", described[copies, 0], described[originals])
    window = (kept + abs(turned)).argmax(1)
    is_flipped = turned[np.arange(len(window)), window] < 0
    unflipped = np.where(is_flipped[:, None, None], thumbnails[copies, :, ::-1], thumbnails[copies])
    images = unflipped.astype(np.float32), thumbnails[originals].astype(np.float32)
    return alignment.agreement(*images, neighbours.WINDOWS[window])
