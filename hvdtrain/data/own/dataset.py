"""Adapts a user's map-style Dataset to the `Split` interface that the loaders use."""

import hashlib
import zlib
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils import _pytree as pytree
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from hvdtrain.data.own.generators import Generators
from hvdtrain.data.own.seeded import SeededSplit, seed_sample
from hvdtrain.data.split import Batch, Collate, collated
from hvdtrain.errors import InputError
from hvdtrain.plan.steps import BatchRequest
from hvdtrain.system import heartbeat


def wrapped(dataset: Any) -> list[Any]:
    """Returns the data sets directly inside a ConcatDataset or a Subset, and none for any other data set."""
    if isinstance(dataset, ConcatDataset):
        return dataset.datasets
    return [dataset.dataset] if isinstance(dataset, Subset) else []


def _selection(dataset: Any) -> int:
    checksum = zlib.crc32(repr([_selection(inner) for inner in wrapped(dataset)]).encode())
    for name in ("indices", "targets"):
        listed = getattr(dataset, "__dict__", {}).get(name)
        if isinstance(listed, torch.Tensor | np.ndarray) and listed.ndim == 1:
            listed = listed.tolist()
        if isinstance(listed, list) and set(map(type, listed)) <= {int}:
            checksum = zlib.crc32(repr(listed).encode(), checksum)
    return checksum


class UserSplit(SeededSplit):
    """A user's map-style Dataset."""

    def __init__(self, dataset: Any, name: str, collate: Collate | None = None) -> None:
        if isinstance(dataset, IterableDataset) or not all(
            hasattr(dataset, method) for method in ("__len__", "__getitem__")
        ):
            raise InputError(
                f"{name} is a {type(dataset).__name__}, but should be an IterableDataset, or a data set with __len__ "
                "and __getitem__. For a DataLoader, pass its .dataset."
            )
        if len(dataset) == 0:
            raise InputError(f"{name} is empty. Pass a data set with samples in it.")
        self._dataset, self.title, self._collate = dataset, name, collate

    def __len__(self) -> int:
        return len(self._dataset)

    @property
    def owners(self) -> tuple[Any, ...]:
        """The user's objects that decide what a batch holds: the data set and the collate function."""
        return self._dataset, self._collate

    def targets(self) -> NDArray[np.int64]:
        found = np.asarray(getattr(self._dataset, "targets", ()))
        is_usable = found.shape == (len(self),) and np.issubdtype(found.dtype, np.integer) and found.min() >= 0
        return found.astype(np.int64) if is_usable else super().targets()

    def _load(self, request: BatchRequest, generators: Generators) -> Batch:
        loaded = []
        for place, index in enumerate(request.indices.tolist()):
            seed_sample(request, place, generators)
            with heartbeat.reading(f"sample {index} of {self.title}"):
                loaded.append(self._dataset[index])
        return collated(loaded, self._collate)

    def selection(self) -> int:
        """Returns a checksum of the data set's `indices` and `targets` lists, which say what samples and classes it
        has.
        """
        return _selection(self._dataset)

    def fingerprint(self) -> str:
        """Identifies the data set by its length and a few integer targets.

        Floats can differ in their last bits by CPU.
        """
        digest = hashlib.sha256()
        for request in self.probes():
            for target in pytree.tree_leaves(self.load(request).inputs.targets()):
                if isinstance(target, torch.Tensor) and not target.is_floating_point():
                    digest.update(target.cpu().numpy().tobytes())
        return f"{len(self)} samples, {digest.hexdigest()[:12]}"
