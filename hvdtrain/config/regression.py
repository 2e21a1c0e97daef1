"""Completes the settings of --regression, and refuses those that have a meaning only for classes."""

from collections.abc import Collection

from hvdtrain.config.schema import TrainConfig, flag, given, is_default, layered
from hvdtrain.data.targets.regression_names import LOSSES
from hvdtrain.errors import InputError

# A squared error has no bound on its gradient, and at the rate that SGD has for classes a ResNet diverges at once.
_OPTIMIZER = {"optimizer": "adamw", "lr": 1e-3}
_NEEDS_CLASSES = {
    "classes": "the targets are named by their columns",
    "num_classes": "the head has an output for each target",
    "sampling": "there are no classes to draw equally often",
    "class_weights": "there are no classes to weigh",
    "label_smoothing": "there are no classes to spread a target over",
    "bce_target_thresh": "it belongs to binary cross-entropy",
    "bce_sum": "it belongs to binary cross-entropy",
    "cutmix_alpha": "a patch's area says nothing of its share in a number, though --mixup-alpha works",
    "teacher": "a teacher answers with classes",
}


def settled(config: TrainConfig, asked: Collection[str], *, own_lr: bool) -> TrainConfig:
    """Drops what a recipe has set for classes, and refuses the same if it is among the settings that were `asked`."""
    if not config.regression:
        if config.loss in LOSSES:
            raise InputError(f"--loss {config.loss} is for numbers. Add --regression, or leave the loss out.")
        return config
    if config.multi_label:
        raise InputError("--regression and --multi-label rule each other out. Add --no-multi-label or --no-regression.")
    for name, reason in _NEEDS_CLASSES.items():
        if name in asked and not is_default(config, name):
            raise InputError(f"--regression does not work with {flag(name)}: {reason}. Leave one of them out.")
    if "loss" in asked and config.loss not in LOSSES:
        raise InputError(f"--loss {config.loss} is for classes. With --regression, choose one of {', '.join(LOSSES)}.")
    if not (own_lr or config.recipe or "optimizer" in asked):
        config = layered([_OPTIMIZER, given(config)])
    if "auto_augment" not in asked:  # its rotations and shifts would change angles and places
        config = config.replace(auto_augment=None)
    if "random_erase" not in asked:  # it would change counts and areas
        config = config.replace(random_erase=None)
    loss = config.loss if config.loss in LOSSES else "mse"
    return config.replace(loss=loss, **dict.fromkeys(_NEEDS_CLASSES))
