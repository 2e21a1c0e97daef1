"""The tables around one folder of images: which of them name its images, and which give splits or labels."""

import os
import shlex
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from hvdtrain.data.discovery import table_files
from hvdtrain.data.discovery.request import Request
from hvdtrain.data.formats.listing import Listing, SplitName, is_number
from hvdtrain.data.tables import class_file, reader
from hvdtrain.data.tables.columns import NO_SPLIT
from hvdtrain.data.tables.image_names import Names
from hvdtrain.data.tables.label_file import LabelFile, Labels, UnclearLabels, Wanted
from hvdtrain.errors import InputError
from hvdtrain.system.text import some

_PROBES = 20
FEWEST_FOR_A_PATTERN = 5  # rows, before labels that are all alike or all different mean something


class Splits(NamedTuple):
    of_images: dict[int, SplitName]
    files: list[LabelFile]


class NearbyTables:
    def __init__(self, listing: Listing, asked: Request, near: list[str], where: str) -> None:
        """`near` has the tables beside the label file that was named, or else those above the folder."""
        self._listing, self._asked, self._near, self._where = listing, asked, near, where
        self.joined: list[str] = []  # the files that have given ids or class names
        self.has_split_column = False

    @cached_property
    def _names(self) -> Names:
        return Names(self._listing.names)

    @cached_property
    def paths(self) -> list[str]:
        if self._asked.file:
            return [path for path in self._near if path != self._asked.file]
        return list(dict.fromkeys(table_files.tables([self._listing.root]) + self._near))

    def open(self, path: str, *, is_shared: bool = False) -> LabelFile | None:
        asked = self._asked
        self._listing.watch(path)
        if not (table := reader.read(path, f"--{asked.split}-labels", self._names)):
            return None
        only: Wanted = asked.only or (("train", "val") if asked.has_test_folder else None)
        file = LabelFile(table, self._names, self._where, asked.columns, only, is_shared=is_shared)
        self.has_split_column |= file.columns.has_splits
        return file

    def join_ids(self) -> None:
        """Other tables may then call the images by their ids, as CUB-200's do."""
        for path in filter(table_files.says_ids, self.paths):
            file = self.open(path, is_shared=True)
            if file and not self._may_mean_training_images(file) and (ids := file.ids()):
                self._names.ids = ids
                self.joined.append(path)
                return

    def found(self, paths: list[str], *, has_classes: bool) -> list[LabelFile]:
        """Those that are about this folder. For one split's, that is the nearest kind that names any of its images."""
        only, root = self._asked.only, self._listing.root
        if not only:
            own = [path for path in paths if not (self._asked.has_test_folder and table_files.split_of(path) == "test")]
            return list(self._opened(own, has_classes))
        inside = [
            path for path in paths if os.path.dirname(path) == root and table_files.split_of(path) in (None, only)
        ]
        choices = inside, *([path for path in paths if table_files.split_of(path) == split] for split in (only, None))
        return next(filter(None, (list(self._opened(choice, has_classes)) for choice in choices)), [])

    def _opened(self, paths: list[str], has_classes: bool) -> Iterator[LabelFile]:
        """A file that nobody has asked for may be anything."""
        for path in paths:
            is_outside = not path.startswith(os.path.join(self._listing.root, ""))
            is_for_all = not self._asked.is_whole and is_outside and not table_files.split_of(path)
            try:
                file = self.open(path, is_shared=is_for_all)
            except InputError as error:
                is_needed = not has_classes and (table_files.says_labels(path) or table_files.split_of(path))
                if is_needed or self._asked.columns.val_split:
                    raise
                self._listing.notices.append(f"{path} is not used: {error}")
                continue
            # A short column of 0, 1, 2 is a class list's or a log's, though there are images of those names.
            is_chance = file and has_classes and not self._names.ids and file.is_numbered(len(self._listing.names))
            if file and not is_chance and not (is_for_all and self._may_mean_training_images(file)):
                yield file

    def _may_mean_training_images(self, file: LabelFile) -> bool:
        """labels.csv may label train/1.jpg, and say nothing of test/1.jpg."""
        if not (folder := self._asked.training_folder) or self._names.ids or file.tells_splits_apart:
            return False
        names = (self._listing.names[row] for row in file.images()[:_PROBES])
        return any(os.path.exists(os.path.join(folder, name)) for name in names)

    def the_one(self, files: list[LabelFile], split: SplitName | None = None) -> LabelFile | None:
        if len(files) > 1:
            flag = f"--{split or self._asked.split}-labels"
            raise InputError(
                f"Several files list the images in {self._where}: {some([file.path for file in files])}. "
                f"Choose one, as in {flag} {shlex.quote(files[0].path)}" + " --val-labels FILE" * (split == "train")
            )
        return files[0] if files else None

    def splits(self, files: list[LabelFile]) -> Splits:
        """From a list for each split, or from a split column."""
        if self._asked.only or self._asked.columns.val_split == NO_SPLIT:
            return Splits({}, [])
        lists = self._lists(files)
        if len(lists) > 1:
            return Splits(self._by_lists(lists), list(lists.values()))
        if parting := self.the_one([file for file in files if file.columns.has_splits]):
            return Splits(parting.splits(), [parting])
        for split, file in lists.items():  # val.txt alone: the rest is for training
            if (
                split != "train"
                and table_files.says_only_a_split(file.path)
                and len(file.images()) < len(self._listing.names)
            ):
                rest = dict.fromkeys(range(len(self._listing.names)), "train")
                return Splits(rest | dict.fromkeys(file.images(), split), [file])  # type: ignore[arg-type]
        return Splits({}, [])

    def _lists(self, files: list[LabelFile]) -> dict[SplitName, LabelFile]:
        """trainval.txt is for training only where there is no train.txt."""
        lists, roles = {}, {file: table_files.split_of(file.path) for file in files}
        for split in dict.fromkeys(filter(None, roles.values())) if set(roles.values()) - {None, "train"} else ():
            own = [file for file, role in roles.items() if role == split]
            plain = [file for file in own if "trainval" not in os.path.basename(file.path).lower().replace("_", "")]
            if file := self.the_one(plain or own, "train" if split == "train" else "val"):
                lists[split] = file
        return lists if "train" in lists or len(lists) == 1 else {}

    def _by_lists(self, lists: dict[SplitName, LabelFile]) -> dict[int, SplitName]:
        splits: dict[int, SplitName] = {}
        for split, file in lists.items():
            own = file.splits()  # train.csv may have a split column of its own
            for image in file.images():
                if splits.setdefault(image, own.get(image, split)) != own.get(image, split):
                    raise InputError(
                        f"{self._listing.names[image]} is in both {lists.get(splits[image], file).path} and "
                        f"{file.path}. Keep it in one, or name the lists with --train-labels and --val-labels."
                    )
        return splits

    def labels_of(self, file: LabelFile) -> Labels | None:
        """Of a table that was found, and not named: None where what it has are plainly no labels."""
        if file.path in self.joined and not file.columns.is_titled:
            return None
        is_test = "test" in (self._asked.only, table_files.split_of(file.path))
        if is_test and not (file.columns.is_titled or self._is_like_the_training_table(file)):
            return None
        try:
            labels = file.labels()
        except UnclearLabels:
            if is_test:
                return None
            raise
        if labels and len(labels.of_images) >= FEWEST_FOR_A_PATTERN:
            kinds = len(set(labels.of_images.values()))
            are_captions = kinds == len(labels.of_images) and not (
                file.columns.is_titled or table_files.split_of(file.path)
            )
            return None if are_captions or (is_test and kinds == 1) else labels  # or a competition's placeholders
        return labels

    def _is_like_the_training_table(self, file: LabelFile) -> bool:
        """A test set's table often has every column but the label."""
        of_training = [path for path in self.paths if table_files.split_of(path) == "train"]
        return not (file.header and of_training) or any(reader.has_header(path, file.header) for path in of_training)

    def with_class_names(self, labels: Labels) -> Labels:
        """Numbers become names, where a class list beside them says which is which."""
        used = set(labels.of_images.values())
        for path in filter(table_files.says_classes, self.paths if all(map(is_number, used)) else ()):
            self._listing.watch(path)
            try:
                listed = class_file.read(path, sorted(used))
            except InputError:
                continue
            places = [list(map(str, range(len(listed.names))))] * ("0" in used)
            ids = [column for column in listed.aliases if all(map(is_number, column))] or places
            if ids and used <= set(ids[0]) and len(set(listed.names)) == len(listed.names):
                self.joined.append(path)
                name_of = self._listing.names_by_id = dict(zip(ids[0], listed.names, strict=True))
                return Labels({row: name_of[label] for row, label in labels.of_images.items()}, listed.names)
        return labels
