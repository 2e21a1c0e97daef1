"""A folder or shards for each split, known by their names: train/ and val/, or train-000.tar and val-000.tar."""

import dataclasses
from collections import Counter

from hvdtrain.data.discovery import shard_names, table_files
from hvdtrain.data.discovery.layout import Candidate, Layout
from hvdtrain.data.discovery.places import Place, holds_data, layout_of, place
from hvdtrain.data.formats import archives, parquet
from hvdtrain.data.formats.listing import SPLITS, SplitName, is_image
from hvdtrain.data.formats.vocabulary import other_words, says_only_annotations, split_mentioned, words
from hvdtrain.errors import InputError
from hvdtrain.storage.tree import Tree
from hvdtrain.system.text import quoted, some

_USUAL_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
_MOST_FOLDERS = 20  # more are classes


def recognise(candidate: Candidate) -> Layout | None:
    root, settings = candidate.tree, candidate.settings
    folders = _split_folders(candidate)
    train, val, test = (_place_of(candidate, split, folders.get(split)) for split in SPLITS)
    if not train and (not (val or test) or settings.class_folders == "top"):
        return None
    others = [name for name in candidate.folders if name not in folders.values() and (root / name).holds(is_image)]
    if not (train or settings.train_dir) and (settings.train_labels or len(others) > 1):
        tables = table_files.around([root], candidate.conventions)
        if not settings.train_labels and any(table_files.split_of(table.name) == "train" for table in tables):
            return None  # the lists say which image is in which split
        raise InputError(
            f"{root} has validation images but no train/, so it is unclear what the rest is. "
            "Say which is which with --train-dir and --val-dir."
        )
    if others and not (train and (val or test)) and not (settings.train_dir or settings.val_dir):
        _require_no_class(candidate, next(filter(None, (train, val, test))), others)
    unused = _unused_shards(candidate, train, val, test)
    if "train" in folders:
        unused += [f"{name}/" for name in others]
    layout = with_splits(candidate, train, val, test)
    notices = [f"In {root}, the images in {some(unused)} are not used. --val-dir names a split."] if unused else []
    return dataclasses.replace(layout, notices=[*notices, *layout.notices])


def with_splits(candidate: Candidate, train: Place | None, val: Place | None, test: Place | None) -> Layout:
    """Returns the layout of a place for each split. A test split stands in for a missing validation split."""
    val_is_a_test_set = test is not None and not val
    if test and not val:
        request = place(candidate, test.folder, "val").request
        val = dataclasses.replace(test, request=request).asking(only="val" if request.label_file else "test")
        test = None
    if train and not train.archives:
        train = train.asking(has_test_folder=val_is_a_test_set)
        val = val and val.asking(training_folder=train.folder)
        test = test and test.asking(training_folder=train.folder)
    notices = []
    if not train:
        test = None
    elif test and not all(map(parquet.is_parquet, test.archives)):
        # Tar files would have to be read whole to see whether they have labels.
        if not _is_overruled(candidate, "test"):
            notices.append(f"The test images in {some(test.archives)} are not scored. To score them, give --test-dir.")
        test = None
    _require_apart(candidate, train, val, test)
    may_lack_labels = val_is_a_test_set and train is not None and not candidate.settings.val_labels
    layout = layout_of(candidate, train, val, test)
    return dataclasses.replace(layout, val_is_a_test_set=may_lack_labels, notices=notices)


def _is_overruled(candidate: Candidate, split: SplitName) -> bool:
    return bool(getattr(candidate.settings, f"{split}_dir"))


def _split_folders(candidate: Candidate) -> dict[SplitName, str]:
    """The usual names count alone. Other names count in pairs, which a bullet_train and a test_tube are not."""
    names, prefix = candidate.folders, candidate.conventions.split_folder_prefix
    mentioning = list(filter(split_mentioned, names)) if len(names) <= _MOST_FOLDERS else []
    mentioning = [name for name in mentioning if not says_only_annotations(name)] or mentioning  # seg_train is a split
    found: dict[SplitName, str] = {}
    for split in SPLITS:
        usual = ([name for name in names if name.lower().removeprefix(prefix) == word] for word in _USUAL_NAMES[split])
        paired = [name for name in mentioning if split_mentioned(name) == split and _has_partner(name, mentioning)]
        matches = next(filter(None, usual), [name for name in paired if "trainval" not in words(name)] or paired)
        if len(matches) > 1:
            matches = [name for name in matches if holds_data(candidate.tree / name)]
        if len(matches) > 1 and not _is_overruled(candidate, split):
            raise InputError(
                f"{candidate.tree} has both {matches[0]}/ and {matches[1]}/. Choose one with --{split}-dir."
            )
        if matches:
            found[split] = matches[0]
    return found


def _has_partner(name: str, names: list[str]) -> bool:
    """Returns whether a training folder and another split's have this name, apart from the split."""
    splits = {split_mentioned(other) for other in names if other_words(other) == other_words(name)}
    return "train" in splits and len(splits) > 1


def _place_of(candidate: Candidate, split: SplitName, folder: str | None) -> Place | None:
    root = candidate.tree
    if folder and (not candidate.archives or holds_data(root / folder)):
        return place(candidate, root / folder, split)
    shards = shard_names.of_split(candidate.archives, split)
    if not shards:
        return None
    if candidate.conventions.archives_are_shards or not _is_unpacked(candidate) or archives.is_shard(root / shards[0]):
        return dataclasses.replace(place(candidate, root, split), archives=tuple(shards), above=())
    return None


def _is_unpacked(candidate: Candidate) -> bool:
    """Returns whether images lie beside the archives, which then need not be read."""
    names = candidate.folders
    if candidate.settings.train_labels or candidate.settings.val_labels:  # these may be for the archives
        names = [name for name in names if split_mentioned(name) or not other_words(name)]
    return any((candidate.tree / name).holds(is_image) for name in names)


def _unused_shards(candidate: Candidate, *places: Place | None) -> list[str]:
    used = {name for split in places if split for name in split.archives}
    if not used or any(_is_overruled(candidate, split) for split in SPLITS):  # that flag may name them
        return []
    return [name for name in candidate.archives if name not in used and archives.is_read_in_place(name)]


def _require_apart(candidate: Candidate, *places: Place | None) -> None:
    """Refuses a name such as train_val-000.tar, which would put its images into two splits."""
    kept = [x for split, x in zip(SPLITS, places, strict=True) if x and not _is_overruled(candidate, split)]
    for name, count in Counter(name for split in kept for name in split.archives).items():
        if count > 1 and len({split.folder for split in kept}) == 1:
            raise InputError(
                f"In {candidate.tree}, the name {name} mentions two splits. Rename it, or in place of --data give "
                "each split's files as a pattern, with --train-dir and --val-dir."
            )


def _require_no_class(candidate: Candidate, split: Place, others: list[str]) -> None:
    """Refuses a lone train/ or valid/ that is laid out as the folders beside it are, since it may be a class."""
    root, request = candidate.tree, split.request
    tables = table_files.around([root, split.folder], candidate.conventions)
    has_tables = any(table_files.is_worth_reading(table.name, labels_are_needed=False) for table in tables)
    if split.archives or request.label_file or request.label_pattern or has_tables:
        return
    own = _subfolders(split.folder)
    if own and sum(not own.isdisjoint(_subfolders(root / name)) for name in others) <= 1:
        return
    problem = "may be a split or a class" if own else "has images without labels"
    remedy = f"it as {request.flag_prefix}-dir" if own else f"{request.flag_prefix}-labels FILE"
    raise InputError(
        f"{split.folder} {problem}. If it is a class like {some(others)}, use --train-dir {quoted(root)} "
        f"in place of --data. If not, give {remedy}."
    )


def _subfolders(folder: Tree) -> set[str]:
    return set(folder.list().folders)
