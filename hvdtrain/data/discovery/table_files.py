"""Finds the tables in and beside a data set's folders, and says what their file names announce."""

import contextlib
import os
from collections.abc import Iterable

from hvdtrain.data.discovery.request import Conventions
from hvdtrain.data.formats.listing import SplitName
from hvdtrain.data.formats.vocabulary import split_mentioned, split_named, words
from hvdtrain.errors import InputError
from hvdtrain.storage.tree import Tree
from hvdtrain.system.text import extension

# Of two files such as train.txt and train.json, the one whose extension comes first here is read.
_EXTENSIONS = (".csv", ".tsv", ".txt", ".jsonl", ".json", ".lst", ".list")
_LABEL_WORDS = {"label", "labels", "gt", "groundtruth", "truth"}
_DESCRIPTION_WORDS = {"annotation", "annotations", "annos", "metadata"}
_SPLIT_WORDS = {"split", "splits", "partition", "partitions", "fold", "folds"}
_ID_WORDS = {"images", "image", "files", "filenames", "ids", "paths", "id", "list", "names", "file"}
_CLASS_LIST_WORDS = {"classes", "categories", "classnames", "map", "names"}
_FOLDER_WORDS = {
    *(_LABEL_WORDS | _DESCRIPTION_WORDS | _SPLIT_WORDS),
    *("meta", "list", "lists", "filelist", "filelists", "csv", "csvs", "sets", "imagesets"),
}
_CLUTTER_WORDS = {
    *("submission", "submissions", "prediction", "predictions", "preds", "mistakes"),
    *("readme", "license", "metrics", "log", "logs", "results", "history"),
}
_MOST_TABLES = 200  # more than that in a folder are one for each image, such as captions or boxes


def around(folders: Iterable[Tree], conventions: Conventions) -> list[Tree]:
    """Returns the files that could be tables in these folders, and in their meta/, annotations/ and the like."""
    found: dict[str, Tree] = {}
    for folder in folders:
        tables, subfolders = _tables_and_folders(folder)
        for name in subfolders:
            if _FOLDER_WORDS.intersection(words(name)):
                tables += _tables_and_folders(folder / name)[0]
        for table in sorted(tables, key=lambda table: _EXTENSIONS.index(extension(table.name))):
            if not conventions.ignores(table.name):
                found.setdefault(table.path if says_labels(table.name) else os.path.splitext(table.path)[0], table)
    return sorted(found.values(), key=str)


def _tables_and_folders(folder: Tree) -> tuple[list[Tree], list[str]]:
    try:
        contents = folder.list()
    except InputError:  # a folder above the data need not be the user's to list
        return [], []
    names = [name for name in contents.files if name.lower().endswith(_EXTENSIONS)]
    if len(names) > _MOST_TABLES:
        names = [name for name in names if extension(name) in (".csv", ".tsv") or _announces_anything(name)]
    return [folder / name for name in sorted(names)[:_MOST_TABLES]], contents.folders


def _announces_anything(name: str) -> bool:
    has_digits = any(letter.isdigit() for letter in name)
    is_plain = _words(name) & (_LABEL_WORDS | _DESCRIPTION_WORDS | _SPLIT_WORDS) or says_only_a_split(name)
    return bool(is_plain) and not has_digits


def _words(name: str) -> set[str]:
    return set(words(os.path.splitext(name)[0]))


def says_labels(name: str) -> bool:
    """Returns whether a file is called labels.csv, ground_truth.txt or the like."""
    return bool(_words(name) & _LABEL_WORDS)


def says_description(name: str) -> bool:
    """Returns whether a file is called metadata.csv or annotations.json, which may hold labels or anything else."""
    return bool(_words(name) & _DESCRIPTION_WORDS) or name.lower() == "_classes.csv"


def says_splits(name: str) -> bool:
    """Returns whether a file is called splits.csv, train_test_split.txt, folds.csv or the like."""
    return bool(_words(name) & _SPLIT_WORDS)


def says_ids(name: str) -> bool:
    """Returns whether a file is called images.txt or the like, and so may give each image an id."""
    return bool(_words(name)) and _words(name) <= _ID_WORDS


def says_classes(name: str) -> bool:
    """Returns whether a file is called classes.txt, categories.txt or the like."""
    return bool(_words(name) & _CLASS_LIST_WORDS) and not name.startswith("_")


def split_of(name: str) -> SplitName | None:
    """Returns the split that a file's name mentions, as val.txt and places365_train.txt do."""
    return split_mentioned(name)


def says_only_a_split(name: str) -> bool:
    return split_named(" ".join(_words(name) - {"list", "files", "ids"})) is not None


def is_plainly_clutter(name: str) -> bool:
    return bool(_words(name) & {"submission", "submissions", "readme", "license"})


def spreadsheets_of_labels(folders: Iterable[Tree]) -> list[Tree]:
    """Returns files such as labels.xlsx, which cannot be read but may well hold the true labels."""
    found = []
    for folder in folders:
        with contextlib.suppress(InputError):
            names = (name for name in folder.list().files if name.lower().endswith((".xlsx", ".xls", ".ods")))
            found += [folder / name for name in sorted(names) if says_labels(name) and not name.startswith("~")]
    return found


def is_worth_reading(name: str, *, labels_are_needed: bool) -> bool:
    """Returns whether a file could give labels, splits or groups.

    CSV files always could. Text files are of all kinds, so their name must say so. The same goes for JSON, unless
    nothing else has labels.
    """
    if _words(name) & _CLUTTER_WORDS:
        return False
    if says_labels(name) or says_description(name) or says_splits(name) or says_ids(name) or split_of(name):
        return True
    is_table = extension(name) in (".csv", ".tsv", ".jsonl") or (labels_are_needed and extension(name) == ".json")
    return bool(is_table or _words(name) & {"list", "data", "dataset"}) and not says_classes(name)
