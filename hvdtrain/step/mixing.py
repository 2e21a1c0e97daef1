"""Mixup, CutMix and random erasing, which work on a whole micro-batch on the device and use its seed."""

from collections.abc import Callable
from typing import Any, NamedTuple

from hvdtrain.data.split import Batch, Collated
from hvdtrain.errors import InputError, extra

Augment = Callable[[Batch], Batch]


class MixSettings(NamedTuple):
    random_erase: float
    erase_mode: str
    erase_count: int
    mixup_alpha: float
    cutmix_alpha: float
    mixup_prob: float
    mixup_switch_prob: float


def augmentations(settings: MixSettings, classes: int) -> list[Augment]:
    """Returns the batch augmentations that the settings ask for, in the order in which they apply."""
    chosen = []
    if settings.random_erase and settings.erase_mode == "pixel":
        chosen.append(_eraser(settings))
    if settings.mixup_prob and (settings.mixup_alpha or settings.cutmix_alpha):
        chosen.append(_mixer(settings, classes))
    return chosen


def _eraser(settings: MixSettings) -> Augment:
    """Returns timm's random erasing, which writes Gaussian noise into normalised images and so cannot run on uint8."""
    kind = extra("timm.data.random_erasing", "timm", "--erase-mode pixel").RandomErasing
    erasing = kind(settings.random_erase, mode="pixel", max_count=settings.erase_count)

    def erase(batch: Batch) -> Batch:
        if isinstance(batch.inputs, Collated):  # the user's own data has its own augmentation
            return batch
        erasing.device = batch.inputs.device
        return batch._replace(inputs=erasing(batch.inputs))

    return erase


def _mixer(settings: MixSettings, classes: int) -> Augment:
    """Returns a function that applies torchvision's mixup or CutMix to a batch. timm's refuse a batch of odd size."""
    from torchvision.transforms import v2

    if not classes:
        raise InputError("mixup and CutMix need the number of classes. Set num_classes.")
    alphas: dict[Any, float] = {v2.MixUp: settings.mixup_alpha, v2.CutMix: settings.cutmix_alpha}
    kinds = [kind(alpha=alpha, num_classes=classes) for kind, alpha in alphas.items() if alpha]
    switch = settings.mixup_switch_prob
    either = v2.RandomChoice(kinds, [1 - switch, switch] if len(kinds) == 2 else None)
    either = v2.RandomApply([either], settings.mixup_prob) if settings.mixup_prob < 1 else either

    def mix(batch: Batch) -> Batch:
        images = batch.inputs.arguments()[0] if isinstance(batch.inputs, Collated) else [batch.inputs]
        if len(images) != 1 or getattr(images[0], "ndim", 0) != 4:
            raise InputError("mixup and CutMix need (image, class) samples. Set mixup_alpha and cutmix_alpha to 0.")
        inputs, targets = either(images[0], batch.targets)
        return batch._replace(inputs=inputs, targets=targets)

    return mix
