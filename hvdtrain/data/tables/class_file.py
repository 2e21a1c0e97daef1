"""Class lists as people have them: names, numbered names, synsets with words, and the shapes of JSON."""

import csv
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from hvdtrain.data.formats.listing import SYNSET, composed, is_number
from hvdtrain.data.tables import documents
from hvdtrain.data.tables.vocabulary import title
from hvdtrain.errors import InputError
from hvdtrain.storage import remote_tree
from hvdtrain.system import heartbeat, limits
from hvdtrain.system.files import read_text

_HEADER = re.compile(r"((class|label|synset|wnid|name|categor(y|ie)|specie|breed|id|idx|index)e?s?)+")
_NUMBERED = (
    re.compile(r"\{?\s*[\"']?(?P<id>\d+)[\"']?\s*[\s,;:=|.)]\s*(?P<name>.+?)\}?"),
    re.compile(r"\{?(?P<name>.+?)\s*[\s,;:=|]\s*(?P<id>\d+)\}?"),
)
_LONGEST_NUMBERED = 1000
_WRAPPERS = (
    "id2label",
    "label2id",
    "idx_to_class",
    "class_to_idx",
    "classes",
    "class_names",
    "categories",
    "labels",
    "names",
)
_NAME_KEYS, _ID_KEYS = ("wnid", "synset", "name", "label", "class", "class_name"), ("id", "index", "idx", "class_id")


class ClassList(NamedTuple):
    names: list[str]  # in index order; they may repeat
    aliases: Sequence[list[str]] = ()  # what else a label may call each class: its id, or its words


@heartbeat.doing("working", "reading the class list")
def read(path: str, in_data: Sequence[str] = ()) -> ClassList:
    """Where the file spells each class in several ways, the names are those that the data's labels use."""
    text = composed(
        read_text(
            remote_tree.local(remote_tree.file_for(str(path), "--classes"), limits.CLASS_FILE_BYTES),
            "--classes",
            limits.CLASS_FILE_BYTES,
        )
    )
    too_many = InputError(f"--classes {path} lists more than the limit of {limits.CLASSES:,} classes. Check the file.")
    if not documents.is_json(path) and (text.strip().count("\n") or text.count(",")) > limits.CLASSES:
        raise too_many
    is_json = documents.is_json(path) or re.match(r'\s*[\[{]\s*["\[{]', text)
    names, *aliases = _from_json(path, text) if is_json else _from_text(text, set(in_data))
    if len(names) > limits.CLASSES:
        raise too_many
    if not names:
        raise InputError(f"--classes {path} is empty. List one class a line, in index order.")
    if not all(map(is_number, in_data)):
        names, *aliases = sorted([names, *aliases], key=lambda column: -len(set(column).intersection(in_data)))
    return ClassList(names, aliases)


def _bare(cell: str) -> str:
    cell = cell.strip(" \t\xa0,;")
    return cell[1:-1] if len(cell) > 1 and cell[0] == cell[-1] == "'" else cell.strip('"')


def _from_text(text: str, in_data: set[str]) -> list[list[str]]:
    if yolo := re.search(r"(?m)^names: *(\[.*\])", text):
        text = yolo[1]
    lines = [
        line for raw in text.split("\n") if (line := raw.strip(" \t\xa0,;")) and line[0] != "#" and line not in "{}"
    ]
    lines = lines[1:] if lines and lines[0].lower().startswith("sep=") else lines
    if len(lines) == 1 and not SYNSET.match(lines[0]):
        lines = re.split("[,;\t]", lines[0].strip("[]"))
    if top := _header_lines(lines, in_data):
        lines = _id_and_name(lines[top - 1], lines[top:])
    whole = list(map(_bare, lines))
    if (not in_data or not in_data <= set(whole)) and (
        columns := _numbered(lines, may_skip=bool(in_data) and all(map(is_number, in_data)))
    ):
        return [*_with_synsets(columns[0]), columns[1]]
    return _with_synsets(whole)


def _header_lines(lines: list[str], in_data: set[str]) -> int:
    """A header, and perhaps a title above it. `label` may be a class too: the data or the numbers decide."""
    for count, line in enumerate(lines[:3] if not _numbered(lines) else (), 1):
        is_header = _HEADER.fullmatch(title(line)) and not re.search(r"\d", line)
        is_known = in_data and (count == 1 or not all(map(is_number, in_data)))
        if (len(lines) > count + 1 and _numbered(lines[count:])) or (is_header and is_known):
            return count if in_data.isdisjoint(map(_bare, lines[:count])) or all(map(is_number, in_data)) else 0
    return 0


def _id_and_name(header: str, lines: list[str]) -> list[str]:
    """Of a table with further columns."""
    separator = max(",;\t", key=header.count)
    titles, *rows = csv.reader([header, *lines], delimiter=separator)
    if len(titles) < 3 or any(len(row) != len(titles) for row in rows):
        return lines
    column = next((place for place, heading in enumerate(titles) if place and "name" in heading.lower()), 1)
    return [f"{row[0]}\t{row[column]}" for row in rows]


def _numbered(lines: list[str], *, may_skip: bool = False) -> tuple[list[str], list[str]] | None:
    """The names and their ids, in the ids' order. Not for `stage 1` and `stage 2`, whose numbers are in the names."""
    if not lines or max(map(len, lines)) > _LONGEST_NUMBERED or not re.search(r"\d", lines[-1]):
        return None
    for pattern in _NUMBERED:
        matches = [match for line in lines if not SYNSET.fullmatch(line) and (match := pattern.fullmatch(line))]
        names = {int(match["id"]): _bare(match["name"]) for match in matches}
        is_count = sorted(names) in (list(range(len(lines))), list(range(1, len(lines) + 1)))
        is_count = is_count or (may_skip and len(names) == len(lines))  # as COCO's ids do
        if is_count and len(set(names.values())) > 0.9 * len(lines):
            return [names[number] for number in sorted(names)], list(map(str, sorted(names)))
    return None


def _with_synsets(names: list[str]) -> list[list[str]]:
    """A synset may be followed by its words."""
    synsets = [synset[0] if (synset := SYNSET.match(name)) else name for name in names]
    return [synsets, [_bare(name.removeprefix(synset)) or name for name, synset in zip(names, synsets, strict=True)]]


def _from_json(path: str, text: str) -> list[list[str]]:
    found = list(documents.documents(path, text).values())
    content = found[0] if len(found) == 1 else found
    if isinstance(content, dict):
        content = next((content[key] for key in _WRAPPERS if isinstance(content.get(key), list | dict)), content)
    if isinstance(content, dict) and all(type(value) is int for value in content.values()):
        content = [[number, name] for name, number in content.items()]
    elif isinstance(content, dict):
        content = [[key, *_spellings(value)] for key, value in content.items()]
    rows = [_spellings(entry) for entry in content] if isinstance(content, list) else [[]]
    if not all(rows) or not all(isinstance(cell, str | int) for row in rows for cell in row):
        raise InputError(
            f"--classes {path} is no list of classes. Give a list of names, or an object from index to name."
        )
    columns = [[composed(str(cell)).strip() for cell in column] for column in zip(*rows, strict=False)] or [[]]
    if len(columns) == 1 or not all(map(is_number, columns[0])):
        return [*_with_synsets(columns[0]), *columns[1:]]
    numbers = list(map(int, columns[0]))
    if sorted(numbers) != list(range(first := min(*numbers, 1), first + len(numbers))):
        raise InputError(f"--classes {path} does not number its classes 0, 1, 2 and so on. Give each index one class.")
    order = sorted(range(len(numbers)), key=numbers.__getitem__)
    ids, *spellings = ([column[place] for place in order] for column in columns)
    return [*spellings, ids]


def _spellings(entry: Any) -> list[Any]:
    """With its id first, if it has one."""
    if isinstance(entry, dict):
        ids = [entry[key] for key in _ID_KEYS if key in entry]
        names = [entry[key] for key in _NAME_KEYS if key in entry]
        return ids[:1] + names if names else [None]
    return entry if isinstance(entry, list) else [entry]
