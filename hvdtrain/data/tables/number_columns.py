"""Reads the columns of a table that hold the targets of --regression."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from hvdtrain.data.formats import numeric_labels
from hvdtrain.data.tables.reader import SPACES, Table
from hvdtrain.errors import InputError
from hvdtrain.system.csv_files import original_text

BETWEEN = "|"  # the numbers of a list in one cell
_CUT_NUMBER = re.compile(r"[-+]?\d+,\d+")


class NumberColumns(NamedTuple):
    of_rows: list[str | None]  # None where all of a row's targets are blank
    names: list[str]  # of the targets; empty if the columns have no titles


def read(table: Table, columns: Sequence[int]) -> NumberColumns:
    """Returns each row's numbers as one label, and refuses a row of which only some are numbers."""
    if len(set(columns)) < len(columns):
        raise InputError(f"--label-column names a column of {table.file} twice. Name each once.")
    _require_no_split_numbers(table, max(columns))
    cells = [list(map(original_text, table.column(column))) for column in columns]
    filled = [row for row, own in enumerate(zip(*cells, strict=True)) if not all(map(numeric_labels.is_missing, own))]
    _require_cells_in_place(table, filled, max(columns))
    names: list[str] = []
    numbers: list[list[float]] = []
    for column, own in zip(columns, cells, strict=True):
        targets = _numbers(table, column, filled, [own[row] for row in filled])
        names += numeric_labels.numbered_names(len(targets), table.heading(column))
        numbers += targets
    labels: list[str | None] = [None] * len(table.rows)
    for row, values in zip(filled, zip(*numbers, strict=True), strict=True):
        labels[row] = numeric_labels.label(values)
    return NumberColumns(labels, names if all(map(table.heading, columns)) else [])


def _numbers(table: Table, column: int, rows: list[int], cells: list[str]) -> list[list[float]]:
    """Returns the values of each target in a column. It has several if its cells are lists."""

    def where(place: int) -> str:
        return f"{table.where(rows[place])}: the column {table.column_name(column)}"

    lists = [cell.split(BETWEEN) for cell in cells]
    for place, own in enumerate(lists):
        if len(own) != len(lists[0]):
            raise InputError(
                f"{where(place)} has {len(own)} values, and line {table.lines[rows[0]]} has {len(lists[0])}. "
                "Give every image equally many."
            )
    texts = ([text.strip() for text in target] for target in zip(*lists, strict=True))
    return [numeric_labels.parse_column(own, where, is_typed=table.separator is None) for own in texts]


def _require_cells_in_place(table: Table, rows: list[int], last_column: int) -> None:
    """Where rows are shorter than the header, refuses one whose cells may stand under the wrong titles."""
    shortest = min((len(table.rows[row]) for row in rows), default=0)
    if shortest >= len(table.header):
        return
    for row in rows:
        own = table.rows[row]
        if table.separator == SPACES and len(own) < len(table.header):
            raise InputError(
                f"{table.where(row)} has {len(own)} cells under {len(table.header)} titles, and spaces do not show "
                "which belongs to which. Put commas or tabs between the cells."
            )
        if table.separator == "," and len(own) > shortest and own[-1].isdecimal():
            pairs = (",".join(own[place : place + 2]) for place in range(last_column + 1))
            if cut := next(filter(_CUT_NUMBER.fullmatch, pairs), None):
                raise InputError(
                    f"{table.where(row)} has more cells than other lines, so {cut} may be one number. Write the "
                    "numbers with a decimal point, and give every line a cell for each title."
                )


def _require_no_split_numbers(table: Table, last_column: int) -> None:
    """Refuses a row with too many cells, since a comma or a space inside a number may have cut that in two."""
    shortest = min(map(len, table.rows), default=0)
    width = len(table.header) if len(table.header) > last_column else max(shortest, last_column + 1)
    for row, own in enumerate(table.rows):
        if any(own[width:]) or len(own) > max(width, shortest):
            raise InputError(
                f"{table.where(row)} has {len(own)} cells, and not {width}, so a number may have been cut at a comma "
                "or a space. Write the numbers with a decimal point and without thousands separators, and put quotes "
                "around other cells with a separator in them."
            )
