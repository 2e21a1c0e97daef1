"""Tells masks from the images that they annotate. A name alone is not enough: `mask` is a class in many data sets."""

import os
import re
from collections.abc import Callable, Sequence

import numpy as np

from hvdtrain.data.decoding.decode import Unreadable, deep_values, open_picture
from hvdtrain.data.formats.listing import Tree
from hvdtrain.data.tables.vocabulary import is_annotations, is_container, mentions_annotations
from hvdtrain.storage import remote_tree

_MARK = re.compile(r"^(mask|seg|gt|label)[-_. ]|[-_. ](mask|seg|segmentation|gt|label)([-_ ]?\d+)?$")
_MOST_COLOURS = 16
_NEARLY_ALL = 0.9  # a mask may have soft edges, or have been saved as JPEG
_MOST_FOLDERS_TO_OPEN = 8


def _stem(name: str) -> str:
    return name.rpartition("/")[2].rpartition(".")[0].lower()


def _mirrors(masks: Sequence[str], images: Sequence[str]) -> bool:
    stems = set(map(_stem, images))
    return 2 * sum(_MARK.sub("", _stem(name)) in stems for name in masks) > len(masks)


def _are_flat(root: str, names: Sequence[str], share: float = _NEARLY_ALL) -> bool:
    """Whether a few stored values fill that share of each image of a sample."""

    def is_flat(name: str) -> bool:
        try:
            with remote_tree.opened(os.path.join(root, name)) as file:
                deep = deep_values(content := file.read())
            values = deep.colour if deep else np.asarray(open_picture(content, rotate=False).image())
        except (OSError, Unreadable):
            return False
        stride = 1 + max(values.shape) // 64
        _, counts = np.unique(values[::stride, ::stride].reshape(-1, values.shape[2]), axis=0, return_counts=True)
        return np.sort(counts)[-_MOST_COLOURS:].sum() >= share * counts.sum()

    return all(map(is_flat, names[:: -(-len(names) // 3)]))


def among_top_folders(
    root: str, tops: list[str], images_in: Callable[[str], list[str]]
) -> tuple[str, list[str]] | None:
    """A folder that holds the masks of the others, and those.

    Many data sets number each class's files alike, so the content has a say.
    """
    suspects = [top for top in tops if is_annotations(top)] if len(tops) > _MOST_FOLDERS_TO_OPEN else tops
    for masks in suspects[:_MOST_FOLDERS_TO_OPEN]:
        theirs = images_in(masks)
        could_be = is_annotations(masks) or not theirs[0].lower().endswith((".jpg", ".jpeg"))
        others = [top for top in tops if top != masks and not is_annotations(top)]
        if others and could_be and _are_flat(root, theirs, _NEARLY_ALL if is_annotations(masks) else 1):
            images = [name for other in others for name in images_in(other)]
            if _mirrors(theirs, images) and not _are_flat(root, images):
                return masks, others
    return None


def inside_classes(root: str, tree: Tree) -> set[str]:
    """The paths of those in cat/masks/ beside cat/images/, and of 1_mask.png beside 1.png."""
    found: set[str] = set()
    by_top: dict[str, list[str]] = {}
    for folder in tree:
        by_top.setdefault(folder.partition("/")[0], []).append(folder)
    for folder, names in tree.items():
        parent, _, own = folder.rstrip("/").rpartition("/")
        if parent and mentions_annotations(own):
            others = [other for other in by_top[folder.partition("/")[0]] if other.startswith(f"{parent}/")]
            others = [other for other in others if not mentions_annotations(other.split("/")[-2])]
            theirs, images = ([path + name for path in paths for name in tree[path]] for paths in ([folder], others))
            # Beside other names than images/, it may be a class in a folder that wraps them all.
            is_plain = is_annotations(own) and all(
                other == f"{parent}/" or is_container(other.split("/")[-2]) for other in others
            )
            if _mirrors(theirs, images) and (is_plain or (_are_flat(root, theirs) and not _are_flat(root, images))):
                found.update(theirs)
        if any(map("".join(names).lower().__contains__, ("mask", "seg", "gt", "label"))):
            stems = set(map(_stem, names))
            plain = {name: _MARK.subn("", _stem(name)) for name in names}
            theirs = [folder + name for name, (stem, is_cut) in plain.items() if is_cut and stem in stems]
            found.update(theirs if theirs and _are_flat(root, theirs) else ())  # mustang_gt.jpg is a car
    return found
