"""One folder with all the images: a folder for each class, shards, or images with label files."""

import dataclasses
import itertools
from pathlib import Path

from hvdtrain.data.discovery.layout import Candidate, Layout
from hvdtrain.data.discovery.places import archives_among, holds_data, layout_of, place
from hvdtrain.data.formats import archives as archive_files
from hvdtrain.data.tables.vocabulary import split_in


def recognise(candidate: Candidate) -> Layout | Path:
    root, settings = candidate.path, candidate.settings
    if not (settings.train_labels or settings.val_labels) and (inner := _lone_folder(candidate)):
        return root / inner  # as an archive is often unpacked
    if settings.val_labels and not settings.train_labels:
        return layout_of(candidate, None, place(root, "val", settings))
    layout = layout_of(candidate, place(root, "train", settings, candidate.above), None)
    return dataclasses.replace(layout, is_called_validation=split_in(root.name) in ("val", "test"))


def _lone_folder(candidate: Candidate) -> str | None:
    """The only one that holds data, if none lies beside it."""
    root, (names, files, has_images) = candidate.path, candidate.contents
    archives = archives_among(files)
    if has_images or (archives and archive_files.is_shard(str(root / archives[0]))):
        return None
    if len(names) == 1 and not archives:
        return names[0]
    filled = (name for name in names if holds_data(root / name))
    return found[0] if len(found := list(itertools.islice(filled, 2))) == 1 else None
