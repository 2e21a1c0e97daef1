"""Other scripts' command lines and files."""

import argparse
import inspect
import shlex
from pathlib import Path

import pytest
import timm.loss
import timm.scheduler
import torch
import yaml
from timm.data.dataset_factory import _search_split

from hvdtrain import InputError
from hvdtrain.cli import main, train
from hvdtrain.cluster import launcher
from hvdtrain.config.schema import given, part
from hvdtrain.models import weights
from hvdtrain.schedule import Schedule, ScheduleSettings, peak_lr
from hvdtrain.step.groups import GroupSettings, decay_groups
from hvdtrain.system.keywords import keywords
from tests.support import jobs, pictures, recipes
from tests.support.flags import parse_config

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


def as_flags(arguments):
    values = {name: " ".join(map(str, x)) if isinstance(x, list) else x for name, x in arguments.items()}
    return " ".join(f"--{name}" if x is True else f"--{name} {x}" for name, x in values.items() if x is not False)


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
        ({"head_init_scale": 0.0}, "--head-init-scale of timm's"),
        ({"color_jitter_prob": 0}, "--color-jitter-prob of timm's"),
        ({"pretrained_path": "best.pth"}, "ignores --pretrained-path without --pretrained"),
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
    with pytest.raises(
        InputError, match=message.replace("--aug-splits, --jsd-loss", "--jsd-loss, --aug-splits").replace("-", ".")
    ):
        settings(f"--model resnet50 --aug-repeats 0 {as_flags(changes)}")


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
        ("--model resnet50 --no-persistent-workers --start-epoch 0 --grayscale-prob 0", {"arch": "timm:resnet50"}),
        ("--defaults-of timm --opt adamw", {"lr_per_256": 0.1, "lr_scaling": "sqrt"}),
        ("--defaults-of timm --opt adamw --lr-per-256 1e-3", {"lr_per_256": 1e-3, "lr_scaling": "linear"}),
        ("--defaults-of timm --opt adamw --base-lr 1e-3 --lr-scaling sqrt", {"lr_scaling": "sqrt"}),
        ("--defaults-of timm --model rexnet_100 --model-kwargs drop_rate=0.3", {"model_kwargs": ("drop_rate=0.3",)}),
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


@pytest.mark.parametrize("prefix", [False, True])
@pytest.mark.parametrize("on_updates", [False, True])
@pytest.mark.parametrize(
    "arguments",
    [
        {"sched": "cosine", "min_lr": 1e-3},
        {"sched": "step", "decay_epochs": 2.4, "decay_rate": 0.97},
        {"sched": "step", "decay_epochs": 3, "min_lr": 1e-3},
        {"sched": "multistep", "decay_milestones": [5, 9]},
        {"sched": "constant"},
        {"sched": "none"},
    ],
    ids=str,
)
def test_timms_schedules_have_timms_length_and_rates(arguments, on_updates, prefix):
    arguments = arguments | {"epochs": 20, "warmup_epochs": 2, "warmup_prefix": prefix, "sched_on_updates": on_updates}
    line = f"--model resnet18 --opt adamw {as_flags(arguments)}"
    config = recipes.resolved(**settings(line))
    ours = Schedule.of(of_lr := part(config, ScheduleSettings), peak_lr(of_lr)[0])
    optimizer, updates = torch.optim.SGD([torch.zeros(1)], 0.1 * (8 * 128 / 256) ** 0.5), 10
    scheduler, epochs = timm.scheduler.create_scheduler(argparse.Namespace(**arguments), optimizer, updates)
    assert config.epochs == epochs == 20 + 2 * prefix
    for epoch in range(epochs):
        if scheduler:
            scheduler.step(epoch)
            scheduler.step_update(epoch * updates + 5)
        assert ours.lr(epoch + 0.5) == pytest.approx(optimizer.param_groups[0]["lr"]), epoch
    of_file = settings(args_yaml(**arguments))
    assert [of_file[name] for name in ("epochs", "schedule")] == [config.epochs, config.schedule]


def test_our_own_warmup_prefix_leaves_the_epochs_alone():
    assert settings("--model resnet50 --warmup-prefix")["epochs"] == 305
    assert settings("--arch resnet50 --warmup-prefix --epochs 100")["epochs"] == 100
    assert settings("--recipe rsb-a2 --model resnet34 --warmup-prefix --epochs 100")["epochs"] == 100


@pytest.mark.parametrize(
    "line",
    [
        "data --model resnet10t --opt sgd --val-split ''",
        "--data data --defaults-of timm --val-split=",
        "--data-dir data/train --defaults-of timm --val-split ''",
        "--config args.yaml",
        "--model convnext_atto --data_path data --disable_eval true",
        "--model convnext_atto --data_set image_folder --nb_classes 3 --disable_eval true --data_path data/train",
    ],
)
def test_a_script_that_does_not_validate_trains_on_all_its_training_images_and_scores_none(line):
    pictures.data_set(Path("data"))
    args_yaml(data_dir="data", val_split="")
    pictures.assert_right(pictures.opened(**settings(line) | {"image_size": 8, "resize_size": 8}), 24, 0)


def test_a_run_without_validation_says_so_and_records_no_score(capsys):
    pictures.data_set(Path("data"))
    line = "data --model test_resnet --img-size 32 --epochs 1 -j 0 --val-split '' --output out"
    assert main(shlex.split(line)) == 0
    assert "the run is not validated" in "".join(capsys.readouterr())
    assert Path("out/last.pt").exists() and not jobs.records("out", "validation")


@pytest.mark.parametrize(("first", "second"), [("train", "eval"), ("training", "validation"), ("train", "test")])
def test_timms_splits_are_the_folders_that_timm_finds(first, second):
    for name in ("training", "valid", "test"):
        Path("data", name).mkdir(parents=True)
    found = settings(f"data --model resnet18 --train-split {first} --val-split {second}")
    assert [found["train_dir"], found["val_dir"]] == [_search_split("data", name) for name in (first, second)]


def test_our_own_val_split_is_no_folder_in_timms_command_line():
    found = settings("data --model resnet18 --opt lamb --val-split fold=0")
    assert (found["data"], found["val_split"], found.get("val_dir")) == ("data", "fold=0", None)
    with pytest.raises(InputError, match="should be a column and a value"):
        settings("--data data --val-split fold")


@pytest.mark.parametrize(
    ("line", "has_hard_targets"),
    [
        ("--model resnet50 --smoothing 0", True),
        ("--model resnet50 --label-smoothing 0", True),
        ("--model resnet50", False),
        ("--model resnet50 --smoothing 0 --cutmix 1", False),
        ("--model resnet50 --smoothing 0 --mixup-alpha 0.2", False),
        ("--recipe rsb-a2 --smoothing 0", False),
        ("--recipe rsb-a2 --mixup 0 --cutmix 0", True),
    ],
)
def test_timms_bce_loss_is_bce_and_says_where_an_older_timm_ignored_it(line, has_hard_targets, capsys):
    assert settings(f"{line} --bce-loss")["loss"] == "bce"
    assert ("give --loss ce" in " ".join("".join(capsys.readouterr()).split())) == has_hard_targets
    assert settings(f"{line} --bce-loss --loss ce")["loss"] == "ce"


@pytest.mark.parametrize(
    ("line", "momentum"),
    [
        ("--defaults-of timm --opt adamw", 0.9),
        ("--defaults-of timm --opt lamb", 0.9),
        ("--defaults-of torchvision --opt adamw", 0.9),
        ("--defaults-of deit", 0.9),
        ("--defaults-of timm", 0.5),
        ("--defaults-of timm --opt rmsproptf", 0.5),
        ("--defaults-of torchvision --opt rmsprop", 0.5),
        ("--defaults-of deit --optimizer sgd", 0.5),
        ("--recipe deit-small --amp", 0.5),
    ],
)
def test_momentum_reaches_only_the_optimizers_that_the_script_gives_it_to(line, momentum, capsys):
    assert settings(f"{line} --momentum 0.5")["momentum"] == momentum
    assert ("--momentum: without effect" in "".join(capsys.readouterr())) == (momentum != 0.5)


@pytest.mark.parametrize("name", ["ghostnet_050", "repghostnet_050", "rexnet_100", "legacy_seresnet18", "resnet18"])
def test_timms_script_turns_a_models_own_dropout_off(name):
    arguments = keywords(parse_config("train", ["photos", "--model", name]).model_kwargs)
    with torch.device("meta"):
        assert timm.create_model(name, **arguments).drop_rate == 0


@pytest.mark.parametrize(("more", "differs"), [("", True), ("--norm-weight-decay 0", False), ("--wd 0", False)])
def test_the_user_is_told_where_torchvisions_bias_decay_differs(more, differs, capsys):
    assert settings(f"--model resnet18 --data-path photos --bias-weight-decay 0 {more}")["bias_weight_decay"] == 0
    assert ("The biases of normalisation layers" in "".join(capsys.readouterr())) == differs


def test_convnexts_falling_weight_decay_is_refused():
    with pytest.raises(InputError, match="nothing for --weight-decay-end"):
        settings("--model convnext_tiny --weight_decay_end 0")


SINCE_JULY_2026 = {
    "train_img_sizes": None, "train_batch_sizes": None, "train_size_probs": None, "train_size_schedule": "constant",
    "train_size_schedule_spread": 0.65, "train_size_random_mix": 0.1, "train_batches_per_epoch": None,
    "variable_batch_loss_scale": "none", "naflex_patchify_channels_first": False,
}  # fmt: skip


def defaults_of(function, *prefixes):
    parameters = inspect.signature(function).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.name.startswith(prefixes)}


@pytest.mark.parametrize(
    "newer",
    [
        SINCE_JULY_2026,
        defaults_of(timm.loss.create_classification_loss, "asl_", "poly_", "twoway_", "db_"),
        {"task": "classification", "loss": None, "multilabel_threshold": 0.5, "decay_epochs": None, "stop_epoch": None},
        {"eval_metric": None, "persistent_workers": True, "class_stats": None, "loss_weight_beta": 0.999},
        {"save_epochs": [100, 200], "wandb_entity": "lab", "log_format": "json"},
        {"new_trick": False, "new_trick_strength": 0.3, "other_trick": "none"},
    ],
)
def test_a_newer_timms_keys_are_taken_where_they_cannot_change_the_result(newer):
    assert settings(args_yaml(**newer)) == settings(args_yaml())


@pytest.mark.parametrize(
    ("newer", "message"),
    [
        (SINCE_JULY_2026 | {"train_img_sizes": [128, 224]}, "nothing for --train-img-sizes of"),
        ({"new_trick": True, "new_trick_strength": 0.3}, "does not know --new-trick, --new-trick-strength of"),
        ({"lr_floor": 0.1, "wandb_entity": "lab"}, "does not know --lr-floor of"),
        ({"loss": "asl"}, "--loss is 'asl'"),
        ({"task": "multilabel"}, "--task multilabel"),
    ],
)
def test_a_newer_timms_keys_are_refused_by_name_where_they_could(newer, message):
    with pytest.raises(InputError, match=message):
        settings(args_yaml(**newer))


def test_timms_grad_checkpointing_is_ours():
    assert settings("--model resnet50 --opt lamb --grad-checkpointing")["grad_checkpointing"]
    assert settings(args_yaml(grad_checkpointing=True))["grad_checkpointing"]


@pytest.mark.parametrize("flag", ["--initial-checkpoint", "--pretrained --pretrained-path"])
@pytest.mark.parametrize("average", ["state_dict_ema", "model_ema", "no_average"])
def test_timms_starting_weights_are_those_that_timm_loads(flag, average):
    torch.save({"state_dict": {"w": torch.zeros(1)}, average: {"w": torch.ones(1)}}, "last.pth.tar")
    config = parse_config("train", f"--model resnet50 {flag} last.pth.tar".split())
    assert weights.read(config.weights, config.ema)[0] == timm.models.load_state_dict("last.pth.tar")
    assert config.new_head == ("--pretrained" in flag)
    assert settings(f"--model resnet50 {flag} last.pth.tar --no-ema")["ema"] is False


CONVNEXT_FINETUNE = (
    "--model convnext_base --drop_path 0.2 --input_size 224 --batch_size 32 --lr 5e-5 --update_freq 2 "
    "--warmup_epochs 0 --epochs 30 --weight_decay 1e-8 --layer_decay 0.8 --head_init_scale 0.001 --cutmix 0 --mixup 0 "
    "--finetune checkpoint.pth --data_path /imagenet --output_dir /save"
)


def test_convnexts_layer_decay_has_its_12_groups():
    config = parse_config("train", CONVNEXT_FINETUNE.split())
    with torch.device("meta"):
        model = timm.create_model("convnext_base", **keywords(config.model_kwargs))

    def scales(config):
        groups = decay_groups(model, part(config, GroupSettings))
        of_parameter = {parameter: group["lr_scale"] for group in groups for parameter in group["params"]}
        return {name: of_parameter[parameter] for name, parameter in model.named_parameters()}

    layers = {
        "stem.0": 0, "stages.0.blocks.2.norm": 1, "stages.1.downsample.1": 2, "stages.1.blocks.2.norm": 2,
        "stages.2.downsample.1": 3, "stages.2.blocks.2.norm": 3, "stages.2.blocks.3.norm": 4,
        "stages.2.blocks.26.norm": 11, "stages.3.downsample.1": 12, "stages.3.blocks.2.norm": 12, "head.norm": 13,
        "head.fc": 13,
    }  # fmt: skip
    found = scales(config)
    assert {name: found[f"{name}.weight"] for name in layers} == {name: 0.8 ** (13 - n) for name, n in layers.items()}
    assert round(found["stem.0.weight"], 3) == 0.055
    of_timm = parse_config("train", shlex.split("--model convnext_base --layer-decay 0.8 --data-dir /imagenet"))
    assert round(scales(of_timm)["stem.0.weight"], 5) == 0.00026
    with pytest.raises(InputError, match="needs one of timm's ConvNeXts"):
        decay_groups(torch.nn.Linear(1, 1), part(config, GroupSettings))


@pytest.mark.parametrize(
    ("line", "meaning"),
    [
        ("--model deit_small_patch16_224 --unscale-lr", {"lr": 5e-4, "lr_per_256": None}),
        ("--model deit_small_patch16_224 --unscale-lr --lr 3e-3", {"lr": 3e-3, "lr_per_256": None}),
        ("--defaults-of deit --aa ''", {"color_jitter": 0.3}),
        ("--defaults-of convnext --aa ''", {"color_jitter": 0.4}),
        ("--defaults-of deit --cooldown-epochs 20 --distributed", {"epochs": 300}),
        ("--defaults-of deit --input-size 32", {"small_images": True, "hflip": 0.5, "resize_size": 32, "shift": 4}),
        (CONVNEXT_FINETUNE, {"model_kwargs": ("head_init_scale=0.001",), "weights": "checkpoint.pth", "ema": None}),
        (f"{CONVNEXT_FINETUNE} --model_key model_ema", {"ema": True}),
        ("--model convnext_tiny --layer_scale_init_value 0", {"model_kwargs": ("ls_init_value=None",)}),
        ("--model convnext_tiny --imagenet_default_mean_and_std false", {"mean": (0.5,), "std": (0.5,)}),
        (
            "--model convnext_tiny --data_set image_folder --data_path a --eval_data_path b --nb_classes 7",
            {"data": None, "train_dir": "a", "val_dir": "b", "num_classes": 7},
        ),
    ],
)
def test_deits_and_convnexts_flags_keep_their_meaning(line, meaning):
    found = settings(line)
    assert {name: found.get(name) for name in meaning} == meaning


@pytest.mark.parametrize(
    "line",
    [
        "--model resnet50 --opt lamb --workers 8 data",
        "--model resnet50 --data-path data --workers=0",
        "--config args.yaml --workers 8",
        "--defaults-of torchvision --workers 8",
        "--recipe goyal --amp --workers 8",
    ],
)
def test_a_dry_run_of_another_scripts_command_line_is_of_the_same_run(line, monkeypatch):
    args_yaml()
    real, _ = train.parse(line.split())
    assert real.loader_workers == (0 if "=0" in line else 8)
    for more, forecast in (("--dry-run", None), ("--dry-run --forecast-workers 64", 64)):
        config, options = train.parse(f"{line} {more}".split())
        assert (config, options["workers"]) == (real, forecast)
    monkeypatch.setattr(launcher, "size", lambda: 8)
    assert train.parse([*line.split(), "--dry-run"])[0] == real


@pytest.mark.parametrize("line", ["--recipe goyal", PUBLISHED["deit-small"][1]])
def test_workers_is_the_forecasts_where_no_script_has_that_flag(line):
    config, options = train.parse(f"{line} --dry-run --workers 16".split())
    assert (config, options["workers"]) == (train.parse(line.split())[0], 16)
    with pytest.raises(InputError, match="Add --dry-run"):
        train.parse(f"{line} --forecast-workers 16".split())


def test_a_timm_command_line_trains_resumes_and_says_what_it_leaves_out(capsys):
    pictures.data_set(Path("data"))
    words = (
        "data --model resnet10t --img-size 32 -b 8 --epochs 2 --warmup-epochs 0 --pin-mem --output out --experiment a"
    )
    assert main([*words.split(), "--max-steps", "2"]) == main(words.split()) == 0
    assert "--pin-mem: without effect" in "".join(capsys.readouterr())
    assert [record["step"] for record in jobs.records("out/a", "validation")] == [2, 3, 6]
