"""One split: a folder for each class, shards, or images with a label file."""

from pathlib import Path

from hvdtrain.data.sources.layout import Candidate, Layout
from hvdtrain.data.sources.places import archives_among, layout_of, place


def recognise(candidate: Candidate) -> Layout | Path:
    root, settings, (folders, files, has_images) = candidate.path, candidate.settings, candidate.contents
    if len(folders) == 1 and not (has_images or archives_among(files) or settings.train_labels or settings.val_labels):
        return root / folders[0]  # as an archive is often unpacked
    if settings.val_labels and not settings.train_labels:
        return layout_of(candidate, None, place(root, "val", settings))
    return layout_of(candidate, place(root, "train", settings), None)
