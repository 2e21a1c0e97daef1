"""Applies timm's and torchvision's automatic augmentations, colour jitter and random erasing to a crop, in place."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image

from hvdtrain.data.augmentation import policies, warping
from hvdtrain.data.augmentation.preprocessing import Preprocessing
from hvdtrain.data.augmentation.transforms import Augmentation, Fill
from hvdtrain.data.decoding.decode import Pixels, as_image, as_pixels
from hvdtrain.data.decoding.sizes import short_side
from hvdtrain.errors import InputError, extra


class Distortion:
    """Applies the automatic augmentation policy, colour jitter and random erasing to a crop, in place."""

    def __init__(self, settings: Augmentation, preprocessing: Preprocessing) -> None:
        from torchvision.transforms import v2

        _require_colours(settings, preprocessing)
        policy = settings.auto_augment
        mode = settings.train_interpolation or preprocessing.interpolation
        mean = preprocessing.mean_pixel
        self._is_timms = policies.is_timms(policy)
        self._steps: list[Callable[[Image.Image], Image.Image]] = []
        if self._is_timms:
            side = settings.train_size or short_side(preprocessing.image_size)
            self._steps.append(_timm_transform(policy, side, mean, mode))
        elif policy != "none":
            options = {"magnitude": settings.rand_magnitude} if policy == "rand" else {}
            kinds = {"trivial": v2.TrivialAugmentWide, "rand": v2.RandAugment, "augmix": v2.AugMix}
            interpolation = v2.InterpolationMode("bilinear" if mode == "random" else mode)
            self._steps.append(kinds.get(policy, v2.AutoAugment)(interpolation=interpolation, **options))
        if settings.color_jitter and not policies.replaces_color_jitter(policy):
            strength = settings.color_jitter
            self._steps.append(v2.ColorJitter(brightness=strength, contrast=strength, saturation=strength))
        # Erasing to the mean colour equals torchvision's erasing to zero after normalising.
        self._erase = v2.RandomErasing(settings.random_erase, value=mean, inplace=True) if _erases(settings) else None

    @staticmethod
    def is_needed(settings: Augmentation) -> bool:
        return settings.auto_augment != "none" or bool(settings.color_jitter) or _erases(settings)

    def __call__(self, pixels: Pixels, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self._is_timms:
            random.seed(seed)
            np.random.seed(seed % 2**32)
        if self._steps:
            image = original = as_image(pixels)
            for step in self._steps:
                image = step(image)
            if image is not original:
                pixels[:] = as_pixels(image)
        if self._erase:
            self._erase(torch.from_numpy(pixels).permute(2, 0, 1))


def _require_colours(settings: Augmentation, preprocessing: Preprocessing) -> None:
    """Refuses the augmentations that change colours, unless the channels are 8-bit grey or RGB."""
    if preprocessing.is_8_bit and preprocessing.channel_count in (1, 3):
        return
    used = {"--auto-augment": settings.auto_augment != "none", "--color-jitter": settings.color_jitter}
    for flag, off in (("--auto-augment", "none"), ("--color-jitter", 0)):
        if used[flag]:
            raise InputError(
                f"{flag} changes the colours of 8-bit pictures, and has no meaning for the bands "
                f"{preprocessing.stored_bands}. Give {flag} {off}; flips, erasing, mixup and CutMix work on any bands."
            )


def _erases(settings: Augmentation) -> bool:
    """Returns whether the loader does the random erasing. Erasing to random pixels is done on the device instead."""
    return bool(settings.random_erase) and settings.erase_mode == "mean"


def _timm_transform(policy: str, side: int, mean: Fill, mode: str) -> Any:
    timm = extra("timm.data.auto_augment", "timm", f"--auto-augment {policy}")
    hparams: dict[str, Any] = {"translate_const": int(side * 0.45), "img_mean": mean}
    if mode != "random":
        hparams["interpolation"] = Image.Resampling[mode.upper()]
    if policy.startswith("rand"):
        transform = timm.rand_augment_transform(policy, hparams)
        warping.speed_up(transform.ops)
    else:
        transform = timm.auto_augment_transform(policy, hparams)
        warping.speed_up([operation for pair in transform.policy for operation in pair])
    return transform
