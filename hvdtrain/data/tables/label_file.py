"""What the rows of a label file say: each image's class, and its split."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

from hvdtrain.data.formats import label_lists
from hvdtrain.data.formats.listing import SYNSET, SplitName, is_number
from hvdtrain.data.tables.columns import (
    NO_SPLIT,
    ColumnFlags,
    Columns,
    correspond,
    is_marked,
    plain_label,
    plain_labels,
)
from hvdtrain.data.tables.image_names import SEVERAL, Names
from hvdtrain.data.tables.reader import LABEL_TITLES, Row, Table
from hvdtrain.data.tables.vocabulary import split_in, split_named, title, words
from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.system.text import some

_BLANK = ("", "nan", "n/a", "#n/a", "null")


Wanted = SplitName | tuple[SplitName, ...] | None  # one split, or several that are still to be told apart


class Labels(NamedTuple):
    of_images: dict[int, str]
    classes: list[str]  # if the file fixes their order
    is_from_file: bool = True


class UnclearLabels(InputError):
    """It is not known which column holds them."""


def _whatever_the_spelling(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().lstrip("0").rstrip(".")


def _blanks(cells: Iterable[str]) -> set[str]:
    """Those that hold no label. NA is R's blank, and among other codes it is Namibia."""
    distinct = set(cells)
    blanks = {cell for cell in distinct if cell.lower() in _BLANK}
    are_codes = all(len(tag) == 2 and tag.isupper() for cell in distinct - blanks for tag in re.split("[|;, ]+", cell))
    return blanks if are_codes else blanks | {"NA"}


class LabelFile:
    def __init__(
        self, table: Table, names: Names, where: str, asked: ColumnFlags, only: Wanted, *, is_shared: bool = False
    ) -> None:
        """With `only`, the rows of other splits are passed over. A shared file names other folders' images too."""
        self.path, self.header, self._rows = table.path, table.header, table.rows
        self._names, self._where, self._asked, self._only, self._is_shared = names, where, asked, only, is_shared
        self.columns = Columns(table, asked)
        self._is_test = "test" in (only, split_in(self.path.rpartition("/")[2]))

    def is_numbered(self, images: int) -> bool:
        """Whether its names are just the first few numbers, for far fewer rows than there are images."""
        counts = (list(map(str, range(first, first + len(self._rows)))) for first in (0, 1))
        return 2 * len(self._rows) < images and [row.cell(self.columns.of_names) for row in self._rows] in counts

    @property
    def tells_splits_apart(self) -> bool:
        return self.columns.has_splits or any(map(self._split_in_path, self._rows))

    @cached_property
    def _found(self) -> list[tuple[int, Row, SplitName | None]]:
        """The rows that concern this folder, each with its image and its split."""
        rows = [(row, self.columns.split_of(row)) for row in self._rows]
        if only := self._only:
            marked = [(row, split, split or self._split_in_path(row)) for row, split in rows]
            if len(present := {said for _, _, said in marked}) > 1 or self.columns.has_splits:
                only = "test" if only == "val" and only not in present else only
                wanted = (None, only) if isinstance(only, str) else (None, *only)
                rows = [
                    (row, None if isinstance(only, str) else split) for row, split, said in marked if said in wanted
                ]
            if not rows and not self._is_shared:
                raise InputError(f"{self.path} gives no image the split {only}. --val-split {NO_SPLIT} takes them all.")
        found = []
        for row, split in rows:
            name, line = row.cell(self.columns.of_names), f"{self.path}, line {row.line}"
            if (image := self._names.find(name)) == SEVERAL:
                raise InputError(
                    f"{line}: several images in {self._where} are called {name!r}. Give its path from there."
                )
            if image is not None:
                found.append((image, row, split))
            elif not (self._is_shared or (split == "test" and self._lacks_test_images)):
                raise InputError(f"{line}: there is no image {name!r} in {self._where}. Correct or remove the line.")
        return found

    @cached_property
    def _lacks_test_images(self) -> bool:
        """They often come in a folder or a download of their own."""
        tests = (row for row in self._rows if self.columns.split_of(row) == "test")
        return all(self._names.find(row.cell(self.columns.of_names)) is None for row in tests)

    def _split_in_path(self, row: Row) -> SplitName | None:
        *folders, _ = row.cell(self.columns.of_names).replace("\\", "/").split("/")
        if not any(map(split_named, folders)):
            return None
        image = self._names.find(row.cell(self.columns.of_names))
        inside = self._names.images[image].count("/") if image is not None and image != SEVERAL else 0
        return next(filter(None, map(split_named, reversed(folders[: len(folders) - inside]))), None)

    def images(self) -> list[int]:
        return [image for image, _, _ in self._found]

    def splits(self) -> dict[int, SplitName]:
        splits: dict[int, SplitName] = {}
        for image, row, split in self._found:
            if split and splits.setdefault(image, split) != split:
                name = row.cell(self.columns.of_names)
                raise InputError(
                    f"{self.path}, line {row.line}: {name} is in {split}, but earlier in {splits[image]}. Keep one."
                )
        return splits

    def ids(self) -> dict[str, int | None]:
        """If it gives each image an id. Those of images that are not here stand for none."""
        titled = [
            c
            for c in self.columns.others
            if words(self.columns.heading(c))[-1:] == ("id",) and c != self.columns.titled_label()
        ]
        if not (columns := titled or ([0] if self.columns.others == [0] and not self.header else [])):
            return {}
        ids = {row.cell(columns[0]): image for image, row, _ in self._found}
        return {row.cell(columns[0]): None for row in self._rows} | ids if len(ids) == len(self._found) else {}

    def labels(self) -> Labels | None:
        """None for a list of names. Raises UnclearLabels, or InputError for a wrong line."""
        column = self.columns.titled_label()
        if (asked := self._asked.label_column) and column is None and self.columns.others:
            titles = [self.columns.heading(c) or str(c + 1) for c in self.columns.others]
            hint = did_you_mean(asked, titles) or f" It has {some(titles, 9)}."
            raise UnclearLabels(f"--label-column: {self.path} has no column {asked}.{hint}")
        if column is not None:
            return self._from_column(column)
        if self._asked.multi_label and (several := self._from_several_columns()):
            return several
        if not self.columns.others and any(title(heading) in LABEL_TITLES for heading in self.header):
            raise UnclearLabels(f"{self.path} names images, but has no labels. Put each one's label beside its name.")
        if not self.columns.others:
            return None
        if one_hot := self.columns.one_hot():
            classes = {column: plain_label(self.columns.heading(column)) for column in one_hot}
            return Labels(self._checked(lambda row: self._marked_class(row, classes)), list(classes.values()))
        others = [column for column in self.columns.others if self.columns.heading(column) != self.columns.fold_column]
        synsets = [column for column in others if SYNSET.match(self._rows[0].cell(column))]
        if len(others) == 1 or len(synsets) == 1:
            return self._from_column((synsets or others)[0])
        return self._as_in_the_names()

    def _from_several_columns(self) -> Labels | None:
        if one_hot := self.columns.one_hot():
            classes = {column: plain_label(self.columns.heading(column)) for column in one_hot}
            marked = self._tagged(
                lambda row: label_lists.joined(x for c, x in classes.items() if is_marked(row.cell(c)))
            )
            return Labels(marked, list(classes.values()))
        if len(columns := self.columns.of_tags()) > 1:
            blanks = _blanks(row.cell(column) for row in self._rows for column in columns)
            return Labels(
                self._tagged(lambda row: label_lists.joined(x for x in map(row.cell, columns) if x not in blanks)), []
            )
        return None

    def _tagged(self, label_of: Callable[[Row], str]) -> dict[int, str]:
        """An image may have no label, and several rows."""
        labels: dict[int, str] = {}
        blanks = _blanks(said := [label_of(row) for _, row, _ in self._found])
        for cell, (image, _, _) in zip(said, self._found, strict=True):
            label = label_lists.joined(()) if cell in blanks else cell
            labels[image] = label if labels.get(image, label) == label else label_lists.merged(labels[image], label)
        tests = [image for image, _, split in self._found if self._is_test or split == "test"]
        if all(
            labels[image] in (label_lists.joined(()), "-1") for image in tests
        ):  # a competition keeps them to itself
            labels = {image: labels[image] for image in sorted(labels.keys() - set(tests))}
        return labels

    def _from_column(self, column: int) -> Labels:
        rivals = [c for c in self.columns.also_of_names if c != column and c in self.columns.others]
        if any(self._names.find(row.cell(c)) != image for c in rivals for image, row, _ in self._found):
            titles = " and ".join(self.columns.heading(c) or str(c + 1) for c in (self.columns.of_names, *rivals))
            raise InputError(
                f"In {self.path}, the columns {titles} could each be the images' names. Keep one, or add the extension."
            )
        if column in self.columns.also_of_names:
            raise UnclearLabels(
                f"In {self.path}, two columns could be the images' names. Add a header that calls one `label`."
            )
        if self._asked.multi_label and column == len(self.header) - 1:  # its commas may lack quotes
            return Labels(self._tagged(lambda row: ",".join(filter(None, row.cells[column:]))), [])
        for _, row, _ in self._found if column < len(self.header) else ():
            if any(row.cells[len(self.header) :]) and not SYNSET.match(row.cell(column)):
                raise InputError(
                    f"{self.path}, line {row.line} has more cells than the header. "
                    "Put quotes around a label with a separator in it. For several labels, add --multi-label."
                )
        if self._asked.multi_label:
            return Labels(self._tagged(lambda row: row.cell(column)), [])
        labels = plain_labels(row.cell(column) for row in self._rows)
        return Labels(self._checked(lambda row: labels[row.cell(column)]), [])

    def _marked_class(self, row: Row, classes: dict[int, str]) -> str:
        marked = [name for column, name in classes.items() if is_marked(row.cell(column))]
        if len(marked) > 1:
            raise InputError(
                f"{self.path}, line {row.line}: {row.cell(self.columns.of_names)} has several labels ({some(marked)}), "
                "but an image has one class. Add --multi-label, or train on one column with --label-column NAME."
            )
        return "".join(marked)

    def _as_in_the_names(self) -> Labels:
        """Of several columns, one that says what the images' folders or names say too, as in Oxford Pets."""
        for pattern in (r"(?:.*/)?([^/]+)/[^/]*", r"(?:.*/)?([^/]+?)[-_ .]\d+\.\w+"):
            said = {row.line: re.fullmatch(pattern, self._names.images[image]) for image, row, _ in self._found}
            named = {line: match[1] for line, match in said.items() if match}
            for column in (
                self.columns.others if len(named) == len(said) and 1 < len(set(named.values())) < len(named) else ()
            ):
                if correspond(pairs := {(row.cell(column), named[row.line]) for _, row, _ in self._found}):
                    return Labels(self._checked(lambda row, named=named: named[row.line]), by_number(pairs))  # type: ignore[misc]
        titles = [self.columns.heading(column) or str(column + 1) for column in self.columns.others]
        raise UnclearLabels(
            f"{self.path} has {len(titles)} columns that could be the label ({some(titles, 9)}). "
            "Name the right one with --label-column, by its title or its number."
        )

    def _checked(self, label_of: Callable[[Row], str]) -> dict[int, str]:
        labels: dict[int, str] = {}
        spellings: dict[str, str] = {}
        blanks = _blanks(said := [label_of(row) for _, row, _ in self._found])
        for label, (image, row, split) in zip(said, self._found, strict=True):
            name, line = row.cell(self.columns.of_names), f"{self.path}, line {row.line}"
            if (self._is_test or split == "test") and (label in blanks or label == "-1"):
                continue  # a competition keeps them to itself
            if label in blanks:
                raise InputError(f"{line}: {name} has no label. Give it one, or remove the line.")
            if labels.setdefault(image, label) != label:
                raise InputError(
                    f"{line}: {name} is labelled {label!r}, but earlier {labels[image]!r}. "
                    "Keep one label, or add --multi-label."
                )
            if (other := spellings.setdefault(_whatever_the_spelling(label), label)) != label:
                raise InputError(f"{line}: the label {label!r} was spelt {other!r} before. Use one spelling.")
            labels[image] = other
        return labels


def by_number(pairs: Iterable[tuple[str, str]]) -> list[str]:
    """Names in the order of their ids, or none if those are not numbers."""
    names = dict(pairs)
    return [names[number] for number in sorted(names, key=int)] if all(map(is_number, names)) else []
