"""Cuts a text file into rows of cells, by fixed rules. A cell is text, and its meaning is up to the caller.

The separator is the one that a `sep=` line names. Otherwise it is whichever of tab, comma, semicolon and bar the most
lines contain. If under half of the lines contain any, `space_separated.py` cuts them at their spaces.
"""

import csv
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from hvdtrain.data.formats.vocabulary import LABEL_TITLES, title
from hvdtrain.data.tables import space_separated
from hvdtrain.errors import InputError
from hvdtrain.storage.tree import Tree
from hvdtrain.system import files, limits
from hvdtrain.system.text import composed

SEPARATORS = "\t,;|"
SPACES = " "
_SAMPLED_LINES = 200
_MOST_CELLS_FOR_EACH_FILLED = 100  # beyond that, one very long row would make the table far larger than its file


@dataclass
class Table:
    """Rows of cells without the spaces around them. Empty rows are left out, and rows may differ in length."""

    file: Tree
    rows: list[list[str]]
    lines: Sequence[int]  # each row's line in the file, or its place in a JSON list
    separator: str | None = None  # None for JSON
    header: list[str] = field(default_factory=list)  # JSON's keys. In text, the caller finds it and calls `below`
    class_order: list[str] = field(default_factory=list)  # if the file numbers its classes, as COCO's does
    _columns: dict[int, list[str]] = field(default_factory=dict, init=False, repr=False)
    _counts: dict[int, Counter[str]] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def width(self) -> int:
        return max(map(len, self.rows), default=0)

    def heading(self, column: int) -> str:
        return self.header[column] if column < len(self.header) else ""

    def column_name(self, column: int) -> str:
        """Returns what the user can call a column in a flag: its title, or else its number from 1."""
        return self.heading(column) or str(column + 1)

    def column(self, column: int) -> list[str]:
        if column not in self._columns:
            self._columns[column] = [cells[column] if column < len(cells) else "" for cells in self.rows]
        return self._columns[column]

    def counts(self, column: int) -> Counter[str]:
        """Returns how often each value occurs in a column."""
        if column not in self._counts:
            self._counts[column] = Counter(self.column(column))
        return self._counts[column]

    def where(self, row: int) -> str:
        return f"{self.file}, line {self.lines[row]}"

    def below(self, start: int, header: list[str]) -> "Table":
        """Returns the rows from `start` on, under a header. Files that were joined repeat it, and those rows go."""
        kept = [row for row in range(start, len(self.rows)) if self.rows[row] != header]
        return self.only(kept, header)

    def only(self, kept: Sequence[int], header: list[str]) -> "Table":
        rows, lines = [self.rows[row] for row in kept], [self.lines[row] for row in kept]
        return Table(self.file, rows, lines, self.separator, header, self.class_order)


def text_of(file: Tree, flag: str, most_bytes: int, *, composes: bool = True) -> str:
    """Returns a user's text file with Unix line ends. If it `composes`, accents are spelt as one character."""
    text = files.read_text(file.on_disk(most_bytes), flag, most_bytes, shown_as=str(file))
    return composed(text) if composes else text


def parse(file: Tree, text: str, is_name: Callable[[str], bool] = lambda _: False) -> Table:
    """Cuts the text into cells. Where spaces separate them, `is_name` shows which words belong together as a name."""
    lines = text.split("\n")
    if max(map(len, lines)) > limits.LINE_CHARACTERS:
        raise InputError(
            f"{file} has a line that is longer than the limit of {limits.LINE_CHARACTERS:,} characters. "
            "Check that it is the right file."
        )
    if "# " in text:
        _blank_comments(lines)
    if stated := re.fullmatch(r'(?i)"?sep=(.)"?\W*', lines[0]):  # as Excel writes it
        lines[0] = ""
    separator = stated[1] if stated else _separator(lines)
    if separator == SPACES:
        rows, numbers = space_separated.rows(lines, is_name), range(1, len(lines) + 1)
        table = Table(file, rows, numbers, separator)
    else:
        table = _delimited(file, lines, separator)
    table = table.only([row for row, cells in enumerate(table.rows) if any(cells)], [])
    if table.width * len(table.rows) > _MOST_CELLS_FOR_EACH_FILLED * (sum(map(len, table.rows)) + 10_000):
        widest = max(range(len(table.rows)), key=lambda row: len(table.rows[row]))
        raise InputError(f"{table.where(widest)} has {table.width:,} cells, far more than the others. Correct it.")
    return table


def _blank_comments(lines: list[str]) -> None:
    """Empties the lines that begin with "# ". NumPy writes its header that way, so a first line of titles stays."""
    first = lines[0]
    lines[:] = ["" if line.lstrip().startswith("# ") else line for line in lines]
    titles = re.split(f"[{SEPARATORS}]", first)
    if not lines[0] and len(titles) > 1 and any(title(cell) in LABEL_TITLES for cell in titles):
        lines[0] = first.lstrip("# ")


def _separator(lines: list[str]) -> str:
    sample = [re.sub(r'"[^"]*"', "", line.strip(" ")) for line in lines[: 10 * _SAMPLED_LINES] if line.strip()]
    del sample[_SAMPLED_LINES:]
    if 2 * sum(map(space_separated.has_space_after_name, sample)) > len(sample):
        return SPACES  # then a comma belongs to a label, as in `a.jpg tench, Tinca tinca`
    contained = {mark: sum(mark in line for line in sample) for mark in SEPARATORS}
    commonest = [mark for mark in SEPARATORS if contained[mark] == max(contained.values())]
    if not sample or 2 * contained[commonest[0]] < len(sample):
        return SPACES
    if "\t" in commonest:
        return "\t"
    firsts = (next((letter for letter in line if letter in commonest), "") for line in sample)
    return Counter(filter(None, firsts)).most_common(1)[0][0]


def _delimited(file: Tree, lines: list[str], separator: str) -> Table:
    def records(lines: Sequence[str], *, strict: bool) -> Any:
        return csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True, strict=strict)

    rows, numbers, start = [], [], 0
    reader = records(lines, strict=False)
    try:
        for cells in reader:
            if reader.line_num > start + 1:  # a quoted cell spans lines, unless a stray quote has swallowed them
                list(records(lines[start : reader.line_num], strict=True))
            rows.append(list(map(str.strip, cells)))
            numbers.append(start + 1)
            start = reader.line_num
    except csv.Error:
        raise InputError(f"{file}, line {start + 1} opens a quote that is not closed. Correct it.") from None
    return Table(file, rows, numbers, separator)
