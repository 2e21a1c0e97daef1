"""The interface through which the training and evaluation loops read any data set, and the batches that they get."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate

from hvdtrain.data.augmentation.preprocessing import Preprocessing
from hvdtrain.data.targets.scale import TargetScale
from hvdtrain.errors import InputError
from hvdtrain.plan.steps import BatchRequest
from hvdtrain.storage.cache import Cache, Piece
from hvdtrain.system.device import moved

Collate = Callable[[list[Any]], Any]
_TARGET_KEYS = ("target", "targets", "label", "labels")


class Batch(NamedTuple):
    """The inputs and targets of some samples, and a record of those that could not be read."""

    inputs: Any
    targets: Any
    size: int
    skipped: tuple[str, ...] = ()  # unreadable images, each with its reason
    gaps: tuple[int, ...] = ()  # their places in the request
    has_negative_target: bool = False  # such as -100, which tells torch's losses to ignore a sample
    rows: NDArray[np.int64] | None = None  # the indices of the readable ones, if they are hvdtrain's own images


class Loadable(ABC):
    """Anything on which a loader process can do work for a request of sample indices."""

    @property
    def cache(self) -> Cache | None:
        """The disk cache through which remote data is read, or None for local data."""
        return None

    def pieces(self, request: BatchRequest) -> Iterable[Piece]:
        """Lists the parts of remote files that must be in the cache before the request can be loaded."""
        return ()

    @abstractmethod
    def load(self, request: BatchRequest) -> Any: ...


class Split(Loadable):
    """A data set whose samples have indices. A request gives the same batch in any process and at any time."""

    needs_thread = False  # whether `to_device` keeps the host too long to run in the training thread

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def load(self, request: BatchRequest) -> Batch: ...

    @abstractmethod
    def fingerprint(self) -> str:
        """Returns a short text that tells this data from other data, and stays the same if the data is moved."""

    def name(self, index: int) -> str:
        return str(index)

    def unique_name(self, index: int) -> str:
        """Returns what a manifest calls the sample, so that the tables of a run can be joined to one."""
        return self.name(index)

    def keys(self) -> list[bytes]:
        """Returns a name for each sample by which another run on the same data knows it, wherever the data lies."""
        data = self.fingerprint().encode()
        return [b"%s:%d" % (data, index) for index in range(len(self))]

    def targets(self) -> NDArray[np.int64]:
        """Returns the class of every sample, or for images its target's code, without loading the samples."""
        raise InputError(
            "Balancing and weighing classes need each sample's class beforehand. "
            "Give train_data a list of them called .targets, as torchvision's data sets have."
        )

    def class_counts(self, classes: int) -> NDArray[np.int64]:
        return np.bincount(self.targets(), minlength=classes)

    def strata(self) -> NDArray[np.int64]:
        """Returns, for each sample, the class under which `--sampling balanced` draws it."""
        return self.targets()

    def thumbnail(self, index: int, side: int) -> Any:
        """Returns a small PIL image of a sample for the report, or None if the samples are not known to be images."""

    def shard_sizes(self) -> NDArray[np.int64] | None:
        """Returns how many consecutive samples each shard holds, or None if the data is not in shards."""
        return None

    def to_device(self, batch: Batch, device: torch.device) -> Batch:
        """Starts copying a batch to the device, and does the last part of its preprocessing there."""
        batch = moved(batch, device)
        return batch._replace(targets=batch.inputs.targets()) if isinstance(batch.inputs, Collated) else batch


StoredAs = Literal["files", "jpeg pack", "other"]
SplitT = TypeVar("SplitT", bound=Split, covariant=True)


def most_unreadable(images: int, share: float) -> int:
    """Returns how many of a split's images may be unreadable before --max-unreadable ends the command."""
    return math.ceil(images * share)


@dataclass(frozen=True)
class Data(Generic[SplitT]):
    """An opened data set: its training, validation and test splits, its classes, and what to tell the user of it."""

    train: SplitT | None
    val: SplitT | None
    classes: list[str]
    description: str
    is_demo: bool = False
    notices: Sequence[str] = ()
    stored_as: StoredAs = "other"
    test: SplitT | None = None
    passed_over: Mapping[str, int] = field(default_factory=dict)  # files that are no images, by their extension
    preprocessing: Preprocessing | None = None  # of hvdtrain's own images, with all that the data has settled
    overlap: str = ""  # why it must not be trained on, if its splits share images or groups
    is_numbered: bool = False  # whether its labels are numbers, which are then indices into the model's head
    held_out: str = ""  # a record of the validation images, if they were picked from among the training images
    target_scale: TargetScale | None = None  # with --regression, whose targets `classes` then names
    # A code for each validation image, which those of one group or one cluster of near-duplicates share. None if all
    # are alone.
    val_groups: NDArray[np.int64] | None = None
    # The indices of the validation images that have a near-duplicate in training. None if nobody has looked.
    twins: NDArray[np.int64] | None = None

    @property
    def splits(self) -> dict[str, SplitT]:
        """The splits that this data set has, under the names "training", "validation" and "test"."""
        named = {"training": self.train, "validation": self.val, "test": self.test}
        return {name: split for name, split in named.items() if split}

    def fingerprints(self) -> dict[str, str | None]:
        return dict.fromkeys(("training", "validation", "test")) | {n: x.fingerprint() for n, x in self.splits.items()}


class Collated(NamedTuple):
    """A batch of the user's own samples as their collate function has made it: one value, a tuple or a dict."""

    whole: Any

    def _target_key(self) -> Any:
        if isinstance(self.whole, Mapping):
            return next((key for key in _TARGET_KEYS if key in self.whole), None)
        return -1 if isinstance(self.whole, list | tuple) and len(self.whole) > 1 else None

    def targets(self) -> Any:
        return None if (key := self._target_key()) is None else self.whole[key]

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        """Returns the model's positional and keyword arguments, which are all of the batch but its target."""
        key = self._target_key()
        if isinstance(self.whole, Mapping):
            rest = {name: value for name, value in self.whole.items() if name != key}
            return (list(rest.values()), {}) if len(rest) == 1 else ([], rest)
        return list(self.whole[:key]) if isinstance(self.whole, list | tuple) else [self.whole], {}


def collated(samples: list[Any], collate: Collate | None) -> Batch:
    whole = (collate or default_collate)(samples)
    # Tokenizers return mappings of their own, in which torch would not look for tensors to move.
    inputs = Collated(dict(whole) if isinstance(whole, Mapping) else whole)
    targets = inputs.targets()
    is_whole_numbers = isinstance(targets, torch.Tensor) and not (targets.is_floating_point() or targets.is_complex())
    return Batch(inputs, None, len(samples), has_negative_target=is_whole_numbers and bool((targets.long() < 0).any()))
