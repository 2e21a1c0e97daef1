"""Opens the data that the flags point at: one class map, a training split and a validation split."""

import dataclasses

import numpy as np
import torch
from numpy.typing import NDArray

from hvdtrain import randomness
from hvdtrain.data.classes import class_indices, read_class_file
from hvdtrain.data.decoding import transforms
from hvdtrain.data.decoding.transforms import Augmentation, CentreCrop, Preprocessing, RandomCropAndFlip, Transform
from hvdtrain.data.gpu_decode import DecodedOnDevice, decoder_problem
from hvdtrain.data.images import ImageSplit
from hvdtrain.data.indexing.listing import some
from hvdtrain.data.sources.base import Source
from hvdtrain.data.sources.detect import detect
from hvdtrain.data.sources.layout import DataSettings, Layout
from hvdtrain.data.split import Data
from hvdtrain.errors import InputError


def hold_out(labels: NDArray[np.integer], share: float) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Rows to train on and rows to validate on. A class of two images or more has some on each side.

    The seed is its own, not --seed, so that runs with different seeds are scored on the same images.
    """
    shuffled = randomness.permutation(randomness.derive("hold-out"), len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    is_held, start = np.zeros(len(labels), bool), 0
    for count in np.bincount(labels).tolist():
        is_held[by_class[start : start + max(0, min(max(1, round(count * share)), count - 1))]] = True
        start += count
    return np.flatnonzero(~is_held).astype(np.int32), np.flatnonzero(is_held).astype(np.int32)


def _augmented(split: ImageSplit, layout: Layout, of_model: Preprocessing, asked: Augmentation) -> ImageSplit:
    size = asked.train_size or of_model.image_size
    transform: Transform = RandomCropAndFlip(size, asked.min_crop_area, of_model.interpolation)
    if layout.small_side:
        transform = transforms.RandomShift(size, max(1, size // (8 if layout.mirrors else 28)), layout.mirrors)
    split = dataclasses.replace(split, transform=transform, is_training=True, skips=True)
    split.sides = [asked.crop_side(epoch, size) for epoch in range(asked.epochs)] if asked.start_size else ()
    if asked.auto_augment != "none" or asked.random_erase:
        strengths = asked.auto_augment, asked.rand_magnitude, asked.random_erase
        split.distortion = transforms.Distortion(*strengths, of_model.interpolation, of_model.mean)
    return split


def as_validated(source: Source, class_of_label: NDArray[np.int64], of_model: Preprocessing, skips: bool) -> ImageSplit:
    centre = CentreCrop(of_model.image_size, of_model.resize_size, of_model.interpolation, of_model.squash)
    return ImageSplit(source, class_of_label, centre, (of_model.mean, of_model.std), False, skips, of_model.exif_rotate)


def open_data(
    given: DataSettings, of_model: Preprocessing, augmentation: Augmentation | None, known_classes: list[str] | None
) -> Data[ImageSplit]:
    """Without `augmentation`, the training images are opened only if validation needs their classes or a hold-out."""
    training = augmentation is not None
    layout = detect(given)
    if training and not layout.train:
        raise InputError(
            f"There is nothing to train on in {layout.description}. Give --train-dir, or --data with train/."
        )
    needs_train = training or not layout.val or not (given.classes or known_classes or layout.classes)
    of_train = layout.train() if layout.train and needs_train else None
    of_val = layout.val() if layout.val else None
    first = of_train or of_val
    assert first
    if given.classes:
        classes, origin = read_class_file(given.classes, first.label_names), given.classes
    elif known_classes:
        classes, origin = known_classes, "the checkpoint"
    else:
        classes, origin = layout.classes or first.label_names, "the training set"
    notices = [notice for source in (of_train, of_val) if source for notice in source.notices]

    def validation_split(source: Source, name: str) -> ImageSplit:
        indices, remarks = class_indices(source, classes, name, origin)
        notices.extend(remarks)
        return as_validated(source, indices, of_model, given.skip_unreadable)

    train = of_train and validation_split(of_train, "training")
    val = of_val and validation_split(of_val, "validation")
    if train and not val and given.hold_out:
        train.rows, held = hold_out(train.source.labels(), given.hold_out)
        val = dataclasses.replace(train, rows=held) if len(held) else None
        notices.append(
            f"There is no validation split, so {len(held):,} images ({given.hold_out:.0%} of each class) are held out"
            + (". Give --val-dir, or change --hold-out." if training else " and scored. To score all, use --val-dir.")
        )
    if train and augmentation:
        train = _augmented(train, layout, of_model, augmentation)
        notices += _check_classes(train, classes, layout.description)
    test = None
    try:
        test = validation_split(layout.test(), "test") if training and layout.test else None
    except InputError as error:
        if given.test_dir:
            raise
        # A competition's test images have no labels.
        notices.append(f"The test split will not be scored: {str(error).partition('. ')[0]}.")
    if layout.packed_side and of_model.resize_size > layout.packed_side:
        notices.append(
            f"The pack's {layout.packed_side} px images will be enlarged. Pack with --size {of_model.resize_size}."
        )
    stored_as = "other" if layout.small_side else layout.stored_as
    train = train if training else None
    return Data(train or None, val or None, classes, layout.description, given.is_demo, notices, stored_as, test)


def decoded_on_device(data: Data[ImageSplit], device: torch.device) -> Data:
    if not (data.train and isinstance(data.train.transform, RandomCropAndFlip)) or data.stored_as == "other":
        raise InputError(f"--gpu-decode is for JPEG files, and {data.description} has none to decode. Leave it out.")
    if data.train.distortion:
        raise InputError("--auto-augment and --random-erase work in the loaders, so they rule out --gpu-decode.")
    if problem := decoder_problem(device):
        notice = (
            f"--gpu-decode has no effect, and the loaders decode: torchcodec does not work here ({problem}). "
            f"Install its build for torch {torch.__version__}."
        )
        return dataclasses.replace(data, notices=[*data.notices, notice])
    return dataclasses.replace(data, train=DecodedOnDevice(data.train))  # type: ignore[arg-type]


def _check_classes(train: ImageSplit, classes: list[str], where: str) -> list[str]:
    if len(classes) < 2:
        raise InputError(f"{where} has only one class, {classes[0]}. Make a folder for each, or give --train-labels.")
    used = set(train.class_of_label.tolist())
    unused = [name for index, name in enumerate(classes) if index not in used]
    return [f"Some classes have an index but no training images: {some(unused)}."] if unused else []
