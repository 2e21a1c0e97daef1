"""Finds the column of a table that says which split each row is in. docs/data.md has the rules."""

from collections.abc import Sequence
from typing import NamedTuple

from hvdtrain.data.formats.listing import SplitName
from hvdtrain.data.formats.vocabulary import NONE, other_words, split_mentioned, split_named, title, words
from hvdtrain.data.tables import cells
from hvdtrain.data.tables.reader import Table
from hvdtrain.errors import InputError
from hvdtrain.system.text import quoted, some

_SPLIT_TITLE_WORDS = {"split", "splits", "subset", "partition", "datasplit", "traintest"}


class SplitColumn(NamedTuple):
    table: Table
    columns: list[int]  # one, or a yes-or-no column for each split
    meanings: dict[tuple[str, ...], SplitName | None]  # of the cells in these columns; None where that is unclear

    def of_rows(self) -> list[SplitName]:
        """Returns each row's split, and refuses a row in which it is unclear."""
        values = list(zip(*map(self.table.column, self.columns), strict=True))
        splits = [split for value in values if (split := self.meanings[value])]
        if len(splits) == len(values):
            return splits
        row = next(row for row, value in enumerate(values) if not self.meanings[value])
        name = self.table.column_name(self.columns[0])
        raise InputError(
            f"{self.table.where(row)}: the split {values[row][0]!r} is not train, val or test. Correct it, or "
            f"say which rows to validate on with --val-split {quoted(name)}=VALUE. "
            f"--val-split {NONE} ignores the column."
        )


def with_value(table: Table, column: int, value: str) -> SplitColumn:
    """Implements --val-split COLUMN=VALUE: those rows validate, rows that say test stay so, and all others train."""
    wanted = cells.whole(value).casefold()
    plain = {cell: cells.whole(cell).casefold() for cell in table.counts(column)}
    if wanted not in plain.values():
        name, present = table.column_name(column), some(sorted(set(plain.values())), 9)
        raise InputError(f"--val-split: no row of {table.file} has {name} {value}. It has {present}.")
    meanings: dict[tuple[str, ...], SplitName | None] = {}
    for cell, text in plain.items():
        meanings[(cell,)] = "val" if text == wanted else "test" if split_mentioned(cell) == "test" else "train"
    return SplitColumn(table, [column], meanings)


def find(table: Table, candidates: Sequence[int], *, has_others: bool, may_be_several: bool) -> SplitColumn | None:
    """Looks among the candidates. `has_others` says whether a further column could hold the labels."""
    marking = {column: split for column in candidates if (split := _split_marked_in(table, column))}
    naming = [column for column in candidates if column not in marking and _names_splits(table, column, has_others)]
    if marking and not naming:
        return _by_marks(table, marking)
    plain = [column for column in naming if title(table.heading(column)) == "split"]
    if len(marking) + len(naming) > 1 and len(plain) != 1 and not may_be_several:
        names = [table.column_name(column) for column in sorted([*marking, *naming])]
        raise InputError(
            f"{table.file} has several split columns ({some(names)}). Name one: --val-split {quoted(names[0])}=val"
        )
    return by_names(table, (plain or naming)[0]) if naming else None


def marked_split(heading: str) -> SplitName | None:
    """Returns the split that a title such as is_valid or for_training stands for."""
    plain = [word for word in words(heading) if word not in ("is", "in", "for")]
    return split_named(" ".join(plain)) if sum(bool(split_mentioned(word)) for word in plain) == 1 else None


def _split_marked_in(table: Table, column: int) -> SplitName | None:
    split = marked_split(table.heading(column))
    if not split:
        return None
    values = table.counts(column)
    return split if cells.are_yes_or_no(values) or set(values) == {"1", "-1"} else None


def _names_splits(table: Table, column: int, has_others: bool) -> bool:
    """Returns whether the column's title or its values say that it holds splits."""
    heading, counts = table.heading(column), table.counts(column)
    if {*words(heading), title(heading)} & _SPLIT_TITLE_WORDS or (title(heading) == "set" and len(counts) <= 3):
        return True
    if split_named(heading.lower().removeprefix("is")) and len(counts) == 2:  # is_valid, in words that we do not know
        return True
    if len(counts) > 1000:
        return False
    mentioned = {value: split for value in counts if (split := _split_in_cell(value))}
    if len(set(mentioned.values())) > 1:
        return 2 * sum(counts[value] for value in mentioned) > counts.total()
    return has_others and len(mentioned) == len(counts) and all(map(split_named, counts))


def _split_in_cell(cell: str) -> SplitName | None:
    """Returns the split of a value such as `val` or `PublicTest`, but not of a path or a sentence."""
    return split_mentioned(cell) if len(other_words(cell)) <= 1 and "/" not in cell else None


def by_names(table: Table, column: int) -> SplitColumn:
    """Reads values such as `train` and `val`. One with a further word, such as `val_ood`, needs --val-split."""
    return SplitColumn(table, [column], {(value,): split_named(value) for value in table.counts(column)})


def _by_marks(table: Table, marking: dict[int, SplitName]) -> SplitColumn:
    splits = list(marking.values())
    unmarked: SplitName | None = "train" if "train" not in splits else "test" if len(splits) == 1 else None
    meanings: dict[tuple[str, ...], SplitName | None] = {}
    for values in set(zip(*map(table.column, marking), strict=True)):
        marked = [split for split, cell in zip(splits, values, strict=True) if cells.is_yes(cell)]
        meanings[values] = unmarked if not marked else marked[0] if len(marked) == 1 else None
    return SplitColumn(table, list(marking), meanings)
