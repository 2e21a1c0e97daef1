"""timm's and torchvision's automatic augmentations, colour jitter and erasing, applied in place to a crop."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image

from hvdtrain.data.augmentation import policies, warping
from hvdtrain.data.augmentation.transforms import Augmentation, Preprocessing
from hvdtrain.data.decoding.decode import Pixels
from hvdtrain.errors import extra


class Distortion:
    def __init__(self, asked: Augmentation, of_model: Preprocessing) -> None:
        from torchvision.transforms import v2

        policy, mode = asked.auto_augment, asked.train_interpolation or of_model.interpolation
        mean = tuple(min(255, round(255 * value)) for value in of_model.mean)
        self._is_timms = policies.is_timms(policy)
        self._steps: list[Callable[[Image.Image], Image.Image]] = []
        if self._is_timms:
            self._steps.append(_of_timm(policy, asked.train_size or of_model.image_size, mean, mode))
        elif policy != "none":
            own = {"magnitude": asked.rand_magnitude} if policy == "rand" else {}
            kinds = {"trivial": v2.TrivialAugmentWide, "rand": v2.RandAugment, "augmix": v2.AugMix}
            interpolation = v2.InterpolationMode("bilinear" if mode == "random" else mode)
            self._steps.append(kinds.get(policy, v2.AutoAugment)(interpolation=interpolation, **own))
        if asked.color_jitter and not policies.replaces_color_jitter(policy):
            self._steps.append(v2.ColorJitter(*[asked.color_jitter] * 3))
        # The mean colour is the zero that torchvision writes after normalising.
        self._erase = v2.RandomErasing(asked.random_erase, value=mean, inplace=True) if _erases(asked) else None

    @staticmethod
    def is_needed(asked: Augmentation) -> bool:
        return asked.auto_augment != "none" or bool(asked.color_jitter) or _erases(asked)

    def __call__(self, pixels: Pixels, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self._is_timms:
            random.seed(seed)
            np.random.seed(seed % 2**32)
        if self._steps:
            image = original = Image.fromarray(pixels)
            for step in self._steps:
                image = step(image)
            if image is not original:
                pixels[:] = np.asarray(image)
        if self._erase:
            self._erase(torch.from_numpy(pixels).permute(2, 0, 1))


def _erases(asked: Augmentation) -> bool:
    """Random pixels are drawn on the device."""
    return bool(asked.random_erase) and asked.erase_mode == "mean"


def _of_timm(policy: str, side: int, mean: tuple[int, ...], mode: str) -> Any:
    timm = extra("timm.data.auto_augment", "timm", f"--auto-augment {policy}")
    known: dict[str, Any] = {"translate_const": int(side * 0.45), "img_mean": mean}
    known |= {} if mode == "random" else {"interpolation": Image.Resampling[mode.upper()]}
    if policy.startswith("rand"):
        warping.speed_up((transform := timm.rand_augment_transform(policy, known)).ops)
    else:
        transform = timm.auto_augment_transform(policy, known)
        warping.speed_up([operation for pair in transform.policy for operation in pair])
    return transform
