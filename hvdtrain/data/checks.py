"""Checks that a training set's labels are classes, whatever layout they have come from."""

import re

from hvdtrain.data.formats.source import Source
from hvdtrain.data.tables import tags
from hvdtrain.errors import InputError
from hvdtrain.system.text import some

_FRACTION = re.compile(r"[-+]?\d*[.,]\d+([eE][-+]?\d+)?")
_NUMBER = re.compile(r"[-+]?(\d+|\d*[.,]\d+)([eE][-+]?\d+)?")
_FEWEST_CLASSES = 20  # with fewer, a tiny data set or a scale of grades could look the same
_IMAGES_A_CLASS, _IMAGES_A_VALUE = 1.25, 10
_OVERRULE = "If they really are classes, list them with --classes FILE."


def require_classes(source: Source, where: str, *, is_single_label: bool) -> list[str]:
    """Refuses measurements, identifiers and, unless the user says `is_single_label`, tags. Returns notices."""
    labels, images, table = source.label_names, len(source), next(iter(source.tables), None)
    doubt = tags.doubt(labels, table) if table and not is_single_label else None
    if doubt and tags.are_plainly_lists(labels):
        raise InputError(doubt)
    if len(labels) >= _FEWEST_CLASSES:
        _require_repeated(labels, images, table, where)
    return [doubt] if doubt else []


def _require_repeated(labels: list[str], images: int, table: str | None, where: str) -> None:
    fractions = [label for label in labels if _FRACTION.fullmatch(label)]
    are_fractions = 2 * len(fractions) > len(labels) and all(map(_NUMBER.fullmatch, labels))
    if are_fractions and images < _IMAGES_A_VALUE * len(labels):
        raise InputError(
            f"The labels in {table or where} look like measurements, such as {some(labels)}, and each value would be a "
            f"class. Name a column of classes with --label-column, or group the values. {_OVERRULE}"
        )
    if images < _IMAGES_A_CLASS * len(labels):
        flag = "--label-column" if table else "--train-labels FILE or --class-folders"
        raise InputError(
            f"{table or where} gives {len(labels):,} classes to {images:,} images, nearly one each, such as "
            f"{some(labels)}. Say where the classes are with {flag}. {_OVERRULE}"
        )
