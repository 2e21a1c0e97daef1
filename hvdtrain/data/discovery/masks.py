"""Accounts for masks and other second images of one sample, which must not be trained on as if they were photos.

Their names decide. Pixels are looked at only to refuse a top folder of masks, and never to leave an image out.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hvdtrain.data.decoding.decode import deep_values, open_picture
from hvdtrain.data.decoding.files import Unreadable
from hvdtrain.data.discovery.request import Request
from hvdtrain.data.formats.listing import Listing
from hvdtrain.data.formats.vocabulary import NONE, mentions_annotations, says_only_annotations
from hvdtrain.storage.tree import Tree
from hvdtrain.system import limits
from hvdtrain.system.text import extension, quoted, some

_MARK = re.compile(r"^(mask|seg|gt|label)[-_. ]|[-_. ](mask|seg|segmentation|gt|label)(?:[-_ ]?\d+)?$")
_MARK_WORDS = ("mask", "seg", "gt", "label", "ann")
_LAST_WORD = re.compile(r"[-_. ][^\W\d_]+$")
_JPEG = (".jpg", ".jpeg")
_SHARE_OF_TWINS = 0.2  # of a class's images. Below it, the same names are taken for a coincidence
_MOST_COLOURS = 16
_NEARLY_ALL = 0.9  # of a mask's pixels have those, since it may have soft edges or have been saved as JPEG
_MOST_FOLDERS_TO_OPEN = 8


def account_for(listing: Listing, request: Request, where: str) -> None:
    """Takes the labels off images that are named as masks, and reports images that may be masks or copies."""
    if request.keeps_every_image:
        return
    keep = f"--exclude {NONE} keeps them."
    rows = [row for row in named_as_masks(listing) if listing.labels[row]]
    names = some(sorted(listing.names[row] for row in rows))
    if rows and request.class_level == "top":  # with this flag, earlier runs have trained on them
        listing.unexplained.append(f"{where} has masks: {names}. Leave them out with --exclude GLOB. {keep}")
    elif rows:
        listing.notices.append(f"Masks in {where} are left out: {names}. {keep}")
        listing.masks = set(rows)
        for row in rows:
            listing.labels[row] = None
    found = twins(listing)
    if not found:
        return
    problem = (
        f"In {where}, {found.pairs:,} images are named after another one, as {found.example[1]} is after "
        f"{found.example[0]}. If they are masks or copies, leave them out with {found.exclude}"
    )
    if found.are_many:
        listing.unexplained.insert(0, f"{problem}. If they are images like the others, {keep}")
    elif found.pairs > 1:
        listing.notices.append(problem)


class _Folder(NamedTuple):
    path: str
    names: list[str]
    first_row: int


def _folders(listing: Listing) -> Iterator[_Folder]:
    starts = itertools.accumulate(map(len, listing.by_folder.values()), initial=0)
    return map(_Folder, listing.by_folder, listing.by_folder.values(), starts)


def _stem(name: str) -> str:
    return name.rpartition("/")[2].rpartition(".")[0].lower()


def _mirrors(masks: Sequence[str], images: Sequence[str]) -> bool:
    """Returns whether most of the masks are named after one of the images."""
    stems = set(map(_stem, images))
    return 2 * sum(_MARK.sub("", _stem(name)) in stems for name in masks) > len(masks)


def _neighbours_in_a_class(listing: Listing) -> Iterator[list[_Folder]]:
    """Yields the folders of each class that has several."""
    by_label: dict[str | None, list[_Folder]] = {}
    for folder in _folders(listing):
        by_label.setdefault(listing.labels[folder.first_row], []).append(folder)
    return (folders for label, folders in by_label.items() if label and len(folders) > 1)


def named_as_masks(listing: Listing) -> list[int]:
    """Returns the rows of cat/masks/1.png beside cat/images/1.jpg, and of 1_mask.png beside 1.jpg."""
    rows: list[int] = []
    for folders in _neighbours_in_a_class(listing):
        suspects = [x for x in folders if x.path.count("/") > 1 and mentions_annotations(x.path.split("/")[-2])]
        images = [name for folder in folders if folder not in suspects for name in folder.names] if suspects else []
        for folder in suspects:
            if _mirrors(folder.names, images):
                rows += range(folder.first_row, folder.first_row + len(folder.names))
    by_mark: dict[str, list[int]] = {}
    for folder in _folders(listing):
        if _may_have_marks(folder.names):
            stems = set(map(_stem, folder.names))
            for row, stem in enumerate(map(_stem, folder.names), folder.first_row):
                if (mark := _MARK.search(stem)) and _MARK.sub("", stem) in stems:
                    by_mark.setdefault(mark[1] or mark[2], []).append(row)
    for word, marked in by_mark.items():
        if word != "gt" or len(marked) > 1:  # a lone mustang_gt.jpg is a car
            rows += marked
    return sorted(set(rows))


def _may_have_marks(names: list[str]) -> bool:
    together = "".join(names).lower()
    return any(word in together for word in _MARK_WORDS)


class Twins(NamedTuple):
    """Images that are named after another one of their class, and are of another kind."""

    example: tuple[str, str]
    pairs: int
    are_many: bool
    exclude: str  # the flag that leaves the second images out


def twins(listing: Listing) -> Twins | None:
    """Finds x.png or x_anno.bmp beside x.jpg, and cat/overlays/x.png beside cat/photos/x.jpg."""
    found = [*itertools.chain(*(_twins_in(folder, listing) for folder in _folders(listing))), *_twin_folders(listing)]
    if not found:
        return None
    pairs, sizes = Counter(listing.labels[first] for first, _, _ in found), Counter(listing.labels)
    are_many = any(count > 1 and 2 * count >= _SHARE_OF_TWINS * sizes[label] for label, count in pairs.items())
    globs = tuple(sorted({glob for _, _, glob in found}))
    exclude = f"--exclude {' '.join(map(quoted, globs))}"
    if are_many:
        root, seconds = listing.root.excluding(globs), {second for _, second, _ in found}
        rows = (row for row, label in enumerate(listing.labels) if label and row not in seconds)
        if others := [listing.names[row] for row in rows if root.excludes_anywhere(listing.names[row])]:
            exclude += f" (which also drops {len(others):,} images without a twin, such as {others[0]})"
    first, second, _ = found[0]
    return Twins((listing.names[first], listing.names[second]), len(found), are_many, exclude)


def _twins_in(folder: _Folder, listing: Listing) -> Iterator[tuple[int, int, str]]:
    """Yields the rows of the first and the second image of each pair, and a glob for images like the second."""
    together = "/".join(folder.names).lower() + "/"
    has_one_extension = together.count(f"{extension(folder.names[0])}/") == len(folder.names)
    if has_one_extension and not _may_have_marks(folder.names):
        return
    by_sample: dict[tuple[str, str], list[tuple[bool, bool, bool, str, int]]] = {}
    for row, name in enumerate(folder.names, folder.first_row):
        if label := listing.labels[row]:
            stem, kind = _stem(name), extension(name)
            word = last[0] if (last := _LAST_WORD.search(stem)) and re.search(r"\d", stem) else ""
            # These sort the photo before its mask.
            order = _is_annotation_word(word), kind not in _JPEG, bool(word)
            by_sample.setdefault((label, stem.removesuffix(word)), []).append((*order, word + kind, row))
    for images in by_sample.values():
        (_, _, _, first_ending, first), *rest = sorted(images)
        for is_annotation, _, _, ending, row in rest:
            if is_annotation or extension(f"x{ending}") != extension(f"x{first_ending}"):
                yield first, row, f"*{ending}"


def _is_annotation_word(word: str) -> bool:
    return mentions_annotations(word) or word[1:] in ("ann", "anno")


def _twin_folders(listing: Listing) -> Iterator[tuple[int, int, str]]:
    """Yields the same for two folders of a class whose images have the same stems and other extensions."""
    for folders in _neighbours_in_a_class(listing):
        by_stems: dict[tuple[str, frozenset[str]], list[_Folder]] = {}
        for folder in folders:
            if listing.labels[folder.first_row + len(folder.names) - 1]:
                parent = folder.path.rstrip("/").rpartition("/")[0]
                by_stems.setdefault((parent, frozenset(map(_stem, folder.names))), []).append(folder)
        for alike in by_stems.values():
            first, *rest = sorted(alike, key=lambda folder: extension(folder.names[0]) not in _JPEG)
            for folder in rest:
                if set(map(extension, folder.names)).isdisjoint(map(extension, first.names)):
                    name = folder.path.split("/")[-2]
                    yield from ((first.first_row, folder.first_row + at, name) for at in range(len(folder.names)))


def among_top_folders(root: Tree, tops: list[str], images_in: Callable[[str], list[str]]) -> str | None:
    """Returns a top folder whose images are named after those of the others, and have only a few colours.

    The names alone cannot show it, since many data sets number the files of each class alike.
    """
    suspects = list(filter(says_only_annotations, tops)) if len(tops) > _MOST_FOLDERS_TO_OPEN else tops
    for suspect in suspects[:_MOST_FOLDERS_TO_OPEN]:
        masks, is_named = images_in(suspect), says_only_annotations(suspect)
        others = [top for top in tops if top != suspect and not says_only_annotations(top)]
        if not others or (extension(masks[0]) in _JPEG and not is_named):
            continue
        if _have_few_colours(root, masks, _NEARLY_ALL if is_named else 1):
            images = [name for other in others for name in images_in(other)]
            if _mirrors(masks, images) and not _have_few_colours(root, images, _NEARLY_ALL):
                return suspect
    return None


def _have_few_colours(root: Tree, names: Sequence[str], share: float) -> bool:
    """Returns whether a few stored values fill that share of each of three sampled images."""

    def has_few_colours(name: str) -> bool:
        try:
            with (root / name).open() as file:
                content = file.read(min((root / name).size(), limits.IMAGE_BYTES))
            deep = deep_values(content)
            values = deep.colour if deep else np.asarray(open_picture(content, rotate=False).image())
        except (OSError, Unreadable):
            return False
        stride = 1 + max(values.shape) // 64
        _, counts = np.unique(values[::stride, ::stride].reshape(-1, values.shape[2]), axis=0, return_counts=True)
        return bool(np.sort(counts)[-_MOST_COLOURS:].sum() >= share * counts.sum())

    return all(map(has_few_colours, names[:: -(-len(names) // 3)]))
