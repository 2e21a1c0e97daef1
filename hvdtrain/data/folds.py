"""Cuts the training split into folds for cross-validation, and makes one of them the validation split."""

import dataclasses
import heapq

import numpy as np

from hvdtrain.data import hold_out
from hvdtrain.data.classes import Known
from hvdtrain.data.discovery.layout import DataSettings
from hvdtrain.data.duplicates.neighbours import Indices
from hvdtrain.data.hold_out import OF_A_FOLD, Integers
from hvdtrain.data.manifest import Manifest, Part
from hvdtrain.errors import InputError
from hvdtrain.plan import randomness

_OWN_SPLIT_IS_UNUSED = "The folds are cut from the training split, so the data's own validation split is not used."
_MAY_BE_TRAINED_ON = "The weights know these classes. If they were trained on these images, the folds score too high."


def assign(labels: Integers, groups: Integers | None, count: int) -> Integers:
    """Returns each image's fold. Groups stay whole, and each class is spread as evenly as they allow.

    From the rarest class to the commonest, and from large groups to small ones, each group goes to the fold that has
    the fewest images of that class. A group with several classes counts as the rarest. --seed has no part in this.
    """
    group_of = np.arange(len(labels)) if groups is None else hold_out.group_codes(groups)
    sizes, class_sizes = np.bincount(group_of), np.bincount(labels)
    rarity = np.argsort(np.argsort(class_sizes, kind="stable"))[labels]
    strata = np.full(len(sizes), len(class_sizes))
    np.minimum.at(strata, group_of, rarity)
    of_stratum = np.bincount(group_of[rarity == strata[group_of]])
    shuffled = randomness.permutation(randomness.derive("folds"), len(sizes))
    order = shuffled[np.lexsort((-of_stratum[shuffled], strata[shuffled]))]
    images_by_class = np.split(np.argsort(rarity, kind="stable"), np.cumsum(np.sort(class_sizes))[:-1])

    fold_of, totals = np.full(len(sizes), -1), [0] * count
    for members in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
        placed = fold_of[group_of[images_by_class[strata[members[0]]]]]  # some have come along with a rarer class
        of_class = np.bincount(placed[placed >= 0], minlength=count).tolist()
        emptiest = sorted(zip(of_class, totals, range(count), strict=True))
        for group in members.tolist():
            held, _, fold = emptiest[0]
            fold_of[group] = fold
            totals[fold] += int(sizes[group])
            heapq.heapreplace(emptiest, (held + int(of_stratum[group]), totals[fold], fold))
    folds: Integers = fold_of[group_of]
    return folds


def require_valid(settings: DataSettings) -> None:
    if settings.fold is None:
        return
    if not settings.folds:
        raise InputError(f"--fold {settings.fold} needs the number of folds. Add it, as in --folds 5.")
    if settings.fold >= settings.folds:
        raise InputError(
            f"There is no --fold {settings.fold} among --folds {settings.folds}. Give 0 to {settings.folds - 1}."
        )


def may_apply(settings: DataSettings, known: Known, *, training: bool) -> bool:
    """Returns whether the validation images may be a fold: by the flags, or since a fold's weights are scored."""
    return bool(settings.folds) or (known.held_out.startswith(OF_A_FOLD) and not training and not settings.val_dir)


def without_own_validation(manifest: Manifest, settings: DataSettings, known: Known) -> Manifest:
    """Drops the data's validation split in favour of a fold. On other data, a fold's weights are scored as any are."""
    if settings.folds and not manifest.train:
        raise InputError(f"--folds cuts up the training split, and {manifest.description} has none. Give --train-dir.")
    if not (manifest.train and manifest.val):
        return manifest
    if settings.folds:
        return manifest.with_notice(_OWN_SPLIT_IS_UNUSED, val=None)
    if hold_out.has_recorded_images(manifest.train, known):
        return dataclasses.replace(manifest, val=None)
    return manifest.with_notice("The fold of the weights' run is not here, so the validation split is scored.")


def with_fold(
    manifest: Manifest, settings: DataSettings, known: Known, copies: Indices | None, *, training: bool, by_class: bool
) -> Manifest:
    """Makes a fold the validation split. A run that is resumed or scored gets the images that it has recorded."""
    train = manifest.train
    assert train
    assert settings.folds
    is_the_folds_run = known.held_out.startswith(OF_A_FOLD) and (known.is_resumed or not training)
    if is_the_folds_run and hold_out.has_recorded_images(train, known):
        again = hold_out.with_hold_out(manifest, 0, known, None, training=training, by_class=by_class)
        notice = "The fold has the images that the run has recorded."
        return manifest.with_notice(notice, train=again.train, val=again.val, held_out=known.held_out)
    source, rows, fold = train.source, train.all_rows, settings.fold or 0
    labels = source.labels()[rows] if by_class else np.zeros(len(rows), int)
    groups, column = hold_out.groups_of(source, rows)
    _require_enough(manifest, groups, column, settings.folds)
    together, kind = hold_out.with_copies(groups, column, copies, len(rows))
    if together is not None and hold_out.group_codes(together).max() + 1 < settings.folds:
        together, kind = groups, column  # near-duplicates alone are no reason to refuse
    is_held = assign(labels, together, settings.folds) == fold
    val = Part(source, rows[is_held])
    record = OF_A_FOLD + hold_out.record(val, column)
    notice = f"Fold {fold} (of 0 to {settings.folds - 1}) is held out: {int(is_held.sum()):,} of {len(rows):,} images"
    if together is not None:
        notice += f", with all images of one {kind} on one side"
    if known.held_out != record and not known.is_resumed:
        has_names = next(iter(source.relative_names())) != b"0"  # the images of any array are called 0, 1 and so on
        if known.is_the_runs_data or (has_names and hold_out.has_recorded_images(Part(source), known)):
            raise InputError(
                f"The weights were trained on {manifest.description}, so a fold would score images that they have "
                "seen. Start from the weights that their run began with, or leave out --folds."
            )
        if known.classes_of_weights and set(source.label_names) <= set(known.classes_of_weights):
            manifest = manifest.with_notice(_MAY_BE_TRAINED_ON)
    return manifest.with_notice(f"{notice}.", train=Part(source, rows[~is_held]), val=val, held_out=record)


def _require_enough(manifest: Manifest, groups: Integers | None, column: str, count: int) -> None:
    """Refuses data that would leave a fold empty."""
    assert manifest.train
    if groups is None:
        found, kind, remedy = len(manifest.train.all_rows), "training images", "add images"
    else:
        found, kind = int(hold_out.group_codes(groups).max()) + 1, f"values of {column}"
        remedy = "add --group-column none if they are no groups to keep together"
    if found < count:
        raise InputError(
            f"--folds {count} would leave a fold empty, since {manifest.description} has only {found:,} {kind}. "
            f"Give fewer folds, or {remedy}."
        )
