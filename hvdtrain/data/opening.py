"""Opens the data that the flags point at: from the layout to the manifest, through the checks, to a split each."""

import dataclasses
import os
from collections import Counter
from collections.abc import Sequence

from hvdtrain.cluster.team import Team
from hvdtrain.data import checks, folds, hold_out, leakage, pixel_checks, preparing
from hvdtrain.data.augmentation.preprocessing import Preprocessing
from hvdtrain.data.augmentation.transforms import Augmentation
from hvdtrain.data.class_outputs import ClassOutputs
from hvdtrain.data.classes import Known
from hvdtrain.data.discovery.layout import DataSettings, Layout
from hvdtrain.data.formats import shard_index
from hvdtrain.data.formats.source import Source
from hvdtrain.data.images import ImageSplit
from hvdtrain.data.layouts.detect import detect
from hvdtrain.data.manifest import Manifest, ManifestReader, Part
from hvdtrain.data.numeric_outputs import NumericOutputs
from hvdtrain.data.split import Data
from hvdtrain.data.targets.forms import LabelEncoder, class_form, target_form
from hvdtrain.errors import InputError
from hvdtrain.storage.access import Storage
from hvdtrain.system import heartbeat
from hvdtrain.system.notices import Notices
from hvdtrain.system.text import extension, some


def _reader(layout: Layout, settings: DataSettings, known: Known, *, training: bool) -> ManifestReader:
    folds.require_valid(settings)
    knows_classes = bool(settings.classes or known.classes)
    is_folded = folds.may_apply(settings, known, training=training)
    return ManifestReader(layout, settings, training, knows_classes=knows_classes, is_folded=is_folded)


def index_shards(settings: DataSettings, storage: Storage, known: Known, team: Team, *, training: bool) -> None:
    """Has the workers share the indexing of shards at an address, before each opens the data. All must call it."""
    reader = team.each(lambda: _reader(detect(settings, storage), settings, known, training=training))
    shard_index.share(team, reader.first_shard_scans)
    shard_index.share(team, reader.training_shard_scans)


def read_manifest(settings: DataSettings, storage: Storage, known: Known, *, training: bool) -> Manifest:
    """Returns the checked manifest, with images held out for validation if the data has no split."""
    layout = detect(settings, storage)
    reader = _reader(layout, settings, known, training=training)
    manifest = reader.read()
    if reader.is_folded:
        manifest = folds.without_own_validation(manifest, settings, known)
    manifest = checks.with_everything_explained(manifest, settings, known)
    if layout.is_named_as_validation and not training and _is_new_to_the_model(manifest, settings, known):
        notice = "The folder is named as a validation set, so all of it is scored."
        manifest = manifest.with_notice(notice, train=None, val=manifest.train, test=None)
        return leakage.with_validation_marked(manifest, None)
    by_class = target_form(settings).has_one_class
    found = leakage.near_duplicates(manifest, settings, known, training=training)
    copies = found.within(manifest.train) if found and manifest.train else None
    if settings.folds:
        manifest = folds.with_fold(manifest, settings, known, copies, training=training, by_class=by_class)
    else:
        share = settings.hold_out
        manifest = hold_out.with_hold_out(manifest, share, known, copies, training=training, by_class=by_class)
    if training and (settings.folds or manifest.is_drawn):
        manifest = leakage.with_notice_of_no_search(manifest, settings)
    manifest = checks.with_splits_apart(manifest, settings, known, training=training)
    manifest = leakage.with_validation_marked(manifest, found)
    return hold_out.with_record(manifest) if training else manifest


def _is_new_to_the_model(manifest: Manifest, settings: DataSettings, known: Known) -> bool:
    """Returns False if a lone folder has a split or the model's own class names, and so may have been trained on."""
    if manifest.val or not manifest.train:
        return False
    if settings.regression:  # numbers have no names to go by
        return not (known.is_the_runs_data or hold_out.has_recorded_images(manifest.train, known))
    source, classes = manifest.train.source, known.classes or ()
    encoder = LabelEncoder(class_form(settings), [source], manifest.description, classes, training=False)
    return set(encoder.with_class_names(source).label_names).isdisjoint(classes)


@heartbeat.doing("working", "opening the data")
def open_data(
    settings: DataSettings,
    storage: Storage,
    preprocessing: Preprocessing,
    augmentation: Augmentation | None,
    known: Known,
) -> Data[ImageSplit]:
    """Opens the data for training, or without `augmentation` for scoring."""
    training, notices, said = augmentation is not None, Notices(), list[str]()
    notices.show_with(said.append)
    manifest = read_manifest(settings, storage, known, training=training)
    sources = manifest.sources
    notices.extend([*(notice for source in sources for notice in source.notices), *manifest.notices])

    kind = NumericOutputs if settings.regression else ClassOutputs
    outputs = kind(manifest, settings, known, notices, training=training)
    preprocessing = pixel_checks.settled(manifest, preprocessing, known, notices, training=training)

    splits = _Splits(settings, preprocessing, outputs)
    train, val, test = splits.of(manifest.train, "training"), splits.of(manifest.val, "validation"), None
    try:
        test = splits.of(manifest.test, "test")
    except InputError as error:
        notices.add(manifest.without_test(error, settings).notices[-1])
    description = _description(manifest)
    if train and augmentation:
        train = preparing.for_training(train, manifest.pixels, preprocessing, augmentation)
        outputs.check_training(train, description)
        notices.extend(train.target_notices(outputs.names))
    if val:
        notices.extend(val.target_notices(outputs.names))
        if manifest.is_drawn and not training:
            _require_the_runs_hold_out(val, known)
    notices.extend(preparing.pack_notices(manifest, settings, preprocessing, augmentation))
    return Data(
        train=train if training else None,
        val=val,
        test=test,
        classes=outputs.names,
        target_scale=outputs.scale,
        description=description,
        is_demo=settings.is_demo,
        notices=list(dict.fromkeys(said)),
        stored_as=manifest.pixels.stored_as,
        passed_over=passed_over(sources),
        preprocessing=preprocessing._replace(pixel_range=preprocessing.pixel_range or manifest.pixels.pixel_range),
        overlap=manifest.overlap,
        is_numbered=outputs.is_numbered,
        held_out=manifest.held_out if training else known.held_out,
        val_groups=manifest.val_groups,
        twins=manifest.twins,
    )


class _Splits:
    """Gives the parts of a manifest their targets, in the order of the model's outputs."""

    def __init__(
        self, settings: DataSettings, preprocessing: Preprocessing, outputs: ClassOutputs | NumericOutputs
    ) -> None:
        self._settings, self._preprocessing, self._outputs = settings, preprocessing, outputs

    def of(self, part: Part | None, name: str) -> ImageSplit | None:
        if not part:
            return None
        source, settings = part.source, self._settings
        targets = self._outputs.targets(source, name)
        split = preparing.for_scoring(source, targets, self._preprocessing, skips=settings.skip_unreadable)
        return dataclasses.replace(split, rows=part.rows)


def _description(manifest: Manifest) -> str:
    tables = (table for source in manifest.sources for table in source.tables if table not in manifest.description)
    names = list(dict.fromkeys(map(os.path.basename, tables)))
    return f"{manifest.description} with {some(names, 4)}" if names else manifest.description


def passed_over(sources: Sequence[Source]) -> Counter[str]:
    """Counts the files that are not used, by extension. Two splits may share a folder, and label files are used."""
    by_place = {key: count for source in sources for key, count in source.passed_over().items()}
    counts = Counter[str]()
    for (_, kind), count in by_place.items():
        counts[kind] += count
    used = {os.path.abspath(x) if os.path.exists(x) else x for source in sources for x in source.tables}
    return counts - Counter(extension(path) for path in used if any(path.startswith(place) for place, _ in by_place))


def _require_the_runs_hold_out(val: ImageSplit, known: Known) -> None:
    """A checkpoint without a record of its hold-out has it drawn again, which works only on the very same images."""
    if known.validation_fingerprint not in (None, val.fingerprint()):
        raise InputError(
            "The data has changed since the weights were trained on it, and their checkpoint does not name the images "
            "that it held out. A new draw would score images that were trained on. Restore the data, or give other "
            "images as --val-dir."
        )
