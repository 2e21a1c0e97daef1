"""What a run does with no special flag: how it turns photos, treats small images, and chooses a fine-tuning rate."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from torch import nn

import hvdtrain
from hvdtrain import Callback, TrainConfig, Trainer, recipes
from hvdtrain.cli import main
from hvdtrain.config.resolve import resolve, resumed
from hvdtrain.config.schema import given
from hvdtrain.data.decoding.orientation import Box
from hvdtrain.models import catalogue, families, pretrained
from hvdtrain.models.weights import Origin
from hvdtrain.run import defaults
from hvdtrain.step.overrides import Overrides
from hvdtrain.storage.access import Storage
from hvdtrain.system.notices import Notices
from hvdtrain.upgrade import upgrade
from tests.support import jobs, pictures, shards, toy
from tests.support.flags import parse_config

SINCE_0_2_0 = ("small_images", "milestones_of", "fit_schedule", "head_lr_factor", "shrink_turned_jpegs")


def run(*words):
    assert main([*map(str, words), "--device", "cpu"]) == 0


def digest(folder):
    return jobs.records(folder, "validation")[-1]["model_digest"]


def settings(*words):
    config = parse_config("train", list(words))
    return resolve(config, defaults.for_open_settings(config, Overrides(), Origin(), Storage()), 1, own_lr=False)


@pytest.fixture
def photos():
    """The same photos twice: upright, and in all eight orientations with the tags that undo them."""
    for n in range(24):
        image, name = pictures.photo(90, 70, n), f"{'val' if n < 8 else 'train'}/{'ab'[n % 2]}/{n}.png"
        pictures.write("upright", {name: pictures.encoded(image, "PNG")})
        pictures.write("turned", {name: pictures.tagged(image, 1 + n % 8, "PNG")})
    return ["--arch", "small_cnn", "--image-size", 16, "--epochs", 1, "-b", 4]


def loss(weights, data, *flags):
    shutil.rmtree("scored", ignore_errors=True)
    run("eval", "--weights", weights, "--data", data, "--output", "scored", *flags)
    return jobs.records("scored", "validation")[-1]["loss"]


def predictions(weights, data):
    run("predict", f"{data}/val", "--weights", weights, "--output", table := f"{data}-{Path(weights).stem}.csv")
    with open(table, encoding="utf-8-sig") as file:
        return list(csv.reader(file)), hvdtrain.load(weights).predict(sorted(Path(data).glob("val/*/*")))


def test_turned_photos_train_score_and_show_as_upright_ones(photos, capsys):
    for data in ("upright", "turned"):
        run(*photos, "--data", data, "--output", f"on-{data}")
        assert main(["check-data", data, "--sheet", f"{data}.png"]) == 0
    assert digest("on-turned") == digest("on-upright")
    assert loss("on-upright/last.pt", "turned") == loss("on-upright/last.pt", "upright")
    assert predictions("on-upright/last.pt", "turned") == predictions("on-upright/last.pt", "upright")
    assert Path("turned.png").read_bytes() == Path("upright.png").read_bytes()
    turned, upright = (pictures.opened(data=data).val for data in ("turned", "upright"))
    assert all(turned.thumbnail(row, 32) == upright.thumbnail(row, 32) for row in range(8))
    header = "input    16 px from a short side of 18; photos upright\naugment  crops of 8% to 100% of the area, horiz"
    assert header in capsys.readouterr().out


def test_only_the_imagenet_recipes_keep_the_stored_orientation():
    names = {path.stem for path in Path(recipes.__file__).parent.glob("*.yaml")}
    assert {name for name in names if not recipes.keeps_stored_orientation(name)} == {
        "finetune",
        "finetune-vit",
        "speedrun",
    }


def test_an_imagenet_recipes_model_sees_any_photos_but_its_own_upright(photos):
    for data in ("upright", "turned"):
        run(*photos, "--recipe", "torchvision-v1", "--data", data, "--output", f"on-{data}")
    assert digest("on-turned") != digest("on-upright")
    weights = "on-turned/last.pt"
    assert loss(weights, "turned") == pytest.approx(jobs.records("on-turned", "validation")[-1]["loss"], abs=1e-6)
    assert loss(weights, shutil.copytree("turned", "other")) == loss(weights, "upright") != loss(weights, "turned")
    assert main(["export", "--weights", weights, "--output", "model.safetensors"]) == 0
    for file in (weights, "model.safetensors"):
        assert predictions(file, "turned") == predictions(file, "upright")


def test_a_model_remembers_that_it_was_told_to_ignore_tags_but_a_new_run_from_it_does_not(photos):
    run(*photos, "--data", "turned", "--no-exif-rotate", "--output", "first")
    assert predictions("first/last.pt", "turned") != predictions("first/last.pt", "upright")
    run(*photos, "--data", "turned", "--weights", "first/last.pt", "--output", "second")
    assert jobs.load("second/last.pt")["settings"]["exif_rotate"]


def digits(count):
    """Sorted by class, which is the order of class folders."""
    images = np.random.default_rng(count).integers(0, 256, (count, 20, 20), np.uint8)
    return images, np.arange(count) * 3 // count


def write_digits(kind, root="data"):
    Path(root).mkdir()
    for split, count in (("train", 30), ("val", 6)):
        images, labels = digits(count)
        samples = [(shards.encoded(image), int(label)) for image, label in zip(images, labels, strict=True)]
        if kind == "idx":
            pictures.write_idx(Path(root, f"{split.replace('val', 't10k')}-images-idx3-ubyte"), images)
            pictures.write_idx(Path(root, f"{split.replace('val', 't10k')}-labels-idx1-ubyte"), labels)
        elif kind == "tars":
            shards.write_tars(root, split, samples, 10)
        elif kind == "parquet":
            shards.write_parquet(Path(root), split, samples, ["0", "1", "2"])
        else:
            pictures.write(root, {f"{split}/{label}/{n:02}.png": file for n, (file, label) in enumerate(samples)})
    return root


@pytest.mark.parametrize("kind", ["folders", "tars", "parquet"])
def test_small_images_train_the_same_model_as_from_idx_files(kind, capsys):
    for name in ("idx", kind):
        run("--data", write_digits(name, name), "--shuffle", "global", "-b", 8, "--output", f"on-{name}")
    assert digest(f"on-{kind}") == digest("on-idx")
    assert capsys.readouterr().out.count("20 px; photos upright\naugment  shifts of up to 1 px, no flips") == 2


def test_oblong_small_images_are_seen_whole():
    for number in range(60):
        pixels = np.full((16, 48, 3), 128, np.uint8)
        pixels[:, :8] = 255 * (number % 2)
        pictures.write("data", {f"{'ab'[number % 2]}/{number}.png": pictures.encoded(Image.fromarray(pixels), "PNG")})
    result = Trainer(TrainConfig(data="data", epochs=6, batch_size=8, lr=0.02, loader_workers=0)).fit()
    assert result.validation.correct_top1 == result.validation.total == 6


def treatment(config):
    return config.arch, config.image_size, config.resize_size, config.schedule, config.small_images


def test_small_images_in_a_pack_keep_their_pixels_and_their_treatment():
    assert main(["pack", write_digits("folders"), "pack"]) == 0
    assert treatment(settings("--data", "pack")) == ("small_cnn", 20, 20, "cosine", True)
    packed = pictures.opened(data="pack").train
    assert {packed.read(row)[0].image().convert("L").tobytes() for row in range(30)} == set(map(bytes, digits(30)[0]))


@pytest.mark.parametrize("kind", ["folders", "tars", "parquet"])
def test_small_images_are_recognised_in_a_bucket(kind, minio, proxy):
    address = f"s3://{minio.bucket(write_digits(kind))}"
    assert treatment(settings("--data", address)) == ("small_cnn", 20, 20, "cosine", True)


@pytest.mark.parametrize(
    ("sizes", "side"),
    [
        ([(28, 28)] * 19 + [(500, 400)], 28),
        ([(30, 20), (40, 24), (64, 50)] * 5, 24),
        ([(28, 28), (200, 200)] * 10, 224),
        ([(65, 65)] * 6, 224),
        ([(300, 20)] * 6, 224),
    ],
)
def test_images_are_small_if_nearly_all_have_at_most_64_px(sizes, side):
    files = {f"{'ab'[n % 2]}/{n}.png": pictures.encoded(Image.new("L", size), "PNG") for n, size in enumerate(sizes)}
    pictures.write("data", files | {"a/damaged.png": b"text"})
    assert settings("--data", "data").image_size == side


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--no-small-images", ("resnet50", 224, 256, "step", False)),
        ("--min-crop-area 0.5", ("resnet50", 224, 256, "step", False)),
        ("--defaults-of torchvision", ("resnet18", 224, 256, "step", False)),
        ("--image-size 96", ("resnet50", 96, 96, "cosine", True)),
        ("--milestones 3 6", ("small_cnn", 20, 20, "step", True)),
        ("--pretrained", ("resnet50", 224, 224, "cosine", True)),
        ("--recipe finetune", ("resnet50", 224, 224, "cosine", True)),
    ],
)
def test_what_is_asked_for_wins_over_the_treatment_of_small_images(flags, expected):
    assert treatment(settings("--data", write_digits("folders"), *flags.split())) == expected


def test_a_run_and_a_config_from_before_these_defaults_go_on_as_they_began():
    for n in range(16):
        name = f"{'val' if n < 4 else 'train'}/{'ab'[n % 2]}/{n}.png"
        pictures.write("data", {name: pictures.tagged(pictures.photo(40, 30, n), 6, "PNG")})
    flags = ["--data", "data", "--arch", "small_cnn", "--epochs", 3, "-b", 2, "--global-batch-size", 4]
    as_0_2_0 = ["--no-exif-rotate", "--no-small-images", "--milestones", 30, 60, 80, "--warmup-epochs", 0.3]
    as_0_2_0.append("--no-shrink-turned-jpegs")
    run(*flags, *as_0_2_0, "--output", "whole")
    run(*flags, *as_0_2_0, "--output", "stored", "--max-steps", 1)
    saved, entries = jobs.load("stored/last.pt"), yaml.safe_load(Path("whole/config.yaml").read_text())
    for name in SINCE_0_2_0:
        del saved["settings"][name]
        entries.pop(name, None)
    torch.save(saved, "stored/last.pt")
    Path("old.yaml").write_text(yaml.safe_dump(entries))
    run(*flags, "--output", "stored")
    run("--config", "old.yaml", "--output", "configured")
    run(*flags, "--output", "new")
    run("--config", "new/config.yaml", "--output", "new-again")
    assert digest("whole") == digest("stored") == digest("configured") != digest("new") == digest("new-again")


def test_a_stored_run_goes_on_decoding_turned_jpegs_in_full():
    pictures.write("data", {f"{name}/a.jpg": pictures.tagged(pictures.photo(160, 120), 6) for name in "ab"})
    Path("old.yaml").write_text("format_version: 1\nexif_rotate: true")
    saved = upgrade({"settings": {"exif_rotate": True}})["settings"]
    stored = resumed(TrainConfig(), saved, "run", Notices()), parse_config("train", ["--config", "old.yaml"])
    for config, side in zip((*stored, TrainConfig()), (80, 80, 10), strict=True):
        picture, _ = pictures.opened(data="data", hold_out=0, **given(config)).train.read(0)
        assert picture.crop(Box(0, 0, 80, 80), needed=8).shape == (side, side, 3)


@pytest.mark.parametrize(
    ("arch", "has_batchnorm"),
    [
        *((name, True) for name in ("resnet18", "mobilenet_v3_small", "timm:efficientnet_b0")),
        *((name, False) for name in ("vit_b_32", "convnext_tiny", "alexnet", "timm:mobilevit_xxs")),
        ("timm:vit_small_patch14_dinov2", False),
    ],
)
def test_a_models_layers_tell_its_family(arch, has_batchnorm):
    with torch.device("meta"):
        model = catalogue.build(arch, 3, pretrained.preprocessing(arch, pretrained=False)["image_size"], 0)
    assert families.is_batchnorm_network(model) == has_batchnorm


@pytest.mark.parametrize(
    ("norm", "asked", "backbone"),
    [
        (nn.BatchNorm1d, {}, 5e-4),
        (nn.LayerNorm, {}, 2e-5),
        (nn.LayerNorm, {"lr": 5e-4}, 5e-4),
        (nn.LayerNorm, {"freeze_backbone": True}, 0),
    ],
)
def test_fine_tuning_takes_the_rate_of_the_models_family_and_a_resume_keeps_it(norm, asked, backbone):
    peaks = {"1.weight": 0.0, "5.weight": 0.0}

    class Watching(Callback):
        def on_step(self, trainer):
            rates = {p: group["lr"] for group in trainer.optimizer.param_groups for p in group["params"]}
            for name in peaks:
                peaks[name] = max(peaks[name], rates.get(trainer.model.get_parameter(name), 0))

    config = TrainConfig(recipe="finetune", epochs=3, num_classes=7, output="run", device="cpu", **asked)
    for max_steps in (1, None):  # the peak comes after the resume
        model = nn.Sequential(nn.Flatten(), nn.Linear(108, 8), norm(8), nn.Linear(8, 8), norm(8), nn.Linear(8, 7))
        Trainer(config.replace(max_steps=max_steps), model=model, train_data=toy.Images(), callbacks=[Watching()]).fit()
    assert peaks == pytest.approx({"1.weight": backbone, "5.weight": 5e-4})


@pytest.mark.parametrize(("name", "side"), [("test_resnet", 32), ("resnet18.tv_in1k", 384), ("resnet18.a1_in1k", 288)])
def test_a_timm_model_at_another_size_is_resized_as_timm_resizes_it(name, side):
    import timm.data

    with torch.device("meta"):
        theirs = timm.data.resolve_data_config({"img_size": side}, model=timm.create_model(name))
    config = TrainConfig(arch=f"timm:{name}", image_size=side, pretrained=True)
    ours = defaults.for_open_settings(config, Overrides(), Origin(), Storage(), training=False)
    assert ours["resize_size"] == timm.data.create_transform(**theirs).transforms[0].size
