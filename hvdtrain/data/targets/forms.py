"""Chooses the form of a run's targets, and encodes the labels of its splits in that form."""

import copy
from collections.abc import Sequence
from typing import Protocol

from hvdtrain.data.formats.source import Source
from hvdtrain.data.targets.base import ClassTargets, Integers, Targets
from hvdtrain.data.targets.multi_label import MultiLabel
from hvdtrain.data.targets.one_label import OneLabel
from hvdtrain.data.targets.regression import Regression
from hvdtrain.errors import InputError


class TargetSettings(Protocol):
    @property
    def multi_label(self) -> bool: ...

    @property
    def regression(self) -> bool: ...


def target_form(settings: TargetSettings) -> type[Targets]:
    """Returns the subclass of `Targets` that the settings ask for. A new form of target gets its line here."""
    return Regression if settings.regression else class_form(settings)


def class_form(settings: TargetSettings) -> type[ClassTargets]:
    """Returns the form of a run that classifies."""
    return MultiLabel if settings.multi_label else OneLabel


class LabelEncoder:
    """Turns the labels of a data set into targets. It parses those of all splits together, so that all are read alike.

    `where` names the data set in messages, and `classes` are its class names if they are known beforehand.
    """

    def __init__(
        self, form: type[ClassTargets], sources: Sequence[Source], where: str, classes: Sequence[str], *, training: bool
    ) -> None:
        self._form = form
        labels = list(dict.fromkeys(label for source in sources for label in source.label_names))
        self._parsed = form.parse(labels, where, classes, training=training)

    def with_class_names(self, source: Source) -> Source:
        """Returns the source with single class names as its `label_names`, ready to be looked up in the class map."""
        names = self._form.class_names(source.label_names, self._parsed)
        if names == list(source.label_names):
            return source
        if not names:
            raise InputError(f"No image of {source.name(0)}'s split has a label. Check the label file.")
        view = copy.copy(source)
        view.label_names = names
        return view

    def targets(self, source: Source, class_indices: Integers, classes: int) -> Targets:
        """Builds the targets of a source, given the class index of each name that `with_class_names` lists."""
        return self._form.encode(source.label_names, self._parsed, class_indices, classes)
