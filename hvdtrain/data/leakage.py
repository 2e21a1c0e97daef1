"""Decides whether a run looks for near-duplicates, and tells which validation images are not independent."""

import dataclasses

import numpy as np

from hvdtrain.data import hold_out
from hvdtrain.data.classes import Known
from hvdtrain.data.discovery.layout import DataSettings
from hvdtrain.data.duplicates import clusters
from hvdtrain.data.duplicates.search import Duplicates, search
from hvdtrain.data.formats.source import Source
from hvdtrain.data.manifest import Manifest
from hvdtrain.system import limits
from hvdtrain.system.address import is_address


def near_duplicates(manifest: Manifest, settings: DataSettings, known: Known, *, training: bool) -> Duplicates | None:
    """Searches the training and validation images, if the flags say so or if that costs little beside the job."""
    train, val = manifest.train, manifest.val
    if not train or not (val or settings.hold_out or settings.folds or known.held_out):
        return None
    is_wanted = settings.near_duplicates
    if is_wanted is None:
        reads_training_images = training or not val or val.source is train.source
        is_wanted = reads_training_images and not settings.is_demo and not _why_too_costly(manifest)
    return search([train, val] if val else [train]) if is_wanted else None


def with_notice_of_no_search(manifest: Manifest, settings: DataSettings) -> Manifest:
    """Says so if validation images were drawn from data that is not searched by default."""
    if settings.near_duplicates is None and manifest.val and (reason := _why_too_costly(manifest)):
        notice = f"Copies of an image may be on both sides, since {reason}. --near-duplicates looks for them."
        return dataclasses.replace(manifest, notices=[notice, *manifest.notices])
    return manifest


def _why_too_costly(manifest: Manifest) -> str:
    parts = [part for part in (manifest.train, manifest.val) if part]
    if sum(len(part.all_rows) for part in parts) > limits.SEARCHED_FOR_DUPLICATES:
        return f"there are more than {limits.SEARCHED_FOR_DUPLICATES:,} images"
    return "the data is at an address" if any(_is_remote(part.source) for part in parts) else ""


def _is_remote(source: Source) -> bool:
    if source.root:
        return is_address(str(source.root))
    return source.cache is not None and any(map(is_address, source.names()))


def with_validation_marked(manifest: Manifest, found: Duplicates | None) -> Manifest:
    """Adds which validation images belong together, and which have a near-duplicate in training."""
    train, val = manifest.train, manifest.val
    if not val:
        return manifest
    count, (groups, _) = len(val.all_rows), hold_out.groups_of(val.source, val.all_rows)
    codes, twins = np.arange(count) if groups is None else hold_out.group_codes(groups), None
    if found and train:
        codes = clusters.joined(codes, found.within(val))
        pairs = np.sort(found.within(val, train))
        cluster_of = clusters.joined(np.arange(count + len(train.all_rows)), pairs)
        is_twin = np.isin(cluster_of[:count], cluster_of[count:])  # also as the copy of a copy
        is_twin[pairs[(pairs[:, 0] < count) & (pairs[:, 1] >= count), 0]] = True
        twins = np.flatnonzero(is_twin)
    return dataclasses.replace(manifest, val_groups=codes if codes.max(initial=0) + 1 < count else None, twins=twins)
