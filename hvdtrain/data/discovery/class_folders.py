"""Which folders are classes. Masks, splits, letters and wrappers lie where classes do, and must not pass for them."""

import itertools
import os
import re
import shlex
from collections import Counter
from collections.abc import Iterable
from typing import Literal, NamedTuple

from hvdtrain.data.discovery import masks
from hvdtrain.data.formats.listing import SplitName, Tree, composed
from hvdtrain.data.tables.vocabulary import (
    beside_split,
    is_annotations,
    is_container,
    may_be_a_class,
    split_in,
    split_named,
)
from hvdtrain.errors import InputError
from hvdtrain.system.text import some

Level = Literal["auto", "top", "inner"]
Paths = dict[str, list[str]]  # for each folder with images, the names on the way to it that could be its class

_PART = re.compile(r"(.*[-_ ])?(part|batch|fold|chunk|shard|split|images|imgs|subset)[-_ ]?\d+", re.IGNORECASE)
_LABELS = "give the labels with --{}-labels FILE, a name and a label on each line"
_SURE = "If they are classes, add --class-folders top."


class Folders(NamedTuple):
    """By the keys of the tree."""

    labels: dict[str, str | None]
    notices: list[str]


def _depth_of_splits(paths: Iterable[list[str]]) -> int | None:
    """Where all folders are in a split, above their class or below it: train/cat or cat/train."""
    filled = [path for path in paths if path]
    for depth in range(min(map(len, filled), default=0)):
        named = {split_named(name) for name in {path[depth] for path in filled}}
        if None not in named and len(named) > 1 and "train" in named:
            return depth
    return None


def splits(folders: Iterable[str]) -> dict[str, SplitName | None]:
    paths = {folder: folder.split("/")[:-1] for folder in folders if folder}
    depth = _depth_of_splits(paths.values())
    return {} if depth is None else {folder: split_named(path[depth]) for folder, path in paths.items()}


def classes(root: str, tree: Tree, level: Level, split: SplitName, *, is_whole: bool) -> Folders:
    """Refuses what is unclear. A tree that `is_whole` has no other split beside it."""
    paths = {folder: composed(folder).split("/")[:-1] for folder in tree}
    if level == "auto":
        if is_whole and (depth := _depth_of_splits(paths.values())) is not None:
            paths = {folder: path[:depth] + path[depth + 1 :] for folder, path in paths.items()}
        paths = _unwrapped(paths, split)
        if _are_letters(paths):
            _doubts_below_letters(root, paths)
            example = next(folder for folder in tree if paths[folder]).rstrip("/")
            notice = f"In {root}, the letters only sort the folders: the classes are those below, such as {example}."
            return Folders(_labels(paths, "inner"), [notice])
        return Folders(_labels(paths, "top"), _doubts(root, tree, paths, split, is_whole))
    return Folders(_labels(paths, level), [])


def _labels(paths: Paths, level: Level) -> dict[str, str | None]:
    return {folder: "/".join(path[:1] if level == "top" else path[1:]) or None for folder, path in paths.items()}


def _unwrapped(paths: Paths, split: SplitName) -> Paths:
    """Without a lone folder around everything. In validation, one of another name may be its only class."""
    while len(tops := {path[0] for path in paths.values() if path}) == 1:
        top, has_more = tops.pop(), all(len(path) != 1 for path in paths.values())
        is_own_name = split_in(top) == split or (split == "test" and top.lower().startswith(("unknown", "unlabel")))
        if not (is_container(top) or is_own_name or (has_more and (split == "train" or split_in(top)))):
            break
        paths = {folder: path[1:] for folder, path in paths.items()}
    return paths


def _are_letters(paths: Paths) -> bool:
    """As in Places365 and SUN397: a/abbey, a/alley, b/beach."""
    filled = [path for path in paths.values() if path]
    return bool(filled) and all(
        len(path) > 1
        and len(path[0]) == 1
        and path[1][:2].isalpha()
        and path[1][0].lower() == path[0].lower() != path[1].lower()
        for path in filled
    )


def _doubts_below_letters(root: str, paths: Paths) -> None:
    """A few classes have two parts, as arena/hockey has. If most have the same ones, those are something else."""
    below = Counter(path[2] for path in paths.values() if len(path) > 2)
    if shared := [
        name for name, count in below.items() if 2 * count > len({tuple(path[:2]) for path in paths.values()}) > 1
    ]:
        raise InputError(
            f"In {root}, most folders below the letters hold a folder called {shared[0]}, so it is unclear which are "
            "the classes. Add --class-folders inner to take each path below a letter, or give a label file."
        )


def _doubts(root: str, tree: Tree, paths: Paths, split: SplitName, is_whole: bool) -> list[str]:
    inner: dict[str, set[str]] = {}  # each top folder's subfolders, and "" if it has images itself
    by_top: dict[str, list[str]] = {}
    for folder, (top, *below) in ((folder, path) for folder, path in paths.items() if path):
        inner.setdefault(top, set()).add(next(itertools.filterfalse(is_container, below), ""))
        by_top.setdefault(top, []).append(folder)
    if len(inner) < 2:
        return []

    flag = "train" if split == "train" else "val"

    def refusal(problem: str, remedy: str = _LABELS.format(flag)) -> InputError:
        return InputError(f"In {root}, {problem}. {remedy[0].upper()}{remedy[1:]}. {_SURE}")

    def folder_of(top: str) -> str:
        folder = by_top[top][0]
        return os.path.join(root, *folder.split("/")[: composed(folder).split("/").index(top) + 1])

    def images_in(top: str) -> list[str]:
        return [folder + name for folder in by_top[top] for name in tree[folder]]

    is_annotated = any(map(is_annotations, inner))
    if container := next(
        (top for top in inner if is_container(top) and (is_annotated or inner[top] != {""} or not may_be_a_class(top))),
        None,
    ):
        others = some([f"{top}/" for top in inner if top != container])
        own = f"--{flag}-dir {shlex.quote(folder_of(container))}"
        remedy = f"use {own}" if inner[container] != {""} else f"use {own}, and {_LABELS.format(flag)}"
        raise refusal(
            f"{container}/ lies beside {others}, so these look like images and their annotations, not classes", remedy
        )
    if found := masks.among_top_folders(root, list(inner), images_in):
        of_masks, rest = found
        own = f"use --{flag}-dir {shlex.quote(folder_of(rest[0]))}, and {_LABELS.format(flag)}"
        problem = f"{of_masks}/ holds masks of the images in {some([f'{top}/' for top in rest])}, so it is no class"
        raise refusal(problem, own if len(rest) == 1 else "move it elsewhere")
    if copy := next((top for top, names in inner.items() if len(inner) > 2 and names >= inner.keys() - {top}), None):
        raise refusal(f"{copy}/ holds all the other classes again", f"use --{flag}-dir {shlex.quote(folder_of(copy))}")
    name_splits = "say which is which with --train-dir and --val-dir"
    if named := _named_as_splits(inner):
        raise refusal(f"{some(named)} look like splits, not classes", name_splits)
    if all(map(_PART.fullmatch, inner)) and all(names == {""} for names in inner.values()):
        raise refusal(f"{some([f'{top}/' for top in inner])} look like parts of one folder, not classes")
    repeated = Counter(name for names in inner.values() for name in names if name)
    shared = [name for name, count in repeated.items() if 2 * count > len(inner)]
    is_lettered = all(len(top) == 1 and top.isalpha() and "" not in names for top, names in inner.items())
    if len(shared) > 1:
        problem = f"{some([f'{top}/' for top in inner])} hold folders of the same names ({some(shared)})"
    elif is_lettered and len(repeated) > len(inner):
        problem = "the top folders are single letters with folders in them"
    else:
        return []
    if is_whole:
        remedy = f"if the top ones are splits, {name_splits}. To pool them by the inner ones, add --class-folders inner"
        raise refusal(f"{problem}, so it is unclear which are the classes", remedy)
    return [f"In {root}, {problem}. The top ones are the classes; --class-folders inner takes the others."]


def _named_as_splits(inner: dict[str, set[str]]) -> list[str]:
    """A train among other vehicles is a class, and so is a test_tube."""
    named = {top: split for top in inner if (split := split_in(top))}
    pairs = Counter(rest for rest, _ in {(beside_split(top), split) for top, split in named.items()})
    return [
        f"{top}/"
        for top in named
        if (pairs[beside_split(top)] > 1 and len(inner) <= 2 * len(named))
        or (split_named(top) and len(inner[top] - {""}) > 1)
    ]
