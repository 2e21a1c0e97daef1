"""Says which folders are the classes, and refuses masks, splits or parts that lie where classes would."""

import itertools
import re
import statistics
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from hvdtrain.data.discovery import masks
from hvdtrain.data.discovery.request import ClassLevel
from hvdtrain.data.formats.listing import ImagesByFolder, SplitName
from hvdtrain.data.formats.vocabulary import (
    other_words,
    says_only_annotations,
    says_only_images,
    split_mentioned,
    split_named,
)
from hvdtrain.errors import InputError
from hvdtrain.storage.tree import Tree
from hvdtrain.system.text import composed, quoted, some

Paths = dict[str, list[str]]  # for each folder with images, the names on the way to it that could be its class

_PART = re.compile(r"(.*[-_ ])?(part|batch|fold|chunk|shard|split|images|imgs|subset)[-_ ]?\d+", re.IGNORECASE)
_MAY_BE_A_CLASS = ("image", "data")  # documents are sorted into text, table and image
_BY_PRODUCTS = ("plots", "figures", "figs", "docs", "runs", "logs", "results", "outputs", "assets", "wandb")
_NAME_THE_SPLITS = "say which is which with --train-dir and --val-dir"


class FolderClasses(NamedTuple):
    labels: dict[str, str | None]  # for each folder with images
    notices: list[str]


def splits(folders: Iterable[str]) -> dict[str, SplitName | None]:
    """Returns each folder's split, if all paths name one at the same depth, as cat/train and cat/test do."""
    paths = {folder: folder.split("/")[:-1] for folder in folders if folder}
    depth = _depth_of_splits(paths.values())
    return {} if depth is None else {folder: split_named(path[depth]) for folder, path in paths.items()}


def _depth_of_splits(paths: Iterable[list[str]]) -> int | None:
    filled = list(filter(None, paths))
    for depth in range(min(map(len, filled), default=0)):
        named = {split_named(name) for name in {path[depth] for path in filled}}
        if None not in named and len(named) > 1 and "train" in named:
            return depth
    return None


def classes(
    root: Tree, images: ImagesByFolder, level: ClassLevel, split: SplitName, *, is_whole: bool
) -> FolderClasses:
    """Returns each folder's class. `is_whole` says that no other split lies beside `root`."""
    paths = {folder: composed(folder).split("/")[:-1] for folder in images}
    if level != "auto":
        return FolderClasses(_labels(paths, level), [])
    depth = _depth_of_splits(paths.values()) if is_whole else None
    if depth is not None:
        paths = {folder: path[:depth] + path[depth + 1 :] for folder, path in paths.items()}
    paths = _without_wrappers(paths, split)
    if _are_sorted_by_letter(paths):
        _require_classes_below_letters(root, paths)
        example = next(folder for folder in images if paths[folder]).rstrip("/")
        notice = f"In {root}, the letters only sort the folders: the classes are those below, such as {example}."
        return FolderClasses(_labels(paths, "inner"), [notice])
    paths = _without_plots(paths, images)
    tops = _TopFolders(root, images, paths, split)
    return FolderClasses(_labels(paths, "top"), tops.require_classes(is_whole=is_whole))


def _without_plots(paths: Paths, images: ImagesByFolder) -> Paths:
    """A folder such as plots/ or runs/ is no class if it has under half as many images as a typical class."""
    sizes = Counter[str]()
    for folder, path in paths.items():
        sizes["".join(path[:1])] += len(images[folder])
    others = [size for top, size in sizes.items() if top and top.lower() not in _BY_PRODUCTS]
    if len(others) < 2:
        return paths
    plots = {top for top, size in sizes.items() if top.lower() in _BY_PRODUCTS and 2 * size < statistics.median(others)}
    return {folder: [] if path and path[0] in plots else path for folder, path in paths.items()}


def _labels(paths: Paths, level: ClassLevel) -> dict[str, str | None]:
    return {folder: "/".join(path[:1] if level == "top" else path[1:]) or None for folder, path in paths.items()}


def _without_wrappers(paths: Paths, split: SplitName) -> Paths:
    """Drops a lone folder around everything. In a validation split, a lone folder may also be its only class."""
    while len(tops := {path[0] for path in paths.values() if path}) == 1:
        top = tops.pop()
        has_only_folders = all(len(path) != 1 for path in paths.values())
        names_this_split = split_mentioned(top) == split
        says_no_labels = split == "test" and top.lower().startswith(("unknown", "unlabel"))
        wraps_classes = has_only_folders and (split == "train" or split_mentioned(top))
        if not (says_only_images(top) or names_this_split or says_no_labels or wraps_classes):
            break
        paths = {folder: path[1:] for folder, path in paths.items()}
    return paths


def _are_sorted_by_letter(paths: Paths) -> bool:
    """Returns whether each folder lies below its own first letter: a/abbey, a/alley, b/beach."""

    def is_below_its_letter(path: list[str]) -> bool:
        return len(path) > 1 and len(path[1]) > 1 and path[1][:2].isalpha() and path[1][0].lower() == path[0].lower()

    filled = list(filter(None, paths.values()))
    return bool(filled) and all(map(is_below_its_letter, filled))


def _require_classes_below_letters(root: Tree, paths: Paths) -> None:
    """A few classes have two parts, as a/arena/hockey has. If most have the same second part, that is no class."""
    firsts = len({tuple(path[:2]) for path in paths.values()})
    seconds = Counter(path[2] for path in paths.values() if len(path) > 2)
    for name, count in seconds.items():
        if 2 * count > firsts > 1:
            raise InputError(
                f"In {root}, most folders below the letters hold a folder called {name}, so it is unclear which are "
                "the classes. Add --class-folders inner to take each path below a letter, or give a label file."
            )


class _TopFolders:
    """The folders that would be the classes, with one check for each thing that they could be instead."""

    def __init__(self, root: Tree, images: ImagesByFolder, paths: Paths, split: SplitName) -> None:
        self._root, self._images = root, images
        self._flag = "--train" if split == "train" else "--val"
        self._give_labels = f"give the labels with {self._flag}-labels FILE, a name and a label on each line"
        self._inner: dict[str, set[str]] = {}  # each top folder's subfolders, and "" if it holds images itself
        self._folders: dict[str, list[str]] = {}  # all folders with images below each top folder
        for folder, path in paths.items():
            if path:
                below = next(itertools.filterfalse(says_only_images, path[1:]), "")
                self._inner.setdefault(path[0], set()).add(below)
                self._folders.setdefault(path[0], []).append(folder)

    def require_classes(self, *, is_whole: bool) -> list[str]:
        """Raises InputError if the top folders look like something else. Returns notices."""
        if len(self._inner) < 2:
            return []
        self._refuse_images_beside_annotations()
        self._refuse_masks()
        self._refuse_a_copy_of_all()
        self._refuse_splits()
        self._refuse_parts()
        problem = self._why_the_inner_ones_may_be_the_classes()
        if problem and is_whole:
            raise self._refusal(
                f"{problem}, so it is unclear which are the classes",
                f"if the top ones are splits, {_NAME_THE_SPLITS}. To pool them by the inner ones, add "
                "--class-folders inner",
            )
        notice = f"In {self._root}, {problem}. The top ones are the classes; --class-folders inner takes the others."
        return [notice] if problem else []

    def _refusal(self, problem: str, remedy: str) -> InputError:
        remedy = remedy[0].upper() + remedy[1:]
        return InputError(f"In {self._root}, {problem}. {remedy}. If they are classes, add --class-folders top.")

    def _use_only(self, top: str) -> str:
        folder = self._folders[top][0]
        names = folder.split("/")[: composed(folder).split("/").index(top) + 1]
        return f"use {self._flag}-dir {quoted(self._root / '/'.join(names))}"

    def _listed(self, without: str | None = None) -> str:
        return some([f"{top}/" for top in self._inner if top != without])

    def _refuse_images_beside_annotations(self) -> None:
        has_annotations = any(map(says_only_annotations, self._inner))
        for top, inner in self._inner.items():
            is_flat = inner == {""}
            if says_only_images(top) and (has_annotations or not is_flat or top.lower() not in _MAY_BE_A_CLASS):
                raise self._refusal(
                    f"{top}/ lies beside {self._listed(top)}, so these look like images and their annotations, "
                    "not classes",
                    f"{self._use_only(top)}, and {self._give_labels}" if is_flat else self._use_only(top),
                )

    def _refuse_masks(self) -> None:
        def images_in(top: str) -> list[str]:
            return [folder + name for folder in self._folders[top] for name in self._images[folder]]

        if top := masks.among_top_folders(self._root, list(self._inner), images_in):
            rest = [other for other in self._inner if other != top and not says_only_annotations(other)]
            remedy = f"leave it out with --exclude {quoted(top)}"
            if len(rest) == 1 and self._inner[rest[0]] == {""}:
                remedy = f"{self._use_only(rest[0])}, and {self._give_labels}"
            raise self._refusal(f"{top}/ holds masks of the images in {self._listed(top)}, so it is no class", remedy)

    def _refuse_a_copy_of_all(self) -> None:
        for top, inner in self._inner.items():
            if 2 < len(self._inner) <= len(inner) + 1 and inner >= self._inner.keys() - {top}:
                raise self._refusal(f"{top}/ holds all the other classes again", self._use_only(top))

    def _refuse_splits(self) -> None:
        """A `train` among other vehicles is a class, and so is a `test_tube`. Splits come in pairs, or hold classes."""
        mentioned = {top: split for top in self._inner if (split := split_mentioned(top))}
        splits_by_rest = Counter(rest for rest, _ in {(other_words(top), split) for top, split in mentioned.items()})
        are_most = len(self._inner) <= 2 * len(mentioned)
        suspects = [
            f"{top}/"
            for top in mentioned
            if (are_most and splits_by_rest[other_words(top)] > 1)
            or (split_named(top) and len(self._inner[top] - {""}) > 1)
        ]
        if suspects:
            raise self._refusal(f"{some(suspects)} look like splits, not classes", _NAME_THE_SPLITS)

    def _refuse_parts(self) -> None:
        if all(_PART.fullmatch(top) and inner <= {"", top} for top, inner in self._inner.items()):
            raise self._refusal(f"{self._listed()} look like parts of one folder, not classes", self._give_labels)

    def _why_the_inner_ones_may_be_the_classes(self) -> str | None:
        repeated = Counter(name for names in self._inner.values() for name in names if name)
        shared = sorted(name for name, count in repeated.items() if 2 * count > len(self._inner))
        if sum(map(says_only_annotations, shared)) == 1 and "mask" not in map(str.lower, shared):
            shared = list(itertools.filterfalse(says_only_annotations, shared))  # cat/photos beside cat/masks
        if len(shared) > 1:
            return f"{self._listed()} hold folders of the same names ({some(shared)})"
        are_letters = all(len(top) == 1 and top.isalpha() and "" not in names for top, names in self._inner.items())
        if are_letters and len(repeated) > len(self._inner):
            return "the top folders are single letters with folders in them"
        return None
