"""Watches a run's training images for wrong labels, and writes what it has found when the run ends."""

from pathlib import Path

from hvdtrain.data.formats.source import Source
from hvdtrain.data.loading.gpu_decode import images_of
from hvdtrain.data.targets.base import ClassTargets
from hvdtrain.reporting import suspects
from hvdtrain.reporting.mistakes import THUMBNAILS
from hvdtrain.run.assembly import Components
from hvdtrain.step.margins import Margins
from hvdtrain.storage.remote_tree import RemoteTree


def margins_of(components: Components) -> Margins | None:
    """Returns what keeps the margins, if the run trains classes on images that have names."""
    images, form = images_of(components.data.train), components.task.form
    return Margins(len(images), form, components.team) if images and issubclass(form, ClassTargets) else None


def _is_at_hand(source: Source, row: int) -> bool:
    """An image in remote Parquet costs its whole row group, unless that is in the cache."""
    if not (source.needs_cache and source.cache and isinstance(source.root, RemoteTree)):
        return True
    return all(map(source.cache.has, source.pieces([row])))


def write(folder: Path, margins: Margins, components: Components) -> None:
    images, classes, found = images_of(components.data.train), components.data.classes, margins.suspects()
    assert images and isinstance(images.encoding, ClassTargets)
    rows = found.rows[: suspects.MOST_ROWS].tolist()
    labels = images.source.labels_at_hand([images.row(row) for row in rows])
    names = {row: images.unique_name(row) for row in sorted(rows[: len(labels)])}  # in order, a shard at a time
    listed: list[suspects.Suspect] = []

    def spelt(indices: list[int]) -> str:
        return "|".join(classes[index] if index < len(classes) else str(index) for index in indices)

    for row, label, score, rival in zip(rows, labels, found.scores, found.rivals, strict=False):
        own = images.encoding.values_of(int(images.encoding.code_of_label[label]))
        suggested = images.encoding.corrected(own, int(rival))
        is_at_hand = len(listed) < THUMBNAILS and _is_at_hand(images.source, images.row(row))
        listed.append(suspects.Suspect(row, names[row], spelt(own), spelt(suggested), float(score), is_at_hand))
    if listed:
        suspects.write(folder, listed, images, doubted=int((found.scores > 0).sum()))
