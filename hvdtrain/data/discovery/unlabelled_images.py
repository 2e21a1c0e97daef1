"""Accounts for the images that have been given no label: they are left out with a notice, or they are a refusal."""

import os

from hvdtrain.data.discovery.request import NoLabels, Request
from hvdtrain.data.formats.listing import Listing
from hvdtrain.data.formats.sample_labels import WITHHELD
from hvdtrain.data.formats.vocabulary import says_only_annotations
from hvdtrain.system.text import quoted, some

_MOST_UNMATCHED = 0.1  # of the names may fit no --label-pattern, as a logo or a plot would not


def drop_unlabelled(listing: Listing, request: Request, where: str, *, are_listed: bool) -> None:
    """Keeps the labelled images. `are_listed` says that tables have chosen them, so the others are not wanted."""
    has_labels_in_tars = bool(listing.archives) and not (listing.image_columns or are_listed or request.label_pattern)
    if has_labels_in_tars and None in listing.labels:
        raise _no_labels(listing, request, where)
    if has_labels_in_tars and WITHHELD in listing.labels:
        listing.labels = [None if label == WITHHELD else label for label in listing.labels]
    if None not in listing.labels:
        return
    pairs = enumerate(zip(listing.names, listing.labels, strict=True))
    names = [name for row, (name, label) in pairs if label is None and row not in listing.masks]
    share = len(names) / (len(listing.names) - len(listing.masks))
    has_own_labels = listing.archives or listing.has_labels_in_sidecars or request.labeller
    if share == 1 or (share >= 1 / 2 and not (are_listed or has_own_labels or request.label_pattern)):
        raise _no_labels(listing, request, where)
    if are_listed:
        names = [name for name in names if not any(map(says_only_annotations, name.split("/")[:-1]))]
        reason = f"{some(list(map(os.path.basename, listing.tables)))} does not list them with a label and this split"
    elif request.label_pattern:
        reason = "--label-pattern finds nothing in their names"
    else:
        reason = "they have no label" if has_own_labels else "they are in no class folder"
    notice = f"{len(names):,} images in {where} are left out, because {reason}: {some(names)}."
    if request.label_pattern and share > _MOST_UNMATCHED and not are_listed:
        listing.unexplained.append(
            f"--label-pattern finds nothing in the names of {len(names):,} images in {where}, such as {some(names)}. "
            "Widen the pattern, or leave them out with --exclude GLOB."
        )
    elif names and not request.shares_folder:
        listing.notices.append(notice)
    listing.keep_labelled()


def _no_labels(listing: Listing, request: Request, where: str) -> NoLabels:
    examples = some([name for name, label in zip(listing.names, listing.labels, strict=True) if label is None], 2)
    if request.label_pattern:
        pattern = quoted(request.label_pattern)
        return NoLabels(f"--label-pattern {pattern} fits no name in {where}, such as {examples}. Correct the pattern.")
    if listing.image_columns:
        return NoLabels(f"{where} has no labels. If a column holds them, name it with --label-column.")
    remedy = "Make a folder for each class"
    if listing.archives:
        remedy = "Put a .cls file beside each image, name the key in its .json file with --label-column"
    if request.columns.regression:
        remedy = "Name their column, or their key in a .json file beside each image, with --label-column"
    message = (
        f"{where} has images without labels ({examples}). {remedy}, give {request.flag_prefix}-labels FILE with a name "
        f"and a label on each line, or take them from the names with --label-pattern. {request.conventions.advice}"
    )
    return NoLabels(message.strip())
