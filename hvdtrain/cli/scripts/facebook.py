"""Translates the flags of DeiT's and ConvNeXt's main.py, which are both built from timm's parts."""

import os
from typing import Any

from hvdtrain.cli.scripts import timm
from hvdtrain.cli.scripts.script import NOTICE, Arguments, Rule, Script, Settings, device, refusal
from hvdtrain.data.decoding.sizes import short_side
from hvdtrain.errors import InputError


def _sizes(given: Arguments) -> Settings:
    size = given.get("image_size") or given["input_size"]
    if short_side(given["input_size"]) <= 32:  # Both scripts shift and flip such images, and do not crop them.
        return {"image_size": size, "resize_size": short_side(size), "small_images": True, "hflip": 0.5, "shift": 4}
    if "crop_pct" in given and short_side(size) >= 384:  # ConvNeXt's script does not crop images of this size
        return {"image_size": size, "resize_size": short_side(size), "squash": True}
    return {
        "image_size": size,
        "resize_size": int(short_side(size) / (given.get("crop_pct") or given.get("eval_crop_ratio", 0.875))),
    }


def _teacher(given: Arguments) -> Settings:
    if given["distillation_type"] == "none":
        return {}
    teacher = {"teacher": f"timm:{given['teacher_model']}", "teacher_weights": given["teacher_path"]}
    return teacher | {"distillation": given["distillation_type"]}


def _deit_lr(given: Arguments) -> Settings:
    """Translates the learning rate. DeiT's is for a batch of 512, or with --unscale-lr the peak itself, as ours is."""
    lr = given["lr"]
    if given["unscale_lr"]:
        return {"lr": 5e-4 if lr is None else lr}
    if lr is None:
        return {"lr_per_256": 5e-4 / 2}
    if lr == "auto":
        return {"lr": lr}
    notice = "--lr is the peak itself, but DeiT's script would multiply it by the global batch / 512."
    return {"lr": lr, NOTICE: f"{notice} For that, give --lr-per-256 {lr / 2:g} in its place."}


def _deit_data(given: Arguments) -> Settings:
    if given["data_set"] != "IMNET":
        raise refusal("data_set", given["data_set"], "--data with a folder, or with a name such as cifar100")
    return {"data": given["data_path"]}


def _convnext_data(given: Arguments) -> Settings:
    """Translates ConvNeXt's data. With --data_set image_folder, --data_path holds the training classes themselves."""
    path, is_one_split = given["data_path"], given["data_set"] == "image_folder"
    if not (is_one_split or given["disable_eval"]):
        return _deit_data(given) | {"val_dir": given["eval_data_path"]}
    if not path:
        raise InputError("--data-set image_folder and --disable-eval need --data-path. Give that too.")
    folder = path if is_one_split else os.path.join(_deit_data(given)["data"], "train")
    if given["disable_eval"]:
        return timm.without_validation(folder, "--disable-eval")
    return {"train_dir": folder, "val_dir": given["eval_data_path"]}


def _convnext_arguments(given: Arguments) -> Settings:
    """Translates the flags that ConvNeXt's script hands to the model's constructor."""
    arguments = []
    if given["head_init_scale"] != 1:
        arguments.append(f"head_init_scale={float(given['head_init_scale'])}")
    if given["layer_scale_init_value"] != 1e-6:  # With 0, the blocks have no layer scale.
        arguments.append(f"ls_init_value={float(given['layer_scale_init_value']) or None}")
    return {"model_kwargs": [*arguments, *given.get("model_kwargs", ())] or None}


def _layer_decay(given: Arguments) -> Settings:
    return {} if given["layer_decay"] == 1 else {"layer_decay_groups": "convnext"}


def _model_key(given: Arguments) -> Settings:
    """Translates --model_key, which lists the parts of the --finetune file that may be loaded, the best first."""
    first, *others = given["model_key"].split("|")
    if first == "model_ema":
        return {"ema": "if-saved" if others else True}
    if first not in ("model", "module", "state_dict"):
        raise refusal("model_key", given["model_key"], "model or model_ema")
    return {}


def _statistics(given: Arguments) -> Settings:
    return {} if given["imagenet_default_mean_and_std"] else {"mean": 0.5, "std": 0.5}


# fmt: off
_RENAMED: dict[str, tuple[str, Any]] = {
    "batch_size": ("batch_size", 64), "epochs": ("epochs", 300), "opt_eps": ("opt_eps", 1e-8),
    "clip_grad": ("clip_grad_norm", None), "weight_decay": ("weight_decay", 0.05),
    "smoothing": ("label_smoothing", 0.1), "train_interpolation": ("train_interpolation", "bicubic"),
    "mixup": ("mixup_alpha", 0.8), "cutmix": ("cutmix_alpha", 1.0), "output_dir": ("output", None),
    "finetune": ("weights", ""), "num_workers": ("loader_workers", None),
}
_COMBINED = {
    "input_size": 224, "opt": "adamw", "momentum": 0.9, "color_jitter": 0.4, "aa": "rand-m9-mstd0.5-inc1",
    "reprob": 0.25, "remode": "pixel", "recount": 1, "device": "cuda", "data_path": None, "data_set": "IMNET",
}
_RULES: tuple[Rule, ...] = (
    (("model",), lambda given: {"arch": f"timm:{given['model']}"}),
    (("input_size", "crop_pct", "eval_crop_ratio"), _sizes),
    (("opt",), timm.optimizer),
    (("aa",), timm.augmentation),
    (("reprob", "remode", "recount"), timm.erasing),
    (("model_ema", "model_ema_decay"), lambda given: {"ema_decay": given["model_ema"] * given["model_ema_decay"]}),
    (("device",), device),
)
_UNSUPPORTED = {
    "resplit": False, "cutmix_minmax": None, "mixup_mode": "batch", "resume": "", "start_epoch": 0, "eval": False,
}
_IDLE = {"model_ema_force_cpu": False, "pin_mem": True, "world_size": 1, "dist_url": "env://"}
_BUILT_IN = {
    "weight_decay_on": "matrices", "interpolation": "bicubic", "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}

DEIT = Script(
    "DeiT's main.py",
    renamed=_RENAMED | {
        "drop_path": ("drop_path", 0.1), "warmup_lr": ("warmup_start_lr", 1e-6), "warmup_epochs": ("warmup_epochs", 5),
    },
    # DeiT's script keeps an EMA by default but never scores it, so here the default is off.
    combined=_COMBINED | {
        "model": "deit_base_patch16_224", "drop": 0.0, "model_ema": False, "model_ema_decay": 0.99996,
        "sched": "cosine", "lr": None, "min_lr": 1e-5, "decay_epochs": 30, "decay_rate": 0.1, "eval_crop_ratio": 0.875,
        "no_repeated_aug": False, "distillation_type": "none", "teacher_model": "regnety_160", "teacher_path": "",
        "color_jitter": 0.3, "unscale_lr": False,
    },
    rules=(
        *_RULES,
        (("drop",), timm.model_arguments),
        (("sched", "decay_epochs"), timm.schedule),
        (("lr", "unscale_lr"), _deit_lr),
        (("data_path", "data_set"), _deit_data),
        (("no_repeated_aug",), lambda given: {"repeats": 1 if given["no_repeated_aug"] else 3}),
        (("distillation_type", "teacher_model", "teacher_path"), _teacher),
    ),
    unsupported=_UNSUPPORTED | {
        "lr_noise": None, "ThreeAugment": False, "src": False, "bce_loss": False, "no_train_mode": False,
        "attn_only": False, "cosub": False,
    },
    # DeiT's script ignores the longer run that timm's scheduler asks for, so --cooldown-epochs does nothing there.
    idle=_IDLE | {
        "no_model_ema": True, "repeated_aug": True, "dist_eval": True, "no_pin_mem": False, "train_mode": True,
        "distributed": False, "cooldown_epochs": 10, "patience_epochs": 10, "lr_noise_pct": 0.67, "lr_noise_std": 1.0,
        "inat_category": "name",
    },
    built_in=_BUILT_IN | {"sched_on_updates": False, "warmup_prefix": False},
    aliases={"job_dir": "output_dir", "dr": "decay_rate"},
)

CONVNEXT = Script(
    "ConvNeXt's main.py",
    renamed=_RENAMED | {
        "drop_path": ("drop_path", 0.0), "update_freq": ("batches_per_allreduce", 1), "lr": ("lr", 4e-3),
        "min_lr": ("min_lr", 1e-6), "warmup_epochs": ("warmup_epochs", 20), "nb_classes": ("num_classes", None),
    },
    combined=_COMBINED | {
        "model": "convnext_tiny", "model_ema": False, "model_ema_decay": 0.9999, "crop_pct": None, "use_amp": False,
        "eval_data_path": None, "disable_eval": False, "head_init_scale": 1.0, "layer_scale_init_value": 1e-6,
        "layer_decay": 1.0, "model_key": "model|module", "imagenet_default_mean_and_std": True,
    },
    rules=(
        *_RULES,
        (("use_amp",), lambda given: {"precision": "auto" if given["use_amp"] else "fp32"}),
        (("data_path", "data_set", "eval_data_path", "disable_eval"), _convnext_data),
        (("head_init_scale", "layer_scale_init_value"), _convnext_arguments),
        (("layer_decay",), _layer_decay),
        (("model_key",), _model_key),
        (("imagenet_default_mean_and_std",), _statistics),
    ),
    unsupported=_UNSUPPORTED | {"weight_decay_end": None, "warmup_steps": -1, "model_prefix": ""},
    idle=_IDLE | {
        "model_ema_eval": True, "dist_eval": True, "auto_resume": True, "save_ckpt": True, "save_ckpt_freq": 1,
        "save_ckpt_num": 3, "dist_on_itp": False,
    },
    built_in=_BUILT_IN | {"schedule": "cosine", "warmup_start_lr": 0},
    aliases={"job_dir": "output_dir"},
)
# fmt: on
