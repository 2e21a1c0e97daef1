"""Chooses how a split's images are prepared for the model: the crop, the augmentation, and where they are decoded."""

import dataclasses

import torch

from hvdtrain.data.augmentation.distortion import Distortion
from hvdtrain.data.augmentation.preprocessing import Preprocessing
from hvdtrain.data.augmentation.transforms import Augmentation, RandomCropAndFlip, RandomShift, Transform
from hvdtrain.data.decoding.sizes import scaled, short_side
from hvdtrain.data.discovery.layout import DataSettings, Pixels
from hvdtrain.data.formats.source import Source
from hvdtrain.data.images import ImageSplit
from hvdtrain.data.loading.gpu_decode import DecodedOnDevice, decoder_problem
from hvdtrain.data.manifest import Manifest
from hvdtrain.data.split import Data
from hvdtrain.data.targets.base import Targets
from hvdtrain.errors import InputError


def for_scoring(source: Source, targets: Targets, preprocessing: Preprocessing, *, skips: bool) -> ImageSplit:
    """Returns a split whose images are prepared as for validation. If it `skips`, it leaves bad ones out."""
    return ImageSplit(
        source=source,
        encoding=targets,
        transform=preprocessing.validation_transform(),
        statistics=(preprocessing.mean, preprocessing.std),
        is_training=False,
        skips=skips,
        decoding=preprocessing.decoding,
    )


def for_training(split: ImageSplit, pixels: Pixels, preprocessing: Preprocessing, asked: Augmentation) -> ImageSplit:
    """Returns the same split with random crops, or for small images with random shifts, and further augmentation."""
    size = scaled(preprocessing.image_size, asked.train_size)
    keeps_shape = preprocessing.keeps_whole
    fill = preprocessing.mean_pixel if preprocessing.resize_mode == "pad" else None
    is_small = bool(pixels.array_shape or asked.small_images)
    hflip = asked.hflip
    if hflip is None:
        hflip = 0.0 if is_small and not pixels.may_be_flipped else 0.5
    transform: Transform
    if is_small:
        shift = asked.shift
        if shift is None:
            shift = max(1, short_side(size) // (8 if pixels.may_be_flipped else 28))
        if shift >= short_side(size) > 1:
            raise InputError(f"--shift {shift} could move an image of {short_side(size)} px out of sight. Lower it.")
        border = preprocessing.mean_pixel if preprocessing.has_bands else None
        transform = RandomShift(size, shift, hflip, asked.vflip, keeps_shape or preprocessing.squash, fill, border)
    else:
        interpolation = asked.train_interpolation or preprocessing.interpolation
        transform = RandomCropAndFlip(size, asked.min_crop_area, interpolation, hflip, asked.vflip, keeps_shape, fill)
    growing = range(asked.epochs if asked.start_size else 0)
    return dataclasses.replace(
        split,
        transform=transform,
        is_training=True,
        skips=True,
        decoding=split.decoding._replace(shrinks_turned=asked.shrink_turned_jpegs),
        sizes=[scaled(size, asked.crop_side(epoch, short_side(size))) for epoch in growing],
        alternates_flips=asked.alternate_flips,
        distortion=Distortion(asked, preprocessing) if Distortion.is_needed(asked) else None,
    )


def pack_notices(
    manifest: Manifest, settings: DataSettings, preprocessing: Preprocessing, asked: Augmentation | None
) -> list[str]:
    """Says where the images of a pack differ from what the run would get from the original files."""
    packed_side, notices = manifest.pixels.packed_side, []
    if not packed_side:
        return []
    has_own_val = manifest.val is not None and manifest.val.rows is None
    if has_own_val and not (manifest.pixels.keeps_originals or settings.val_dir):
        notices.append(
            "This pack is of an earlier release, which resized the validation images too, so scores differ from those "
            "of the original files. Pack again, or give the originals as --val-dir."
        )
    if asked and not (asked.small_images or settings.train_dir):
        side = asked.train_size or short_side(preprocessing.image_size)
        if side > packed_side:
            notices.append(
                f"The pack's {packed_side} px training images will be enlarged. Pack with --size {round(side / 0.875)}."
            )
    return notices


def decoded_on_device(data: Data[ImageSplit], device: torch.device) -> Data:
    """Applies --gpu-decode to the training split, or says why it has no effect."""
    if not data.train or data.stored_as == "other":
        raise InputError(f"--gpu-decode is for JPEG files, and {data.description} has none to decode. Leave it out.")
    if not isinstance(data.train.transform, RandomCropAndFlip):
        notice = "--gpu-decode has no effect: the images are small, so the loaders decode and shift them."
        return dataclasses.replace(data, notices=[*data.notices, notice])
    if data.train.decoding.grey or data.train.decoding.bands or data.train.transform.fill:
        raise InputError("--gpu-decode gives RGB crops, so it rules out other channels and padding. Leave it out.")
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
