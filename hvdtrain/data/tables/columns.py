"""What each column of a table is: the images' names, their labels, their splits, or something else."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from hvdtrain.data.formats.listing import SYNSET, SplitName, is_number
from hvdtrain.data.tables.reader import LABEL_TITLES, Row, Table
from hvdtrain.data.tables.vocabulary import split_in, split_named, title, words
from hvdtrain.errors import InputError
from hvdtrain.system.text import some

NO_SPLIT = "none"
_SPLIT_WORDS = {"split", "splits", "subset", "partition", "datasplit", "traintest"}
_ROW_NUMBERS = ("", "unnamed", "index", "idx", "row", "no", "nr", "level")  # as pandas, R and people add them
_TAG_TITLES = ("tags", "labels", "classes", "categories", "attributes", "tag")
_TRUE = ("1", "true", "yes", "y", "t", "x")
_PAIRS = ({"1", "0", ""}, {"true", "false"}, {"yes", "no"}, {"y", "n"}, {"t", "f"}, {"x", ""})


class ColumnFlags(NamedTuple):
    """What the user has said of the columns."""

    label_column: str | None = None
    val_split: str | None = None
    multi_label: bool = False


def plain_label(label: str) -> str:
    if synset := SYNSET.match(label):  # Kaggle's solution files follow it with boxes
        return synset[0]
    return whole[1] if (whole := re.fullmatch(r"(\d+)(?!,000$)[.,]0+", label)) else " ".join(label.split())


def plain_labels(cells: Iterable[str]) -> dict[str, str]:
    """Returns each cell's label. Beside a 10, a 10.000 is ten thousand, since no program writes ten in both ways."""
    distinct = set(cells)
    return {cell: cell if cell.endswith(".000") and cell[:-4] in distinct else plain_label(cell) for cell in distinct}


def is_marked(cell: str) -> bool:
    return plain_label(cell).lower() in _TRUE


def correspond(pairs: Iterable[tuple[object, object]]) -> bool:
    """Whether each value on the left has one on the right, and the other way round."""
    distinct = set(pairs)
    return len(distinct) == len({left for left, _ in distinct}) == len({right for _, right in distinct})


class Columns:
    def __init__(self, table: Table, asked: ColumnFlags) -> None:
        self.path, self.header, self._rows, self._asked = table.path, table.header, table.rows, asked
        width = max(len(row.cells) for row in self._rows)
        filled = [c for c in range(width) if any(row.cell(c) for row in self._rows)]
        is_titled = len(self.header) == width and len(filled) > 2
        counters = [column for column in filled[:2] if is_titled and self._is_row_numbers(column)]
        self.of_names, *self.also_of_names = [c for c in table.name_columns if c not in counters] or table.name_columns
        self.others = [column for column in filled if column != self.of_names and column not in counters]
        self._split = self._split_column()
        self.others = [column for column in self.others if not self._split or column not in self._split[0]]

    def _is_row_numbers(self, column: int) -> bool:
        if not (heading := self.heading(column)):
            return True
        values = self._values(column) if title(heading) in _ROW_NUMBERS and not is_number(heading) else ()
        return len(values) == len(self._rows) > 2 and all(map(is_number, values))

    def heading(self, column: int) -> str:
        return self.header[column] if column < len(self.header) else ""

    def _values(self, column: int) -> Counter[str]:
        return Counter(row.cell(column) for row in self._rows)

    def _is_binary(self, column: int) -> bool:
        values = {plain_label(value).lower() for value in self._values(column)}
        return any(values <= pair for pair in _PAIRS) or (self._asked.multi_label and values <= {"1", "-1"})

    def _column_called(self, name: str) -> int | None:
        called = (c for c in self.others if self.heading(c).casefold() == name.strip().casefold())
        return next(called, int(name) - 1 if is_number(name) and int(name) - 1 in self.others else None)

    @property
    def has_splits(self) -> bool:
        return self._split is not None and self._asked.val_split != NO_SPLIT

    @property
    def is_titled(self) -> bool:
        """Whether the titles say where the labels are."""
        return self.titled_label() is not None or bool(self.one_hot())

    @property
    def has_predictions(self) -> bool:
        return any(
            word.startswith(("confidence", "prob", "pred")) for heading in self.header for word in words(heading)
        )

    @property
    def fold_column(self) -> str | None:
        return next((self.heading(c) for c in self.others if title(self.heading(c)) in ("fold", "kfold")), None)

    def _titled_labels(self) -> list[int]:
        """The likeliest first. Titles that differ in a number alone, as label_0 and label_1 do, say nothing."""
        titles = Counter(title(self.heading(column)) for column in self.others)
        plain = [c for c in self.others if titles[title(self.heading(c))] == 1 or not re.search(r"\d", self.heading(c))]
        wanted = (*_TAG_TITLES, *LABEL_TITLES) if self._asked.multi_label else LABEL_TITLES
        return [column for name in wanted for column in plain if title(self.heading(column)) == name]

    def titled_label(self) -> int | None:
        if self._asked.label_column:
            return self._column_called(self._asked.label_column)
        return next(iter(self._titled_labels()), None)

    def rival_labels(self) -> list[str]:
        """The title of the column that was taken, and those of others that could as well be, if there are any."""
        taken, *others = (not self._asked.label_column and self._titled_labels()) or [0]
        rivals = [c for c in others if not correspond((row.cell(taken), row.cell(c)) for row in self._rows)]
        return [self.heading(column) for column in (taken, *rivals)] if rivals else []

    def _split_column(self) -> tuple[list[int], Callable[..., SplitName | None]] | None:
        """The column, or one for each split, and what their cells mean."""
        name, _, chosen = (self._asked.val_split or "").partition("=")
        if chosen and (asked := self._column_called(name)) is not None:
            wanted = plain_label(chosen).casefold()
            if wanted not in (present := sorted({plain_label(value).casefold() for value in self._values(asked)})):
                raise InputError(f"--val-split: no row of {self.path} has {name} {chosen}. It has {some(present, 9)}.")
            return [asked], lambda cell: "val" if plain_label(cell).casefold() == wanted else _test_or_train(cell)
        label = self.titled_label()
        found = {column: meaning for column in self.others if column != label and (meaning := self._meaning(column))}
        plain = [column for column in found if title(self.heading(column)) == "split"]
        if len(found) > 1 and all(_marks(self.heading(column)) for column in found):  # a column for each split
            return list(found), partial(_by_marks, [_marks(self.heading(column)) for column in found])
        if len(found) > 1 and len(plain) != 1 and self._asked.val_split != NO_SPLIT:
            titles = [self.heading(column) or str(column + 1) for column in found]
            raise InputError(
                f"{self.path} has several split columns ({some(titles)}). Name one: --val-split {titles[0]}=val"
            )
        return next((([column], found[column]) for column in plain or found), None)

    def _meaning(self, column: int) -> Callable[[str], SplitName | None] | None:
        """Of its values, if they are splits."""
        heading, values = self.heading(column), self._values(column)
        if not heading and len(self.others) == 1 and words(self.path)[-4:-1] == ("train", "test", "split"):
            heading = "is_train"  # CUB-200 and NABirds
        if (marked := _marks(heading)) and self._is_binary(column) and not self._is_a_class(column):
            return partial(_by_mark, marked)
        named = Counter({value: count for value, count in values.items() if _split_of(value)})
        is_split = len(set(map(_split_of, named))) > 1 and 2 * named.total() > values.total()
        is_titled = bool(set(words(heading)) & _SPLIT_WORDS) or (title(heading) == "set" and len(values) <= 3)
        is_titled = is_titled or (
            bool(split_named(heading.lower().removeprefix("is"))) and len(values) == 2 and not self._is_a_class(column)
        )
        return _split_of if is_titled or is_split or (named == values and len(self.others) > 1) else None

    def one_hot(self) -> list[int]:
        """The columns of the classes, if it has one for each."""
        columns = [c for c in self.others if self.heading(c) and self._is_binary(c)]
        columns = [c for c in columns if words(self.heading(c))[:1] != ("is",) or not _marks(self.heading(c))]
        return columns if len(columns) > 1 else []

    def of_tags(self) -> list[int]:
        """Columns that each hold one of an image's labels: those of a table with no header, or label1, label2."""
        numbered = [c for c in self.others if re.fullmatch(r"(?i)(label|tag|class)\W?_?\d+", self.heading(c))]
        return numbered if self.header else self.others

    def _is_a_class(self, column: int) -> bool:
        """As a column called `train` is, beside `bus` and `car`."""
        columns = self.one_hot()
        if column not in columns or all(_marks(self.heading(other)) for other in columns):
            return False
        if self._asked.multi_label:
            return self.heading(column).lower() == "train"
        return all(sum(is_marked(row.cell(c)) for c in columns) <= 1 for row in self._rows)

    def split_of(self, row: Row) -> SplitName | None:
        if not (self._split and self.has_splits):
            return None
        (column, *more), meaning = self._split
        if split := meaning(*map(row.cell, (column, *more))):
            return split
        name = self.heading(column) or column + 1
        raise InputError(
            f"{self.path}, line {row.line}: the split {row.cell(column)!r} is not train, val or test. Correct it, or "
            f"say which rows to validate on with --val-split {name}=VALUE. --val-split {NO_SPLIT} ignores the column."
        )


def _split_of(cell: str) -> SplitName | None:
    # FER-2013 has two test sets.
    return split_named(cell) or {"publictest": "val", "privatetest": "test"}.get(title(cell))  # type: ignore[return-value]


def _test_or_train(cell: str) -> SplitName:
    return "test" if _split_of(cell) == "test" else "train"


def _by_mark(marked: SplitName, cell: str) -> SplitName:
    return marked if is_marked(cell) else "test" if marked == "train" else "train"


def _by_marks(splits: list[SplitName | None], *cells: str) -> SplitName | None:
    marked = [split for split, cell in zip(splits, cells, strict=True) if is_marked(cell)]
    return marked[0] if len(marked) == 1 else None if marked or "train" in splits else "train"


def _marks(heading: str) -> SplitName | None:
    """The split of a column such as is_valid."""
    plain = [word for word in words(heading) if word not in ("is", "in", "for")]
    return split_named(" ".join(plain)) if sum(map(bool, map(split_in, plain))) == 1 else None
