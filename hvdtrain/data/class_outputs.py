"""Settles what a classifier's outputs are: one class map, by which the labels of every split become targets."""

import numpy as np

from hvdtrain.data import checks
from hvdtrain.data import classes as class_map
from hvdtrain.data.classes import Known
from hvdtrain.data.discovery.layout import DataSettings
from hvdtrain.data.formats.source import Source
from hvdtrain.data.images import ImageSplit
from hvdtrain.data.manifest import Manifest
from hvdtrain.data.targets.base import Targets
from hvdtrain.data.targets.forms import LabelEncoder, class_form
from hvdtrain.errors import InputError
from hvdtrain.system.notices import Notices
from hvdtrain.system.text import is_number, some


class ClassOutputs:
    """Chooses the classes from the first split, the flags and the weights, and gives each split its targets."""

    scale = None

    def __init__(
        self, manifest: Manifest, settings: DataSettings, known: Known, notices: Notices, *, training: bool
    ) -> None:
        form, where = class_form(settings), manifest.description
        fixed_classes = (None if training else known.classes) or manifest.classes
        self._encoder = LabelEncoder(form, manifest.sources, where, fixed_classes, training=training)
        first = self._encoder.with_class_names(manifest.sources[0])
        are_classes_stated = settings.classes or settings.num_classes or fixed_classes or known.is_resumed
        if training and form.has_one_class and not are_classes_stated:
            notices.extend(checks.require_classes(first, where, is_single_label=known.is_single_label))
        self._classes = class_map.choose(first, settings.classes, manifest.classes, known, training=training)
        self.names = self._classes.names
        self.is_numbered = all(map(is_number, first.label_names))
        self._head_size = max(len(self.names), settings.num_classes or 0)
        self._notices = notices
        self._seen: list[Source] = []

    def targets(self, source: Source, split: str) -> Targets:
        indices, remarks = class_map.class_indices(self._encoder.with_class_names(source), self._classes, split)
        if source not in self._seen:
            self._seen.append(source)
            self._notices.extend(remarks)
        return self._encoder.targets(source, indices, self._head_size)

    def check_training(self, train: ImageSplit, where: str) -> None:
        """Refuses a single class, and warns of classes without training images."""
        names = self.names
        if len(names) < 2:
            raise InputError(f"{where} has only one class, {names[0]}. Make a folder for each, or give --train-labels.")
        if train.rows is None and train.encoding.has_one_class:  # then no image's label has to be read
            used = set(train.encoding.code_of_label.tolist())
        else:
            used = set(np.flatnonzero(train.class_counts(len(names))).tolist())
        if unused := class_map.named([name for index, name in enumerate(names) if index not in used]):
            self._notices.add(f"Some classes have an index but no training images: {some(unused)}.")
