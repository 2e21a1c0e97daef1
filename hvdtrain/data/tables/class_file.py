"""Reads a class list: names, numbered names, WordNet ids with their words, or one of the usual shapes of JSON."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from hvdtrain.data.formats.listing import SYNSET
from hvdtrain.data.formats.vocabulary import title
from hvdtrain.data.tables import documents, reader
from hvdtrain.errors import InputError
from hvdtrain.storage.access import table_file
from hvdtrain.storage.tree import Tree
from hvdtrain.system import heartbeat, limits
from hvdtrain.system.text import composed, is_number

_FLAG = "--classes"
_HEADER = re.compile(r"((class|label|synset|wnid|name|categor(y|ie)|specie|breed|id|idx|index)e?s?)+")
_ID_TITLE = re.compile(r"(class|label|category)?(id|idx|index)|label|class|target")
_NUMBER_AND_NAME = re.compile(r"[\"']?(?P<id>\d+)(\.0(?=[,;\t]))?[\"']?\s*[\s,;:=|.)]\s*(?P<name>.+?)")
_NAME_AND_NUMBER = re.compile(r"(?P<name>.+?)\s*[\s,;:=|]\s*[\"']?(?P<id>\d+)[\"']?[\s,;]*")
_LONGEST_NUMBERED_LINE = 1000
_PADDING = " \t\xa0"
_KEYS_OF_THE_LIST = (
    *("id2label", "label2id", "idx_to_class", "class_to_idx"),
    *("classes", "class_names", "categories", "labels", "names"),
)
_NAME_KEYS = ("wnid", "synset", "name", "label", "class", "class_name")
_ID_KEYS = ("id", "index", "idx", "class_id")

Spellings = list[list[str]]  # a list of all classes for each way in which the file spells them


class ClassList(NamedTuple):
    names: list[str]  # in index order; they may repeat
    aliases: Sequence[list[str]] = ()  # what else a label may call each class: its id, or its words


@heartbeat.doing("working", "reading the class list")
def read(file: str | Tree, in_data: Sequence[str] = ()) -> ClassList:
    """Where the file spells each class in several ways, the names are the spelling that the labels `in_data` use."""
    file = file if isinstance(file, Tree) else table_file(file, _FLAG)
    text = reader.text_of(file, _FLAG, limits.CLASS_FILE_BYTES)
    too_many = InputError(f"{_FLAG} {file} lists more than the limit of {limits.CLASSES:,} classes. Check the file.")
    if not documents.is_json(file) and (text.strip().count("\n") or text.count(",")) > limits.CLASSES:
        raise too_many
    spellings = _spellings(file, text, set(in_data))
    if len(spellings[0]) > limits.CLASSES:
        raise too_many
    if not spellings[0]:
        raise InputError(f"{_FLAG} {file} is empty. List one class a line, in index order.")
    if not all(map(is_number, in_data)):
        spellings.sort(key=lambda names: -len(set(names).intersection(in_data)))
    return ClassList(spellings[0], spellings[1:])


def _spellings(file: Tree, text: str, in_data: set[str]) -> Spellings:
    lines = [line for raw in text.split("\n") if (line := raw.strip(_PADDING))]
    are_symbols = len(lines) > 1 and all(len(line) == 1 for line in lines[:3])  # as for OCR, where { is a class
    if documents.is_json(file) or (not are_symbols and re.match(r'\s*[\[{]\s*["\[{]', text)):
        found = list(documents.parse_json(file, text).values())
        return _from_document(file, found[0] if len(found) == 1 else found)
    # A list or a dict as Python prints it is YAML too, and so is a YOLO data set's `names:`.
    if not are_symbols and re.search(r"\A\s*[\[{]\s*('|\d+\s*:)|(?m:^names: *(\[|\{|\n\s+\S|\n-))", text):
        return _from_document(file, documents.parse_yaml(file, text))
    return _from_lines(file, lines, in_data)


def _from_lines(file: Tree, lines: list[str], in_data: set[str]) -> Spellings:
    is_numbers = bool(in_data) and all(map(is_number, in_data))
    if not _numbered(lines):
        lines = _without_remarks(lines, in_data)
    if len(lines) == 1 and not SYNSET.match(lines[0]):
        lines = re.split("[,;\t]", lines[0].strip("[],;"))
    lines = _ids_and_names(file, lines) or lines[_lines_above(lines, in_data) :]
    names = list(map(_unquoted, lines))
    if in_data and in_data <= set(names):  # the numbers in `2 wheels` and `1 wheel` belong to the names
        return _with_synsets(names)
    if numbered := _numbered(lines, may_have_gaps=is_numbers):
        return [*_with_synsets(list(numbered.values())), list(numbered)]
    return _with_synsets(names)


def _without_remarks(lines: list[str], in_data: set[str]) -> list[str]:
    """Drops comments, Excel's `sep=` line, and a spreadsheet's empty rows. A lone # or comma is a class."""
    are_hashtags = 2 * sum(bool(re.match(r"#\w", line)) for line in lines) > len(lines)
    separators = [mark for mark in ",;" if 2 * sum(mark in line for line in lines) > len(lines)]

    def is_remark(line: str) -> bool:
        is_comment = re.match(r"#+\s+\S" if are_hashtags else r"#+\s*\w", line) is not None
        is_empty_row = not line.strip(",;\t") and (len(line) > 1 or line in separators)
        return (is_comment or is_empty_row or line.lower().startswith(("sep=", "```"))) and line not in in_data

    return [line for line in lines if not is_remark(line)]


def _unquoted(cell: str) -> str:
    """Drops the quotes around a name, and the separators of the empty cells beside it."""
    cell = cell.strip(f"{_PADDING},;") or cell.strip(_PADDING)[:1]
    if len(cell) > 1 and cell[0] == cell[-1] and cell[0] in "'\"":
        return cell[1:-1].replace('""', '"')
    return cell


def _lines_above(lines: list[str], in_data: set[str]) -> int:
    """Counts the title and header lines. `label` may be a class too, so the data or the numbering has to show it."""
    if _numbered(lines):
        return 0
    is_numbers = all(map(is_number, in_data))
    # pandas calls a lone column 0, and R calls it "x".
    has_default_title = lines[:1] == ['"x"'] or (lines[:1] == ["0"] and not any(map(is_number, lines[1:])))
    if has_default_title and len(lines[-1]) > 1 and (is_numbers or _unquoted(lines[0]) not in in_data):
        return 1
    for count, line in enumerate(lines[:3], 1):
        is_header = bool(_HEADER.fullmatch(title(line))) and not re.search(r"\d", line)
        data_can_tell = bool(in_data) and (count == 1 or not is_numbers)
        if (is_header and data_can_tell) or (len(lines) > count + 1 and _numbered(lines[count:])):
            return count if is_numbers or in_data.isdisjoint(map(_unquoted, lines[:count])) else 0
    return 0


def _ids_and_names(file: Tree, lines: list[str]) -> list[str] | None:
    """Cuts a table with a header and three or more columns down to its ids and its names."""
    table = reader.parse(file, "\n".join(lines))
    start = next((row for row, cells in enumerate(table.rows[:3]) if all(cells[1:]) and len(cells) == table.width), 0)
    is_ragged = any(len(row) != table.width for row in table.rows[start:])
    if table.separator == reader.SPACES or table.width < 3 or is_ragged:
        return None
    table = table.below(start + 1, table.rows[start])
    columns = range(table.width)
    numbers = [column for column in columns if all(map(is_number, table.column(column)))]
    texts = [column for column in columns if column not in numbers]
    if not (numbers and texts) or any(is_number(table.heading(column)) for column in numbers):
        return None  # the first row is no header
    ids = [column for column in numbers if _ID_TITLE.fullmatch(title(table.heading(column)))] or numbers
    names = [column for column in texts if "name" in title(table.heading(column))] or texts
    return [f"{number}\t{name}" for number, name in zip(table.column(ids[0]), table.column(names[0]), strict=True)]


def _numbered(lines: list[str], *, may_have_gaps: bool = False) -> dict[str, str] | None:
    """Returns the names by their numbers, in order, if each line has one. `stage 1` and `stage 2` are whole names."""
    if not lines or max(map(len, lines)) > _LONGEST_NUMBERED_LINE or not re.search(r"\d", lines[-1]):
        return None
    for pattern in (_NUMBER_AND_NAME, _NAME_AND_NUMBER):
        matches = [match for line in lines if not SYNSET.fullmatch(line) and (match := pattern.fullmatch(line))]
        names = {int(match["id"]): _unquoted(match["name"]) for match in matches}
        counts_up = sorted(names) in (list(range(len(lines))), list(range(1, len(lines) + 1)))
        has_gaps = may_have_gaps and len(names) == len(lines)  # as COCO's ids have
        if (counts_up or has_gaps) and len(set(names.values())) > 0.9 * len(lines):
            return {str(number): names[number] for number in sorted(names)}
    return None


def _with_synsets(names: list[str]) -> Spellings:
    """Splits names such as `n01440764 tench` into a list of WordNet ids and one of words. Others are in both."""
    synsets = [synset[0] if (synset := SYNSET.match(name)) else name for name in names]
    words = [_unquoted(name.removeprefix(synset)) or name for name, synset in zip(names, synsets, strict=True)]
    return [synsets, words]


def _from_document(file: Tree, content: Any) -> Spellings:
    if isinstance(content, dict):
        inner = (content[key] for key in _KEYS_OF_THE_LIST if isinstance(content.get(key), list | dict))
        content = next(inner, content)
    if isinstance(content, dict) and _maps_names_to_numbers(content):
        content = [[number, name] for name, number in content.items()]
    elif isinstance(content, dict):
        content = [[key, *_id_and_names(value)] for key, value in content.items()]
    rows = list(map(_id_and_names, content)) if isinstance(content, list) else [[]]
    if not all(rows) or not all(isinstance(cell, str | int) for row in rows for cell in row):
        raise InputError(
            f"{_FLAG} {file} is no list of classes. Give a list of names, or an object from index to name."
        )
    columns = [[composed(str(cell)).strip() or cell for cell in column] for column in zip(*rows, strict=False)] or [[]]
    if len(columns) == 1 or not all(map(is_number, columns[0])):
        return [*_with_synsets(columns[0]), *columns[1:]]
    numbers = list(map(int, columns[0]))
    first = min(*numbers, 1)
    if sorted(numbers) != list(range(first, first + len(numbers))):
        raise InputError(f"{_FLAG} {file} does not number its classes 0, 1, 2 and so on. Give each index one class.")
    order = sorted(range(len(numbers)), key=numbers.__getitem__)
    ids, *spellings = ([column[place] for place in order] for column in columns)
    return [*spellings, ids]


def _maps_names_to_numbers(content: dict[str, Any]) -> bool:
    if all(type(value) is int for value in content.values()):
        return True
    are_numbers = all(isinstance(value, str) and is_number(value) for value in content.values())
    return are_numbers and not all(map(is_number, content))


def _id_and_names(entry: Any) -> list[Any]:
    """Returns the ways in which one entry spells its class, with its id first if it has one."""
    if isinstance(entry, dict):
        ids = [entry[key] for key in _ID_KEYS if key in entry]
        names = [entry[key] for key in _NAME_KEYS if key in entry]
        return ids[:1] + names if names else [None]
    return entry if isinstance(entry, list) else [entry]
