"""Images to predict."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from hvdtrain.data.augmentation.transforms import Preprocessing
from hvdtrain.data.classes import Known
from hvdtrain.data.discovery.places import images_in
from hvdtrain.data.formats import archives, index
from hvdtrain.data.formats.listing import Listing, is_image
from hvdtrain.data.formats.stored import indexed
from hvdtrain.data.opening import as_validated, passed_over, with_pixel_range
from hvdtrain.data.split import Batch, Split
from hvdtrain.data.targets.one_label import OneLabel
from hvdtrain.errors import InputError
from hvdtrain.plan.steps import BatchRequest
from hvdtrain.storage import remote_tree
from hvdtrain.storage.cache import Cache, Piece
from hvdtrain.system import files, heartbeat


def _scan(path: Path) -> Listing:
    if path.is_dir() or archives.is_archive(path.name):
        listing = images_in(*((str(path), ()) if path.is_dir() else (str(path.parent), (path.name,))), labelled=False)
    else:
        listing = Listing(str(path.parent), [path.name] if is_image(path.name) else [])
    if not listing.names:
        raise InputError(f"{path} holds no images. Name a folder of them, a tar or Parquet file, or one image.")
    listing.labels = [""] * len(listing.names)
    return listing


class Unlabelled(Split):
    """A batch's targets are its rows, and for each the reason why it could not be read, or None."""

    @heartbeat.doing("working", "listing the images")
    def __init__(self, path: str, of_model: Preprocessing, known: Known) -> None:
        if not os.path.exists(path := remote_tree.folder_for(path, "The path")):
            raise files.missing(path, "The path")
        where = Path(path).absolute()
        root = str(where if where.is_dir() else where.parent)
        with remote_tree.naming_addresses():
            source = indexed(root, index.cached(("unlabelled", str(where)), lambda: _scan(where)))
        self._root = os.path.join(remote_tree.shown(root) if remote_tree.holding(root) else root, "")
        of_model, self.notices = with_pixel_range(of_model, [source], known)
        self.passed_over = passed_over([source])
        self._images = as_validated(source, OneLabel(np.zeros(1, np.int64)), of_model, skips=True)

    def __len__(self) -> int:
        return len(self._images)

    def name(self, row: int) -> str:
        return self._images.name(row).removeprefix(self._root)

    @property
    def cache(self) -> Cache | None:
        return self._images.cache

    def pieces(self, request: BatchRequest) -> Iterable[Piece]:
        return self._images.pieces(request)

    def fingerprint(self) -> str:
        return self._images.fingerprint()

    def load(self, request: BatchRequest) -> Batch:
        rows = request.indices.tolist()
        singles = [self._images.load(BatchRequest(np.array([row]))) for row in rows]
        problems = [
            single.skipped[0].removeprefix(f"{self._images.name(row)}: ") if single.skipped else None
            for row, single in zip(rows, singles, strict=True)
        ]
        return Batch(torch.cat([single.inputs for single in singles]), (rows, problems), problems.count(None))

    def to_device(self, batch: Batch, device: torch.device) -> Batch:
        return self._images.to_device(batch, device)
