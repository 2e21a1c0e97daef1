"""Takes the labels from tables that nobody has named, or checks such tables against labels that the images have.

A table *declares* labels if a column's title says so, or if its file name does and only one column could hold them.
Such tables must agree with each other, and with the class folders. Any other table counts only if it is the only one.
"""

from collections.abc import Iterable, Sequence

from hvdtrain.data.discovery import table_files
from hvdtrain.data.discovery.nearby_tables import NearbyTables
from hvdtrain.data.discovery.request import Request
from hvdtrain.data.discovery.table_splits import Splits, several_tables
from hvdtrain.data.formats import label_lists
from hvdtrain.data.formats.listing import Listing
from hvdtrain.data.formats.numeric_labels import places_by_title
from hvdtrain.data.tables import cells
from hvdtrain.data.tables.label_file import LabelFile, Labels
from hvdtrain.errors import InputError
from hvdtrain.system.text import is_number, quoted, some

FEWEST_FOR_A_PATTERN = 5  # rows, before labels that are all alike or all different mean something


def agree(pairs: Iterable[tuple[str, str | None]]) -> bool:
    """Returns whether two labellings make the same classes. They may spell them differently, but not swap names."""
    distinct = {(one, other) for one, other in pairs if other is not None}
    other_names = {other for _, other in distinct}
    is_swapped = any(one != other and one in other_names and not is_number(one) for one, other in distinct)
    return cells.correspond(distinct) and not is_swapped


class TableLabels:
    def __init__(self, listing: Listing, request: Request, tables: NearbyTables, where: str) -> None:
        self._listing, self._request, self._tables, self._where = listing, request, tables, where

    def _has_label_title(self, file: LabelFile) -> bool:
        columns, flags = file.columns, self._request.columns
        if columns.titled_label() is not None or flags.label_column:
            return columns.titled_label() is not None
        one_hot = columns.one_hot()
        return bool(one_hot) and (flags.multi_label or columns.marks_in_a_row(one_hot) == {1})

    def _declares(self, file: LabelFile) -> bool:
        name, columns = file.file.name, file.columns
        is_named = table_files.says_labels(name) or bool(table_files.split_of(name))
        if self._has_label_title(file):
            return is_named or not columns.holds_predictions
        if self._request.columns.label_column or file.file in self._tables.joined or not columns.label_candidates():
            return False
        if file.is_for_testing and not self._tables.has_the_training_header(file):
            return False
        return is_named and bool(columns.untitled_label() or columns.one_hot())

    def _labels_of(self, file: LabelFile) -> Labels | None:
        """Returns None if a table has no labels, or only captions, or only a competition's placeholder."""
        labels = file.labels()
        if not labels or not labels.labelled:
            return None
        distinct = len(set(labels.of_images) - {None})
        is_plainly_meant = self._has_label_title(file) or table_files.split_of(file.file.name)
        are_captions = distinct == labels.labelled and not (is_plainly_meant or self._request.columns.regression)
        are_placeholders = distinct == 1 and file.is_for_testing
        return None if labels.labelled >= FEWEST_FOR_A_PATTERN and (are_captions or are_placeholders) else labels

    def choose(self, files: list[LabelFile], splits: Splits) -> dict[LabelFile, Labels]:
        """Returns the declaring tables that give the labels, with what each says."""
        declaring = [file for file in files if self._declares(file)]
        chosen = self._read([file for file in declaring if file in splits.files])
        if sum(labels.labelled for labels in chosen.values()) < len(splits.of_images) / 2:
            chosen = {}  # a lone val.txt has no labels for the training images
        chosen = chosen or self._read(declaring)
        if not chosen:
            return {}
        merged = self.merged(chosen)
        for file in declaring:
            if file not in chosen and self.contradicts(file, merged.of_images):
                self._listing.unexplained.append(str(several_tables([*chosen, file], self._where, self._request.split)))
        return chosen

    def _read(self, files: list[LabelFile]) -> dict[LabelFile, Labels]:
        return {file: labels for file in files if (labels := self._labels_of(file))}

    def only_undeclared(self, files: list[LabelFile]) -> dict[LabelFile, Labels]:
        """Returns the one table that could give labels although it declares none, and refuses several."""
        files = [file for file in files if file.columns.others and not (file.is_for_testing or self._declares(file))]
        files = [file for file in files if file.file not in self._tables.joined]
        announced = [file for file in files if _announces_labels(file.file.name)]
        chosen = self._read(announced or [file for file in files if not file.columns.holds_predictions])
        if len(chosen) > 1:
            raise several_tables(list(chosen), self._where, self._request.split)
        return chosen

    def merged(self, chosen: dict[LabelFile, Labels]) -> Labels:
        """Joins the labels of a list for each split. Of other tables, one must say all that the others say."""
        if self._request.columns.regression:
            chosen = _with_the_same_targets(chosen)
        first, *others = chosen.values()
        merged = first.of_images
        for labels in others:
            if any(one and other and one != other for one, other in zip(merged, labels.of_images, strict=True)):
                raise several_tables(list(chosen), self._where, self._request.split)
            merged = [one or other for one, other in zip(merged, labels.of_images, strict=True)]
        are_lists = all(table_files.split_of(file.file.name) for file in chosen)
        if not are_lists and len(merged) - merged.count(None) > max(labels.labelled for labels in chosen.values()):
            first_file, second_file = (quoted(file.file) for file in list(chosen)[:2])
            raise InputError(
                f"Several files each label some of the images in {self._where}. If they are the splits, say which is "
                f"which, as in --train-labels {first_file} --val-labels {second_file}. If not, join them into one."
            )
        return Labels(merged, list(dict.fromkeys(name for labels in chosen.values() for name in labels.classes)))

    def _pairs(self, file: LabelFile, labels: Sequence[str | None]) -> set[tuple[str, str | None]]:
        """Returns the distinct pairs of a label in the table and the label that the same image has already."""
        try:
            found = file.row_labels
        except InputError:
            column = file.columns.titled_label()
            return set() if column is None else self._pairs_of_column(file, column, labels)
        pairs = {(label, labels[image]) for image, label in file.pairs(found.of_rows)} if found else set()
        is_placeholder = file.is_for_testing and len({label for label, _ in pairs}) == 1
        return set() if is_placeholder else pairs

    def _pairs_of_column(
        self, file: LabelFile, column: int, labels: Sequence[str | None]
    ) -> set[tuple[str, str | None]]:
        return {(cell, labels[image]) for image, cell in file.pairs(file.table.column(column))}

    def contradicts(self, file: LabelFile, labels: Sequence[str | None]) -> bool:
        """Returns whether a table declares labels that make other classes than those which the images have."""
        return self._declares(file) and not agree(self._pairs(file, labels))

    def check_against_folders(self, files: list[LabelFile], of_folders: Sequence[str | None]) -> LabelFile | None:
        """Notes the tables that contradict the class folders. Returns a metadata.* file that overrules them."""
        for file in files:
            if file.file in self._tables.joined and not self._has_label_title(file):
                continue
            pairs = self._pairs(file, of_folders)
            if pairs and agree(pairs) and all(is_number(label) for label, _ in pairs):
                self._listing.names_by_id |= {label: name for label, name in pairs if name}
            elif pairs and all(label == name for label, name in pairs):
                continue
            elif self._has_label_title(file) and file.file.name.lower().startswith("metadata."):
                return file  # as the `datasets` library does it
            elif not (pairs and agree(pairs)):
                self._note_other_labels(file, bool(pairs), of_folders)
        return None

    def _note_other_labels(self, file: LabelFile, has_one_column: bool, of_folders: Sequence[str | None]) -> None:
        candidates = file.columns.label_candidates()
        if not candidates or file.columns.holds_predictions or (file.is_for_testing and not has_one_column):
            return
        flag = f"{self._request.flag_prefix}-labels {quoted(file.file)}"
        if has_one_column:
            is_unexplained = self._declares(file) or not file.table.header
        else:
            flag = "--label-column NAME"
            has_the_folders = any(agree(self._pairs_of_column(file, column, of_folders)) for column in candidates)
            is_unexplained = table_files.says_labels(file.file.name) and not has_the_folders
        if is_unexplained:
            self._listing.unexplained.append(
                f"{file.file} gives the images in {self._where} other classes than their folders do. "
                f"Choose one with {flag}, or --class-folders top."
            )
        else:
            self._listing.notices.append(f"The classes are the folders. To take them from {file.file}, add {flag}")


def _with_the_same_targets(chosen: dict[LabelFile, Labels]) -> dict[LabelFile, Labels]:
    """Gives all tables' numbers the order and the titles of the first with a header, and refuses other targets."""
    titled = {file: labels for file, labels in chosen.items() if labels.classes}
    if len(titled) < 2:
        return chosen
    first, *others = titled
    names, alike = titled[first].classes, dict(chosen)
    for file in others:
        labels = titled[file]
        places = places_by_title(names, labels.classes)
        if not len(set(places)) == len(names) == len(labels.classes):
            raise InputError(
                f"{first.file} has the targets {some(names, 9)}, but {file.file} has {some(labels.classes, 9)}. "
                "Give their columns the same titles, or leave one file out with --exclude."
            )
        numbers = {label: label_lists.parts(label) for label in labels.of_images if label}
        in_order = {label: label_lists.joined(own[place] for place in places) for label, own in numbers.items()}
        alike[file] = Labels([label and in_order[label] for label in labels.of_images], names)
    return alike


def _announces_labels(name: str) -> bool:
    return bool(table_files.says_labels(name) or table_files.says_description(name) or table_files.split_of(name))
