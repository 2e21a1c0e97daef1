"""Reads a file of class weights: a table with a class and its weight in each row, numbers alone, or JSON."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from hvdtrain.data.formats.vocabulary import LABEL_TITLES, title
from hvdtrain.data.tables import documents, reader
from hvdtrain.data.tables.reader import Table
from hvdtrain.data.tables.space_separated import NUMBER
from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.storage.access import table_file
from hvdtrain.storage.tree import Tree
from hvdtrain.system import limits
from hvdtrain.system.text import some

_FLAG = "--class-weights"
_COUNT_TITLE = re.compile(r"^n$|count|freq|proportion|percent|share|^num|images|samples|support|size|total")
_LONGEST_LINE = 1000

ClassIndex = Callable[[str], int | None]


def read(path: str, classes: Sequence[str]) -> dict[int, float]:
    """Returns the weights by the index of their class. A file of numbers alone has one for each class, in order."""
    file, index_of = table_file(path, _FLAG), _class_index(classes)
    table = _with_header(_table(file, index_of), index_of)
    if not table.rows:
        raise InputError(f"{_FLAG} {path} has no weights. Write a class and its weight on each line, as in `cat 2.5`.")
    numbers = [cell for row in table.rows for cell in row if cell]
    if len(numbers) == len(classes) and len(table.rows) in (1, len(classes)) and all(map(NUMBER.fullmatch, numbers)):
        places = range(len(classes)) if len(table.rows) > 1 else [0] * len(classes)
        return {index: _weight(table, row, classes[index], numbers[index]) for index, row in enumerate(places)}
    names, values = map(table.column, _name_and_weight_columns(table, index_of))
    weights: dict[int, float] = {}
    for row, (name, value) in enumerate(zip(names, values, strict=True)):
        where, index = f"{_FLAG} {table.where(row)}", index_of(name)
        if not NUMBER.fullmatch(value):
            raise InputError(f"{where}: {' '.join(table.rows[row])!r} is not a class and a number. Correct it.")
        if index is None:
            hint = did_you_mean(name, classes) or f" The classes begin with {', '.join(classes[:3])}."
            raise InputError(f"{where}: there is no class {name!r}.{hint}")
        if index in weights:
            raise InputError(f"{where}: {classes[index]} has a second weight. Give it one, of 0 or more.")
        weights[index] = _weight(table, row, classes[index], value)
    return weights


def _class_index(classes: Sequence[str]) -> ClassIndex:
    """Returns a function that looks a class up. Letter case counts only if two classes differ in nothing else."""
    exact = {name: index for index, name in enumerate(classes)}
    folded = {name.casefold(): index for name, index in exact.items()}
    if len(folded) < len(exact):
        folded = {}

    def index_of(cell: str) -> int | None:
        name = cell if cell in exact else cell.strip("'\"")
        return exact.get(name, folded.get(name.casefold()))

    return index_of


def _table(file: Tree, index_of: ClassIndex) -> Table:
    text = reader.text_of(file, _FLAG, limits.CLASS_FILE_BYTES)
    if text.lstrip().startswith(("{", "[")) and index_of(text.lstrip()[0]) is None:
        return _from_json(file, text)
    lines = text.split("\n")
    if max(map(len, lines)) > _LONGEST_LINE:
        raise InputError(f"{_FLAG} {file} has a line of over {_LONGEST_LINE:,} characters. Put each class on its own.")
    # `cat: 2.5`, `cat = 2.5` and `cat 2,5` get a tab, so that neither the colon nor the comma is in the way.
    pairs = [re.fullmatch(rf"(.+?)(?: *[:=] *| +)({NUMBER.pattern}),? *", line) for line in lines]
    if (
        re.search(r"[:=]| \d+,\d", text)
        and any(pairs)
        and all(index_of(pair[1].strip()) is not None for pair in pairs if pair)
    ):
        lines = [f"{pair[1]}\t{pair[2]}" if pair else line for pair, line in zip(pairs, lines, strict=True)]
    return reader.parse(file, "\n".join(lines), lambda words: index_of(words) is not None)


def _from_json(file: Tree, text: str) -> Table:
    # An object is kept as a tuple of pairs, so that a class that is listed twice shows.
    found = list(documents.parse_json(file, text, json.JSONDecoder(object_pairs_hook=tuple)).values())
    content: Any = found[0] if len(found) == 1 else found
    if isinstance(content, tuple):
        rows = [[name, str(value)] for name, value in content]
        return Table(file, rows, range(1, len(rows) + 1))
    records = {place: dict(item) if isinstance(item, tuple) else item for place, item in enumerate(content, 1)}
    return documents.table_of(file, records)


def _with_header(table: Table, index_of: ClassIndex) -> Table:
    """The header is the last row without a number and without a class that stands above the first class."""
    start = 0
    for row, cells in enumerate(table.rows):
        is_header = any("weight" in title(cell) for cell in cells) and not any(map(NUMBER.fullmatch, cells))
        if not is_header and any(index_of(cell) is not None for cell in cells):
            break
        if not any(map(NUMBER.fullmatch, cells)):
            start = row + 1
    if not start:
        return table
    titled = [cells for cells in table.rows[:start] if len(cells) > 1 and "weight" in title("".join(cells))]
    return table.below(start, (titled or table.rows[:start])[-1])


def _name_and_weight_columns(table: Table, index_of: ClassIndex) -> tuple[int, int]:
    filled = [column for column in range(table.width) if any(table.column(column))]
    titles = {column: title(table.heading(column)) for column in filled}
    weights = [column for column in filled if "weight" in titles[column]]
    naming = [c for c in filled if c not in weights and any(index_of(cell) is not None for cell in table.counts(c))]
    titled = [column for column in naming if titles[column] in (*LABEL_TITLES, "name")]
    name = (titled or naming or filled)[0]
    candidates = weights or [column for column in filled if column != name] or [table.width]
    has_further_cells = bool(table.header) and filled[-1] >= len(table.header)
    if len(candidates) > 1 or has_further_cells:
        others = some([table.column_name(column) for column in filled if column != name], 9)
        raise InputError(
            f"{_FLAG} {table.file} has several columns that could be the weights: {others}. Add a header that calls "
            "one of them `weight`, and write decimals with a point."
        )
    if not weights and _COUNT_TITLE.search(titles.get(candidates[0], "")):
        raise InputError(
            f"{_FLAG} {table.file} has counts, which would make the largest classes weigh the most. "
            f"Use {_FLAG} balanced, or call the column `weight`."
        )
    return name, candidates[0]


def _weight(table: Table, row: int, name: str, cell: str) -> float:
    where = f"{_FLAG} {table.where(row)}"
    if table.separator != ";" and re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
        raise InputError(f"{where}: {cell} could be {cell.replace(',', '.')} or {cell.replace(',', '')}. Write which.")
    weight = float(cell.replace(",", "."))
    if not 0 <= weight < 1e30:
        raise InputError(f"{where}: {name} has the weight {weight:g}. Give it one, of 0 or more.")
    return weight
