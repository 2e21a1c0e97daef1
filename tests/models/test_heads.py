"""Which output is which class, between weights and data."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from hvdtrain import TrainConfig, Trainer
from hvdtrain.cli import main
from hvdtrain.models import catalogue, heads
from tests.support import jobs, pictures

QUICK = ["--arch", "small_cnn", "--image-size", "8", "--batch-size", "8", "--no-tensorboard"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    root = pictures.data_set(tmp_path_factory.mktemp("source"), 16, 4)
    assert main(["--data", str(root), *QUICK, "--epochs", "6", "--lr", "0.05", "--output", str(root / ".run")]) == 0
    assert jobs.load(root / ".run/last.pt")["validation"]["correct_top1"] == 12
    return root


def renamed(source, names):
    for split in ("train", "val"):
        for old, new in names.items():
            shutil.copytree(source / split / old, Path("d", split, new))


def head(path):
    return list(jobs.load(Path(path))["state_dict"].values())[-2]


def scored(*words):
    assert main(["eval", *map(str, words), "--output", "scored"]) == 0
    return json.loads(Path("scored/metrics.jsonl").read_text().splitlines()[-1])["correct_top1"]


@pytest.mark.parametrize(
    ("names", "rows", "notice"),
    [
        (
            {"blue": "sky", "green": "green", "red": "red"},
            {0: 1, 1: 2},
            "2 keep their rows; sky is new; blue is dropped",
        ),
        ({"green": "green", "red": "red"}, {0: 1, 1: 2}, "2 keep their rows; blue is dropped"),
        ({"blue": "x", "green": "y", "red": "z"}, {}, "none of these classes"),
        ({"blue": "0", "green": "1", "red": "2"}, {0: 0, 1: 1, 2: 2}, "taken as places in the weights"),
    ],
)
def test_a_kept_head_follows_its_classes_by_name(source, capsys, names, rows, notice):
    renamed(source, names)
    assert (
        main(
            ["--data", "d", "--weights", str(source / ".run/last.pt"), "--lr", "0", "--epochs", "1", "--output", "run"]
        )
        == 0
    )
    assert notice in capsys.readouterr().err
    old, new = head(source / ".run/last.pt"), head("run/last.pt")
    assert {
        ours: theirs for ours in range(len(new)) for theirs in range(3) if torch.equal(new[ours], old[theirs])
    } == rows
    assert main(["--output", "run", "--epochs", "2"]) == 0


def test_a_class_list_in_another_order_scores_the_same_and_one_of_other_classes_is_refused(source, capsys):
    pictures.write(".", {"turned.txt": "red\nblue\ngreen\n", "other.txt": "green\nred\nsky\n"})
    assert scored("--val-dir", source / "val", "--weights", source / ".run/last.pt", "--classes", "turned.txt") == 12
    renamed(source, {"blue": "sky", "green": "green", "red": "red"})
    assert main(["eval", "--data", "d", "--weights", str(source / ".run/last.pt"), "--classes", "other.txt"]) == 2
    assert "no output for sky" in capsys.readouterr().err


def test_weights_without_names_say_their_order_and_get_no_score_when_it_is_plainly_wrong(source, capsys):
    torch.save(jobs.load(source / ".run/last.pt")["state_dict"], "plain.pt")
    words = ["--weights", "plain.pt", *QUICK[:4], "--val-dir"]
    assert scored(*words, source / "val") == 12
    said = capsys.readouterr().err
    assert "is assumed: output 0 is 'blue'" in said
    assert "chance" not in said
    renamed(source, dict(zip(pictures.COLOURS, "bca", strict=True)))
    assert scored(*words, "d/val") == 0
    assert "near chance" in capsys.readouterr().err
    shutil.rmtree("d")
    renamed(source, dict(zip(pictures.COLOURS, ["10", "11", "9"], strict=True)))
    assert main(["eval", *words, "d/val"]) == 2
    assert "sorted as text, as ImageFolder does, 12" in capsys.readouterr().err
    shutil.rmtree("d")
    renamed(source, dict(zip(pictures.COLOURS, ["c1", "C2", "C10"], strict=True)))
    assert main(["eval", *words, "d/val"]) == 2
    assert "sorted as timm does, 12" in capsys.readouterr().err
    shutil.rmtree("d")
    renamed(source, {"blue": "00", "red": "02"})
    assert scored(*words, "d/val") == 8
    config = TrainConfig(val_dir="d/val", weights="plain.pt", image_size=8)
    assert Trainer(config, model=catalogue.build("small_cnn", 3, 8, seed=0)).validate().correct_top1 == 8


def test_a_run_keeps_the_order_that_it_stored_for_numbered_folders(source):
    """A release has sorted them as text."""
    renamed(source, {"blue": "10", "green": "2", "red": "9"})
    pictures.write(".", {"as-text.txt": "10\n2\n9\n"})
    assert (
        main(
            [
                "--data",
                "d",
                *QUICK,
                "--classes",
                "as-text.txt",
                "--epochs",
                "6",
                "--lr",
                "0.05",
                "--max-steps",
                "3",
                "--output",
                "run",
            ]
        )
        == 0
    )
    saved = jobs.load(Path("run/last.pt"))
    torch.save(saved | {"settings": saved["settings"] | {"classes": None}}, "run/last.pt")
    assert main(["--output", "run"]) == 0
    assert jobs.load(Path("run/last.pt"))["classes"] == ["10", "2", "9"]
    assert scored("--data", "d", "--weights", "run/last.pt") == 12


@pytest.mark.parametrize(
    ("arch", "classes", "layers"),
    [
        ("resnet18", 64, ["fc"]),
        ("googlenet", 5, ["aux1.fc2", "aux2.fc2", "fc"]),
        ("timm:deit_tiny_distilled_patch16_224", 192, ["head", "head_dist"]),
        ("timm:repvit_m0_9", 384, ["head.head.l", "head.head_dist.l"]),
        ("timm:crossvit_tiny_240", 96, ["head.0", "head.1"]),
        ("vgg11", 4096, ["classifier.6"]),
    ],
)
def test_every_head_is_found_and_no_layer_that_happens_to_be_as_wide(arch, classes, layers):
    with torch.device("meta"):
        model = catalogue.build(arch, classes, 240 if "240" in arch else 224, seed=0)
    assert heads.tensor_names(model, classes) == [f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")]
