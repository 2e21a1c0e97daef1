"""Translates the flags of DeiT's and ConvNeXt's main.py, which are both built from timm's parts."""

from typing import Any

from hvdtrain.cli.scripts import timm
from hvdtrain.cli.scripts.script import Arguments, Rule, Script, Settings, device
from hvdtrain.data.decoding.sizes import short_side


def _sizes(given: Arguments) -> Settings:
    size = given.get("image_size") or given["input_size"]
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
    """Returns DeiT's default learning rate, 5e-4 at a batch of 512, unless --lr gives the peak rate itself."""
    return {"lr_per_256": 5e-4 / 2} if given["lr"] is None else {"lr": given["lr"]}


# fmt: off
_RENAMED: dict[str, tuple[str, Any]] = {
    "batch_size": ("batch_size", 64), "epochs": ("epochs", 300), "opt_eps": ("opt_eps", 1e-8),
    "clip_grad": ("clip_grad_norm", None), "weight_decay": ("weight_decay", 0.05),
    "smoothing": ("label_smoothing", 0.1), "train_interpolation": ("train_interpolation", "bicubic"),
    "mixup": ("mixup_alpha", 0.8), "cutmix": ("cutmix_alpha", 1.0), "data_path": ("data", None),
    "output_dir": ("output", None), "finetune": ("weights", ""),
    "num_workers": ("loader_workers", None),
}
_COMBINED = {
    "input_size": 224, "opt": "adamw", "momentum": 0.9, "color_jitter": 0.4, "aa": "rand-m9-mstd0.5-inc1",
    "reprob": 0.25, "remode": "pixel", "recount": 1, "device": "cuda",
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
    "resplit": False, "cutmix_minmax": None, "mixup_mode": "batch", "data_set": "IMNET", "resume": "", "start_epoch": 0,
    "eval": False,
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
    },
    rules=(
        *_RULES,
        (("drop",), timm.model_arguments),
        (("sched", "decay_epochs"), timm.schedule),
        (("lr",), _deit_lr),
        (("no_repeated_aug",), lambda given: {"repeats": 1 if given["no_repeated_aug"] else 3}),
        (("distillation_type", "teacher_model", "teacher_path"), _teacher),
    ),
    unsupported=_UNSUPPORTED | {"lr_noise": None, "ThreeAugment": False, "src": False, "bce_loss": False},
    idle=_IDLE | {"no_model_ema": True, "repeated_aug": True, "dist_eval": True, "no_pin_mem": False},
    built_in=_BUILT_IN | {"sched_on_updates": False, "warmup_prefix": False},
    aliases={"job_dir": "output_dir"},
)

CONVNEXT = Script(
    "ConvNeXt's main.py",
    renamed=_RENAMED | {
        "drop_path": ("drop_path", 0.0), "update_freq": ("batches_per_allreduce", 1), "lr": ("lr", 4e-3),
        "min_lr": ("min_lr", 1e-6), "warmup_epochs": ("warmup_epochs", 20), "nb_classes": ("num_classes", None),
        "eval_data_path": ("val_dir", None),
    },
    combined=_COMBINED | {
        "model": "convnext_tiny", "model_ema": False, "model_ema_decay": 0.9999, "crop_pct": None, "use_amp": False,
    },
    rules=(*_RULES, (("use_amp",), lambda given: {"precision": "auto" if given["use_amp"] else "fp32"})),
    unsupported=_UNSUPPORTED | {
        "layer_scale_init_value": 1e-6, "weight_decay_end": None, "warmup_steps": -1, "head_init_scale": 1.0,
        "imagenet_default_mean_and_std": True, "disable_eval": False,
    },
    idle=_IDLE | {
        "model_ema_eval": True, "dist_eval": True, "auto_resume": True, "save_ckpt_freq": 1, "save_ckpt_num": 3,
    },
    built_in=_BUILT_IN | {"schedule": "cosine", "warmup_start_lr": 0},
    aliases={"job_dir": "output_dir"},
)
# fmt: on
