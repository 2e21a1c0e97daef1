"""Other scripts' command lines and files."""

import shlex
from pathlib import Path

import pytest
import timm.scheduler
import torch
import yaml

from hvdtrain import InputError
from hvdtrain.cli import main
from hvdtrain.cli.parsing import parse_config
from hvdtrain.config.schema import given, part
from hvdtrain.schedule import Schedule, ScheduleSettings, peak_lr
from tests.support import jobs, pictures, recipes

# With the number of workers that each was for.
PUBLISHED = {
    "rsb-a2": (8, "/imagenet --model resnet50 --aa rand-m7-mstd0.5-inc1 --mixup .1 --cutmix 1.0 --aug-repeats 3 "
        "--remode pixel --reprob 0.0 --crop-pct 0.95 --drop-path .05 --smoothing 0.0 --bce-loss -b 256 -j 16 "
        "--opt lamb --weight-decay .02 --sched cosine --epochs 300 --lr 5e-3 --warmup-lr 1e-4 --min-lr 1e-6 "
        "--bce-target-thresh 0.2 --train-interpolation bicubic --amp --channels-last --pin-mem"),
    "deit-small": (4, "--model deit_small_patch16_224 --batch-size 256 --data-path /imagenet --output_dir /save"),
    "convnext-tiny": (8, "--model convnext_tiny --drop_path 0.1 --batch_size 128 --lr 4e-3 --update_freq 4 "
        "--model_ema true --model_ema_eval true --data_path /imagenet --output_dir /save"),
    "torchvision-v2": (8, "--model resnet50 --batch-size 128 --lr 0.5 --lr-scheduler cosineannealinglr "
        "--lr-warmup-epochs 5 --lr-warmup-method linear --auto-augment ta_wide --epochs 600 --random-erase 0.1 "
        "--weight-decay 0.00002 --norm-weight-decay 0.0 --label-smoothing 0.1 --mixup-alpha 0.2 --cutmix-alpha 1.0 "
        "--train-crop-size 176 --model-ema --val-resize-size 232 --ra-sampler --ra-reps 4 --data-path /imagenet"),
}  # fmt: skip
OF_THE_LAUNCH = {
    *("recipe", "data", "output", "seed", "loader_workers", "precision", "channels_last", "batch_size"),
    *("batches_per_allreduce", "lr", "lr_per_256"),
}
# A recipe keeps the stored orientation, and adapts to a shorter run or to small images.
ALWAYS_DIFFERENT = {"exif_rotate": (True, False), "fit_schedule": (False, True), "small_images": (False, None)}
KNOWN_DIFFERENCES = {"rsb-a2": {"resize_size": (235, 236)}, "torchvision-v2": {"sched_on_updates": (False, True)}}


def settings(line):
    return given(parse_config("train", shlex.split(line)))


def training(workers, **chosen):
    config = recipes.resolved(workers, **chosen | {"data": None})
    implied = {"hflip": config.hflip or 0.5, "train_interpolation": config.train_interpolation or config.interpolation}
    peak = round(peak_lr(part(config, ScheduleSettings))[0], 12)
    return config.model_dump(exclude=OF_THE_LAUNCH) | implied | {"peak": peak}


def differences(first, second):
    return {name: (first[name], second[name]) for name in first if first[name] != second[name]}


@pytest.mark.parametrize("recipe", PUBLISHED)
def test_a_published_command_line_is_its_recipe(recipe):
    workers, line = PUBLISHED[recipe]
    assert settings(line)["data"] == "/imagenet"
    found = differences(training(workers, **settings(line)), training(workers, recipe=recipe))
    assert found == ALWAYS_DIFFERENT | KNOWN_DIFFERENCES.get(recipe, {})


def args_yaml(**changes):
    """As timm's train.py writes it for the A2 command line: every argument, sorted, with its default if not given."""
    unset = (
        "bce_pos_weight bn_eps bn_momentum clip_grad color_jitter_prob cutmix_minmax data device_modules drop_block "
        "drop_connect gaussian_blur_prob gp grayscale_prob head_init_bias head_init_scale img_size in_chans "
        "input_img_mode input_key input_size layer_decay lr_noise mean model_dtype num_classes opt_betas opt_eps "
        "pretrained_path start_epoch std target_key torchcompile torchcompile_mode train_crop_mode train_num_samples "
        "val_num_samples validation_batch_size wandb_project"
    )
    off = (
        "bce_sum dataset_download dataset_trust_remote_code fast_norm grad_checkpointing jsd_loss log_wandb model_ema "
        "model_ema_force_cpu model_ema_warmup no_aug no_ddp_bb no_prefetcher no_resume_opt pretrained resplit "
        "save_images sched_on_updates split_bn sync_bn synchronize_step torchscript use_multi_epochs_loader "
        "warmup_prefix"
    )
    empty = "class_map dataset experiment fuser initial_checkpoint interpolation lr_base_scale output resume"
    arguments = dict.fromkeys(unset.split()) | dict.fromkeys(off.split(), False) | dict.fromkeys(empty.split(), "") | {
        "aa": "rand-m7-mstd0.5-inc1", "amp": True, "amp_dtype": "float16", "amp_impl": "native", "aug_repeats": 3.0,
        "aug_splits": 0, "batch_size": 256, "bce_loss": True, "bce_target_thresh": 0.2, "channels_last": True,
        "checkpoint_hist": 10, "clip_mode": "norm", "color_jitter": 0.4, "cooldown_epochs": 0, "crop_pct": 0.95,
        "cutmix": 1.0, "data_dir": "/imagenet", "decay_epochs": 90, "decay_milestones": [90, 180, 270],
        "decay_rate": 0.1, "device": "cuda", "dist_bn": "reduce", "drop": 0.0, "drop_path": 0.05, "epoch_repeats": 0.0,
        "epochs": 300, "eval_metric": "top1", "grad_accum_steps": 1, "hflip": 0.5, "local_rank": 0, "log_interval": 50,
        "lr": 0.005, "lr_base": 0.1, "lr_base_size": 256, "lr_cycle_decay": 0.5, "lr_cycle_limit": 1,
        "lr_cycle_mul": 1.0, "lr_k_decay": 1.0, "lr_noise_pct": 0.67, "lr_noise_std": 1.0, "min_lr": 1e-6, "mixup": 0.1,
        "mixup_mode": "batch", "mixup_off_epoch": 0, "mixup_prob": 1.0, "mixup_switch_prob": 0.5, "model": "resnet50",
        "model_ema_decay": 0.9998, "model_kwargs": {}, "momentum": 0.9, "opt": "lamb", "opt_kwargs": {},
        "patience_epochs": 10, "pin_mem": True, "ratio": [3 / 4, 4 / 3], "recount": 1, "recovery_interval": 0,
        "remode": "pixel", "reprob": 0.0, "scale": [0.08, 1.0], "sched": "cosine", "seed": 42, "smoothing": 0.0,
        "train_interpolation": "bicubic", "train_split": "train", "tta": 0, "val_split": "validation", "vflip": 0.0,
        "wandb_resume_id": "", "wandb_tags": [], "warmup_epochs": 5, "warmup_lr": 1e-4, "weight_decay": 0.02,
        "worker_seeding": "all", "workers": 16,
    }  # fmt: skip
    Path("args.yaml").write_text(yaml.safe_dump(arguments | changes, default_flow_style=False))
    return "--config args.yaml"


def test_timms_args_yaml_is_its_command_line():
    assert training(8, **settings(args_yaml())) == training(8, **settings(PUBLISHED["rsb-a2"][1]))
    line = args_yaml(
        model_kwargs={"layers": [1, 1, 1, 1], "act_layer": "gelu"}, drop=0.1, output="out", experiment="07"
    )
    found = settings(f"{line} --epochs 7 --smoothing 0.2 --weight-decay 0.5")
    assert [found[name] for name in ("epochs", "label_smoothing", "weight_decay", "output")] == [7, 0.2, 0.5, "out/07"]
    assert found["model_kwargs"] == ("act_layer='gelu'", "drop_rate=0.1", "layers=[1, 1, 1, 1]")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"jsd_loss": True, "aug_splits": 3}, "--aug-splits, --jsd-loss of timm's"),
        ({"cooldown_epochs": 10}, "--cooldown-epochs"),
        ({"of_a_fork": 3}, "--of-a-fork"),
        ({"sched": "plateau"}, "--sched plateau"),
        ({"scale": [0.1, 0.9]}, "--scale 0.1 0.9"),
        ({"scale": 0.1}, "--scale 0.1 is not what"),
        ({"resume": "last.pth.tar"}, "--weights"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(changes, message):
    with pytest.raises(InputError, match=message):
        settings(args_yaml(**changes))
    flags = " ".join(f"--{name} {' '.join(map(str, x)) if isinstance(x, list) else x}" for name, x in changes.items())
    with pytest.raises(
        InputError, match=message.replace("--aug-splits, --jsd-loss", "--jsd-loss, --aug-splits").replace("-", ".")
    ):
        settings(f"--model resnet50 --aug-repeats 0 {flags}")


@pytest.mark.parametrize(
    ("line", "meaning"),
    [
        ("--arch resnet18 --smoothing 0.1", {"arch": "resnet18", "label_smoothing": 0.1}),
        ("--recipe rsb-a2 --model resnet34 --mixup 0", {"recipe": "rsb-a2", "arch": "timm:resnet34", "mixup_alpha": 0}),
        ("--model resnet18 --amp -j 3", {"arch": "resnet18", "precision": "auto", "loader_workers": 3}),
        ("--tta 0 --data-dir 007 --lr 1", {"data": "007", "lr": 1}),
        ("--val-split fold=0", {"val_split": "fold=0"}),
        ("--opt lamb", {"optimizer": "lamb"}),
        ("--sched cosine", {"schedule": "cosine"}),
        ("--recipe deit-small --remode pixel --model-ema-decay 0.99 --decay-epochs 9", {"recipe": "deit-small"}),
        ("--output ours --output-dir theirs", {"output": "ours"}),
        ("--model-kwargs a=1 --model-kwargs b=2", {"model_kwargs": ("a=1", "b=2")}),
    ],
)
def test_without_a_whole_command_line_only_the_flags_themselves_count(line, meaning):
    assert settings(line) == meaning


@pytest.mark.parametrize(
    ("line", "meaning"),
    [
        ("--model resnet50 --amp photos", {"data": "photos", "precision": "auto"}),
        ("--model resnet50 --pretrained photos", {"data": "photos", "pretrained": True}),
        ("--model resnet50 photos --torchcompile", {"data": "photos", "arch": "timm:resnet50", "compile": True}),
        ("--model convnext_tiny --use_amp no --model_ema yes", {"precision": "fp32", "ema_decay": 0.9999}),
        ("--model resnet50 --opt lamb", {"arch": "timm:resnet50", "optimizer": "lamb"}),
        ("--defaults-of timm --sched none", {"schedule": "constant"}),
        ("--defaults-of deit --aa none", {"auto_augment": "none"}),
        ("--defaults-of deit --drop 0.1 --model-kwargs a=1", {"model_kwargs": ("a=1", "drop_rate=0.1")}),
        ("--defaults-of deit --image-size 320 --eval-crop-ratio 1", {"image_size": 320, "resize_size": 320}),
        ("--defaults-of torchvision --image-size 64", {"image_size": 64, "resize_size": None, "train_size": None}),
        ("--defaults-of timm --config mine.yaml --smoothing 0.3", {"epochs": 120, "label_smoothing": 0.3, "seed": 42}),
        ("--config mine.yaml --lr-step-size 30", {"milestones": (30, 60, 90)}),
    ],
)
def test_no_word_of_a_command_line_is_lost(line, meaning):
    Path("mine.yaml").write_text("epochs: 120\nlabel_smoothing: 0.2")
    found = settings(line)
    assert {name: found.get(name) for name in meaning} == meaning


@pytest.mark.parametrize(
    ("line", "notice"),
    [("--recount 2", "--recount: without effect"), ("--arch small_cnn --model resnet18", "--arch: also set")],
)
def test_a_flag_that_does_not_count_is_named(line, notice, capsys):
    settings(line)
    assert notice in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    "flags",
    ["step --decay-epochs 2.4 --dr 0.97", "multistep --decay-milestones 5 9", "step --decay-epochs 3 --warmup-prefix"],
)
def test_timms_schedules_keep_their_meaning(flags):
    config = recipes.resolved(**settings(f"--model resnet18 --opt adamw --epochs 20 --warmup-epochs 2 --sched {flags}"))
    ours = Schedule.of(of_lr := part(config, ScheduleSettings), peak_lr(of_lr)[0])
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1 * (8 * 128 / 256) ** 0.5)
    own = (
        {"decay_epochs": 2.4, "decay_rate": 0.97} if "2.4" in flags else {"decay_epochs": 3, "decay_milestones": (5, 9)}
    )
    scheduler, _ = timm.scheduler.create_scheduler_v2(
        optimizer, flags.split()[0], 20, warmup_epochs=2, warmup_prefix="prefix" in flags, **own
    )
    for epoch in range(20):
        scheduler.step(epoch)
        assert ours.lr(epoch + 0.5) == pytest.approx(optimizer.param_groups[0]["lr"]), epoch


def test_a_timm_command_line_trains_resumes_and_says_what_it_leaves_out(capsys):
    pictures.data_set(Path("data"))
    words = (
        "data --model resnet10t --img-size 32 -b 8 --epochs 2 --warmup-epochs 0 --pin-mem --output out --experiment a"
    )
    assert main([*words.split(), "--max-steps", "2"]) == main(words.split()) == 0
    assert "--pin-mem: without effect" in "".join(capsys.readouterr())
    assert [record["step"] for record in jobs.records("out/a", "validation")] == [2, 3, 6]
