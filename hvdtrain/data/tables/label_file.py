"""Matches the rows of a label file with the images of one folder, and so gives them labels, splits and groups."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

from hvdtrain.data.formats import label_lists, numeric_labels
from hvdtrain.data.formats.listing import SplitName
from hvdtrain.data.formats.sample_labels import WITHHELD
from hvdtrain.data.formats.vocabulary import NONE, split_mentioned, split_named, words
from hvdtrain.data.tables import cells, row_labels
from hvdtrain.data.tables.columns import ColumnFlags, Columns
from hvdtrain.data.tables.image_names import SEVERAL, ImageNames
from hvdtrain.data.tables.label_table import LabelTable
from hvdtrain.data.tables.row_labels import RowLabels
from hvdtrain.errors import InputError
from hvdtrain.system.text import is_number


class Labels(NamedTuple):
    of_images: list[str | None]
    classes: list[str]  # in order, if the data fixes that
    is_from_a_table: bool = True

    @property
    def labelled(self) -> int:
        """How many images have a label."""
        return len(self.of_images) - self.of_images.count(None)


class Scope(NamedTuple):
    """Which of a file's rows concern the folder at hand."""

    where: str  # the folder, for messages
    splits: tuple[SplitName, ...] = ()  # rows of other splits are passed over; if it is empty, none are
    is_shared: bool = False  # the file names other folders' images too, so a name that is not here is no fault
    is_excluded: Callable[[str], bool] = lambda _: False  # whether --exclude has left out the image of a name


class _Matches(NamedTuple):
    rows: list[int]
    images: list[int]
    splits: list[SplitName | None]  # as the split column says, unless the scope is a single split
    fault: str | None  # the first row that should name one image here, and does not


class LabelFile:
    def __init__(self, found: LabelTable, images: ImageNames, flags: ColumnFlags, scope: Scope) -> None:
        self.table, self.file = found.table, found.table.file
        self.columns = Columns(found, flags)
        self._images, self._flags, self._scope = images, flags, scope
        self._names = self.table.column(self.columns.name)
        self.is_for_testing = scope.splits == ("test",) or split_mentioned(self.file.name) == "test"

    @cached_property
    def _found(self) -> list[int | None]:
        """For each row, the image that it names."""
        return list(map(self._images.find, self._names))

    @cached_property
    def _splits_in_paths(self) -> list[SplitName | None]:
        """For each row, the split that its path mentions above this folder, as in train/1.jpg."""
        known: dict[tuple[str, int], SplitName | None] = {}
        splits = []
        for name, image in zip(self._names, self._found, strict=True):
            folder = name.replace("\\", "/").rpartition("/")[0]
            is_here = image is not None and image != SEVERAL
            depth_inside = self._images.paths[image or 0].count("/") if folder and is_here else 0
            if (folder, depth_inside) not in known:
                above = folder.split("/")[: -depth_inside or None]
                known[folder, depth_inside] = next(filter(None, map(split_named, reversed(above))), None)
            splits.append(known[folder, depth_inside])
        return splits

    @property
    def tells_splits_apart(self) -> bool:
        return self.columns.split is not None or any(self._splits_in_paths)

    def _rows_in_scope(self, splits: list[SplitName | None]) -> Iterable[int]:
        wanted = self._scope.splits
        stated = splits if self.columns.split or not wanted else self._splits_in_paths
        if not wanted or (len(set(stated)) == 1 and not self.columns.split):
            return range(len(splits))
        if wanted == ("val",) and "val" not in stated:  # a test split stands in for a missing validation split
            wanted = ("test",)
        rows = [row for row, split in enumerate(stated) if split is None or split in wanted]
        if not rows and not self._scope.is_shared:
            raise InputError(f"{self.file} gives no image the split {wanted[0]}. --val-split {NONE} takes them all.")
        return rows

    @cached_property
    def _matches(self) -> _Matches:
        scope, found = self._scope, self._found
        splits: list[SplitName | None] = [*self.columns.split.of_rows()] if self.columns.split else [None] * len(found)
        # Test images often come in a folder or a download of their own.
        lacks_tests = all(image is None for image, split in zip(found, splits, strict=True) if split == "test")
        rows, images, fault = [], [], None
        for row in self._rows_in_scope(splits):
            image = found[row]
            if image is not None and image != SEVERAL:
                rows.append(row)
                images.append(image)
            elif not fault and (image == SEVERAL or not (scope.is_shared or (lacks_tests and splits[row] == "test"))):
                fault = self._fault_of(row)
        return _Matches(rows, images, [splits[row] if len(scope.splits) != 1 else None for row in rows], fault)

    def _fault_of(self, row: int) -> str | None:
        name, line, where = self._names[row], self.table.where(row), self._scope.where
        if self._found[row] == SEVERAL:
            return f"{line}: several images in {where} are called {name!r}. Give its path from there, or use --exclude."
        if self._scope.is_excluded(name):
            return None
        return f"{line}: there is no image {name!r} in {where}. Correct or remove the line."

    def _require_matched(self) -> _Matches:
        if self._matches.fault:
            raise InputError(self._matches.fault)
        return self._matches

    def images(self) -> list[int]:
        """Returns the images that the file lists. Like `splits` and `labels`, it refuses a row that names none."""
        return self._require_matched().images

    @property
    def ambiguous_name(self) -> str | None:
        """The message for the first row whose name fits several images, if there is one."""
        return self._fault_of(self._found.index(SEVERAL)) if SEVERAL in self._found else None

    def known_images(self) -> list[int]:
        """Returns the images that the file lists, and passes over rows that name none."""
        return self._matches.images

    def pairs(self, of_rows: list[str] | list[str | None]) -> Iterable[tuple[int, str]]:
        """Takes a value for each row, and yields each image here with its value, unless that is blank."""
        matches = zip(self._matches.images, self._matches.rows, strict=True)
        return ((image, value) for image, row in matches if (value := of_rows[row]))

    def splits(self) -> dict[int, SplitName]:
        splits: dict[int, SplitName] = {}
        for row, image, split in zip(*self._require_matched()[:3], strict=True):
            if split and splits.setdefault(image, split) != split:
                raise InputError(
                    f"{self.table.where(row)}: {self._names[row]} is in {split}, but earlier in {splits[image]}. "
                    "Keep one."
                )
        return splits

    def counts_its_rows(self) -> bool:
        """Returns whether the names are only the numbers 0, 1, 2 and so on, as in a class list or a log."""
        first = 1 if self._names[0] == "1" else 0
        return all(name == str(number) for number, name in enumerate(self._names, first))

    def ids(self) -> dict[str, int | None]:
        """Returns the images by their ids, if the file gives each one an id. Those that are not here map to None."""
        columns, table = self.columns, self.table
        titled = [column for column in columns.label_candidates() if words(table.heading(column))[-1:] == ("id",)]
        titled = [column for column in titled if column != columns.titled_label()]
        if not titled and (table.header or columns.others != [0]):
            return {}
        values = table.column(titled[0] if titled else 0)
        images = self.images()
        ids: dict[str, int | None] = {value: image for image, value in self.pairs(values)}
        return dict.fromkeys(values) | ids if len(ids) == len(images) else {}

    @cached_property
    def row_labels(self) -> RowLabels | None:
        return row_labels.read(self.columns, self._flags)

    def labels(self) -> Labels | None:
        """Returns each image's label, or None if the file only lists images. It refuses rows that are unclear."""
        if not (found := self.row_labels):
            return None
        self._require_one_name_column(found.columns)
        if self._flags.regression:
            return Labels(self._with_numbers(found.of_rows), found.classes)
        labels = self._with_tags(found.of_rows) if self._flags.multi_label else self._with_one_label(found.of_rows)
        classes = found.classes
        if classes is self.table.class_order:  # COCO's files list categories that nothing is labelled with
            used = {name for label in set(found.of_rows) for name in label_lists.parts(label or "")}
            classes = [name for name in classes if name in used]
        return Labels(labels, classes)

    def _require_one_name_column(self, label_columns: list[int]) -> None:
        table, columns = self.table, self.columns
        for rival in set(columns.also_naming_images).intersection(columns.label_candidates()) - set(label_columns):
            if any(self._images.find(name) != image for image, name in self.pairs(table.column(rival))):
                raise InputError(
                    f"In {self.file}, the columns {table.column_name(columns.name)} and {table.column_name(rival)} "
                    "could each be the images' names. Keep one, or add the extension."
                )

    def _with_one_label(self, of_rows: list[str | None]) -> list[str | None]:
        labels: list[str | None] = [None] * len(self._images.paths)
        matches = self._require_matched()
        for row, image, split in zip(*matches[:3], strict=True):
            label = of_rows[row]
            if label in (None, WITHHELD) and (self.is_for_testing or split == "test"):
                continue  # a competition keeps them to itself
            if label is None:
                where = self.table.where(row)
                raise InputError(f"{where}: {self._names[row]} has no label. Give it one, or remove the line.")
            if labels[image] not in (None, label):
                raise InputError(
                    f"{self.table.where(row)}: {self._names[row]} is labelled {label!r}, but earlier "
                    f"{labels[image]!r}. Keep one label, or add --multi-label."
                )
            labels[image] = label
        if spellings := cells.two_spellings(filter(None, dict.fromkeys(of_rows[row] for row in matches.rows))):
            earlier, later = spellings
            where = self.table.where(of_rows.index(later))
            raise InputError(f"{where}: the label {later!r} was spelt {earlier!r} before. Use one spelling.")
        return labels

    def _with_numbers(self, of_rows: list[str | None]) -> list[str | None]:
        """With --regression, -1 is a value like any other, unless every test image has it."""
        labels: list[str | None] = [None] * len(self._images.paths)
        tests = []
        for row, image, split in zip(*self._require_matched()[:3], strict=True):
            label, start = of_rows[row], f"{self.table.where(row)}: {self._names[row]}"
            if self.is_for_testing or split == "test":
                tests.append(image)
            elif label is None:
                raise InputError(f"{start} has no value. Give it a number, or remove the line.")
            if labels[image] not in (None, label):
                raise InputError(f"{start} had another value earlier. Keep one line, such as their mean.")
            labels[image] = label
        withheld = numeric_labels.label([int(WITHHELD)])
        if all(labels[image] in (None, withheld) for image in tests):  # a competition keeps them to itself
            for image in tests:
                labels[image] = None
        return labels

    def _with_tags(self, of_rows: list[str | None]) -> list[str | None]:
        """With --multi-label, an image may have several rows, and a blank cell means that it has no tags."""
        labels: list[str | None] = [None] * len(self._images.paths)
        no_tags, tests = label_lists.joined(()), []
        for row, image, split in zip(*self._require_matched()[:3], strict=True):
            label, earlier = of_rows[row] or no_tags, labels[image]
            labels[image] = label_lists.merged(earlier, label) if earlier and earlier != label else label
            if self.is_for_testing or split == "test":
                tests.append(image)
        if all(labels[image] in (no_tags, WITHHELD) for image in tests):  # a competition keeps them to itself
            for image in tests:
                labels[image] = None
        return labels


def in_order_of_ids(names_by_id: dict[str, str]) -> list[str]:
    """Returns the names in the order of their ids, or nothing if the ids are not numbers."""
    if not all(map(is_number, names_by_id)):
        return []
    return [names_by_id[number] for number in sorted(names_by_id, key=int)]
