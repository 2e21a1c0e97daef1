"""Opens the data that the flags point at: one class map, a training split and a validation split."""

import dataclasses
import os
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from hvdtrain.data import checks, held_out, hold_out, pixel_checks
from hvdtrain.data import classes as class_map
from hvdtrain.data.augmentation import transforms
from hvdtrain.data.augmentation.distortion import Distortion
from hvdtrain.data.augmentation.transforms import Augmentation, CentreCrop, Preprocessing, RandomCropAndFlip, Transform
from hvdtrain.data.classes import Known
from hvdtrain.data.decoding.decode import Decoding
from hvdtrain.data.discovery.layout import DataSettings, Layout
from hvdtrain.data.formats.listing import extension, is_number
from hvdtrain.data.formats.source import Source
from hvdtrain.data.hold_out import Part, Parts
from hvdtrain.data.images import ImageSplit
from hvdtrain.data.layouts.detect import detect
from hvdtrain.data.loading.gpu_decode import DecodedOnDevice, decoder_problem
from hvdtrain.data.split import Data
from hvdtrain.data.targets.base import Targets
from hvdtrain.data.targets.forms import LabelEncoder, target_form
from hvdtrain.errors import InputError
from hvdtrain.storage import remote_tree
from hvdtrain.system import heartbeat
from hvdtrain.system.text import some

_WHOLE_RANGES = [(0.0, 65535.0), (0.0, 1.0)]  # as 16 bits and floats are read without a --pixel-range


def _augmented(split: ImageSplit, layout: Layout, of_model: Preprocessing, asked: Augmentation) -> ImageSplit:
    size = asked.train_size or of_model.image_size
    is_small = bool(layout.small_side or asked.small_images)
    usual_hflip = 0.0 if is_small and not layout.mirrors else 0.5
    flips = usual_hflip if asked.hflip is None else asked.hflip, asked.vflip
    mode = asked.train_interpolation or of_model.interpolation
    transform: Transform = RandomCropAndFlip(size, asked.min_crop_area, mode, *flips)
    if is_small:
        transform = transforms.RandomShift(size, max(1, size // (8 if layout.mirrors else 28)), *flips, of_model.squash)
    split = dataclasses.replace(split, transform=transform, is_training=True, skips=True)
    split.decoding = split.decoding._replace(shrinks_turned=asked.shrink_turned_jpegs)
    split.sides = [asked.crop_side(epoch, size) for epoch in range(asked.epochs)] if asked.start_size else ()
    split.distortion = Distortion(asked, of_model) if Distortion.is_needed(asked) else None
    return split


def as_validated(source: Source, encoding: Targets, of_model: Preprocessing, skips: bool) -> ImageSplit:
    centre = CentreCrop(of_model.image_size, of_model.resize_size, of_model.interpolation, of_model.squash)
    decoding = Decoding(of_model.exif_rotate, of_model.pixel_range)
    return ImageSplit(source, encoding, centre, (of_model.mean, of_model.std), False, skips, decoding)


def with_pixel_range(
    of_model: Preprocessing, sources: Sequence[Source], known: Known
) -> tuple[Preprocessing, list[str]]:
    pixel_checks.require_decoders(sources)
    if known.is_resumed:  # it goes on as it began
        return of_model, []
    found, notices = pixel_checks.settle(sources, of_model.pixel_range, known)
    return of_model._replace(pixel_range=found), notices


def _with_range_of_pack(
    layout: Layout, of_model: Preprocessing, sources: Sequence[Source], known: Known, *, training: bool
) -> tuple[Preprocessing, list[str]]:
    """A pack's training images were brought to 8 bits with one range, which must hold for its original files too."""
    packed = tuple(layout.pixel_range) if layout.pixel_range else None
    if not of_model.pixel_range and not known.predates_pixel_range:
        pixel_checks.require_decoders(sources)
        return of_model._replace(pixel_range=packed), []
    fitting = [packed] if packed else _WHOLE_RANGES
    if training and of_model.pixel_range not in fitting and pixel_checks.has_deep_images(sources):
        black, white = fitting[0]
        raise InputError(
            f"The training images of {layout.description} were read with --pixel-range {black:g} {white:g}, and this "
            "run has another. Give that range, or pack again with the run's."
        )
    return with_pixel_range(of_model, sources, known)


def _check_pack(layout: Layout, given: DataSettings, of_model: Preprocessing, asked: Augmentation | None) -> list[str]:
    notices = []
    if layout.packed_side and layout.val and not (layout.keeps_originals or given.val_dir):
        notices.append(
            "This pack is of an earlier release, which resized the validation images too, so scores differ from those "
            "of the original files. Pack again, or give the originals as --val-dir."
        )
    if layout.packed_side and asked and not (asked.small_images or given.train_dir):
        side = asked.train_size or of_model.image_size
        if side > layout.packed_side:
            notices.append(
                f"The pack's {layout.packed_side} px training images will be enlarged. "
                f"Pack with --size {round(side / 0.875)}."
            )
    return notices


def passed_over(sources: Sequence[Source]) -> Counter[str]:
    """Two splits may come from one folder, and its label files are not passed over."""
    by_place = {key: count for source in sources for key, count in source.passed_over().items()}
    counts = Counter[str]()
    for (_, kind), count in by_place.items():
        counts[kind] += count
    used = {path for source in sources for path in source.tables}
    return counts - Counter(extension(path) for path in used if any(path.startswith(place) for place, _ in by_place))


def _parts(layout: Layout, given: DataSettings, known: Known, *, training: bool) -> Parts:
    needs_classes = not (given.classes or known.classes or layout.classes)
    parts = hold_out.open_parts(layout, given, training=training, needs_classes=needs_classes)
    if layout.is_called_validation and parts.train and not (training or parts.val):
        source, classes = parts.train.source, known.classes or ()
        encoder = LabelEncoder(target_form(given), [source], layout.description, classes, training=False)
        source = encoder.with_class_names(source)
        if set(source.label_names).isdisjoint(classes):  # or it was trained on most of it
            return Parts(val=parts.train, notices=["The folder is named as a validation set, so all of it is scored."])
    return hold_out.with_hold_out(
        parts, given.hold_out, known.held_out, training=training, by_class=target_form(given).has_one_class
    )


@heartbeat.doing("working", "opening the data")
def open_data(
    given: DataSettings, of_model: Preprocessing, augmentation: Augmentation | None, known: Known
) -> Data[ImageSplit]:
    """Without `augmentation`, it is for scoring."""
    with remote_tree.naming_addresses():
        data = _open_data(given.with_paths(), of_model, augmentation, known)
    return dataclasses.replace(
        data, description=remote_tree.shown(data.description), notices=[*map(remote_tree.shown, data.notices)]
    )


def _open_data(
    given: DataSettings, of_model: Preprocessing, augmentation: Augmentation | None, known: Known
) -> Data[ImageSplit]:
    training, layout = augmentation is not None, detect(given)
    parts = _parts(layout, given, known, training=training)
    first, sources = parts.sources[0], parts.sources
    fixed = (None if training else known.classes) or layout.classes or first.classes
    form = target_form(given)
    encoder = LabelEncoder(form, sources, layout.description, fixed, training=training)
    first = encoder.with_class_names(first)
    if form.has_one_class and training and not (given.classes or fixed or known.is_resumed or given.num_classes):
        parts.notices += checks.require_classes(first, layout.description, is_single_label=known.is_single_label)
    classes = class_map.choose(first, given.classes, layout.classes or first.classes, known, training=training)
    pixel_checks.require_plain_pictures(sources)
    if layout.keeps_originals:
        of_model, of_pixels = _with_range_of_pack(layout, of_model, sources, known, training=training)
    else:
        of_model, of_pixels = with_pixel_range(of_model, sources, known)
    notices = [
        *layout.notices,
        *(notice for source in sources for notice in source.notices),
        *parts.notices,
        *of_pixels,
    ]

    def opened(part: Part | None, name: str) -> ImageSplit | None:
        if not part:
            return None
        indices, remarks = class_map.class_indices(encoder.with_class_names(part.source), classes, name)
        notices.extend(remarks if name == "training" or part.source not in sources[:1] or not parts.train else ())
        targets = encoder.targets(part.source, indices, max(len(classes.names), given.num_classes or 0))
        return dataclasses.replace(as_validated(part.source, targets, of_model, given.skip_unreadable), rows=part.rows)

    train, val, test = opened(parts.train, "training"), opened(parts.val, "validation"), None
    try:
        test = opened(parts.test, "test")
    except InputError as error:
        notices.append(hold_out.unscored_test(error, given))
    tables = list(dict.fromkeys(os.path.basename(path) for source in sources for path in source.tables))
    description = layout.description + (f" with {some(tables, 4)}" if tables else "")
    if train and augmentation:
        train = _augmented(train, layout, of_model, augmentation)
        notices += _check_classes(train, classes.names, description)
    if train and training:
        notices += train.target_notices(classes.names)
    if val:
        notices += val.target_notices(classes.names)
    notices += _check_pack(layout, given, of_model, augmentation)
    return Data(
        train if training else None,
        val,
        classes.names,
        description,
        given.is_demo,
        list(dict.fromkeys(notices)),
        "other" if layout.small_side else layout.stored_as,
        test,
        passed_over(sources),
        of_model.pixel_range or (layout.pixel_range and tuple(layout.pixel_range)),
        all(map(is_number, first.label_names)),
        held_out=_held_out(parts) if training else known.held_out,
    )


def _held_out(parts: Parts) -> str:
    """Returns the record of the validation images, if they lie among the training images."""
    if parts.train and parts.val and parts.val.rows is not None and parts.val.source is parts.train.source:
        return held_out.record(parts.val.source, parts.val.rows)
    return ""


def decoded_on_device(data: Data[ImageSplit], device: torch.device) -> Data:
    if not data.train or data.stored_as == "other":
        raise InputError(f"--gpu-decode is for JPEG files, and {data.description} has none to decode. Leave it out.")
    if not isinstance(data.train.transform, RandomCropAndFlip):
        notice = "--gpu-decode has no effect: the images are small, so the loaders decode and shift them."
        return dataclasses.replace(data, notices=[*data.notices, notice])
    if data.train.distortion:
        raise InputError(
            "--auto-augment, --color-jitter and erasing to the mean work in the loaders, so they rule out --gpu-decode."
        )
    if problem := decoder_problem(device):
        notice = (
            f"--gpu-decode has no effect, and the loaders decode: torchcodec does not work here ({problem}). "
            f"Install its build for torch {torch.__version__}."
        )
        return dataclasses.replace(data, notices=[*data.notices, notice])
    return dataclasses.replace(data, train=DecodedOnDevice(data.train))  # type: ignore[arg-type]


def _check_classes(train: ImageSplit, names: list[str], where: str) -> list[str]:
    if len(names) < 2:
        raise InputError(f"{where} has only one class, {names[0]}. Make a folder for each, or give --train-labels.")
    is_whole = train.rows is None and train.encoding.has_one_class  # then no label need be read
    used = set((train.encoding.code_of_label if is_whole else np.flatnonzero(train.class_counts(len(names)))).tolist())
    unused = class_map.named([name for index, name in enumerate(names) if index not in used])
    return [f"Some classes have an index but no training images: {some(unused)}."] if unused else []
