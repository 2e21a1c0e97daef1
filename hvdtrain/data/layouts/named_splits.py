"""A folder or shards for each split, known by their names: train/ and val/, seg_train/ and seg_test/, and the like."""

import dataclasses
import re
import shlex
from collections import Counter

from hvdtrain.data.discovery import table_files
from hvdtrain.data.discovery.layout import Candidate, Layout
from hvdtrain.data.discovery.places import Place, archives_among, holds_data, layout_of, place
from hvdtrain.data.formats import archives as archive_files
from hvdtrain.data.formats import image_files, parquet
from hvdtrain.data.formats.listing import SPLITS, SplitName, is_image
from hvdtrain.data.tables.vocabulary import beside_split, is_annotations, split_in, words
from hvdtrain.errors import InputError
from hvdtrain.system.text import some

_USUAL = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
_MOST_FOLDERS = 20  # more are classes


def recognise(candidate: Candidate) -> Layout | None:
    root, settings = candidate.path, candidate.settings
    names = _folders(candidate)
    train, val, test = (_find(candidate, split, names.get(split)) for split in SPLITS)
    if not (train or ((val or test) and settings.class_folders != "top")):
        return None
    others = [name for name in candidate.contents.folders if name not in names.values()]
    others = [name for name in others if not (train and val)]
    others = [name for name in others if image_files.holds(str(root / name), is_image)]
    if not train and not settings.train_dir and (settings.train_labels or len(others) > 1):
        if not settings.train_labels and any(
            table_files.split_of(path) == "train" for path in table_files.tables([str(root)])
        ):
            return None  # the lists say which is which
        raise InputError(
            f"{root} has validation images but no train/, so it is unclear what the rest is. "
            "Say which is which with --train-dir and --val-dir."
        )
    unused = _unused_shards(candidate, train, val, test)
    is_test_for_val = not val and bool(test)
    if is_test_for_val and test:
        val, test = _as_validation(test, candidate), None
    if train and not train.archives:
        train = dataclasses.replace(train, request=train.request._replace(has_test_folder=is_test_for_val))
        val, test = (split and _beside(split, train) for split in (val, test))
    if others and not (settings.train_dir or settings.val_dir):
        for split in filter(None, (train, val) if not (train and val) else ()):
            _require_no_class(candidate, split, others)
    is_cheap = test and all(map(parquet.is_parquet, test.archives))  # to look into for labels
    test = test if train and is_cheap else None
    _require_apart(candidate, train, val, test)
    layout = layout_of(candidate, train, val, test)
    unused += [f"{name}/" for name in others if "train" in names]
    notices = [f"In {root}, the images in {some(unused)} are not used. --val-dir names a split."] if unused else []
    return dataclasses.replace(
        layout, may_lack_val=is_test_for_val and bool(train) and not settings.val_labels, notices=notices
    )


def _unused_shards(candidate: Candidate, *splits: Place | None) -> list[str]:
    if any(getattr(candidate.settings, f"{split}_dir") for split in SPLITS):  # which may name them
        return []
    used = {name for split in splits if split for name in split.archives}
    others = (name for name in archives_among(candidate.contents.files) if used and name not in used)
    return [name for name in others if archive_files.is_read_in_place(name) and not name.startswith("ILSVRC")]


def _require_apart(candidate: Candidate, *splits: Place | None) -> None:
    """A name such as train_val-000.tar would put its images in two."""
    kept = (x for name, x in zip(SPLITS, splits, strict=True) if x and not getattr(candidate.settings, f"{name}_dir"))
    if twice := [name for name, count in Counter(name for x in kept for name in x.archives).items() if count > 1]:
        raise InputError(
            f"In {candidate.path}, the name {twice[0]} mentions two splits. Rename it, or in place of --data give "
            "each split's files as a pattern, with --train-dir and --val-dir."
        )


def _as_validation(test: Place, candidate: Candidate) -> Place:
    path = candidate.path / test.archives[0] if test.archives else candidate.path / test.folder
    request = place(path, "val", candidate.settings).request
    return dataclasses.replace(test, request=request._replace(only="val" if request.file else "test"))


def _beside(split: Place, train: Place) -> Place:
    return dataclasses.replace(split, request=split.request._replace(training_folder=train.folder))


def _require_no_class(candidate: Candidate, split: Place, others: list[str]) -> None:
    """A class called train or valid would be laid out as the others are: flat, or with the same folders in it."""
    root, settings = candidate.path, candidate.settings
    if (
        split.archives
        or split.request.file
        or any(map(table_files.may_label, table_files.tables([str(root), split.folder])))
    ):
        return
    own, *theirs = (set(Candidate(str(root / name), settings).contents.folders) for name in (split.folder, *others))
    if not own or sum(bool(own & names) for names in theirs) > 1:
        problem, flag = "may be a split or a class" if own else "has images without labels", f"--{split.request.split}"
        raise InputError(
            f"{split.folder} {problem}. If it is a class like {some(others)}, use --train-dir {shlex.quote(str(root))} "
            f"in place of --data. If not, give {f'it as {flag}-dir' if own else f'{flag}-labels FILE'}."
        )


def _folders(candidate: Candidate) -> dict[SplitName, str]:
    """The usual names count alone. Others count in pairs, which a bullet_train and a test_tube are not."""
    names, found = candidate.contents.folders, dict[SplitName, str]()
    loose = [name for name in names if split_in(name) and len(names) <= _MOST_FOLDERS]
    loose = [name for name in loose if not is_annotations(name)] or loose  # not train_masks, but seg_train
    for split in SPLITS:
        usual = ([name for name in names if name.lower() in (word, f"ilsvrc2012_img_{word}")] for word in _USUAL[split])
        paired = [name for name in loose if split_in(name) == split and _has_partner(name, loose)]
        matches = next(filter(None, usual), [name for name in paired if "trainval" not in words(name)] or paired)
        matches = [name for name in matches if holds_data(candidate.path / name)] if matches[1:] else matches
        if len(matches) > 1 and not getattr(candidate.settings, f"{split}_dir"):
            raise InputError(
                f"{candidate.path} has both {matches[0]}/ and {matches[1]}/. Choose one with --{split}-dir."
            )
        found |= {split: matches[0]} if matches else {}
    return found


def _has_partner(name: str, others: list[str]) -> bool:
    alike = {split_in(other) for other in others if beside_split(other) == beside_split(name)}
    return "train" in alike and len(alike) > 1


def _find(candidate: Candidate, split: SplitName, folder: str | None) -> Place | None:
    root, settings = candidate.path, candidate.settings
    # ILSVRC2012 has a second training archive, of dogs only, and shards have their split among their words.
    archives = [name for name in archives_among(candidate.contents.files) if "_train_t3" not in name.lower()]
    named = ([name for name in archives if word in re.findall("[a-z]+", name.lower())] for word in _USUAL[split])
    shards = next(filter(None, named), [])
    if folder and (not archives or holds_data(root / folder)):
        return place(root / folder, split, settings, (root, *candidate.above))
    if shards and (
        shards[0].startswith("ILSVRC") or not _is_unpacked(candidate) or archive_files.is_shard(str(root / shards[0]))
    ):
        return dataclasses.replace(place(root / shards[0], split, settings), archives=tuple(shards), is_one_file=False)
    return None


def _is_unpacked(candidate: Candidate) -> bool:
    """Whether the images of archives without labels lie beside them too."""
    is_labelled = candidate.settings.train_labels or candidate.settings.val_labels
    names = (name for name in candidate.contents.folders if not is_labelled or split_in(name) or not beside_split(name))
    return any(image_files.holds(str(candidate.path / name), is_image) for name in names)
