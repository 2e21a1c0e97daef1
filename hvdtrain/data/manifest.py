"""The manifest: which images there are, with each one's label, split and group. Discovery passes on nothing else."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hvdtrain.data.discovery.layout import DataSettings, Layout, Pixels
from hvdtrain.data.discovery.places import Place
from hvdtrain.data.discovery.request import NoLabels
from hvdtrain.data.discovery.table_labels import FEWEST_FOR_A_PATTERN
from hvdtrain.data.formats.shard_index import ShardScan
from hvdtrain.data.formats.source import Source
from hvdtrain.data.tables import class_file
from hvdtrain.data.targets.forms import target_form
from hvdtrain.errors import InputError
from hvdtrain.system.text import is_number

_FEW_SHARDS = 4
_NO_LENGTHS = (
    "The workers index all shards before training starts, since nothing gives their lengths. For a quick start, put a "
    'sizes.json beside them, as in {"train-000.tar": 1000, ...}, or use `hvdtrain pack`.'
)
_NO_CLASSES = (
    "The workers index all shards before training starts, to find the classes. For a quick start, number the labels "
    "from 0, and give a validation split and --num-classes."
)


class Part(NamedTuple):
    """The images of one split: a whole source, or some of its rows."""

    source: Source
    rows: NDArray[np.int32] | None = None

    @property
    def all_rows(self) -> NDArray[np.int32]:
        return np.arange(len(self.source), dtype=np.int32) if self.rows is None else self.rows


@dataclasses.dataclass(frozen=True)
class Manifest:
    description: str
    pixels: Pixels
    train: Part | None = None
    val: Part | None = None
    test: Part | None = None
    classes: Sequence[str] = ()  # in order, if the data fixes that
    notices: Sequence[str] = ()
    held_out: str = ""  # the record of the validation images, if they lie among the training images
    overlap: str = ""  # the message, if training and validation share images or groups
    is_drawn: bool = False  # the validation images were drawn just now, since neither the data nor a run named any
    val_groups: NDArray[np.int64] | None = None  # as in `Data`
    twins: NDArray[np.int64] | None = None  # as in `Data`

    @property
    def sources(self) -> list[Source]:
        return list(dict.fromkeys(part.source for part in (self.train, self.val, self.test) if part))

    def with_notice(self, notice: str, **changes: object) -> "Manifest":
        return dataclasses.replace(self, notices=[*self.notices, notice], **changes)  # type: ignore[arg-type]

    def without_test(self, reason: InputError, settings: DataSettings) -> "Manifest":
        """A competition's test images have no labels, so only a test split that --test-dir names must be usable."""
        if settings.test_dir:
            raise reason
        return self.with_notice(f"The test split will not be scored: {str(reason).partition('. ')[0]}.", test=None)


@dataclasses.dataclass(frozen=True)
class ManifestReader:
    """Opens the splits of a layout, as far as the job needs them.

    For scoring, the training images are opened only if the validation images lie among them, or if nothing else
    gives the classes.
    """

    layout: Layout
    settings: DataSettings
    training: bool
    knows_classes: bool
    is_folded: bool = False  # the validation images may be a fold of the training images

    def first_shard_scans(self) -> list[ShardScan]:
        """Returns the work on shards at an address that has to be done before `training_shard_scans` is called."""
        layout = self.layout
        scored = (layout.val, layout.test if self.training else None)
        scans = [scan for split in scored if isinstance(split, Place) for scan in split.shard_scans()]
        if self.training and isinstance(layout.train, Place):
            scans += layout.train.shard_scans(of_a_sample=True)
        return scans

    def training_shard_scans(self) -> list[ShardScan]:
        """Returns the rest of the work on shards at an address. Training shards that can be streamed need none."""
        train = self.layout.train
        if not (isinstance(train, Place) and self._needs_training_images and train.remote_shards()):
            return []
        return [] if self._streamed(train) else train.shard_scans()

    @property
    def _has_own_val(self) -> bool:
        return self.layout.val is not None and not (self.layout.val_is_a_test_set and self.layout.train)

    @property
    def _needs_training_images(self) -> bool:
        has_classes = self.knows_classes or self.layout.classes
        is_compared = self.is_folded or self.settings.near_duplicates
        return self.training or is_compared or not self._has_own_val or not has_classes

    def read(self) -> Manifest:
        layout = self.layout
        manifest = Manifest(layout.description, layout.pixels, classes=layout.classes or (), notices=layout.notices)
        if layout.val and self._has_own_val:
            manifest = dataclasses.replace(manifest, val=Part(layout.val()))
        if layout.train and self._needs_training_images:
            manifest = self._with_training_images(manifest, layout.train)
        if layout.val and not self._has_own_val and (self.training or not manifest.val):
            try:  # the test folder stands in for validation, unless the training table has a validation split
                test = _found_test(layout.val())
                manifest = dataclasses.replace(manifest, val=manifest.val or test, test=test if manifest.val else None)
            except NoLabels as error:
                manifest = manifest.without_test(error, self.settings)
        if self.training and not manifest.train:
            raise InputError(
                f"There is nothing to train on in {layout.description}. Give --train-dir, or --data with train/. "
                "If its folders are classes, add --class-folders top."
            )
        if self.training and layout.test:
            try:
                test = Part(layout.test()) if self.settings.test_dir else _found_test(layout.test())
                manifest = dataclasses.replace(manifest, test=test)
            except InputError as error:
                manifest = manifest.without_test(error, self.settings)
        return dataclasses.replace(manifest, classes=manifest.classes or manifest.sources[0].classes)

    def _with_training_images(self, manifest: Manifest, opener: Callable[[], Source]) -> Manifest:
        source = self._training_source(opener)
        own = {split: Part(source, rows) for split, rows in source.splits().items()}
        val = manifest.val or own.get("val") or own.pop("test", None)
        test = own.get("test") if self.training else None
        return dataclasses.replace(manifest, train=own.get("train") if own else Part(source), val=val, test=test)

    def _training_source(self, opener: Callable[[], Source]) -> Source:
        if not isinstance(opener, Place):
            return opener()
        place = opener.asking(only="train") if self._has_own_val else opener
        if streamed := self._streamed(place):
            return streamed
        source = place()
        shards = place.remote_shards() if self.training and not place.request.label_file else []
        if len(shards) > _FEW_SHARDS and shards[0].lower().endswith(".tar"):
            source.notices = [*source.notices, _NO_CLASSES if place.has_shard_lengths else _NO_LENGTHS]
        return source

    def _streamed(self, place: Place) -> Source | None:
        if not (self.training and place.has_shard_lengths):
            return None
        val = None
        with contextlib.suppress(NoLabels):
            val = self.layout.val() if self.layout.val else None
        return place.streamed(self._numbered_classes(val))

    def _numbered_classes(self, val: Source | None) -> int:
        """Returns the number of classes, if they are numbered from 0 and that shows without the training labels."""
        settings = self.settings
        needs_all_labels = not all(map(is_number, val.label_names)) if val else bool(settings.hold_out)
        if needs_all_labels or self.is_folded or not target_form(settings).has_one_class:
            return 0
        if settings.classes:  # its own numbers may not count from 0
            listed = class_file.read(settings.classes)
            numberings = [ids for ids in (listed.names, *listed.aliases) if all(map(is_number, ids))]
            counts_from_zero = all(sorted(map(int, ids)) == list(range(len(ids))) for ids in numberings)
            return len(listed.names) if counts_from_zero else 0
        if settings.num_classes:
            return settings.num_classes
        names = val.label_names if val else []
        return len(names) if names == list(map(str, range(len(names)))) else 0


def _found_test(source: Source) -> Part:
    """Takes a test split that nobody has named. Shards often have a placeholder where its labels are kept secret."""
    if len(source.label_names) == 1 and len(source) >= FEWEST_FOR_A_PATTERN and source.shards():
        raise NoLabels("all its images have the same label")
    return Part(source)
