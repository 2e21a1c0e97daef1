"""Settles what a regression model's outputs are: the targets' names, their order in each split, and their scale."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hvdtrain.data.classes import Known
from hvdtrain.data.discovery.layout import DataSettings
from hvdtrain.data.formats import label_lists, numeric_labels
from hvdtrain.data.formats.arrays import ArrayImages
from hvdtrain.data.formats.numeric_labels import are_unnamed, asked_columns, numbered_names, places_by_title
from hvdtrain.data.formats.source import Source
from hvdtrain.data.images import ImageSplit
from hvdtrain.data.manifest import Manifest, Part
from hvdtrain.data.targets.regression import Regression
from hvdtrain.data.targets.scale import TargetScale
from hvdtrain.errors import InputError
from hvdtrain.system.notices import Notices
from hvdtrain.system.text import is_number, some


class _Columns(NamedTuple):
    names: list[str]
    values: NDArray[np.float64]  # a row for each of the source's distinct labels


class NumericOutputs:
    """Gives each split's numbers the order of the model's outputs, and measures their scale on the training split."""

    is_numbered = False

    def __init__(
        self, manifest: Manifest, settings: DataSettings, known: Known, notices: Notices, *, training: bool
    ) -> None:
        self._manifest, self._notices, self._training = manifest, notices, training
        self._asked = None if settings.label_pattern else settings.label_column
        self._read: dict[Source, _Columns] = {}
        self.scale: TargetScale | None = known.target_scale
        if known.classes and known.target_scale and (known.is_resumed or not training):
            self.names = known.classes
            return
        self.names = self._columns(manifest.sources[0]).names
        if twice := [name for name in self.names if self.names.count(name) > 1]:
            raise InputError(f"Two targets of {manifest.description} are called {twice[0]}. Give each its own name.")
        if training and manifest.train:
            self.scale = self._training_scale(manifest.train, known)

    def _training_scale(self, train: Part, known: Known) -> TargetScale:
        """Measures the scale. A fine-tune on like targets keeps that of its weights, whose head is then still right."""
        values = self._columns(train.source).values[train.source.labels()[train.all_rows]]
        scale = TargetScale.of(values)
        for name, column, std in zip(self.names, values.T, scale.std, strict=True):
            if not (np.ptp(column) and std):
                raise InputError(
                    f"Every training image of {self._manifest.description} has the same {name}, {column[0]:.15g}, so "
                    "there is nothing to learn. Name another column with --label-column."
                )
        learnt = known.target_scale and known.target_scale.of_targets(self.names, known.classes or [])
        return learnt if learnt and learnt.suits(scale) else scale

    def check_training(self, train: ImageSplit, where: str) -> None:
        """Says how the targets are standardised. Any fault in them has been refused when they were read."""
        assert self.scale
        scales = zip(self.names, *self.scale, strict=True)
        each = [f"{name} (mean {mean:.10g}, deviation {std:.4g})" for name, mean, std in scales]
        self._notices.add(f"The targets are standardised for training: {some(each, 4)}.")

    def targets(self, source: Source, split: str) -> Regression:
        names, values = self._columns(source)
        return Regression(np.arange(len(values)), values[:, self._places(names, split)])

    def _places(self, theirs: list[str], split: str) -> list[int]:
        """Finds the model's targets among a split's by name, or by position if no name is on both sides."""
        found = places_by_title(self.names, theirs)
        if len(set(found)) == len(self.names):
            return found
        is_either_unnamed = are_unnamed(theirs) or are_unnamed(self.names)
        may_be_renamed = is_either_unnamed or not self._training  # when scoring, the user has named the other columns
        if len(theirs) != len(self.names) or found or not may_be_renamed:
            raise InputError(
                f"The model has the targets {some(self.names, 9)}, but the {split} data has {some(theirs, 9)}. "
                "Give its columns the same titles, and name them with --label-column A,B."
            )
        self._notices.add(f"The {split} data's {some(theirs, 9)} are taken for {some(self.names, 9)}, in order.")
        return list(range(len(theirs)))

    def _columns(self, source: Source) -> _Columns:
        if source not in self._read:
            values = _values(source)
            self._read[source] = self._those_asked_for(source, _Columns(self._names(source, values.shape[1]), values))
        return self._read[source]

    def _names(self, source: Source, count: int) -> list[str]:
        """Takes the titles that came with the numbers. Beside any other labels, a source's `classes` are classes."""
        if not label_lists.is_list(source.label_names[0]):
            return numbered_names(count)
        titles = list(source.classes or (self._manifest.classes if self._is_a_pack(source) else ()))
        if not titles and self._asked and not source.tables:  # the keys in each image's own JSON
            titles = asked_columns(self._asked, ())
            if isinstance(source, ArrayImages) and (len(titles) != count or are_unnamed(titles)):
                titles = []  # they choose among an array's columns, and do not name them
        if len(titles) == count and not all(map(is_number, titles)):
            return titles
        return numbered_names(count, titles[0] if len(titles) == 1 and not is_number(titles[0]) else "value")

    def _is_a_pack(self, source: Source) -> bool:
        return bool(self._manifest.pixels.packed_side and not source.tables and source.archive_names())

    def _those_asked_for(self, source: Source, columns: _Columns) -> _Columns:
        """Applies --label-column to data that brings its own targets, as a pack does."""
        names = columns.names
        asked = asked_columns(self._asked, names) if self._asked else []
        has_own_targets = self._is_a_pack(source) or isinstance(source, ArrayImages)
        if not asked or (not has_own_targets and any(map(is_number, asked))):  # they have counted a table's columns
            return columns
        found = [_places_of(name, names) for name in asked]
        if all(found):
            places = [place for own in found for place in own]
            return _Columns([names[place] for place in places], columns.values[:, places])
        has_no_titles = names == numbered_names(len(names))
        may_be_renamed = has_no_titles or (not self._training and (are_unnamed(names) or are_unnamed(asked)))
        is_all_of_them = len(asked) == len(names) and not any(found) and not any(map(is_number, asked))
        are_lists_in_samples = has_no_titles and not has_own_targets and not (source.tables and source.classes)
        if are_lists_in_samples or (may_be_renamed and is_all_of_them):
            return columns
        raise InputError(
            f"--label-column {self._asked}: the targets of {self._manifest.description} are "
            f"{some(names, 9)}. Name some of those."
        )


def _places_of(asked: str, names: list[str]) -> list[int]:
    """Returns the place of the target with this number from 1 or this title, or those of a list with this title."""
    if is_number(asked):
        return [int(asked) - 1] if 1 <= int(asked) <= len(names) else []
    return places_by_title([asked], names) or places_by_title(numbered_names(len(names), asked), names)


def _values(source: Source) -> NDArray[np.float64]:
    """Parses a source's distinct labels, and names an image in the message about one that is no list of numbers."""

    def where(label: int) -> str:
        return f"The label of {source.name(int(np.argmax(source.labels() == label)))}"

    texts = [label_lists.parts(label) or [""] for label in source.label_names]
    for label, own in enumerate(texts):
        if len(own) != len(texts[0]):
            raise InputError(
                f"{where(label)} has {len(own)} values, and another has {len(texts[0])}. Give every image equally many."
            )
    return np.array([numeric_labels.parse_column(column, where) for column in zip(*texts, strict=True)]).T
