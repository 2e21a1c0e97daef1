"""Reads the label that comes with one sample, as a .cls or .json file beside its image, in a shard or in a folder."""

import json
import re
from typing import Any, NamedTuple

from hvdtrain.data.formats import label_lists, numeric_labels
from hvdtrain.data.formats.vocabulary import LABEL_TITLES, NONE, names_a_group, names_a_split, title
from hvdtrain.system.text import composed

EXTENSIONS = (".cls", ".json")
MOST_BYTES = 1 << 20
WITHHELD = "-1"  # stands in for a label that is unknown or secret


class Fields(NamedTuple):
    """The columns or JSON keys that the user has named with --label-column and --group-column."""

    label: str | None = None
    group: str | None = None
    regression: bool = False  # then the labels are numbers, and `label` may name several

    def is_group(self, name: str) -> bool:
        """Returns whether a column or key of this name holds the groups that must stay in one split."""
        if self.group is None:
            return names_a_group(name)
        return self.group.lower() != NONE and name.casefold() == self.group.strip().casefold()


class SampleLabel(NamedTuple):
    label: str | None = None
    groups: dict[str, str] | None = None  # by key. The sample's split is among them, if it states one
    other_key: str | None = None  # one that may hold the label, if the sample has none under the key that was asked for
    number_key: str | None = None  # with --regression, any key of such a sample that holds a number


def read(content: bytes, extension: str, fields: Fields) -> SampleLabel:
    text = content.decode("utf-8-sig", errors="replace").strip()
    if extension == ".cls":
        if text and fields.regression:
            text = numeric_labels.label([text])
        return SampleLabel(composed(text) or None) if fields.label in (None, "label", "cls") else SampleLabel()
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        return SampleLabel()
    if not isinstance(record, dict):
        return SampleLabel()
    wanted = fields.label or "label"
    if fields.regression and not fields.label:
        wanted = numeric_labels.unasked_column(list(record), "the JSON beside an image") or wanted
    asked = numeric_labels.asked_columns(wanted, record) if fields.regression else [wanted]
    keys = [_key(record, name) for name in asked]
    key = next(filter(None, keys), None)
    grouping = [name for name in record if name not in keys and (fields.is_group(name) or names_a_split(name))]
    groups = {name: _text(record[name]) or "" for name in grouping}
    other_key = None if key else next((name for name in record if _may_be_a_label(name, record[name])), None)
    if key and fields.regression:
        return SampleLabel(numeric_labels.label(map(record.get, keys)), groups or None)
    if fields.regression:
        numbers = (name for name in record if name not in grouping and type(record[name]) in (int, float))
        return SampleLabel(None, groups or None, other_key, next(numbers, None))
    return SampleLabel(_text(record[key]) if key else None, groups or None, other_key)


def _key(record: dict[str, Any], wanted: str) -> str | None:
    return wanted if wanted in record else next((key for key in record if key.casefold() == wanted.casefold()), None)


def _may_be_a_label(key: str, value: Any) -> bool:
    return title(key) in LABEL_TITLES and _text(value) is not None


def _text(value: Any) -> str | None:
    if isinstance(value, list) and all(isinstance(item, int | float | str) for item in value):
        return label_lists.joined(composed(str(item)) for item in value)
    if isinstance(value, float):  # pandas turns a column of whole numbers into floats as soon as one is missing
        return None if value != value else re.sub(r"\.0$", "", str(value))
    return composed(str(value)) or None if isinstance(value, int | str) else None
