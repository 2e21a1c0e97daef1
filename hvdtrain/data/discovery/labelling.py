"""Gives each image of a listing its label, its split and its group.

The labels come from the first of these that applies: the layout's own labeller, --label-pattern, the label file that
was named, the shards themselves, --label-column, the class folders, a table nearby, the file beside each image.
"""

import re
from collections.abc import Sequence

from hvdtrain.data.discovery import (
    class_folders,
    columns_account,
    groups_and_splits,
    masks,
    name_pattern,
    shard_names,
    table_files,
    table_splits,
)
from hvdtrain.data.discovery.nearby_tables import NearbyTables
from hvdtrain.data.discovery.request import NoLabels, Request
from hvdtrain.data.discovery.rival_labels import RivalLabels
from hvdtrain.data.discovery.sidecars import Sidecars
from hvdtrain.data.discovery.table_labels import TableLabels
from hvdtrain.data.discovery.table_splits import NO_SPLITS, Splits
from hvdtrain.data.discovery.unlabelled_images import drop_unlabelled
from hvdtrain.data.formats.listing import Listing, SplitName
from hvdtrain.data.formats.vocabulary import NONE
from hvdtrain.data.tables import cells
from hvdtrain.data.tables.label_file import LabelFile, Labels, in_order_of_ids
from hvdtrain.errors import InputError
from hvdtrain.storage.tree import Tree
from hvdtrain.system.text import quoted


def label(listing: Listing, request: Request, near: list[Tree], where: str) -> None:
    """Labels the listing's images in place, and then drops the unlabelled. `near` holds the tables above its folder."""
    if request.labeller:
        request.labeller(listing)
        has_own_labels = False
    else:
        has_own_labels = _Labelling(listing, request, near, where).run()
    listing.groups = {name: cells.group_names(values) for name, values in listing.groups.items()}
    drop_unlabelled(listing, request, where, are_listed=has_own_labels)


class _Labelling:
    def __init__(self, listing: Listing, request: Request, near: list[Tree], where: str) -> None:
        self._listing, self._request, self._where = listing, request, where
        self._tables = NearbyTables(listing, request, near, where)
        self._table_labels = TableLabels(listing, request, self._tables, where)
        self._sidecars = Sidecars(listing, request.columns.fields)
        self._rivals = RivalLabels(listing, request, self._tables, self._table_labels, self._sidecars, where)
        self._opened: list[LabelFile] = []  # the tables that name images here
        self._label_files: list[LabelFile] = []  # those of them that give the labels
        self._splits = NO_SPLITS

    def run(self) -> bool:
        """Returns whether tables have said which of the images count."""
        listing, request = self._listing, self._request
        if request.label_file:
            labels = self._from_named_file(request.label_file)
        elif listing.archives:
            labels = self._from_names() or Labels(listing.labels, listing.classes, is_from_a_table=False)
            self._rivals.check_tables_beside_shards(labels)
        else:
            labels = self._from_what_is_there()
        listing.labels, listing.classes = labels.of_images, labels.classes
        if labels.is_from_a_table:
            listing.numbers = "unsure"
        elif not listing.archives:
            masks.account_for(listing, request, self._where)
        with_groups = groups_and_splits.take_groups(listing, self._sidecars, self._group_tables(), self._label_columns)
        of_samples = groups_and_splits.splits_of_samples(listing, request, self._where)
        self._take_splits(labels, self._splits.of_images or of_samples)
        used = [*self._label_files, *self._splits.files]
        joined = self._tables.joined if used else []
        listing.tables = list(dict.fromkeys(map(str, [*(x.file for x in (*used, *with_groups)), *joined])))
        for file in self._label_files[:1]:
            columns_account.note_unused(listing, request, file)
        for file in (self._splits.files or self._label_files)[:1]:
            columns_account.note_values_for_training(listing, request, file)
        val_split = request.columns.val_split
        if (
            request.split == "train"
            and val_split not in (None, NONE)
            and not (self._tables.has_split_column or of_samples)
        ):
            raise InputError(f"--val-split {val_split}: no label file of {self._where} has that column.")
        return bool(used)

    def _from_named_file(self, path: Tree) -> Labels:
        request, tables = self._request, self._tables
        tables.join_ids()
        file = tables.open(path)
        if not file:
            raise InputError(
                f"{request.flag_prefix}-labels {path} names none of the images in {self._where}, such as "
                f"{self._listing.names[0]}. It needs an image's name and its label on each line."
            )
        self._opened, self._label_files = [file], [file]
        if by_name := self._from_names():
            listed = set(file.images())
            labels = by_name._replace(of_images=[x if at in listed else None for at, x in enumerate(by_name.of_images)])
        else:
            labels = file.labels() or self._from_folders(file.images())
        if not labels.labelled:
            raise NoLabels(f"{path} names images, but has no labels. Put each one's label beside its name.")
        if file.columns.split or request.only:
            self._splits = Splits(file.splits(), [])
        elif request.columns.val_split != NONE:
            # train.txt is one split already, but labels.csv may have a list for each split beside it.
            is_one_split = table_files.split_of(path.name)
            dividing = [
                other
                for other in tables.worth_reading(has_labels=True)
                if table_files.says_splits(other.name) or (table_files.split_of(other.name) and not is_one_split)
            ]
            opened = tables.about_this_folder(dividing, has_labels=True)
            self._splits = table_splits.read(self._listing, opened, self._where)
        return self._with_class_names(labels) if tables.joined or request.conventions.class_name_pattern else labels

    def _from_what_is_there(self) -> Labels:
        listing, request, tables = self._listing, self._request, self._tables
        by_name, by_folders, folders_problem = self._from_names(), None, None
        is_in_sidecars = request.conventions.labels_in_sidecars and request.class_level == "auto"
        try:
            by_folders = None if by_name or is_in_sidecars else self._from_folders(None)
        except InputError as error:
            folders_problem = error
        has_class_folders = by_folders is not None and 2 * by_folders.labelled > len(listing.names)
        self._open_tables(has_labels=bool(by_name or has_class_folders))
        if is_in_sidecars:
            folders = sorted({folder.partition("/")[0] for folder in listing.by_folder} | {*listing.empty_folders})
            listing.unexplained += shard_names.gaps(listing.root, folders, f"{request.flag_prefix}-dir")
        if by_name:
            return by_name
        if by_folders and has_class_folders:
            return self._beside_class_folders(by_folders)
        is_in_folders = request.class_level != "auto" and bool(self._splits.of_images)
        if not is_in_folders and (labels := self._from_nearby_tables_or_sidecars()):
            return labels
        if self._splits.of_images and not is_in_sidecars:  # only the folders of the listed images need be classes
            return self._from_folders(list(self._splits.of_images))
        if problem := next(filter(None, [*tables.unreadable, self._unknown_sidecar_key(), folders_problem]), None):
            raise problem
        return by_folders or Labels([None] * len(listing.names), [], is_from_a_table=False)

    def _open_tables(self, *, has_labels: bool) -> None:
        tables, request = self._tables, self._request
        files = tables.worth_reading(has_labels=has_labels)
        if files:
            tables.join_ids()
        self._opened = tables.about_this_folder(files, has_labels=has_labels)
        if request.only or request.columns.val_split == NONE:
            return
        try:
            self._splits = table_splits.read(self._listing, self._opened, self._where)
        except InputError as error:
            if has_labels:
                raise InputError(f"{error} Or do without the splits: --val-split {NONE}") from None
            raise

    def _from_nearby_tables_or_sidecars(self) -> Labels | None:
        request, sidecars = self._request, self._sidecars
        if request.conventions.labels_in_sidecars and sidecars.has_labels:
            return self._from_sidecars()
        chosen = self._table_labels.choose(self._opened, self._splits)
        if not chosen and sidecars.are_beside_most_images and sidecars.has_labels:
            return self._from_sidecars()
        chosen = chosen or self._table_labels.only_undeclared(self._opened)
        if not chosen:
            return None
        self._label_files = list(chosen)
        labels = self._with_class_names(self._table_labels.merged(chosen))
        self._rivals.check_sidecars(labels, f"{request.flag_prefix}-labels {quoted(self._label_files[0].file)}")
        return labels

    def _beside_class_folders(self, by_folders: Labels) -> Labels:
        listing, request = self._listing, self._request
        if request.class_level == "auto" and (request.columns.label_column or request.columns.regression):
            if labels := self._from_nearby_tables_or_sidecars():
                return labels
            if request.columns.regression and request.columns.label_column:
                listing.unexplained.append(
                    f"No table or JSON file of {self._where} has {request.columns.label_column}. Name the table with "
                    f"{request.flag_prefix}-labels. If the images' names hold the numbers, give --label-pattern. If "
                    "the folders' names are the numbers, add --class-folders top."
                )
            elif request.columns.regression:
                self._rivals.note_numbers_beside_folders(self._opened)
            elif request.split == "train" and request.columns.label_column:
                listing.unexplained.append(
                    f"--label-column {request.columns.label_column}: no table or JSON file of {self._where} has that "
                    "name. Leave the flag out to take the folders as classes, or name the table with --train-labels."
                )
        elif request.class_level == "auto":
            file = self._table_labels.check_against_folders(self._opened, by_folders.of_images)
            if file and (labels := file.labels()):
                self._label_files = [file]
                return self._with_class_names(labels)
            self._rivals.check_sidecars(by_folders, "--class-folders top")
            self._rivals.check_tables_of_folders(by_folders, self._opened)
        order = in_order_of_ids(listing.names_by_id) if self._splits.of_images else []
        return by_folders._replace(classes=order if set(by_folders.of_images) <= {None, *order} else [])

    def _from_names(self) -> Labels | None:
        pattern = self._request.label_pattern
        if not pattern:
            return None
        self._listing.numbers = "names"
        if self._request.columns.regression:
            return Labels(*name_pattern.numbers(self._listing.names, pattern), is_from_a_table=False)
        return Labels(name_pattern.labels(self._listing.names, pattern), [], is_from_a_table=False)

    def _from_sidecars(self) -> Labels:
        self._listing.numbers = "positions"
        self._listing.has_labels_in_sidecars = True
        return Labels(self._sidecars.labels(), [], is_from_a_table=False)

    def _unknown_sidecar_key(self) -> InputError | None:
        sidecars = self._sidecars
        if not sidecars.are_beside_most_images:
            return None
        if not (sidecars.other_label_key or self._request.conventions.labels_in_sidecars):
            return None
        return NoLabels(
            f"The files beside the images, such as {sidecars.example}, have no key "
            f"{self._request.columns.label_column or 'label'}. Name the key of the labels: "
            f"--label-column {quoted(sidecars.other_label_key or 'KEY')}"
        )

    def _folder_of(self, row: int) -> str:
        name = self._listing.names[row]
        return name[: name.rfind("/") + 1]

    def _from_folders(self, rows: Sequence[int] | None) -> Labels:
        """Labels the images in these rows by their folders, or all images if no rows are given."""
        listing, request, images = self._listing, self._request, self._listing.by_folder
        if rows is not None:
            images = {folder: images.get(folder, []) for folder in dict.fromkeys(map(self._folder_of, rows))}
        split = "test" if request.only == "test" else request.split
        is_whole = rows is not None or request.is_whole_data_set
        found = class_folders.classes(listing.root, images, request.class_level, split, is_whole=is_whole)
        listing.notices += [notice for notice in found.notices if notice not in listing.notices]
        labels: list[str | None] = []
        if rows is None:
            for folder, names in images.items():
                labels += [found.labels[folder]] * len(names)
        else:
            labels = [None] * len(listing.names)
            for row in rows:
                labels[row] = found.labels[self._folder_of(row)]
        return Labels(labels, [], is_from_a_table=False)

    def _with_class_names(self, labels: Labels) -> Labels:
        """Turns labels that are numbers into names, by a class list or by the layout's pattern for file names."""
        pattern = self._request.conventions.class_name_pattern
        if not pattern or self._request.columns.label_column:
            return self._tables.with_class_names(labels)
        pairs = zip(labels.of_images, self._listing.names, strict=True)
        names_by_id = {label: match[1] for label, name in pairs if label and (match := re.search(pattern, name))}
        return Labels([label and names_by_id.get(label) for label in labels.of_images], in_order_of_ids(names_by_id))

    def _take_splits(self, labels: Labels, splits: dict[int, SplitName]) -> None:
        listing, request = self._listing, self._request
        may_be_in_folders = request.is_whole_data_set and request.class_level == "auto" and not listing.archives
        if not splits and may_be_in_folders and request.columns.val_split != NONE:
            splits = self._splits_from_folders(labels)
        if splits:
            listing.labels = [label if row in splits else None for row, label in enumerate(listing.labels)]
        if set(splits.values()) - {"train"}:
            listing.splits = [splits.get(row, "train") for row in range(len(listing.names))]

    def _splits_from_folders(self, labels: Labels) -> dict[int, SplitName]:
        rows = (row for row, label in enumerate(labels.of_images) if label)
        folders = set(map(self._folder_of, rows)) if labels.is_from_a_table else self._listing.by_folder
        by_folder = class_folders.splits(folders)
        if not by_folder:
            return {}
        found = ((row, by_folder.get(self._folder_of(row))) for row, label in enumerate(labels.of_images) if label)
        return {row: split for row, split in found if split}

    def _group_tables(self) -> list[LabelFile]:
        if self._listing.groups:  # the shards have their own
            return []
        return [*self._opened, *self._tables.with_groups(self._opened)]

    def _label_columns(self, file: LabelFile) -> list[int]:
        gives_labels = file in self._label_files and not self._request.label_pattern
        return file.row_labels.columns if gives_labels and file.row_labels else []
