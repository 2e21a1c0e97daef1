"""Translates the flags of timm's train.py, as of timm 1.0.32."""

import math
import os
from typing import Any

from hvdtrain.cli.scripts.script import NOTICE, Arguments, Script, Settings, device, refusal
from hvdtrain.data.augmentation.policies import replaces_color_jitter
from hvdtrain.data.decoding.sizes import short_side, size_of
from hvdtrain.errors import InputError
from hvdtrain.system.address import is_address

_OF_THE_MODEL = {
    "drop": "drop_rate",
    "drop_block": "drop_block_rate",
    "gp": "global_pool",
    "bn_momentum": "bn_momentum",
    "bn_eps": "bn_eps",
}
# These models have a dropout of 0.2 by default, which the script's default of --drop 0 turns off.
_HAVE_DROPOUT = ("ghostnet", "repghostnet", "rexnet", "legacy_se")
# If a split has no folder of its own name, timm takes the first of the same kind that exists.
_SYNONYMS = (("train", "training"), ("val", "valid", "validation", "eval", "evaluation"))


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def model_arguments(given: Arguments) -> Settings:
    named = [f"{ours}={given[name]!r}" for name, ours in _OF_THE_MODEL.items() if given.get(name)]
    arguments = [*named, *as_list(given.get("model_kwargs", []))]
    if given["model"].startswith(_HAVE_DROPOUT) and not any(x.startswith("drop_rate=") for x in arguments):
        arguments.append("drop_rate=0.0")
    return {"model_kwargs": arguments or None}


def optimizer(given: Arguments) -> Settings:
    """Translates timm's --opt. There `sgd` has Nesterov momentum, and `momentum` is plain SGD with momentum."""
    name = given["opt"].lower()
    if name in ("sgd", "nesterov", "momentum"):
        return {"optimizer": "sgd", "nesterov": name != "momentum", "momentum": given["momentum"]}
    if name in ("adamw", "lamb"):  # timm does not take their first beta from --momentum
        return {"optimizer": name, "momentum": 0.9}
    return {"optimizer": f"timm:{name}", "momentum": given["momentum"]}


def augmentation(given: Arguments) -> Settings:
    policy = "rand-m10" if given["aa"] == "rand" else given["aa"] or "none"
    if policy == "augmix" or policy.startswith("augmix-"):
        raise refusal("aa", policy, "RandAugment or AutoAugment")
    return {"auto_augment": policy, "color_jitter": 0 if replaces_color_jitter(policy) else given["color_jitter"]}


def erasing(given: Arguments) -> Settings:
    if not given["reprob"]:
        return {"random_erase": 0}
    if given["remode"] != "pixel":
        raise refusal("remode", given["remode"], "pixel, or our own --random-erase for the mean colour")
    return {"random_erase": given["reprob"], "erase_mode": "pixel", "erase_count": given["recount"]}


def schedule(given: Arguments) -> Settings:
    kind, later = given["sched"], given["warmup_epochs"] if given.get("warmup_prefix") else 0
    if kind == "cosine":
        return {"schedule": "cosine", "min_lr": given["min_lr"]}
    if kind == "none":
        return {"schedule": "constant", "warmup_epochs": 0}
    if kind == "constant":
        return {"schedule": "constant"}
    if kind == "step":
        every = given["decay_epochs"]
        milestones = [every * number for number in range(1, math.ceil(given["epochs"] / every))]
    elif kind == "multistep" and "decay_milestones" in given:
        early = 0 if given["sched_on_updates"] else 1  # stepping by epochs, timm decays one epoch before each
        milestones = [max(0, x - early) for x in as_list(given["decay_milestones"])]
    else:
        raise refusal("sched", kind, "cosine, step, multistep, constant or none")
    milestones = [later + epoch for epoch in milestones]
    # timm's step schedules ignore --min-lr.
    return {"schedule": "step", "milestones": milestones, "decay_rate": given["decay_rate"], "min_lr": 0}


def _epochs(given: Arguments) -> Settings:
    """Returns the length of the run. With --warmup-prefix, timm adds the warmup to --epochs."""
    if not (given["warmup_prefix"] and given["warmup_epochs"]):
        return {"epochs": given["epochs"]}
    total = given["epochs"] + math.ceil(given["warmup_epochs"])
    return {"epochs": total, NOTICE: f"--warmup-prefix adds the warmup to --epochs, so the run has {total} epochs."}


def _loss(given: Arguments) -> Settings:
    """Chooses the loss. timm's --bce-loss is its older spelling of --loss bce."""
    if given["loss"] or not given["bce_loss"]:
        return {"loss": given["loss"] or "ce"}
    if given["mixup"] or given["cutmix"] or given["smoothing"]:
        return {"loss": "bce"}
    notice = "The loss is BCE. Up to 1.0.30, timm ignored --bce-loss without mixup, CutMix or smoothing."
    return {"loss": "bce", NOTICE: f"{notice} To repeat such a run, give --loss ce."}


def _task(given: Arguments) -> Settings:
    if given["task"] != "classification":
        raise refusal("task", given["task"], "our own --multi-label, with a label file")
    return {}


def _weights(given: Arguments) -> Settings:
    """Translates the starting weights. timm takes a file's averaged ones, and drops the head of --pretrained-path."""
    if given["initial_checkpoint"]:
        return {"weights": given["initial_checkpoint"], "ema": "if-saved"}
    if not given["pretrained_path"]:
        return {}
    if not given["pretrained"]:
        raise InputError("timm ignores --pretrained-path without --pretrained. Add that, or leave the path out.")
    return {"weights": given["pretrained_path"], "ema": "if-saved", "new_head": True}


def _lr(given: Arguments) -> Settings:
    if given["lr"] is not None:
        return {"lr": given["lr"]}
    is_adaptive = any(part in given["opt"].lower() for part in ("ada", "lamb"))
    scaling = given["lr_base_scale"] or ("sqrt" if is_adaptive else "linear")
    ratio = (256 / given["lr_base_size"]) ** (0.5 if scaling == "sqrt" else 1)
    return {"lr_per_256": given["lr_base"] * ratio, "lr_scaling": scaling}


def _sizes(given: Arguments) -> Settings:
    from hvdtrain.models.catalogue import timm_settings

    size, channels = given["img_size"], given["in_chans"]
    if given["input_size"]:
        of_shape, height, width = given["input_size"]
        size, channels = size_of(height, width), channels or of_shape
    size = given.get("image_size") or size
    if not given["crop_pct"]:
        return {"image_size": size, "channels": channels}
    size = size or timm_settings(f"timm:{given['model']}", "--model").input_size[-1]
    return {"image_size": size, "channels": channels, "resize_size": math.floor(short_side(size) / given["crop_pct"])}


def _crop_area(given: Arguments) -> Settings:
    least, most = given["scale"]
    if most != 1:
        raise refusal("scale", f"{least} {most}", "1.0 as its second value")
    return {"min_crop_area": least}


def _data(given: Arguments) -> Settings:
    """Translates timm's data folder and split names. With the usual names, hvdtrain finds the splits by itself."""
    root, train, val = (given["data_dir"] or given["data"]), given["train_split"], given["val_split"]
    if train == "train" and val in ("val", "validation"):
        return {"data": root}
    if not root:
        raise InputError("--train-split and --val-split name folders inside --data-dir. Give that too.")
    if val:
        return {"train_dir": _split_folder(root, train), "val_dir": _split_folder(root, val)}
    folder = _split_folder(root, train)
    has_only_classes = train == "train" and not is_address(root) and not os.path.exists(folder)
    return without_validation(root if has_only_classes else folder, "--val-split ''")


def _split_folder(root: str, split: str) -> str:
    synonyms = next((names for names in _SYNONYMS if split in names), ())
    existing = (name for name in (split, *synonyms) if os.path.exists(os.path.join(root, name)))
    return os.path.join(root, next(existing, "val" if split == "validation" else split))


def without_validation(folder: str, flag: str) -> Settings:
    """Returns the settings that train on all images in a folder and validate on none, as a script's `flag` asks."""
    return {"train_dir": folder, "hold_out": 0, NOTICE: f"With {flag}, the run is not validated and has no best.pt."}


def _precision(given: Arguments) -> Settings:
    if not (given["amp"] or given["native_amp"] or given["apex_amp"]):
        return {"precision": "fp32"}
    return {"precision": "bf16" if given["amp_dtype"] == "bfloat16" else "auto"}


def _metric(given: Arguments) -> Settings:
    return {"best_metric": {"top1": None, "top5": "acc5"}.get(given["eval_metric"], given["eval_metric"])}


def _output(given: Arguments) -> Settings:
    folder, name = given["output"], given["experiment"]
    return {"output": os.path.join(folder or "output/train", str(name)) if name else folder}


# fmt: off
TIMM = Script(
    "timm's train.py",
    renamed={
        "class_map": ("classes", ""), "target_key": ("label_column", None), "num_classes": ("num_classes", None),
        "pretrained": ("pretrained", False), "mean": ("mean", None), "std": ("std", None),
        "interpolation": ("interpolation", ""), "batch_size": ("batch_size", 128),
        "validation_batch_size": ("val_batch_size", None), "grad_accum_steps": ("batches_per_allreduce", 1),
        "opt_eps": ("opt_eps", None), "opt_betas": ("opt_betas", None), "opt_kwargs": ("opt_kwargs", None),
        "weight_decay": ("weight_decay", 2e-5), "clip_grad": ("clip_grad_norm", None),
        "layer_decay": ("layer_decay", None), "sched_on_updates": ("sched_on_updates", False),
        "warmup_lr": ("warmup_start_lr", 1e-5), "epochs": ("epochs", 300), "warmup_epochs": ("warmup_epochs", 5),
        "warmup_prefix": ("warmup_prefix", False), "hflip": ("hflip", 0.5), "vflip": ("vflip", 0.0),
        "bce_sum": ("bce_sum", False), "bce_target_thresh": ("bce_target_thresh", None),
        "mixup": ("mixup_alpha", 0.0), "cutmix": ("cutmix_alpha", 0.0), "mixup_prob": ("mixup_prob", 1.0),
        "mixup_switch_prob": ("mixup_switch_prob", 0.5), "smoothing": ("label_smoothing", 0.1),
        "train_interpolation": ("train_interpolation", "random"), "drop_path": ("drop_path", None),
        "sync_bn": ("sync_bn", False), "seed": ("seed", 42), "log_interval": ("log_every", 50),
        "val_interval": ("validate_every", 1), "workers": ("loader_workers", None),
        "grad_checkpointing": ("grad_checkpointing", False),
    },
    combined={
        "data": None, "data_dir": None, "train_split": "train", "val_split": "validation", "model": "resnet50",
        "initial_checkpoint": "", "pretrained_path": None, "img_size": None, "input_size": None, "crop_pct": None,
        "drop": 0.0, "drop_block": None, "gp": None, "bn_momentum": None, "bn_eps": None, "model_kwargs": [],
        "channels_last": False, "torchcompile": None, "device": "cuda", "amp": False, "native_amp": False,
        "apex_amp": False, "amp_dtype": "float16", "opt": "sgd", "momentum": 0.9, "sched": "cosine", "min_lr": 0.0,
        "lr": None, "lr_base": 0.1, "lr_base_size": 256, "lr_base_scale": "", "decay_milestones": [90, 180, 270],
        "decay_epochs": 90, "decay_rate": 0.1, "scale": [0.08, 1.0], "color_jitter": 0.4, "aa": None, "aug_repeats": 0,
        "bce_loss": False, "reprob": 0.0, "remode": "pixel", "recount": 1, "model_ema": False,
        "model_ema_decay": 0.9998, "recovery_interval": 0, "output": "", "experiment": "", "eval_metric": "top1",
        "log_wandb": False, "wandb_project": None, "in_chans": None, "loss": None, "task": "classification",
    },
    rules=(
        (("data", "data_dir", "train_split", "val_split"), _data),
        (("model",), lambda given: {"arch": f"timm:{given['model']}"}),
        (("initial_checkpoint", "pretrained_path"), _weights),
        (("img_size", "input_size", "in_chans", "crop_pct"), _sizes),
        (("model_kwargs", *_OF_THE_MODEL), model_arguments),
        (("channels_last",), lambda given: {"channels_last": given["channels_last"] or None}),
        (("torchcompile",), lambda given: {"compile": bool(given["torchcompile"])}),
        (("device",), device),
        (("amp", "native_amp", "apex_amp", "amp_dtype"), _precision),
        (("opt",), optimizer),
        (("sched", "decay_milestones", "decay_epochs"), schedule),
        (("epochs", "warmup_prefix"), _epochs),
        (("lr", "lr_base", "lr_base_size", "lr_base_scale"), _lr),
        (("scale",), _crop_area),
        (("aa",), augmentation),
        (("aug_repeats",), lambda given: {"repeats": given["aug_repeats"] or 1}),
        (("bce_loss", "loss"), _loss),
        (("task",), _task),
        (("reprob", "remode", "recount"), erasing),
        (("model_ema", "model_ema_decay"), lambda given: {"ema_decay": given["model_ema"] * given["model_ema_decay"]}),
        (("recovery_interval",), lambda given: {"checkpoint_every": given["recovery_interval"] or None}),
        (("output", "experiment"), _output),
        (("eval_metric",), _metric),
        (("log_wandb", "wandb_project"),
            lambda given: {"wandb": (given["wandb_project"] or "timm") if given["log_wandb"] else None}),
    ),
    unsupported={
        "dataset": "", "train_num_samples": None, "val_num_samples": None, "dataset_download": False,
        "input_img_mode": None, "input_key": None, "dataset_trust_remote_code": False, "resume": "",
        "no_resume_opt": False, "head_init_scale": None, "head_init_bias": None, "model_dtype": None,
        "device_modules": None, "clip_mode": "norm",
        "layer_decay_min_scale": 0, "layer_decay_no_opt_scale": None, "lr_noise": None, "lr_cycle_mul": 1.0,
        "lr_cycle_limit": 1, "lr_k_decay": 1.0, "epoch_repeats": 0.0, "start_epoch": 0, "cooldown_epochs": 0,
        "no_aug": False, "train_crop_mode": "rrc", "ratio": [3 / 4, 4 / 3], "color_jitter_prob": None,
        "grayscale_prob": 0, "gaussian_blur_prob": 0, "aug_splits": 0, "jsd_loss": False, "bce_pos_weight": None,
        "resplit": False, "cutmix_minmax": None, "mixup_mode": "batch", "mixup_off_epoch": 0, "drop_connect": 0,
        "split_bn": False, "model_ema_warmup": False, "tta": 0, "naflex_loader": False, "kd_model_name": None,
        "train_img_sizes": None, "train_batches_per_epoch": None, "stop_epoch": None,
    },
    idle={
        "fuser": "", "fast_norm": False, "torchscript": False, "torchcompile_mode": None, "aot_autograd": False,
        "amp_impl": "native", "no_ddp_bb": False, "synchronize_step": False, "local_rank": 0, "lr_noise_pct": 0.67,
        "lr_noise_std": 1.0, "lr_cycle_decay": 0.5, "patience_epochs": 10, "dist_bn": "reduce",
        "model_ema_force_cpu": False, "worker_seeding": "all", "checkpoint_hist": 10, "save_images": False,
        "pin_mem": False, "no_prefetcher": False, "use_multi_epochs_loader": False, "wandb_tags": [],
        "wandb_resume_id": "", "naflex_train_seq_lens": [128, 256, 576, 784, 1024], "naflex_max_seq_len": 576,
        "naflex_patch_sizes": None, "naflex_patch_size_probs": None, "naflex_loss_scale": "linear",
        "kd_distill_type": "logit", "kd_loss_type": "kl", "distill_loss_weight": None, "task_loss_weight": None,
        "kd_temperature": 4.0, "kd_student_feature_dim": None, "kd_teacher_feature_dim": None,
        "kd_token_distill_type": "soft", "naflex_patchify_channels_first": False, "train_batch_sizes": None,
        "train_size_probs": None, "train_size_schedule": "constant", "train_size_schedule_spread": 0.65,
        "train_size_random_mix": 0.1, "variable_batch_loss_scale": "none", "lr_decay_fn": None,
        "lr_stable_timescale": None, "save_epochs": [], "target_format": None, "multilabel_threshold": 0.5,
        "persistent_workers": True, "no_persistent_workers": False,
    },
    built_in={"weight_decay_on": "matrices"},
    aliases={
        "j": "workers", "vb": "validation_batch_size", "dr": "decay_rate", "d": "dataset",
        "train_steps_per_epoch": "train_batches_per_epoch",
    },
    idle_families=(
        # These concern logging, saving and speed.
        "(wandb|tensorboard|log|save|profile|torchcompile|ddp|pin|prefetch)_.*",
        # These adjust a loader, a teacher, a loss or a noise that is refused if it is turned on.
        "(naflex|train_size|kd|multilabel|asl|poly|twoway|db|lr_noise)_.*", ".*weight_(power|beta|max)",
    ),
)
# fmt: on
