"""Translates the flags of train.py in torchvision's classification reference."""

import math

from hvdtrain.cli.scripts.script import NOTICE, Arguments, Script, Settings, device, refusal

_OPTIMIZERS: dict[str, Settings] = {
    "sgd": {"optimizer": "sgd", "nesterov": False},
    "sgd_nesterov": {"optimizer": "sgd", "nesterov": True},
    "adamw": {"optimizer": "adamw", "momentum": 0.9},  # The script does not take its first beta from --momentum.
    "rmsprop": {"optimizer": "timm:rmsprop", "opt_eps": 0.0316},
}


def _optimizer(given: Arguments) -> Settings:
    name = given["opt"].lower()
    if name not in _OPTIMIZERS:
        raise refusal("opt", name, ", ".join(_OPTIMIZERS))
    return _OPTIMIZERS[name]


def _bias_decay(given: Arguments) -> Settings:
    """Tells the user where the biases of normalisation layers get another weight decay than in the script."""
    of_norms = given["weight_decay"] if given["norm_weight_decay"] is None else given["norm_weight_decay"]
    if given["bias_weight_decay"] in (None, of_norms):
        return {}
    notice = f"The biases of normalisation layers get the weight decay of those layers, {of_norms:g}."
    return {NOTICE: f"{notice} torchvision's reference would give them --bias-weight-decay."}


def _warmup(given: Arguments) -> Settings:
    if not given["lr_warmup_epochs"]:
        return {"warmup_epochs": 0}
    if given["lr_warmup_method"] != "linear":
        raise refusal("lr_warmup_method", given["lr_warmup_method"], "--lr-warmup-method linear")
    return {"warmup_epochs": given["lr_warmup_epochs"], "warmup_start_factor": given["lr_warmup_decay"]}


def _schedule(given: Arguments) -> Settings:
    kind, warmup = given["lr_scheduler"].lower(), given["lr_warmup_epochs"]
    if kind == "cosineannealinglr":
        return {"schedule": "cosine", "min_lr": given["lr_min"]}
    if kind not in ("steplr", "exponentiallr"):
        raise refusal("lr_scheduler", kind, "steplr, cosineannealinglr or exponentiallr")
    every = given["lr_step_size"] if kind == "steplr" else 1
    milestones = [warmup + every * number for number in range(1, math.ceil((given["epochs"] - warmup) / every))]
    return {"schedule": "step", "milestones": milestones, "decay_rate": given["lr_gamma"]}


def _ema(given: Arguments) -> Settings:
    if not given["model_ema"]:
        return {"ema_decay": 0}
    return {"ema_nominal_decay": given["model_ema_decay"], "ema_every": given["model_ema_steps"]}


# fmt: off
TORCHVISION = Script(
    "torchvision's reference",
    renamed={
        "data_path": ("data", None), "model": ("arch", "resnet18"), "batch_size": ("batch_size", 32),
        "epochs": ("epochs", 90), "workers": ("loader_workers", None), "lr": ("lr", 0.1),
        "weight_decay": ("weight_decay", 1e-4), "output_dir": ("output", None), "ra_magnitude": ("rand_magnitude", 9),
        "use_deterministic_algorithms": ("deterministic", False), "val_resize_size": ("resize_size", 256),
        "val_crop_size": ("image_size", 224), "train_crop_size": ("train_size", 224),
    },
    combined={
        "device": "cuda", "opt": "sgd", "lr_scheduler": "steplr", "lr_warmup_epochs": 0, "lr_warmup_method": "constant",
        "lr_warmup_decay": 0.01, "lr_step_size": 30, "lr_gamma": 0.1, "lr_min": 0.0, "amp": False, "model_ema": False,
        "model_ema_steps": 32, "model_ema_decay": 0.99998, "ra_sampler": False, "ra_reps": 3, "momentum": 0.9,
        "norm_weight_decay": None, "bias_weight_decay": None,
    },
    rules=(
        (("device",), device),
        (("opt",), _optimizer),
        (("bias_weight_decay",), _bias_decay),
        (("lr_warmup_epochs", "lr_warmup_method", "lr_warmup_decay"), _warmup),
        (("lr_scheduler", "lr_step_size", "lr_gamma", "lr_min"), _schedule),
        (("amp",), lambda given: {"precision": "auto" if given["amp"] else "fp32"}),
        (("model_ema", "model_ema_steps", "model_ema_decay"), _ema),
        (("ra_sampler", "ra_reps"), lambda given: {"repeats": given["ra_reps"] if given["ra_sampler"] else 1}),
    ),
    unsupported={"resume": "", "start_epoch": 0, "test_only": False, "augmix_severity": 3},
    idle={"cache_dataset": False, "world_size": 1, "dist_url": "env://", "backend": "PIL", "use_v2": False},
    built_in={"sched_on_updates": False},
    aliases={"j": "workers"},
)
# fmt: on
