"""Takes the splits from the tables around a folder: from a list for each split, or from a split column."""

from typing import NamedTuple

from hvdtrain.data.discovery import table_files
from hvdtrain.data.formats.listing import SPLITS, Listing, SplitName
from hvdtrain.data.formats.vocabulary import NONE
from hvdtrain.data.tables.label_file import LabelFile
from hvdtrain.errors import InputError
from hvdtrain.system.text import quoted, some


class Splits(NamedTuple):
    of_images: dict[int, SplitName]  # images that are missing here are left out
    files: list[LabelFile]


NO_SPLITS = Splits({}, [])


def read(listing: Listing, files: list[LabelFile], where: str) -> Splits:
    """Tables that divide the images differently do not compete: the user has to choose."""
    lists = _lists(files, where)
    with_column = [file for file in files if file.columns.split]
    if "train" in lists:
        splits = Splits(_from_lists(listing, lists), list(lists.values()))
    elif with_column:
        splits = Splits(with_column[0].splits(), with_column[:1])
    else:
        splits = _with_the_rest_for_training(listing, lists)
        if not splits.files:
            _note_unread_splits(listing, files)
    for file in with_column:
        if file not in splits.files and _differ(file.splits(), splits.of_images):
            first = splits.files[0].file
            listing.unexplained.append(
                f"{first} and {file.file} split the images in {where} differently. Leave one out, as with "
                f"--exclude {quoted(file.file.name)}"
            )
    return splits


def _note_unread_splits(listing: Listing, files: list[LabelFile]) -> None:
    """A file that is called split.txt must not be passed over only because its values, such as 0 and 1, say nothing."""
    for file in files:
        columns = [column for column in file.columns.label_candidates() if column != file.columns.titled_label()]
        if table_files.says_splits(file.file.name) and columns and file.columns.fold is None:
            name, values = file.table.column_name(columns[-1]), sorted(file.table.counts(columns[-1]))
            listing.unexplained.append(
                f"{file.file} may split the images, but its values {some(values)} are not train, val or test. Say "
                f"which rows to validate on with --val-split {quoted(name)}=VALUE, or add --val-split {NONE}."
            )


def _differ(one: dict[int, SplitName], other: dict[int, SplitName]) -> bool:
    """A test split may stand in for validation, so what counts is whether an image is trained on."""
    return any((split == "train") != (other.get(image, split) == "train") for image, split in one.items())


def _lists(files: list[LabelFile], where: str) -> dict[SplitName, LabelFile]:
    """Returns the file that is named after each split. A train.txt with no other beside it divides nothing."""
    named = {split: [file for file in files if table_files.split_of(file.file.name) == split] for split in SPLITS}
    if not (named["val"] or named["test"]):
        return {}
    lists = {}
    for split, own in named.items():
        # trainval.txt is for training only where there is no train.txt.
        own = [file for file in own if "trainval" not in file.file.name.lower().replace("_", "")] or own
        if len(own) > 1:
            raise several_tables(own, where, split)
        if own:
            lists[split] = own[0]
    return lists


def several_tables(files: list[LabelFile], where: str, split: SplitName) -> InputError:
    """Returns the error for tables that each could be the one for a split."""
    flag = "--train-labels" if split == "train" else "--val-labels"
    message = (
        f"Several files list the images in {where}: {some([str(file.file) for file in files])}. "
        f"Choose one, as in {flag} {quoted(files[0].file)}"
    )
    is_one_of_several_lists = split == "train" and table_files.split_of(files[0].file.name)
    return InputError(f"{message} --val-labels FILE" if is_one_of_several_lists else message)


def _from_lists(listing: Listing, lists: dict[SplitName, LabelFile]) -> dict[int, SplitName]:
    splits: dict[int, SplitName] = {}
    for split, file in lists.items():
        stated = file.splits()  # train.csv may have a split column of its own
        for image in file.images():
            own = stated.get(image, split)
            if splits.setdefault(image, own) != own:
                raise InputError(
                    f"{listing.names[image]} is in both {lists.get(splits[image], file).file} and {file.file}. "
                    "Keep it in one."
                )
    return splits


def _with_the_rest_for_training(listing: Listing, lists: dict[SplitName, LabelFile]) -> Splits:
    """Without a train.txt, the images that val.txt and test.txt do not list are for training."""
    lists = {
        split: file
        for split, file in lists.items()
        if table_files.says_only_a_split(file.file.name) and len(file.images()) < len(listing.names)
    }
    if not lists:
        return NO_SPLITS
    everything: dict[int, SplitName] = dict.fromkeys(range(len(listing.names)), "train")
    return Splits(everything | _from_lists(listing, lists), list(lists.values()))
