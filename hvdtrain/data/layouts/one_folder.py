"""One folder with all the images: a folder for each class, shards, or images with label files.

It is the layout of any folder that no other layout recognises.
"""

import dataclasses
import itertools

from hvdtrain.data.discovery.layout import Candidate, Layout
from hvdtrain.data.discovery.places import holds_data, layout_of, place
from hvdtrain.data.formats import archives
from hvdtrain.data.formats.vocabulary import split_mentioned
from hvdtrain.storage.tree import Tree


def recognise(candidate: Candidate) -> Layout | Tree:
    root, settings = candidate.tree, candidate.settings
    if not (settings.train_labels or settings.val_labels) and (inner := _only_folder_with_data(candidate)):
        return root / inner  # as an archive is often unpacked
    if settings.val_labels and not settings.train_labels:
        return layout_of(candidate, None, place(candidate, root, "val"))
    layout = layout_of(candidate, place(candidate, root, "train"))
    return dataclasses.replace(layout, is_named_as_validation=split_mentioned(root.name) in ("val", "test"))


def _only_folder_with_data(candidate: Candidate) -> str | None:
    root, shards = candidate.tree, candidate.archives
    if candidate.has_images or (shards and archives.is_shard(root / shards[0])):
        return None
    if len(candidate.folders) == 1 and not shards:
        return candidate.folders[0]
    with_data = list(itertools.islice((name for name in candidate.folders if holds_data(root / name)), 2))
    return with_data[0] if len(with_data) == 1 else None
