"""The shapes in which JSON holds labels, each as a table."""

import json
import re
from collections.abc import Iterator
from typing import Any

from hvdtrain.data.tables.vocabulary import split_named
from hvdtrain.errors import InputError
from hvdtrain.system import limits

_TOO_DEEP = re.compile(r"(?:[\[{][^\[\]{}]*+){%d}" % (limits.NESTING + 1))  # noqa: UP031

Records = list[tuple[int, list[str]]]  # each with its line, or in one document its place


def is_json(path: str) -> bool:
    return path.lower().endswith((".json", ".jsonl", ".ndjson"))


def documents(path: str, text: str) -> dict[int, Any]:
    """By their line. Files called .json hold JSON lines often enough."""
    found, decoder, line, end = {}, json.JSONDecoder(), 1, 0
    too_deep = InputError(
        f"{path} is nested deeper than the limit of {limits.NESTING}. Check that it is the right file."
    )
    if _TOO_DEEP.search(text):
        raise too_deep
    try:
        while (start := json.decoder.WHITESPACE.match(text, end).end()) < len(text):  # type: ignore[attr-defined]
            line += text.count("\n", end, start)
            found[line], end = decoder.raw_decode(text, start)
            line += text.count("\n", start, end)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: this is not valid JSON ({error.msg}). Correct it.") from None
    except RecursionError:
        raise too_deep from None
    except ValueError as error:  # a number of thousands of digits
        raise InputError(f"{path} cannot be read: {error}.") from None
    return found


def readings(path: str, text: str) -> Iterator[tuple[list[str], Records]]:
    """Each header and rows that the file could mean. The caller takes the one that names its images."""
    by_line = documents(path, text)
    whole = next(iter(by_line.values())) if len(by_line) == 1 else None
    if isinstance(whole, dict):
        yield from (_table(dict(enumerate(records, 1))) for records in _records_of(whole))
    yield _table(dict(enumerate(whole, 1)) if isinstance(whole, list) else by_line)


def _records_of(whole: dict[str, Any]) -> Iterator[list[Any]]:
    if all(isinstance(whole.get(key), list) for key in ("images", "annotations", "categories")):
        yield _joined(whole)
    if lists := {key: value for key, value in whole.items() if isinstance(value, list)}:
        heading = "split" if all(map(split_named, lists)) else "label"
        if all(isinstance(item, str) for items in lists.values() for item in items):
            yield [{"file": name, heading: key} for key, names in lists.items() for name in names]
        elif heading == "split":
            yield [_fields(item) | {"split": key} for key, items in lists.items() for item in items]
        else:
            yield from lists.values()
    yield [{"file": key} | (value if isinstance(value, dict) else {"label": value}) for key, value in whole.items()]


def _joined(coco: dict[str, Any]) -> list[Any]:
    """COCO's form, which iNaturalist has too."""
    images, categories = (
        {str(_fields(item).get("id")): _fields(item) for item in coco[key]} for key in ("images", "categories")
    )
    return [
        images.get(str(pair.get("image_id")), {})
        | {"id": None, "label": categories.get(str(pair.get("category_id")), {}).get("name")}
        for pair in map(_fields, coco["annotations"])
    ]


def _fields(record: Any) -> dict[str, Any]:
    if isinstance(record, dict):
        return record
    return {f"column {place}": x for place, x in enumerate(record if isinstance(record, list) else [record], 1)}


def _table(records: dict[int, Any]) -> tuple[list[str], Records]:
    fields = {line: _fields(record) for line, record in records.items()}
    header = list({key: None for record in fields.values() for key in record})
    if len(header) > 10 * max(map(len, fields.values()), default=0):  # keys that are data, and no columns
        return [], []
    return header, [(line, [_cell(record.get(key)) for key in header]) for line, record in fields.items()]


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return "|".join(map(str, value))
    return "" if value is None else str(value)
