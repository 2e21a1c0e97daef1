"""Reads JSON and YAML, and turns the shapes in which JSON holds labels into a table."""

import itertools
import json
import re
from collections.abc import Callable
from typing import Any

import yaml

from hvdtrain.data.formats.vocabulary import split_named
from hvdtrain.data.tables.reader import Table
from hvdtrain.errors import InputError, one_line
from hvdtrain.storage.tree import Tree
from hvdtrain.system import limits
from hvdtrain.system.text import composed

_TOO_DEEP = re.compile(r"(?:[\[{][^\[\]{}]*+){%d}" % (limits.NESTING + 1))  # noqa: UP031
_SAMPLED_KEYS = 400
_COCO_KEYS = ("images", "annotations", "categories")


def is_json(file: Tree) -> bool:
    return file.name.lower().endswith((".json", ".jsonl", ".ndjson"))


def _too_deep(file: Tree) -> InputError:
    return InputError(f"{file} is nested deeper than the limit of {limits.NESTING}. Check that it is the right file.")


def parse_json(file: Tree, text: str, decoder: json.JSONDecoder | None = None) -> dict[int, Any]:
    """Returns the file's JSON documents by the line on which each begins: one, or one for each line of JSON lines."""
    found, decoder, line, end = {}, decoder or json.JSONDecoder(), 1, 0
    if _TOO_DEEP.search(text):
        raise _too_deep(file)
    try:
        while (start := json.decoder.WHITESPACE.match(text, end).end()) < len(text):  # type: ignore[attr-defined]
            line += text.count("\n", end, start)
            found[line], end = decoder.raw_decode(text, start)
            line += text.count("\n", start, end)
    except json.JSONDecodeError as error:
        raise InputError(f"{file}, line {error.lineno}: this is not valid JSON ({error.msg}). Correct it.") from None
    except RecursionError:
        raise _too_deep(file) from None
    except ValueError as error:  # a number of thousands of digits
        raise InputError(f"{file} cannot be read: {error}.") from None
    return found


def parse_yaml(file: Tree, text: str) -> Any:
    """Returns a YAML document in which every value is text, so that a class called `no` or `007` keeps its name."""
    try:
        return yaml.load(text, yaml.BaseLoader)
    except RecursionError:
        raise _too_deep(file) from None
    except yaml.YAMLError as error:
        raise InputError(f"{file} cannot be read ({one_line(error)}). Correct it.") from None


def label_table(file: Tree, text: str, is_name: Callable[[str], bool]) -> Table:
    """Returns the records of a JSON file as rows. `is_name` shows on which side of an object the images' names are."""
    by_line = parse_json(file, text)
    whole = next(iter(by_line.values())) if len(by_line) == 1 else None
    if isinstance(whole, dict) and all(isinstance(whole.get(key), list) for key in _COCO_KEYS):
        return _coco_table(file, whole)
    if isinstance(whole, dict):
        whole = _records_in(whole, is_name)
    return table_of(file, dict(enumerate(whole, 1)) if isinstance(whole, list) else by_line)


def _records_in(whole: dict[str, Any], is_name: Callable[[str], bool]) -> list[Any] | None:
    def any_is_name(values: Any) -> bool:
        sample = itertools.islice(values, 0, None, 1 + len(values) // _SAMPLED_KEYS)
        return any(is_name(composed(_cell(value))) for value in sample)

    lists = {key: items for key, items in whole.items() if isinstance(items, list)}
    are_splits = all(map(split_named, lists))
    are_texts = all(isinstance(item, str) for items in lists.values() for item in items)
    if are_texts and any_is_name([item for items in lists.values() for item in items]):  # {"cat": ["1.jpg", ...]}
        heading = "split" if are_splits else "label"
        return [{"file": name, heading: key} for key, names in lists.items() for name in names]
    if any_is_name(whole):  # {"1.jpg": "cat"}, or {"1.jpg": {"label": "cat"}}
        return [{"file": key} | (x if isinstance(x, dict) else {"label": x}) for key, x in whole.items()]
    if lists and are_splits:  # {"train": [record, ...], "val": [...]}
        return [_fields(item) | {"split": key} for key, items in lists.items() for item in items]
    for items in lists.values():  # {"version": 2, "items": [record, ...]}
        if any_is_name([value for item in items[:_SAMPLED_KEYS] for value in _fields(item).values()]):
            return items
    return None


def _coco_table(file: Tree, coco: dict[str, Any]) -> Table:
    """Joins the images, annotations and categories of COCO's form, which iNaturalist uses too."""
    images = {str(image.get("id")): image for image in map(_fields, coco["images"])}
    categories = list(map(_fields, coco["categories"]))
    names = {str(category.get("id")): category.get("name") for category in categories}
    records = [
        images.get(str(pair.get("image_id")), {}) | {"id": None, "label": names.get(str(pair.get("category_id")))}
        for pair in map(_fields, coco["annotations"])
    ]
    table = table_of(file, dict(enumerate(records, 1)))
    if all(type(category.get("id")) is int for category in categories):
        in_order = sorted(categories, key=lambda category: category["id"])
        table.class_order = list(dict.fromkeys(composed(_cell(one.get("name"))).strip() for one in in_order))
    return table


def _fields(record: Any) -> dict[str, Any]:
    if isinstance(record, dict):
        return record
    return {f"column {place}": x for place, x in enumerate(record if isinstance(record, list) else [record], 1)}


def table_of(file: Tree, records: dict[int, Any]) -> Table:
    """Makes a row of each record, which may be an object, a list or one value. The keys are their lines."""
    fields = list(map(_fields, records.values()))
    header = list({key: None for record in fields for key in record})
    if len(header) > 10 * max(map(len, fields), default=0):  # the keys are data, and no columns
        return Table(file, [], [])
    rows = [[composed(_cell(record.get(key))).strip() for key in header] for record in fields]
    return Table(file, rows, list(records), header=header)


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return "|".join(map(str, value))
    return "" if value is None else str(value)
