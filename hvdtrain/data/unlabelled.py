"""The images that `predict` answers for, which need no labels."""

import contextlib
import os
from collections.abc import Iterable

import numpy as np
import torch

from hvdtrain.data import pixel_checks, preparing
from hvdtrain.data.augmentation.preprocessing import Preprocessing
from hvdtrain.data.classes import Known
from hvdtrain.data.discovery import places
from hvdtrain.data.discovery.layout import Pixels
from hvdtrain.data.discovery.request import NoLabels
from hvdtrain.data.formats import archives, index_cache
from hvdtrain.data.formats.listing import Listing, is_image_or_array
from hvdtrain.data.formats.shard_index import ShardScan
from hvdtrain.data.formats.source import Source
from hvdtrain.data.manifest import Manifest, Part
from hvdtrain.data.opening import passed_over
from hvdtrain.data.split import Batch, Split
from hvdtrain.data.targets.one_label import OneLabel
from hvdtrain.errors import InputError
from hvdtrain.plan.steps import BatchRequest
from hvdtrain.storage.access import Storage
from hvdtrain.storage.cache import Cache, Piece
from hvdtrain.storage.tree import Tree
from hvdtrain.system import heartbeat
from hvdtrain.system.notices import Notices


def shard_scans(tree: Tree) -> list[ShardScan]:
    """Returns the work on shards at an address that opening these images needs, for the workers to share."""
    folder, named = (tree.parent, [tree.name]) if tree.is_file() else (tree, [])
    names = places.remote_shards(folder, named)
    return archives.scans(folder, names, None) if names else []


def _source(tree: Tree, storage: Storage) -> Source:
    if tree.is_file() and is_image_or_array(tree.name):
        index = index_cache.cached(("one image", tree), lambda: Listing(tree.parent, [tree.name], [""]))
        return archives.source_of(tree.parent, index, storage)
    with contextlib.suppress(NoLabels):
        if tree.is_folder():
            return places.unlabelled(tree, (), storage)
        if archives.is_archive(tree.name):
            return places.unlabelled(tree.parent, (tree.name,), storage)
    raise InputError(f"{tree} holds no images. Name a folder of them, a tar or Parquet file, or one image.")


class Unlabelled(Split):
    """A split whose batches have, in place of targets, their rows and for each why it could not be read, or None."""

    @heartbeat.doing("working", "listing the images")
    def __init__(self, tree: Tree, storage: Storage, preprocessing: Preprocessing, known: Known) -> None:
        source, notices = _source(tree, storage), Notices()
        manifest = Manifest(str(tree), Pixels(), val=Part(source))
        self.notices: list[str] = []
        notices.show_with(self.notices.append)
        preprocessing = pixel_checks.settled(manifest, preprocessing, known, notices, training=False)
        self.preprocessing = preprocessing
        self.passed_over = passed_over([source])
        self._root = os.path.join(str(source.root), "")
        self.images = preparing.for_scoring(source, OneLabel(np.zeros(1, np.int64)), preprocessing, skips=True)

    def __len__(self) -> int:
        return len(self.images)

    def name(self, row: int) -> str:
        return self.images.name(row).removeprefix(self._root)

    @property
    def cache(self) -> Cache | None:
        return self.images.cache

    def pieces(self, request: BatchRequest) -> Iterable[Piece]:
        return self.images.pieces(request)

    def fingerprint(self) -> str:
        return self.images.fingerprint()

    def load(self, request: BatchRequest) -> Batch:
        rows = request.indices.tolist()
        singles = [self.images.load(BatchRequest(np.array([row]))) for row in rows]
        problems = [
            single.skipped[0].removeprefix(f"{self.images.name(row)}: ") if single.skipped else None
            for row, single in zip(rows, singles, strict=True)
        ]
        return Batch(torch.cat([single.inputs for single in singles]), (rows, problems), problems.count(None))

    def to_device(self, batch: Batch, device: torch.device) -> Batch:
        return self.images.to_device(batch, device)
