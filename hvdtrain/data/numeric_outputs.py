"""Settles what a regression model's outputs are: the targets' names, their order in each split, and their scale."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hvdtrain.data.classes import Known
from hvdtrain.data.discovery.layout import DataSettings
from hvdtrain.data.formats import label_lists, numeric_labels
from hvdtrain.data.formats.numeric_labels import are_unnamed, asked_columns, numbered_names
from hvdtrain.data.formats.parquet_columns import title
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
        self._manifest, self._notices = manifest, notices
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
        if known.target_scale and known.classes == self.names and known.target_scale.suits(scale):
            return known.target_scale
        return scale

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
        found = _found(self.names, theirs)
        if len(set(found)) == len(self.names):
            return found
        is_either_unnamed = are_unnamed(theirs) or are_unnamed(self.names)
        if len(theirs) != len(self.names) or (found and not is_either_unnamed):
            raise InputError(
                f"The model has the targets {some(self.names, 9)}, but the {split} data has {some(theirs, 9)}. "
                "Give its columns the same titles, and name them with --label-column A,B."
            )
        if len(theirs) > 1 or not is_either_unnamed:
            self._notices.add(f"The {split} data's {some(theirs, 9)} are taken for {some(self.names, 9)}, in order.")
        return list(range(len(theirs)))

    def _columns(self, source: Source) -> _Columns:
        if source not in self._read:
            values = _values(source)
            self._read[source] = self._those_asked_for(_Columns(self._names(source, values.shape[1]), values))
        return self._read[source]

    def _names(self, source: Source, count: int) -> list[str]:
        """Takes the titles that came with the numbers. Beside any other labels, a source's `classes` are classes."""
        if not label_lists.is_list(source.label_names[0]):
            return numbered_names(count)
        is_in_a_pack = self._manifest.pixels.packed_side and not source.tables and source.archive_names()
        titles = list(source.classes or (self._manifest.classes if is_in_a_pack else ()))
        if not titles and self._asked and not source.tables:  # the keys in each image's own JSON
            titles = asked_columns(self._asked, ())
        if len(titles) == count and not all(map(is_number, titles)):
            return titles
        return numbered_names(count, titles[0] if len(titles) == 1 and not is_number(titles[0]) else "value")

    def _those_asked_for(self, columns: _Columns) -> _Columns:
        """Applies --label-column to data that brings its own targets, as a pack does."""
        asked = asked_columns(self._asked, columns.names) if self._asked else []
        if not asked or are_unnamed(columns.names) or are_unnamed(asked) or any(map(is_number, asked)):
            return columns
        places = _found(asked, columns.names)
        if len(places) == len(asked):
            return _Columns([columns.names[place] for place in places], columns.values[:, places])
        if all(_found([name, f"{name}_1"], columns.names) for name in asked):  # a column holds lists
            return columns
        raise InputError(
            f"--label-column {self._asked}: the targets of {self._manifest.description} are "
            f"{some(columns.names, 9)}. Name some of those."
        )


def _found(wanted: Sequence[str], names: list[str]) -> list[int]:
    """Returns the place among `names` of each wanted one that is there, however it is spaced or capitalised."""
    places = {title(name): place for place, name in enumerate(names)} | {name: n for n, name in enumerate(names)}
    return [place for name in wanted if (place := places.get(name, places.get(title(name)))) is not None]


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
