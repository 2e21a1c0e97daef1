"""`eval --class-subset` scores among the classes that the data has, as ImageNet-R and -A are published."""

import csv
from pathlib import Path

import pytest
import torch
from torch import nn

from hvdtrain.cli import main
from tests.support import jobs, pictures

# For blue and red images, the model likes a look-alike best and the true class next.
SCORES = {
    "navy": (0, 0, 3),
    "blue": (0, 0, 2),
    "green": (0, 2, 0),
    "crimson": (3, 0, 0),
    "red": (2, 0, 0),
    "none": (0,) * 3,
}
LINE = f"eval --weights w.pt --arch {__name__}:by_colour --classes classes.txt --image-size 8 --loader-workers 0"


def by_colour(num_classes):
    return nn.Sequential(nn.Conv2d(3, num_classes, 1, bias=False), nn.AdaptiveAvgPool2d(1), nn.Flatten())


@pytest.fixture(autouse=True)
def model(own_folder):
    torch.save({"0.weight": torch.tensor(list(SCORES.values())).float()[..., None, None]}, "w.pt")
    Path("classes.txt").write_text("\n".join(SCORES))
    pictures.class_folders(Path("few"), 4, ["blue", "red"])


def said(capsys):
    return " ".join("".join(capsys.readouterr()).split())


def test_the_model_chooses_among_the_classes_of_the_data(capsys):
    pictures.write("few", {"red/mislabelled.jpg": "blue"})
    assert main(f"{LINE} --val-dir few --output all".split()) == 0
    assert "--class-subset scores among the data's alone" in said(capsys)
    assert main(f"{LINE} --val-dir few --output subset --class-subset".split()) == 0
    text = said(capsys)
    assert "among the 2 classes that the data has, and not among all 6" in text and "no heat maps" not in text
    (of_all,), (of_subset,) = (jobs.records(name, "validation") for name in ("all", "subset"))
    assert (of_all["correct_top1"], of_subset["correct_top1"], of_subset["total"]) == (0, 8, 9)
    assert (of_all.get("class_subset"), of_subset["class_subset"]) == (None, 2)
    assert of_all["model_digest"] == of_subset["model_digest"]
    (mistake,) = csv.DictReader(Path("subset/mistakes.csv").read_text().splitlines())
    assert {"red", "blue"} <= set(mistake.values())


def test_the_loss_is_that_of_the_data_s_own_outputs_alone():
    assert main(f"{LINE} --val-dir few --output subset --class-subset".split()) == 0
    torch.save({"0.weight": jobs.load("w.pt")["0.weight"][[1, 4]]}, "w.pt")
    Path("classes.txt").write_text("blue\nred")
    assert main(f"{LINE} --val-dir few --output cut".split()) == 0
    (of_subset,), (of_cut,) = (jobs.records(name, "validation") for name in ("subset", "cut"))
    assert of_subset["loss"] == pytest.approx(of_cut["loss"])


def test_one_class_and_several_labels_are_refused(capsys):
    pictures.class_folders(Path("one"), 2, ["red"])
    assert main(f"{LINE} --val-dir one --class-subset".split()) == 2
    assert "would leave one class" in said(capsys)
    assert main(f"{LINE} --val-dir few --class-subset --multi-label".split()) == 2
    assert "give each image one class" in said(capsys)
