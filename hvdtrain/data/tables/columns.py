"""Gives each column of a label file its role: the images' names, their labels, their splits, their groups, or none."""

import re
from collections import Counter
from functools import cached_property
from typing import NamedTuple

from hvdtrain.data.formats.listing import SYNSET
from hvdtrain.data.formats.numeric_labels import asked_columns
from hvdtrain.data.formats.sample_labels import Fields
from hvdtrain.data.formats.vocabulary import LABEL_TITLES, NONE, NUMBER_TITLES, title, words
from hvdtrain.data.tables import cells, split_column
from hvdtrain.data.tables.label_table import LabelTable
from hvdtrain.data.tables.reader import SPACES
from hvdtrain.data.tables.split_column import SplitColumn, marked_split
from hvdtrain.system.text import is_number

_ROW_NUMBER_TITLES = ("", "unnamed", "index", "idx", "row", "no", "nr", "level")  # as pandas, R and people add them
_INDEX_TITLE = re.compile(r"(?i)unnamed\W*[\d.]*|index|idx|level_0")  # those of them that no measurement has
_PREDICTED = re.compile(r"pred(?!at|nis)")  # but not `predator` or `prednisone`
_PROBABILITY = re.compile(r"prob(?!e|lem|and|iot|osc)")  # but not `probe`, `problem` or `proband`
_TAG_TITLES = ("tags", "labels", "classes", "categories", "attributes", "tag")


class ColumnFlags(NamedTuple):
    """What the user has said about the columns."""

    label_column: str | None = None
    val_split: str | None = None
    group_column: str | None = None
    multi_label: bool = False
    regression: bool = False

    @property
    def fields(self) -> Fields:
        return Fields(self.label_column, self.group_column, self.regression)


class Columns:
    def __init__(self, found: LabelTable, flags: ColumnFlags) -> None:
        self.table, self._flags = found.table, flags
        table = self.table
        filled = [column for column in range(table.width) if any(table.column(column))]
        row_numbers = []
        if len(table.header) == table.width and len(filled) > 2:
            row_numbers = list(filter(self._holds_row_numbers, filled[:2]))
        names = [column for column in found.name_columns if column not in row_numbers] or found.name_columns
        self.name, self.also_naming_images = names[0], names[1:]
        self.others = [column for column in filled if column != self.name and column not in row_numbers]
        self._split = self._find_split()
        if self._split:
            self.others = [column for column in self.others if column not in self._split.columns]

    def _holds_row_numbers(self, column: int) -> bool:
        heading = self.table.heading(column)
        if not heading:
            return True
        if title(heading) not in _ROW_NUMBER_TITLES or is_number(heading):
            return False
        if {heading.casefold(), str(column + 1)} & set(map(str.casefold, self.asked_labels())):
            return False
        values = self.table.counts(column)
        if not (len(values) == len(self.table.rows) > 2 and all(map(is_number, values))):
            return False
        if self._flags.regression and not _INDEX_TITLE.fullmatch(heading):  # NO2 and `level` may be measurements
            return max(map(float, values)) - min(map(float, values)) == len(values) - 1
        return True

    def called(self, name: str) -> int | None:
        """Returns the column with this title, or else with it in another letter case, or with this number from 1."""
        alike = [column for column in self.others if self.table.heading(column).casefold() == name.strip().casefold()]
        if alike:
            return next((column for column in alike if self.table.heading(column) == name.strip()), alike[0])
        return int(name) - 1 if is_number(name) and int(name) - 1 in self.others else None

    def _find_split(self) -> SplitColumn | None:
        name, _, value = (self._flags.val_split or "").partition("=")
        asked = self.called(name) if value else None
        if asked is not None and (
            self.table.heading(asked).casefold() == name.casefold() or self._may_be(asked, value)
        ):
            return split_column.with_value(self.table, asked, value)
        labels = [self.titled_label(), *map(self.called, self.asked_labels())]
        candidates = [column for column in self.others if column not in labels and not self._is_a_class(column)]
        is_ignored = self._flags.val_split == NONE
        return split_column.find(self.table, candidates, has_others=len(self.others) > 1, may_be_several=is_ignored)

    def _may_be(self, column: int, value: str) -> bool:
        """Every table has a column 2, so --val-split 2=1 means the one that has this value, and not as its label."""
        is_the_label = len(self.others) == 1 and not {"split", "splits", "partition"} & {*words(self.table.file.name)}
        return not is_the_label and cells.whole(value).casefold() in map(str.casefold, self._numbers_in(column))

    def _is_a_class(self, column: int) -> bool:
        """Returns whether a title like a split's is a class here, as `train` is beside `bus` and `car`."""
        heading = self.table.heading(column)
        classes = self.one_hot() if marked_split(heading) else []
        if column not in classes or all(marked_split(self.table.heading(other)) for other in classes):
            return False
        return heading.lower() == "train" if self._flags.multi_label else max(self.marks_in_a_row(classes)) <= 1

    @property
    def split(self) -> SplitColumn | None:
        return None if self._flags.val_split == NONE else self._split

    @property
    def fold(self) -> int | None:
        return next((column for column in self.others if title(self.table.heading(column)) in ("fold", "kfold")), None)

    @cached_property
    def groups(self) -> list[int]:
        """The columns that name patients, lesions or other groups whose images must stay in one split."""
        asked, label = self._flags.group_column, self.titled_label()
        if asked and is_number(asked):
            return [column for column in [self.called(asked)] if column is not None]
        is_group = self._flags.fields.is_group
        return [c for c in self.others if c != label and is_group(self.table.heading(c)) and c not in self.one_hot()]

    @property
    def holds_predictions(self) -> bool:
        """Whether a title such as `confidence` shows that the table is a model's output, and not the truth."""
        found = self._words_in_titles()
        # With --regression, a probability may be the target, unless it stands beside a label.
        may_be_the_target = self._flags.regression and not self.titled_labels()
        has_probabilities = not may_be_the_target and any(map(_PROBABILITY.match, found))
        return self.says_predicted or has_probabilities or any(word.startswith("confidence") for word in found)

    @property
    def says_predicted(self) -> bool:
        """Whether a title such as `predicted_age` leaves no doubt that the table is a model's output."""
        return any(map(_PREDICTED.match, self._words_in_titles()))

    def _words_in_titles(self) -> list[str]:
        """Returns the words in the header, apart from those of the targets that were named for --regression."""
        targets = set(map(self.called, self.asked_labels())) if self._flags.regression else set()
        headings = (heading for column, heading in enumerate(self.table.header) if column not in targets)
        return [word for heading in headings for word in words(heading)]

    def titled_labels(self) -> list[int]:
        """Returns the columns called `label`, `class` or the like, in the order of LABEL_TITLES."""
        titles = {column: title(self.table.heading(column)) for column in self.others}
        repeated = {name for name, count in Counter(titles.values()).items() if count > 1}
        # label_0 and label_1 are classes or tags, and neither is the column of the labels.
        plain = [c for c in self.others if titles[c] not in repeated or not re.search(r"\d", self.table.heading(c))]
        wanted = dict.fromkeys((*_TAG_TITLES, *LABEL_TITLES) if self._flags.multi_label else LABEL_TITLES)
        if self._flags.regression:
            wanted = dict.fromkeys(NUMBER_TITLES)
        return [column for name in wanted for column in plain if titles[column] == name]

    def asked_labels(self) -> list[str]:
        """Returns the titles or numbers in --label-column, which may name several columns for --regression."""
        asked = self._flags.label_column
        if not asked:
            return []
        return asked_columns(asked, self.table.header) if self._flags.regression else [asked]

    def titled_label(self) -> int | None:
        """Returns the first column that --label-column names, or without that flag the first of `titled_labels`."""
        if self._flags.label_column:
            return self.called(self.asked_labels()[0])
        return next(iter(self.titled_labels()), None)

    @property
    def has_empty_label_column(self) -> bool:
        titled = (column for column, heading in enumerate(self.table.header) if title(heading) in LABEL_TITLES)
        return any(not any(self.table.column(column)) for column in titled)

    def rival_labels(self) -> list[int]:
        """Returns the further columns that are called like labels, and sort the images into other classes."""
        titled = [] if self._flags.label_column else self.titled_labels()
        column = self.table.column
        if self._flags.regression and titled:  # 0, 1, 2 and three measurements correspond, and are other numbers
            values = [c for c in self.others if self.table.heading(c).lower() == "value"]
            return [c for c in (*titled[1:], *values) if column(c) != column(titled[0])]
        return [c for c in titled[1:] if not cells.correspond(zip(column(titled[0]), column(c), strict=True))]

    def label_candidates(self) -> list[int]:
        """Returns the columns that could hold the labels, where no title says so."""
        return [column for column in self.others if column != self.fold and column not in self.groups]

    def untitled_label(self) -> list[int]:
        """Returns the only column that can hold the labels, or the columns that are the words of one label."""
        if self.has_empty_label_column:
            return []
        candidates = self.label_candidates() or (self.others if len(self.others) == 1 else [])
        synsets = [column for column in candidates if SYNSET.match(self.table.column(column)[0])]
        if len(synsets) == 1:
            return synsets
        return candidates if len(candidates) == 1 or self._are_words_of_one_label(candidates) else []

    def _are_words_of_one_label(self, columns: list[int]) -> bool:
        """Tells `great dane` and `stage 1` from `0.33 mono`, whose words vary independently of each other."""
        if self.table.separator != SPACES or self.table.header or not columns:
            return False
        combinations = len(set(zip(*map(self.table.column, columns), strict=True)))
        values = [self.table.counts(column) for column in columns]
        with_digits = [own for own in values if any(re.search(r"\d", word) for word in own)]
        if not with_digits:
            return max(map(len, values)) == combinations
        return len(with_digits) == 1 and all(len(own) in (1, combinations) for own in values)

    def one_hot(self) -> list[int]:
        """Returns the yes-or-no columns, if there are several. Each of them is a class."""
        columns = [column for column in self.others if self._is_yes_or_no(column)]
        return columns if len(columns) > 1 else []

    def _is_yes_or_no(self, column: int) -> bool:
        heading = self.table.heading(column)
        if not heading or (words(heading)[:1] == ("is",) and marked_split(heading)):
            return False
        values = self.table.counts(column)
        return cells.are_yes_or_no(values) or (self._flags.multi_label and self._numbers_in(column) <= {"1", "-1"})

    def _numbers_in(self, column: int) -> set[str]:
        return set(map(cells.whole, self.table.counts(column)))

    def unsure_findings(self) -> list[int]:
        """Returns the columns that have -1 beside 0 or empty cells, as where -1 marks a finding that is unsure."""
        found = ((column, self._numbers_in(column)) for column in self.others if len(self.table.counts(column)) < 10)
        return [column for column, own in found if own <= {"1", "0", "-1", ""} and "-1" in own and own & {"0", ""}]

    def marks_in_a_row(self, columns: list[int]) -> set[int]:
        """Returns the different numbers of yeses that the rows have in these columns."""
        return {sum(map(cells.is_yes, row)) for row in set(zip(*map(self.table.column, columns), strict=True))}

    def tags(self) -> list[int]:
        """Returns the columns that each hold one of an image's labels: label1 and label2, or all without a header."""
        if not self.table.header:
            return self.label_candidates()
        return [c for c in self.others if re.fullmatch(r"(?i)(label|tag|class)\W?_?\d+", self.table.heading(c))]
