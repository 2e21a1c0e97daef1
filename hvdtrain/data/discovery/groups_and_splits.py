"""Collects the images' groups from all tables and sidecars, and the splits that single samples state in their JSON."""

from collections.abc import Callable

from hvdtrain.data.discovery.request import Request
from hvdtrain.data.discovery.sidecars import Sidecars
from hvdtrain.data.formats.listing import Listing, SplitName
from hvdtrain.data.formats.vocabulary import NONE, names_a_split, split_mentioned, title
from hvdtrain.data.tables.label_file import LabelFile
from hvdtrain.system.text import quoted, some


def take_groups(
    listing: Listing, sidecars: Sidecars, files: list[LabelFile], label_columns: Callable[[LabelFile], list[int]]
) -> list[LabelFile]:
    """Fills in `listing.groups`, and returns the tables that have a group column. Equal titles are one column."""
    of_sidecars, used = sidecars.groups(), []
    groups = {title(key): values for key, values in of_sidecars.items()}
    titles = {title(key): key for key in of_sidecars}
    for file in files:
        for column in set(file.columns.groups).difference(label_columns(file)):
            name = file.table.column_name(column)
            titles.setdefault(title(name), name)
            groups.setdefault(title(name), {}).update(file.pairs(file.table.column(column)))
            used.append(file)
            if file.ambiguous_name:
                listing.unexplained.append(f"{file.ambiguous_name} Or do without {name}: --group-column {NONE}")
    for key, values in groups.items():
        listing.groups[titles[key]] = list(map(values.get, range(len(listing.names))))
    return used


def splits_of_samples(listing: Listing, request: Request, where: str) -> dict[int, SplitName]:
    """Takes a key such as `split` out of `listing.groups`. Returns the splits, if --val-split has named that key."""
    asked, _, value = (request.columns.val_split or "").partition("=")
    splits: dict[int, SplitName] = {}
    for key in [key for key in listing.groups if names_a_split(key) and not request.columns.fields.is_group(key)]:
        stated = [text or "" for text in listing.groups.pop(key)]
        values = sorted(set(stated) - {""})
        if title(key) == title(asked) and value in values:
            for row, text in enumerate(stated):
                splits[row] = "val" if text == value else "test" if split_mentioned(text) == "test" else "train"
        elif not (asked or request.only) and len(set(map(split_mentioned, values)) - {None}) > 1:
            example = next((text for text in values if split_mentioned(text) == "val"), values[0])
            listing.unexplained.append(
                f"The samples in {where} state the splits {some(values)} in their JSON. Validate on one with "
                f"--val-split {quoted(f'{key}={example}')}, or pool them with --val-split {NONE}."
            )
    return splits
