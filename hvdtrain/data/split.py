"""What the loops need of a data set, and a user's own data set in that form."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate

from hvdtrain.errors import InputError
from hvdtrain.plan.steps import BatchRequest
from hvdtrain.storage.cache import Cache, Piece
from hvdtrain.system.device import moved

Collate = Callable[[list[Any]], Any]
_TARGET_KEYS = ("target", "targets", "label", "labels")


class Batch(NamedTuple):
    inputs: Any
    targets: Any
    size: int
    skipped: tuple[str, ...] = ()  # unreadable images, each with its reason
    gaps: tuple[int, ...] = ()  # their places in the request
    has_negative_target: bool = False  # as torch's losses take for "ignore this one"


class Loadable(ABC):
    """What a loader can work on."""

    @property
    def cache(self) -> Cache | None:
        """If it is read through one."""
        return None

    def pieces(self, request: BatchRequest) -> Iterable[Piece]:
        """What that should hold before the request is loaded."""
        return ()

    @abstractmethod
    def load(self, request: BatchRequest) -> Any: ...


class Split(Loadable):
    """Numbered samples. What `load` returns depends on its argument alone, in any process."""

    needs_thread = False  # whether `to_device` keeps the host too long to run in the training thread

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def load(self, request: BatchRequest) -> Batch: ...

    @abstractmethod
    def fingerprint(self) -> str:
        """Tells this data from other data, wherever it lies."""

    def name(self, index: int) -> str:
        return str(index)

    def targets(self) -> NDArray[np.int64]:
        """Each sample's class, without loading it."""
        raise InputError(
            "Balancing and weighing classes need each sample's class beforehand. "
            "Give train_data a list of them called .targets, as torchvision's data sets have."
        )

    def class_counts(self, classes: int) -> NDArray[np.int64]:
        return np.bincount(self.targets(), minlength=classes)

    def strata(self) -> NDArray[np.int64]:
        """For each sample, the class as which it is drawn by a balanced sampling."""
        return self.targets()

    def thumbnail(self, index: int, side: int) -> Any:
        """A PIL image, if the sample is known to be one."""

    def shard_sizes(self) -> NDArray[np.int64] | None:
        """How many neighbouring samples each shard holds, if it has shards."""
        return None

    def to_device(self, batch: Batch, device: torch.device) -> Batch:
        """Starts the copy, and the last part of preprocessing, which runs there."""
        batch = moved(batch, device)
        return batch._replace(targets=batch.inputs.targets()) if isinstance(batch.inputs, Collated) else batch


Storage = Literal["files", "jpeg pack", "other"]
SplitT = TypeVar("SplitT", bound=Split, covariant=True)


def most_unreadable(images: int, share: float) -> int:
    return math.ceil(images * share)


@dataclass(frozen=True)
class Data(Generic[SplitT]):
    train: SplitT | None
    val: SplitT | None
    classes: list[str]
    description: str
    is_demo: bool = False
    notices: Sequence[str] = ()
    stored_as: Storage = "other"
    test: SplitT | None = None
    passed_over: Mapping[str, int] = field(default_factory=dict)  # files that are no images, by their extension
    pixel_range: tuple[float, ...] | None = None  # of its deep images
    is_numbered: bool = False  # its labels are
    held_out: str = ""  # a record of the validation images, if they were picked from among the training images

    @property
    def splits(self) -> dict[str, SplitT]:
        """Those that there are."""
        named = {"training": self.train, "validation": self.val, "test": self.test}
        return {name: split for name, split in named.items() if split}

    def fingerprints(self) -> dict[str, str | None]:
        return dict.fromkeys(("training", "validation", "test")) | {n: x.fingerprint() for n, x in self.splits.items()}


class Collated(NamedTuple):
    """A batch of the user's own samples, as it came: one value, a tuple or a dict."""

    whole: Any

    def _target_key(self) -> Any:
        if isinstance(self.whole, Mapping):
            return next((key for key in _TARGET_KEYS if key in self.whole), None)
        return -1 if isinstance(self.whole, list | tuple) and len(self.whole) > 1 else None

    def targets(self) -> Any:
        return None if (key := self._target_key()) is None else self.whole[key]

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        """For the model: all but the target. Several entries of a dict go by keyword."""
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
