"""Opens the tables around one folder of images, and joins them by ids and with a class list."""

import contextlib
import re
from collections.abc import Iterator
from functools import cached_property

from hvdtrain.data.discovery import table_files
from hvdtrain.data.discovery.request import Request
from hvdtrain.data.formats import image_files
from hvdtrain.data.formats.listing import Listing, SplitName
from hvdtrain.data.formats.vocabulary import NONE
from hvdtrain.data.tables import class_file, label_table
from hvdtrain.data.tables.image_names import ImageNames
from hvdtrain.data.tables.label_file import LabelFile, Labels, Scope
from hvdtrain.errors import InputError
from hvdtrain.storage.tree import Tree
from hvdtrain.system.text import is_number

_PROBED_IMAGES = 20
_HEADER_BYTES = 1 << 14


class NearbyTables:
    """`near` holds the tables beside the label file that the user has named, or else those above the folder."""

    def __init__(self, listing: Listing, request: Request, near: list[Tree], where: str) -> None:
        self._listing, self._request, self._near, self._where = listing, request, near, where
        self.joined: list[Tree] = []  # the files that have given ids or class names
        self.unreadable: list[InputError] = []  # the faults of files that nobody had named
        self.has_split_column = False

    @cached_property
    def _images(self) -> ImageNames:
        return ImageNames(self._listing.names)

    @cached_property
    def _images_with_excluded(self) -> ImageNames:
        root = self._listing.root
        return ImageNames(image_files.scan(root.excluding(())).names)

    def _is_excluded(self, name: str) -> bool:
        root = self._listing.root
        if not root.exclude:
            return False
        return root.excludes_anywhere(name) or (not self._listing.archives and self._images_with_excluded.knows(name))

    @cached_property
    def files(self) -> list[Tree]:
        request, listing = self._request, self._listing
        if request.label_file:
            return [file for file in self._near if file.path != request.label_file.path]
        sidecars = listing.sidecars.get("", {}).values()
        inside = table_files.around([listing.root], request.conventions)
        inside = [file for file in inside if file.name not in sidecars or table_files.says_labels(file.name)]
        return list(dict.fromkeys(inside + self._near))

    def worth_reading(self, *, has_labels: bool) -> list[Tree]:
        return [
            file for file in self.files if table_files.is_worth_reading(file.name, labels_are_needed=not has_labels)
        ]

    def open(self, file: Tree, *, is_shared: bool = False) -> LabelFile | None:
        """Returns None for a file that names none of the images. A shared one may name other folders' images too."""
        request = self._request
        self._listing.watched.add(file)
        titles = request.conventions.titles.get(file.name, ())
        table = label_table.read(file, f"{request.flag_prefix}-labels", self._images, titles)
        if not table:
            return None
        splits: tuple[SplitName, ...] = ("train", "val") if request.has_test_folder else ()
        scope = Scope(self._where, (request.only,) if request.only else splits, is_shared, self._is_excluded)
        opened = LabelFile(table, self._images, request.columns, scope)
        self.has_split_column |= opened.columns.split is not None
        return opened

    def join_ids(self) -> None:
        """Reads images.txt or the like, after which the other tables may call the images by the ids in that."""
        for file in self.files:
            if not table_files.says_ids(file.name):
                continue
            opened = self.open(file, is_shared=True)
            ids = opened.ids() if opened and not self._may_mean_training_images(opened) else {}
            if ids:
                self._images.ids = ids
                self.joined.append(file)
                return

    def about_this_folder(self, files: list[Tree], *, has_labels: bool) -> list[LabelFile]:
        """Opens those of the files that name this folder's images. `has_labels` says that the images have some."""
        request = self._request
        split_of = {file: table_files.split_of(file.name) for file in files}
        if not request.only:
            own = [file for file in files if not (request.has_test_folder and split_of[file] == "test")]
            return list(self._opened(own, has_labels))
        # For one split's folder, the tables inside it go before those with its name, and those before the rest.
        inside = [x for x in files if x.parent == self._listing.root and split_of[x] in (None, request.only)]
        named = [file for file in files if split_of[file] == request.only]
        for choice in (inside, named):
            if opened := list(self._opened(choice, has_labels)):
                return opened
        return list(self._opened([file for file in files if not split_of[file]], has_labels))

    def with_groups(self, opened: list[LabelFile]) -> list[LabelFile]:
        """Returns the further tables, such as patients.csv, whose first lines have the title of a group column."""
        flags = self._request.columns
        if (flags.group_column or "").lower() == NONE:
            return []
        done = {file.file.path for file in opened}
        found: list[LabelFile] = []
        for file in self.files:
            is_new = file.path not in done and not table_files.is_plainly_clutter(file.name)
            is_ours = not self._request.only or table_files.split_of(file.name) in (None, self._request.only)
            if is_new and is_ours and any(map(flags.fields.is_group, _first_cells(file))):
                found += self._opened([file], has_labels=True)
        return found

    def labelling_the_folders(self, files: list[Tree], folders: list[str]) -> Tree | None:
        """Returns a table that names the folders and sorts them into fewer classes, as if each were a patient."""
        names = ImageNames([f"{folder}.jpg" for folder in folders])
        for file in files:
            with contextlib.suppress(InputError):
                table = label_table.read(file, "The table", names)
                opened = table and LabelFile(table, names, self._request.columns, Scope(self._where, is_shared=True))
                if not opened or not (opened.columns.titled_labels() or table_files.says_labels(file.name)):
                    continue
                labels = opened.labels()
                if labels and 2 * labels.labelled > len(folders) and 2 * len(set(labels.of_images)) <= len(folders):
                    return file
        return None

    def _opened(self, files: list[Tree], has_labels: bool) -> Iterator[LabelFile]:
        listing, request = self._listing, self._request
        for file in files:
            names_a_split = bool(table_files.split_of(file.name))
            is_for_all_splits = not (request.is_whole_data_set or listing.root.contains(file) or names_a_split)
            try:
                opened = self.open(file, is_shared=is_for_all_splits)
            except InputError as error:
                self._note_unreadable(file, error, has_labels)
                continue
            if not opened or (is_for_all_splits and self._may_mean_training_images(opened)):
                continue
            # A short column of 0, 1, 2 belongs to a class list or a log, though there are images of those names.
            is_short = 2 * len(opened.table.rows) < len(listing.names)
            if not (has_labels and is_short and not self._images.ids and opened.counts_its_rows()):
                yield opened

    def _note_unreadable(self, file: Tree, error: InputError, has_labels: bool) -> None:
        name = file.name
        gives_splits = table_files.says_splits(name) or table_files.says_only_a_split(name)
        gives_labels = table_files.says_labels(name) or table_files.says_description(name) or table_files.split_of(name)
        if self._request.columns.val_split not in (None, NONE) or (gives_labels and not has_labels):
            raise error
        self.unreadable.append(error)
        if gives_splits and self._request.columns.val_split != NONE:
            self._listing.unexplained.append(f"{error} Or do without the splits: --val-split {NONE}")
        else:
            self._listing.notices.append(f"{file} is not used: {error}")

    def _may_mean_training_images(self, opened: LabelFile) -> bool:
        """labels.csv may label train/1.jpg and say nothing of test/1.jpg, although both are called 1.jpg."""
        folder = self._request.training_folder
        if not folder or self._images.ids or opened.tells_splits_apart:
            return False
        return any((folder / self._listing.names[image]).is_file() for image in opened.known_images()[:_PROBED_IMAGES])

    def has_the_training_header(self, opened: LabelFile) -> bool:
        """Returns False if a table has other columns than the training table, as a test table without labels has."""
        of_training = [file for file in self.files if table_files.split_of(file.name) == "train"]
        if not (opened.table.header and of_training) or opened.table.separator is None:
            return True
        header = [heading.lower() for heading in opened.table.header if heading]
        return any(header == [cell.lower() for cell in line] for file in of_training for line in _first_lines(file))

    def with_class_names(self, labels: Labels) -> Labels:
        """Turns labels that are numbers into names, if a class list beside them says which is which."""
        used = {label for label in labels.of_images if label}
        if not all(map(is_number, used)):
            return labels
        for file in self.files:
            if table_files.says_classes(file.name) and (names_by_id := self._names_by_id(file, used)):
                self.joined.append(file)
                self._listing.names_by_id = names_by_id
                return Labels([label and names_by_id[label] for label in labels.of_images], [*names_by_id.values()])
        return labels

    def _names_by_id(self, file: Tree, used: set[str]) -> dict[str, str] | None:
        self._listing.watched.add(file)
        try:
            listed = class_file.read(file, sorted(used))
        except InputError:
            return None
        ids = next((alias for alias in listed.aliases if all(map(is_number, alias))), None)
        if ids is None and "0" in used:  # without a 0, the labels may count from 1
            ids = list(map(str, range(len(listed.names))))
        if ids and used <= set(ids) and len(set(listed.names)) == len(listed.names):
            return dict(zip(ids, listed.names, strict=True))
        return None


def _first_lines(file: Tree) -> list[list[str]]:
    """Returns the words or cells in each of a file's first lines, without reading all of it."""
    with contextlib.suppress(OSError), file.open() as content:
        lines = content.read(_HEADER_BYTES).replace(b"\0", b"").decode(errors="ignore").splitlines()[:10]
        cut = (re.split(r'[\t,;|:"{}\ufeff]' if re.search("[\t,;|]", line) else " ", line) for line in lines)
        return [[cell.strip() for cell in cells if cell.strip()] for cells in cut]
    return []


def _first_cells(file: Tree) -> list[str]:
    return [cell for line in _first_lines(file) for cell in line]
