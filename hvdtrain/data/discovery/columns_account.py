"""Accounts for the columns and values of a label file that the user might have expected to count."""

from hvdtrain.data.discovery.request import Request
from hvdtrain.data.formats.listing import Listing
from hvdtrain.data.formats.vocabulary import title
from hvdtrain.data.tables.label_file import LabelFile
from hvdtrain.system.text import quoted, some


def note_unused(listing: Listing, request: Request, file: LabelFile) -> None:
    """Notes the columns of a label file that could be labels or splits, and are not used."""
    columns, table = file.columns, file.table
    if columns.fold is not None and not (listing.splits or request.only or request.columns.val_split):
        fold, first = table.heading(columns.fold), min(filter(None, table.counts(columns.fold)))
        flag = f"--val-split {quoted(f'{fold}={first}')}"
        listing.notices.append(f"The {fold} column of {file.file} is not used. To validate on one, add {flag}")
    if request.label_pattern:
        return
    if rivals := columns.rival_labels():
        names = [table.heading(column) for column in (columns.titled_labels()[0], *rivals)]
        listing.unexplained.append(
            f"The columns {some(names, 9)} of {file.file} could each be the label. "
            f"Choose one, as in --label-column {quoted(names[0])}"
        )
    if not (request.columns.multi_label and columns.titled_label() is None and columns.one_hot()):
        return
    if unsure := [table.heading(column) for column in columns.unsure_findings()]:
        listing.unexplained.append(
            f"In {file.file}, {some(unsure)} have -1 beside 0 or empty cells, which may mean that a finding is "
            "unsure. Replace each -1 with 0 or 1, or remove those rows."
        )
    if rest := [table.heading(column) for column in columns.label_candidates() if column not in columns.one_hot()]:
        listing.notices.append(
            f"These columns of {file.file} are no classes, since they are not 0 or 1: {some(rest, 9)}."
        )


def note_values_for_training(listing: Listing, request: Request, file: LabelFile) -> None:
    """With --val-split partition=1, a partition 2 is trained on, although it may be meant for testing."""
    split = file.columns.split
    if not (split and request.columns.val_split) or "fold" in title(file.table.heading(split.columns[0])):
        return
    values = sorted(value[0] for value, meaning in split.meanings.items() if meaning == "train")
    if len(values) > 1:
        listing.notices.append(
            f"The rows of {file.file} with {some(values, 9)} are all trained on. "
            "To keep some for testing, call them test."
        )
