"""Holds images out for validation where the data has no split, and remembers them by name.

A record of the names goes into the run's checkpoints, so that added or removed files move no image to the other side.
"""

import base64
import dataclasses
import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from hvdtrain.data.classes import Known
from hvdtrain.data.duplicates import clusters
from hvdtrain.data.duplicates.neighbours import Indices
from hvdtrain.data.formats.groups import NO_GROUP
from hvdtrain.data.formats.source import Source
from hvdtrain.data.manifest import Manifest, Part
from hvdtrain.errors import InputError
from hvdtrain.plan import randomness
from hvdtrain.system.text import some

Mask = NDArray[np.bool_]
Integers = NDArray[np.integer]

OF_A_FOLD = "fold\n"  # begins the record of a fold
_HASH = np.dtype("<u8")
_MOST_SWAPPED = 0.1  # of a run's validation images, before another split is refused
_MAY_BE_RENAMED = (
    "No images of the new classes are held out. As many of the run's own are missing, so these may be renamed classes "
    "that it was trained on."
)
_MAY_BE_TRAINED_ON = (
    "The images that the weights' run held out are not here under their names. If it was trained on these images, "
    "the score is too high."
)


def draw(labels: Integers, share: float) -> Mask:
    """Marks a share of each class. A class of two images or more has some on each side.

    The seed is its own and not --seed, so that runs with different seeds are scored on the same images.
    """
    shuffled = randomness.permutation(randomness.derive("hold-out"), len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    is_held, start = np.zeros(len(labels), bool), 0
    for count in np.bincount(labels).tolist():
        is_held[by_class[start : start + max(0, min(max(1, round(count * share)), count - 1))]] = True
        start += count
    return is_held


def draw_groups(labels: Integers, groups: Integers, share: float) -> Mask:
    """Marks whole groups, with about that share of each class. Every class keeps some images to train on.

    A group with images of several classes is drawn as the rarest of them.
    """
    group_of = group_codes(groups)
    sizes, class_sizes = np.bincount(group_of), np.bincount(labels)
    rarity = np.argsort(np.argsort(class_sizes, kind="stable"))
    strata = np.full(len(sizes), len(class_sizes))
    np.minimum.at(strata, group_of, rarity[labels])
    shuffled = randomness.permutation(randomness.derive("hold-out", "groups"), len(sizes))
    by_stratum = shuffled[np.argsort(strata[shuffled], kind="stable")]
    is_held = np.zeros(len(sizes), bool)
    for members in np.split(by_stratum, np.flatnonzero(np.diff(strata[by_stratum])) + 1):
        is_held[_nearest_to_share(members, sizes[members], share)] = True
    has_training_images = np.bincount(labels[~is_held[group_of]], minlength=len(class_sizes)) > 0
    is_held[group_of[~has_training_images[labels]]] = False
    held: Mask = is_held[group_of]
    return held


def group_codes(groups: Integers) -> NDArray[np.int64]:
    """Numbers the groups from 0 without gaps. An image that is in no group gets a number of its own."""
    alone = groups.max(initial=0) + 1 + np.arange(len(groups))
    return np.unique(np.where(groups == NO_GROUP, alone, groups), return_inverse=True)[1]


def _nearest_to_share(members: Integers, sizes: Integers, share: float) -> Integers:
    """Takes groups from the front, but never all. One that is far too large for the share goes last."""
    if len(members) < 2:
        return members[:0]
    wanted = share * sizes.sum()
    order = np.argsort(sizes > max(2 * wanted, sizes.min()), kind="stable")
    count = 1 + np.abs(np.cumsum(sizes[order])[:-1] - wanted).argmin()
    return members[order[:count]]


def with_hold_out(
    manifest: Manifest, share: float, known: Known, copies: Indices | None, *, training: bool, by_class: bool
) -> Manifest:
    """Adds a validation split if there is none: the images that a run has recorded if most are here, or a new draw.

    Sets of labels and numbers are too many and too rare for a share of each, so those are not drawn `by_class`.
    A new draw keeps the `copies`, which are pairs of training images, on one side.
    """
    if manifest.val:
        return _checked_against_the_record(manifest, known)
    if not (manifest.train and (share or known.held_out)):
        return manifest
    source, rows = manifest.train.source, manifest.train.all_rows
    labels = source.labels()[rows] if by_class else np.zeros(len(rows), int)
    groups, column = groups_of(source, rows)
    if known.predates_groups:
        groups, column, copies = None, "", None
    together, kind = with_copies(groups, column, copies, len(rows))
    is_held, recorded, recorded_column = _find(known.held_out, source, rows)
    found = int(is_held.sum())
    is_drawn = not found or 2 * found < recorded
    if is_drawn and not share:
        return manifest
    if is_drawn:
        manifest = _without_the_record(manifest, known) if recorded else manifest
        is_held = _draw(labels, together, share)
        plain = is_held if together is groups else _draw(labels, groups, share)
        # Near-duplicates alone are no reason to go without validation, or to lose much of the training set.
        if not is_held.any() or is_held.sum() > max(2 * plain.sum(), len(rows) / 4):
            is_held, together, kind = plain, groups, column
        notice = _notice_of_a_draw(manifest, is_held, share, together, kind, training=training, by_class=by_class)
    else:
        if groups is not None and recorded_column == column:  # a new photo of a held-out patient is held out too
            is_held |= np.isin(groups, groups[is_held]) & (groups != NO_GROUP)
        if not training:
            _require_the_runs_flags(known)
        elif share and not known.is_resumed:
            added = _share_of_new_classes(labels, together, is_held, share)
            if recorded - found < added.sum():
                is_held |= added
            elif added.any():
                manifest = manifest.with_notice(_MAY_BE_RENAMED)
        column = recorded_column
        outcome = "held out again. --hold-out draws anew." if training else "scored. To score all, use --val-dir."
        notice = (
            f"The weights' run has held out {recorded:,} images, and the {found:,} of them that are here are {outcome}"
        )
    val = Part(source, rows[is_held]) if is_held.any() else None
    names = record(val, column) if val else ""
    return manifest.with_notice(notice, train=Part(source, rows[~is_held]), val=val, held_out=names, is_drawn=is_drawn)


def has_recorded_images(part: Part, known: Known) -> bool:
    """Returns whether most of the images that the weights' run has held out are in this part."""
    is_held, recorded, _ = _find(known.held_out, part.source, part.all_rows)
    return 2 * int(is_held.sum()) >= recorded > 0


def _without_the_record(manifest: Manifest, known: Known) -> Manifest:
    """The run's held-out images are not here. On its own data, a new draw would hold out what it was trained on."""
    if known.is_the_runs_data and not known.is_resumed:
        raise InputError(
            f"The weights were trained on {manifest.description}, but most of the images that they were validated on "
            "have gone or have other paths now. Restore them, or give other images as --val-dir. If all the images "
            "are new, draw anew with another --hold-out."
        )
    assert manifest.train
    if not known.target_scale and set(manifest.train.source.label_names).isdisjoint(known.classes or ()):
        return manifest
    return manifest.with_notice(_MAY_BE_TRAINED_ON)


def _checked_against_the_record(manifest: Manifest, known: Known) -> Manifest:
    """Refuses a split that has swapped the run's held-out images for others, on which it may have been trained."""
    train, val = manifest.train, manifest.val
    if not (known.held_out and train and val and val.source is train.source) or known.is_resumed:
        return manifest
    is_held, recorded, _ = _find(known.held_out, val.source, np.arange(len(val.source)))
    in_training, unrecorded = int(is_held[train.all_rows].sum()), int((~is_held[val.all_rows]).sum())
    if not (in_training and unrecorded):
        return manifest
    problem = (
        f"{manifest.description} has another split than the weights' run had: {in_training:,} of its {recorded:,} "
        f"validation images are now for training, and it may have been trained on {unrecorded:,} of the new ones. "
        "--val-split none takes the run's own images."
    )
    if min(in_training, unrecorded) > _MOST_SWAPPED * recorded:
        raise InputError(f"{problem} To insist on this split, name it, as in --val-split split=val")
    return manifest.with_notice(problem)


def _require_the_runs_flags(known: Known) -> None:
    if known.lacking_flags:
        raise InputError(
            "These are the images of the weights' run at another path, and that run took their labels with "
            f"{' '.join(known.lacking_flags)}. Give that again, or name the labels to score against."
        )


def with_record(manifest: Manifest) -> Manifest:
    """Records the validation images also where a table has picked them from among the training images."""
    train, val = manifest.train, manifest.val
    if manifest.held_out or not (train and val and val.rows is not None and val.source is train.source):
        return manifest
    return dataclasses.replace(manifest, held_out=record(val, ""))


def groups_of(source: Source, rows: Integers) -> tuple[Integers | None, str]:
    """Returns the images' groups and the column that names them, unless no group has more than one image."""
    found = source.groups()
    if not found:
        return None, ""
    groups = found.of_images[rows]
    is_repeated = np.bincount(groups[groups != NO_GROUP], minlength=1).max() > 1
    return groups if is_repeated else None, found.column


def with_copies(
    groups: Integers | None, column: str, copies: Indices | None, count: int
) -> tuple[Integers | None, str]:
    """Returns the groups of `count` images once pairs of near-duplicates have joined them, and what to call one."""
    if copies is None or not len(copies):
        return groups, column
    if groups is None:
        return clusters.joined(np.arange(count), copies), "cluster of near-duplicates"
    return clusters.joined(group_codes(groups), copies), f"{column} or cluster of near-duplicates"


def _draw(labels: Integers, groups: Integers | None, share: float) -> Mask:
    return draw(labels, share) if groups is None else draw_groups(labels, groups, share)


def _share_of_new_classes(labels: Integers, groups: Integers | None, is_held: Mask, share: float) -> Mask:
    is_new = ~np.isin(labels, labels[is_held])
    if groups is not None:  # a group that also has images of the old classes has been trained on
        is_new &= ~np.isin(groups, groups[~is_new]) | (groups == NO_GROUP)
    added = np.zeros(len(labels), bool)
    if is_new.any():
        added[is_new] = _draw(labels[is_new], None if groups is None else groups[is_new], share)
    return added


def _notice_of_a_draw(
    manifest: Manifest,
    is_held: Mask,
    share: float,
    groups: Integers | None,
    column: str,
    *,
    training: bool,
    by_class: bool,
) -> str:
    held, how = int(is_held.sum()), f"{share:.0%} of {'each class' if by_class else 'all'}"
    if groups is not None and not held:
        raise InputError(
            f"No validation images can be held out of {manifest.description}, since each class has a single value of "
            f"{column}. If that is no group to keep together, add --group-column none. Otherwise give --val-dir."
        )
    if not held:
        return "There is no validation split, and no class has a second image to hold out. Give --val-dir."
    notice = f"There is no validation split, so {held:,} images ({how}) are held out"
    if groups is not None:
        notice = (
            f"There is no validation split, so {held:,} images ({held / len(is_held):.0%}) are held out, with all "
            f"images of one {column} on one side{_classes_left_out(manifest, is_held) if by_class else ''}"
        )
    if training:
        return f"{notice}. Give --val-dir, or change --hold-out."
    return f"{notice}, and they are scored. To score all, use --val-dir."


def _classes_left_out(manifest: Manifest, is_held: Mask) -> str:
    assert manifest.train
    source = manifest.train.source
    labels = source.labels()[manifest.train.all_rows]
    absent = [source.label_names[label] for label in np.setdiff1d(labels, labels[is_held])]
    return f" (which leaves none of {some(absent)})" if absent else ""


def record(part: Part, column: str) -> str:
    """Returns the text by which a checkpoint remembers the part's images, and the column that has grouped them."""
    return f"{column}:{base64.b64encode(np.sort(_hashes(part.source)[part.all_rows]).tobytes()).decode()}"


def _find(names: str, source: Source, rows: Integers) -> tuple[Mask, int, str]:
    """Returns which of the rows a record names, how many images it names, and the column by which it was drawn."""
    if not names:
        return np.zeros(len(rows), bool), 0, ""
    column, _, text = names.removeprefix(OF_A_FOLD).rpartition(":")
    hashes = np.frombuffer(base64.b64decode(text), _HASH)
    return np.isin(_hashes(source)[rows], hashes), len(hashes), column


def _hashes(source: Source) -> NDArray[np.uint64]:
    names = _distinct(source.relative_names())
    return np.frombuffer(b"".join(hashlib.blake2b(name, digest_size=_HASH.itemsize).digest() for name in names), _HASH)


def _distinct(names: Iterable[bytes]) -> Iterator[bytes]:
    """Images in Parquet files may share a name. The later ones get a number."""
    seen = Counter[bytes]()
    for name in names:
        yield b"%s\0%d" % (name, seen[name]) if seen[name] else name
        seen[name] += 1
