"""Adapts a user's map-style Dataset to the `Split` interface that the loaders use."""

import hashlib
import random
import sys
import zlib
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils import _pytree as pytree
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from hvdtrain.data.own.generators import Generators
from hvdtrain.data.own.samples import Sketches
from hvdtrain.data.split import Batch, Collate, Split, collated
from hvdtrain.errors import InputError
from hvdtrain.plan.steps import BatchRequest
from hvdtrain.system import heartbeat
from hvdtrain.system.seeding import seed_generators

_SAMPLED = 16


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


class UserSplit(Split):
    """A user's map-style Dataset. Each sample is loaded with all random generators seeded from that sample's seed."""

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
        self._generators: Generators | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_generators": None}  # a loader finds those of its own copy

    def __len__(self) -> int:
        return len(self._dataset)

    @property
    def owners(self) -> tuple[Any, ...]:
        """The user's objects that decide what a batch holds: the data set and the collate function."""
        return self._dataset, self._collate

    def forget_generators(self) -> None:
        """Makes the next load search the data set for random generators again, since it may have new transforms."""
        self._generators = None

    def targets(self) -> NDArray[np.int64]:
        found = np.asarray(getattr(self._dataset, "targets", ()))
        is_usable = found.shape == (len(self),) and np.issubdtype(found.dtype, np.integer) and found.min() >= 0
        return found.astype(np.int64) if is_usable else super().targets()

    def load(self, request: BatchRequest) -> Batch:
        if self._generators is not None:
            return self._load(request, self._generators)
        before = Generators(*self.owners)
        batch = self._load(request, before)
        self._generators = Generators(*self.owners)
        # A generator that was created during that first load was not seeded, so then load the batch again.
        return batch if len(self._generators) == len(before) else self._load(request, self._generators)

    def _load(self, request: BatchRequest, generators: Generators) -> Batch:
        loaded, opencv = [], sys.modules.get("cv2")
        with generators.preserved():
            for place, index in enumerate(request.indices.tolist()):
                # Validation is seeded too, in case its transforms are random.
                seed = index if request.seeds is None else int(request.seeds[place])
                seed_generators(seed)
                generators.seed(seed)
                if opencv:
                    opencv.setRNGSeed(seed % 2**31)
                with heartbeat.reading(f"sample {index} of {self.title}"):
                    loaded.append(self._dataset[index])
            return collated(loaded, self._collate)

    def probes(self) -> list[BatchRequest]:
        """Returns requests for a few single samples, which are the same for any data set of this length."""
        rows = sorted(random.Random(0).sample(range(len(self)), min(len(self), _SAMPLED)))
        return [BatchRequest(np.array([row])) for row in rows]

    def sketches(self) -> Sketches:
        return Sketches.of(map(self.load, self.probes()))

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
