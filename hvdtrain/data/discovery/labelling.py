"""Gives each image of a listing its class and its split: from the label file that was named, those that lie beside the
images, or the folders."""

import os
import shlex
from typing import NamedTuple

from hvdtrain.data.discovery import class_folders, masks, table_files
from hvdtrain.data.discovery.nearby_tables import NearbyTables, Splits
from hvdtrain.data.discovery.request import Request
from hvdtrain.data.formats.listing import Listing, SplitName, is_number
from hvdtrain.data.layouts import imagenet
from hvdtrain.data.tables.columns import NO_SPLIT, correspond
from hvdtrain.data.tables.label_file import LabelFile, Labels, by_number
from hvdtrain.data.tables.vocabulary import is_annotations
from hvdtrain.errors import InputError
from hvdtrain.system.text import some


class NoLabels(InputError):
    """Nothing says what the images show, as is usual for a test set."""


class _Problem(NamedTuple):
    message: str
    is_in_earnest: bool  # the table is plainly meant to label the images


class _Assigner:
    def __init__(self, listing: Listing, asked: Request, near: list[str], where: str) -> None:
        self._listing, self._asked, self._where = listing, asked, where
        self._tables = NearbyTables(listing, asked, near, where)

    def run(self) -> None:
        asked = self._asked
        if asked.file:
            self._from_named_file(asked.file)
        elif not self._listing.archives:
            self._from_what_is_there()
        if (
            asked.split == "train"
            and asked.columns.val_split not in (None, NO_SPLIT)
            and not self._tables.has_split_column
        ):
            raise InputError(f"--val-split {asked.columns.val_split}: no label file of {self._where} has that column.")

    def _from_named_file(self, path: str) -> None:
        listing, tables = self._listing, self._tables
        if imagenet.is_devkit(path):
            for name in imagenet.files(path):
                listing.watch(name)
            return self._take(Labels(imagenet.read(path, listing.names), []), {}, [path])
        tables.join_ids()
        if not (file := tables.open(path)):
            raise InputError(
                f"--{self._asked.split}-labels {path} names none of the images in {self._where}, such as "
                f"{listing.names[0]}. It needs an image's name and its label on each line."
            )
        if not (labels := file.labels() or self._labels_from_folders(file.images())).of_images:
            raise NoLabels(f"{path} names images, but has no labels. Put each one's label beside its name.")
        if file.columns.has_splits or self._asked.only:
            splits = Splits(file.splits(), [])
        else:  # train.txt is one split already, and labels.csv may have the lists beside it
            says = (
                table_files.says_splits
                if table_files.split_of(path)
                else lambda x: table_files.says_splits(x) or table_files.split_of(x)
            )
            splits = tables.splits(
                tables.found([x for x in tables.paths if says(x) and table_files.may_label(x)], has_classes=True)
            )
        labels = tables.with_class_names(labels) if tables.joined else labels
        self._take(labels, splits.of_images, [path, *(other.path for other in splits.files)])
        self._remark_on(file)

    def _from_what_is_there(self) -> None:
        listing, tables = self._listing, self._tables
        try:
            by_folders, doubt = self._labels_from_folders(None), None
        except InputError as error:
            by_folders, doubt = Labels({}, [], False), error
        has_classes = 2 * len(by_folders.of_images) > len(listing.names)
        if paths := [path for path in tables.paths if table_files.may_label(path, is_needed=not has_classes)]:
            tables.join_ids()
        files = tables.found(paths, has_classes=has_classes)
        try:
            splits = tables.splits(files)
        except InputError as error:
            raise InputError(
                f"{error} Or do without the splits: --val-split {NO_SPLIT}" if has_classes else str(error)
            ) from None
        said, problems = self._what_they_say(files, splits)
        chosen = (
            self._against_folders(said, problems, by_folders) if has_classes else self._among(said, problems, splits)
        )
        if chosen:
            labels = tables.with_class_names(_merged([said[file] for file in chosen]))
        elif splits.of_images and not has_classes:  # only the folders of the listed images need be classes
            labels = self._labels_from_folders(list(splits.of_images))
        elif doubt:
            raise doubt
        else:
            order = by_number(listing.names_by_id.items()) if splits.of_images else []
            labels = by_folders._replace(classes=order if set(order) >= set(by_folders.of_images.values()) else [])
        self._take(labels, splits.of_images, list(dict.fromkeys(file.path for file in chosen + splits.files)))
        for file in chosen[:1]:
            self._remark_on(file)

    def _what_they_say(self, files: list[LabelFile], splits: Splits) -> tuple[dict[LabelFile, Labels], list[_Problem]]:
        """The labels of the tables that have any, and the faults of those that may. The likeliest come first."""
        said, problems = {}, []
        for file in sorted(files, key=lambda file: (file not in splits.files, not table_files.says_labels(file.path))):
            try:
                if (labels := self._tables.labels_of(file)) and labels.of_images:
                    said[file] = labels
            except InputError as problem:
                problems.append(_Problem(str(problem), file in splits.files or file.columns.is_titled))
        return said, problems

    def _among(self, said: dict[LabelFile, Labels], problems: list[_Problem], splits: Splits) -> list[LabelFile]:
        """The tables to take the labels from, where the folders have none."""
        if self._asked.level != "auto" and splits.of_images:
            return []
        of_splits = [file for file in splits.files if file in said]
        is_sure = of_splits or any(table_files.says_labels(file.path) or file.columns.is_titled for file in said)
        if problems and (problems[0].is_in_earnest or not is_sure):
            raise InputError(problems[0].message)
        if of_splits and (len(splits.files) > 1 or splits.files[0].columns.has_splits):
            return of_splits
        named = [file for file in said if table_files.says_labels(file.path) or table_files.split_of(file.path)]
        chosen = self._tables.the_one(named or [file for file in said if file.columns.is_titled] or list(said))
        return [chosen] if chosen else []

    def _against_folders(
        self, said: dict[LabelFile, Labels], problems: list[_Problem], by_folders: Labels
    ) -> list[LabelFile]:
        """The same beside class folders. Tables that agree with them are not needed, and others do not simply win."""
        asked, notices = self._asked, self._listing.notices
        if asked.level != "auto":
            return []
        if asked.columns.label_column:
            if problems and not said:
                raise InputError(problems[0].message)
            return (
                list(said)
                if all(table_files.split_of(file.path) for file in said)
                else self._among(said, [], Splits({}, []))
            )
        for file, labels in said.items():
            pairs = {(label, by_folders.of_images.get(row)) for row, label in labels.of_images.items()}
            flag = f"--{asked.split}-labels {shlex.quote(file.path)}"
            if correspond(pairs) and all(is_number(label) for label, _ in pairs):
                self._listing.names_by_id |= {label: name for label, name in pairs if name}
            elif all(label == name for label, name in pairs):
                continue
            elif file.columns.is_titled and os.path.basename(file.path).lower().startswith("metadata."):
                return [file]  # Hugging Face's rule
            elif not correspond(pairs):
                is_named = table_files.says_labels(file.path) or table_files.split_of(file.path)
                is_grouping = len(pairs) == len({name for _, name in pairs}) > 1 and not is_named
                if (file.columns.is_titled or not file.header) and not (is_grouping or file.columns.has_predictions):
                    raise InputError(
                        f"{file.path} gives the images in {self._where} other classes than their folders do. "
                        f"Choose one with {flag}, or --class-folders top."
                    )
                notices.append(f"The classes are the folders. To take them from {file.path}, add {flag}")
        notices += [f"The classes are the folders, and not those of a table: {problem.message}" for problem in problems]
        return []

    def _folder_of(self, row: int) -> str:
        name = self._listing.names[row]
        return name[: name.rfind("/") + 1]

    def _labels_from_folders(self, rows: list[int] | None) -> Labels:
        """Of those images, or of all."""
        listing, asked, tree = self._listing, self._asked, self._listing.tree
        if rows is not None:
            folder_of = {row: self._folder_of(row) for row in rows}
            tree = {folder: tree.get(folder, []) for folder in dict.fromkeys(folder_of.values())}
        role = "test" if asked.only == "test" else asked.split
        found = class_folders.classes(
            listing.root, tree, asked.level, role, is_whole=rows is not None or asked.is_whole
        )
        listing.notices += [notice for notice in found.notices if notice not in listing.notices]
        if rows is not None:
            return Labels(
                {row: label for row, folder in folder_of.items() if (label := found.labels[folder])}, [], False
            )
        labels: dict[int, str] = {}
        start = 0
        for folder, names in tree.items():
            if label := found.labels[folder]:
                labels |= dict.fromkeys(range(start, start + len(names)), label)
            start += len(names)
        return Labels(labels, [], False)

    def _splits_from_folders(self, labels: Labels) -> dict[int, SplitName]:
        folders = set(map(self._folder_of, labels.of_images)) if labels.is_from_file else self._listing.tree
        if not (by_folder := class_folders.splits(folders)):
            return {}
        return {row: split for row in labels.of_images if (split := by_folder.get(self._folder_of(row)))}

    def _take(self, labels: Labels, splits: dict[int, SplitName], files: list[str]) -> None:
        listing, asked, rows = self._listing, self._asked, range(len(self._listing.names))
        listing.labels, listing.classes = list(map(labels.of_images.get, rows)), labels.classes
        listing.tables = list(dict.fromkeys(files + self._tables.joined)) if files else []
        if labels.is_from_file:
            listing.numbers = "unsure"
        if not splits and asked.is_whole and asked.level == "auto" and asked.columns.val_split != NO_SPLIT:
            splits = self._splits_from_folders(labels)
        if splits:
            listing.labels = [label if row in splits else None for row, label in enumerate(listing.labels)]
        if set(splits.values()) - {"train"}:
            listing.splits = [splits.get(row, "train") for row in rows]

    def _remark_on(self, file: LabelFile) -> None:
        asked, notices = self._asked, self._listing.notices
        if (fold := file.columns.fold_column) and not (self._listing.splits or asked.only or asked.columns.val_split):
            notices.append(
                f"The {fold} column of {file.path} is not used. To validate on one, add --val-split {fold}=0"
            )
        one_hot = file.columns.one_hot() if asked.columns.multi_label and file.columns.titled_label() is None else []
        if one_hot and (rest := [file.columns.heading(c) for c in file.columns.others if c not in one_hot]):
            notices.append(f"These columns of {file.path} are no classes, since they are not 0 or 1: {some(rest, 9)}.")
        if (titles := file.columns.rival_labels()) and asked.split == "train":
            notices.append(
                f"The labels are the column {titles[0]} of {file.path}, and not {some(titles[1:])}. "
                "--label-column names another."
            )


def _merged(parts: list[Labels]) -> Labels:
    merged = {row: label for part in parts for row, label in part.of_images.items()}
    return Labels(merged, list(dict.fromkeys(name for part in parts for name in part.classes)))


def assign(listing: Listing, asked: Request, near: list[str], where: str) -> None:
    """Leaves the listing with the images that have a label, and a notice of the others."""
    _Assigner(listing, asked, near, where).run()
    if found := set() if listing.tables or asked.level == "top" else masks.inside_classes(listing.root, listing.tree):
        listing.notices.append(f"Masks in {where} are left out: {some(sorted(found))}. --class-folders top keeps them.")
        listing.keep([row for row, name in enumerate(listing.names) if name not in found])
    if None not in listing.labels:
        return
    unlabelled = [name for name, label in zip(listing.names, listing.labels, strict=True) if label is None]
    if listing.columns and not listing.tables:
        if len(unlabelled) == len(listing.names):
            raise NoLabels(f"{where} has no labels. If a column holds them, name it with --label-column.")
        listing.notices.append(f"{len(unlabelled):,} images in {where} have no label, and are left out.")
        return listing.keep([row for row, label in enumerate(listing.labels) if label is not None])
    is_listed = bool(listing.tables) and len(unlabelled) < len(listing.names)
    if not is_listed and (listing.archives or 2 * len(unlabelled) >= len(listing.names)):
        own = "a .cls file beside each image" if listing.archives else "a folder for each class"
        raise NoLabels(
            f"{where} has images without labels ({some(unlabelled, 2)}). Make {own}, or give "
            f"--{'train' if asked.split == 'train' else 'val'}-labels FILE with a name and a label on each line. "
            f"For ImageNet, put {imagenet.NAME}.tar.gz beside the data."
        )
    reason = "they are in no class folder"
    if listing.tables:
        unlabelled = [name for name in unlabelled if not any(map(is_annotations, name.split("/")[:-1]))]
        reason = f"{some(list(map(os.path.basename, listing.tables)))} does not list them with a label and this split"
    if unlabelled and not asked.shares_folder:
        listing.notices.append(f"Some images in {where} are left out, because {reason}: {some(unlabelled)}.")
    listing.keep([row for row, label in enumerate(listing.labels) if label is not None])
