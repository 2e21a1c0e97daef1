"""Completes and checks the settings that the user gave, for a new run or for a resumed one."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from hvdtrain.config import regression
from hvdtrain.config.schema import (
    ALTERNATIVES,
    LR_SETTINGS,
    OVERRULED_BY,
    TrainConfig,
    about,
    flag,
    given,
    is_default,
    layered,
)
from hvdtrain.data.augmentation.policies import replaces_color_jitter
from hvdtrain.data.decoding.sizes import short_side, shown
from hvdtrain.errors import InputError
from hvdtrain.schedule import GOYAL_EPOCHS, LR_PER_256
from hvdtrain.system.notices import Notices

_SOURCES = ("data", "train_dir", "val_dir", "test_dir")
_FIRST_TRY = 1e-3  # the --lr-per-256 from which --lr auto starts with an optimizer that has no usual rate
_NOT_ADAPTIVE = {
    "deterministic": "measured times decide the batch size",
    "drop_last": "what it leaves out would change in the middle of an epoch",
    "repeats": "copies of an image would pass for signal",
    "sync_bn": "an epoch's last step could not be shared evenly",
    "use_adasum": "it needs the plain sum of the gradients",
}
_NOT_EXACT = {
    "adaptive_batch": "measured times decide the batch size",
    "fp16_allreduce": "each worker would round its own part of the sum",
    "sync_bn": "BatchNorm would span as many micro-batches as there are workers",
    "use_adasum": "its result depends on how the micro-batches are shared among the workers",
}


def resolve(config: TrainConfig, defaults: Mapping[str, Any], workers: int, *, own_lr: bool) -> TrainConfig:
    """Returns the config with every derived value filled in, so that a resume keeps them, and refuses conflicts.

    `defaults` come from the data, the model and the recipe. `own_lr` says that the user's optimizer has its own rate.
    """
    asked = given(config)
    is_searched = config.lr == "auto"
    if is_searched:  # the search starts from the rate that the run would have without --lr
        del asked["lr"]
    fits_schedule = asked.keys().isdisjoint(OVERRULED_BY["fit_schedule"])
    config = regression.settled(layered([defaults, asked]), asked, own_lr=own_lr)
    config = _with_resize_mode(config, asked)
    if config.exact:
        for name, reason in _NOT_EXACT.items():
            if not is_default(config, name):
                raise InputError(f"--exact does not work with {flag(name)}: {reason}. Leave one of them out.")
    derived: dict[str, Any] = {
        "global_batch_size": config.batch_size * workers * config.batches_per_allreduce,
        "warmup_epochs": min(5, config.epochs / 10),
        "lr_per_256": None if own_lr else LR_PER_256.get(config.optimizer, _FIRST_TRY if is_searched else None),
        "shuffle": "global" if config.sampling == "balanced" else None,
        "resize_size": config.image_size and round(short_side(config.image_size) / 0.875),
    }
    stated = {
        "milestones_of": config.milestones_of
        if "milestones" in given(config)
        else config.milestones_of or GOYAL_EPOCHS,
        "fit_schedule": fits_schedule if config.fit_schedule is None else config.fit_schedule,
    }
    config = layered([derived, config.model_dump() | stated])
    if not own_lr and all(getattr(config, name) is None for name in LR_SETTINGS):
        raise InputError(f"--optimizer {config.optimizer} has no usual learning rate. Give --lr or --lr-per-256.")
    if config.sampling == "balanced" and config.shuffle == "shards":
        raise InputError("--sampling balanced draws from all shards at once. Leave out --shuffle shards.")
    if config.multi_label and config.teacher:
        raise InputError("--teacher gives each image one class, so it rules out --multi-label. Leave one of them out.")
    if config.grad_checkpointing and config.sync_bn:
        raise InputError("--grad-checkpointing would repeat the collectives of --sync-bn. Leave one of them out.")
    if config.ema_nominal_decay and "ema_decay" not in asked:
        config = config.model_copy(update={"ema_decay": _ema_decay(config)})
    if config.image_size and config.resize_size and config.resize_size < short_side(config.image_size):
        raise InputError(
            f"--resize-size {config.resize_size} is smaller than the {shown(config.image_size)} px that are cropped "
            "from it. Raise it, or lower --image-size."
        )
    if config.nesterov and not (config.momentum and config.optimizer in ("sgd", "lars")):
        config = layered([config.model_dump(), {"nesterov": False}])
    return config


def _with_resize_mode(config: TrainConfig, asked: Mapping[str, Any]) -> TrainConfig:
    """Turns the crops off for images that are kept whole, and refuses the settings of a validation crop beside that."""
    if config.resize_mode in (None, "crop") or not config.image_size:
        return layered([given(config), {"resize_mode": config.resize_mode or "crop"}])
    whole = {"resize_size": short_side(config.image_size), "squash": False}
    for name, value in whole.items():
        if asked.get(name, value) != value:
            raise InputError(
                f"{flag(name)} concerns validation's crop, and with --resize-mode {config.resize_mode} there is none. "
                "Leave it out, or give --resize-mode crop."
            )
    return layered([given(config), whole, {"min_crop_area": asked.get("min_crop_area", 1.0)}])


def with_peak(config: TrainConfig, lr: float, *, is_searched: bool = False) -> TrainConfig:
    """Returns a resolved config with this peak learning rate, in place of any other form of it."""
    return config.model_copy(update=dict.fromkeys(LR_SETTINGS) | {"lr": lr, "lr_searched": is_searched or None})


def _ema_decay(config: TrainConfig) -> float:
    """Converts --ema-nominal-decay to a decay per step, so that the average spans the same share of any run."""
    assert config.ema_nominal_decay and config.global_batch_size
    moves = (1 - config.ema_nominal_decay) * config.global_batch_size * config.ema_every / config.epochs
    return max(1 - moves, sys.float_info.min) ** (1 / config.ema_every)  # not 0, which would keep no average


def note_ineffective_settings(config: TrainConfig, notices: Notices) -> None:
    """Warns of settings that have no effect, or an unintended one, because of other settings."""
    has_rule = {
        "--loss bce": (config.loss == "bce" or config.multi_label, "bce_target_thresh", "bce_sum"),
        "--teacher": (config.teacher, "teacher_weights", "distillation", "distillation_alpha", "distillation_tau"),
        "--mixup-alpha or --cutmix-alpha": (config.mixup_alpha or config.cutmix_alpha, "mixup_prob"),
        "--layer-decay": (config.layer_decay, "layer_decay_groups"),
        "--schedule poly": (config.schedule == "poly", "poly_power"),
        "--erase-mode pixel": (config.erase_mode == "pixel", "erase_count"),
        "an optimizer like Adam": (config.optimizer != "sgd", "opt_betas", "opt_eps"),
    }
    for needed, (is_there, *names) in has_rule.items():
        for name in map(str, names):
            if not is_there and not is_default(config, name):
                notices.add(f"{flag(name)} has no effect without {needed}.")
    if config.shift and not config.small_images:
        notices.add("--shift has no effect: it is for small images, and these get random crops.")
    if config.flip_tta and (config.hflip == 0 or (config.hflip is None and config.small_images)):
        notices.add("--flip-tta scores mirror images. If the run does not train on any, add --hflip 0.5.")
    if config.class_weights == config.sampling == "balanced":
        notices.add("--class-weights and --sampling both favour the rare classes, which then count twice over.")
    if (config.warmup_epochs or 0) > config.epochs and not config.fit_schedule:
        notices.add(
            f"The warmup of {config.warmup_epochs:g} epochs outlasts the run, so the learning rate never reaches its "
            "peak. Lower --warmup-epochs."
        )
    if config.color_jitter and replaces_color_jitter(config.auto_augment):
        notices.add(f"--color-jitter has no effect beside --auto-augment {config.auto_augment}, as in timm.")


def require_adaptable(config: TrainConfig) -> None:
    """Refuses settings that conflict with --adaptive-batch, and its bounds if it is not given."""
    if not config.adaptive_batch:
        for name in ("min_batch_size", "max_batch_size"):
            if getattr(config, name):
                raise InputError(f"{flag(name)} is a bound for --adaptive-batch. Add that, or use --batch-size.")
        return
    for name, reason in _NOT_ADAPTIVE.items():
        if not is_default(config, name):
            raise InputError(f"--adaptive-batch does not work with {flag(name)}: {reason}. Leave one of them out.")
    if config.scheduler_interval == "step":
        raise InputError("With adaptive_batch the number of steps is not known. Let the scheduler step each epoch.")


def resumed(config: TrainConfig, saved: Mapping[str, Any], folder: object, notices: Notices) -> TrainConfig:
    """Merges the given settings into a saved run's, and adds a notice for each change that has an effect.

    It raises an InputError if a setting that defines the run would change.
    """
    before, asked = TrainConfig(**saved), given(config)
    for name in asked.keys() & {"mean", "std"}:
        if len({*asked[name], *getattr(before, name)}) == 1:  # one number stands for all channels
            del asked[name]
    if config.lr == "auto" and before.lr_searched:
        del asked["lr"]
    carried = {name: value for name, value in saved.items() if about(name).resume != "free"}
    if asked.keys() & _SOURCES:
        carried = {name: value for name, value in carried.items() if name not in _SOURCES}
    # Repeating one of the run's own values, as in --warmup-epochs 5, must not change how the run has used it.
    after = layered([carried, {name: saved.get(name) for name in OVERRULED_BY} | asked])
    if "milestones" in asked and "milestones_of" not in asked and after.milestones_of not in (None, after.epochs):
        raise InputError(
            f"{folder} holds a run whose milestones move in proportion to its length. "
            "Leave out --milestones to resume it, or use another --output to start a new one."
        )
    changed = [name for name in TrainConfig.model_fields if getattr(before, name) != getattr(after, name)]
    refused = [name for name in changed if about(name).resume == "fixed" and name in asked]
    if refused:
        differences = "; ".join(f"{_shown(name, after)} (the run has {_shown(name, before)})" for name in refused)
        raise InputError(
            f"{folder} holds a run with other settings: {differences}. "
            "Use the run's values to resume it, or another --output to start a new one."
        )
    for name in changed:
        if effect := about(name).on_change:
            if name == "batch_size" and after.adaptive_batch:
                effect = "the run keeps the micro-batch that it has chosen, unless --max-batch-size is below that"
            if name == "batch_size":
                effect += "; learning rates derived from the batch size follow it"
            notices.add(f"{flag(name)} was {getattr(before, name)} and is now {getattr(after, name)}: {effect}.")
    if "batches_per_allreduce" in changed:
        notices.add(f"--batches-per-allreduce has no effect: the global batch stays {after.global_batch_size}.")
    return after


def _shown(name: str, config: TrainConfig) -> str:
    """Formats a setting as a flag and its value for a message, in whichever of its alternative forms the
    config uses.
    """
    spellings = next((names for names in ALTERNATIVES if name in names), (name,))
    for spelling in spellings:
        value = getattr(config, spelling)
        if value is not None:
            return f"{flag(spelling)} {shown(value) if name == 'image_size' else show(value)}"
    return "its optimizer's own learning rates" if name in LR_SETTINGS else f"no {flag(name)}"


def show(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(show, value)) or "none"
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def require_same(configs: Sequence[TrainConfig]) -> None:
    """Refuses a job whose workers were started with different settings."""
    for rank, config in enumerate(configs):
        for name in TrainConfig.model_fields:
            if not about(name).per_host and getattr(config, name) != getattr(configs[0], name):
                raise InputError(
                    f"Worker {rank} was started with {_shown(name, config)}, but worker 0 with "
                    f"{_shown(name, configs[0])}. Start all workers with the same settings."
                )
