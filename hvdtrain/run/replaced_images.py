"""Notices on a resume that image files have been replaced, as far as their sizes show it.

The fingerprint of a split covers all names and labels, but the content of only a few images.
"""

import base64
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from hvdtrain.data.formats.changes import READERS
from hvdtrain.data.images import ImageSplit
from hvdtrain.data.split import Data, most_unreadable
from hvdtrain.errors import InputError
from hvdtrain.system import heartbeat, limits
from hvdtrain.system.text import some

_SIZE = np.dtype("<u2")  # the size's last two bytes are enough to tell files apart
_FILES_FOR_A_THREAD = 500


def _sampled(split: ImageSplit) -> range:
    return range(0, len(split), -(-len(split) // limits.SIZES_COMPARED))


def _image_splits(data: Data) -> dict[str, ImageSplit]:
    splits = {"training": data.train, "validation": data.val}
    return {name: split for name, split in splits.items() if isinstance(split, ImageSplit)}


@heartbeat.doing("working", "reading the sizes of the images")
def sizes(data: Data) -> dict[str, str]:
    """Returns a text for each split that holds the sizes of evenly spread files, for the checkpoint."""
    return {name: _sizes_of(split) for name, split in _image_splits(data).items() if not split.source.archive_names()}


def _sizes_of(split: ImageSplit) -> str:
    def read(indices: range) -> list[int]:
        heartbeat.beat()
        return [split.source.file_size(split.row(index)) for index in indices]

    sampled = _sampled(split)
    batches = (sampled[start : start + _FILES_FOR_A_THREAD] for start in range(0, len(sampled), _FILES_FOR_A_THREAD))
    with ThreadPoolExecutor(READERS, "index") as pool:
        found = np.concatenate(list(pool.map(read, batches)))
    return base64.b64encode(found.astype(_SIZE).tobytes()).decode() if found.any() else ""


def compare(then: Mapping[str, str], now: Mapping[str, str], data: Data, max_unreadable: float) -> list[str]:
    """Returns a notice if a few images have been replaced, as when damaged ones are repaired, and refuses more."""
    notices = []
    for name, split in _image_splits(data).items():
        earlier, present = (np.frombuffer(base64.b64decode(texts.get(name, "")), _SIZE) for texts in (then, now))
        if len(earlier) != len(present):  # other files altogether show in the fingerprint
            continue
        replaced = [split.name(_sampled(split)[place]) for place in np.flatnonzero(earlier != present).tolist()]
        problem = (
            f"Of {len(present):,} {name} images that were compared, {len(replaced):,} have been replaced since the "
            f"run was saved: {some(replaced)}."
        )
        if len(replaced) > most_unreadable(len(present), max_unreadable):
            raise InputError(
                f"{problem} Restore them to resume, or use another --output. If they were repaired, raise "
                "--max-unreadable."
            )
        if replaced:
            notices.append(problem)
    return notices
