"""Finds the label files that a data set has put in or beside its folders of images."""

import os
from collections.abc import Iterable

from hvdtrain.data.formats.listing import SplitName
from hvdtrain.data.tables.vocabulary import split_in, split_named, words
from hvdtrain.system.text import is_visible

_EXTENSIONS = (".csv", ".tsv", ".txt", ".jsonl", ".json", ".lst", ".list")  # of one name, the first is read
_OF_LABELS = {"label", "labels", "annotation", "annotations", "annos", "metadata", "gt", "groundtruth", "truth"}
_OF_SPLITS = {"split", "splits", "partition", "partitions", "fold", "folds"}
_OF_IDS = {"images", "image", "files", "filenames", "ids", "paths"}
_OF_CLASSES = {"classes", "categories", "classnames", "map", "names"}
_FOLDERS = (
    _OF_LABELS | _OF_SPLITS | {"meta", "list", "lists", "filelist", "filelists", "csv", "csvs", "sets", "imagesets"}
)
_NOT_THE_TRUTH = {"submission", "submissions", "prediction", "predictions", "preds", "readme", "license", "metrics"}
_NOT_THE_TRUTH |= {"log", "logs", "results", "history"}
_MOST_FILES = 200  # more than that in a folder are one for each image, such as captions or boxes


def _words(path: str) -> set[str]:
    return set(words(os.path.splitext(os.path.basename(path))[0]))


def is_table(name: str) -> bool:
    return name.lower().endswith(_EXTENSIONS)


def says_labels(path: str) -> bool:
    return bool(_words(path) & _OF_LABELS) or os.path.basename(path).lower() == "_classes.csv"  # Roboflow's


def says_splits(path: str) -> bool:
    return bool(_words(path) & _OF_SPLITS)


def says_ids(path: str) -> bool:
    return bool(_words(path)) and _words(path) <= _OF_IDS | {"id", "list", "names", "file"}


def says_classes(path: str) -> bool:
    return bool(_words(path) & _OF_CLASSES) and not os.path.basename(path).startswith("_")


def may_label(path: str, *, is_needed: bool = False) -> bool:
    """Text files are of all kinds, so only some of their names count. So is JSON, unless nothing else has labels."""
    is_named = says_labels(path) or says_splits(path) or says_ids(path) or split_of(path)
    is_plain = path.lower().endswith((".csv", ".tsv", ".jsonl", *[".json"] * is_needed)) or _words(path) & {
        "list",
        "data",
        "dataset",
    }
    return bool(is_named or (is_plain and not says_classes(path))) and not _words(path) & _NOT_THE_TRUTH


def split_of(path: str) -> SplitName | None:
    return split_in(os.path.basename(path))


def says_only_a_split(path: str) -> bool:
    return split_named(" ".join(_words(path) - {"list", "files", "ids"})) is not None


def tables(folders: Iterable[str]) -> list[str]:
    """In those folders, and in their meta/, annotations/ and the like."""
    found: dict[str, str] = {}
    for folder in dict.fromkeys(map(os.path.normpath, folders)):
        files, subfolders = _entries(folder)
        for subfolder in (path for path in subfolders if set(words(os.path.basename(path))) & _FOLDERS):
            files += _entries(subfolder)[0]
        for path in sorted(files, key=lambda path: _EXTENSIONS.index(os.path.splitext(path)[1].lower())):
            found.setdefault(os.path.splitext(path)[0], path)
    return sorted(found.values())


def _entries(folder: str) -> tuple[list[str], list[str]]:
    try:
        with os.scandir(folder) as entries:
            wanted = [entry for entry in entries if is_visible(entry.name) and (is_table(entry.name) or entry.is_dir())]
    except OSError:  # a folder above the data need not be the user's to list
        return [], []
    files = [entry.path for entry in wanted if entry.is_file()]
    return list(filter(says_labels, files)) if len(files) > _MOST_FILES else files, [
        e.path for e in wanted if e.is_dir()
    ]
