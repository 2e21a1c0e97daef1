from pathlib import Path

import pytest

from hvdtrain.cli import main
from hvdtrain.run.learning import Score
from tests.support import pictures


@pytest.mark.parametrize(
    ("value", "classes", "images", "is_near_chance"),
    [
        (0.19, 10, 10_000, True),
        (0.31, 4, 100, True),
        (0.56, 4, 100, False),
        (0.55, 2, 5000, True),
        (0.65, 2, 5000, False),
        (0.65, 2, 20, True),
        (1.0, 2, 2, False),
        (0.0012, 1000, 50_000, True),
        (0.05, 1000, 50_000, False),
    ],
)
def test_a_score_is_near_chance_if_luck_explains_it_or_it_gains_little(value, classes, images, is_near_chance):
    assert Score("", value, 1 / classes, images).is_near_chance == is_near_chance


def summary(capsys, *flags):
    usual = ["--data", "data", "--epochs", "6", "-b", "6", "--lr", "0.05", "--log-every", "1", "--device", "cpu"]
    assert main([*usual, *flags]) == 0
    return capsys.readouterr().out


def test_a_run_that_has_learnt_is_told_what_limits_its_speed(capsys):
    pictures.data_set(Path("data"))
    said = summary(capsys)
    assert "limits this run" in said
    assert "has not learnt" not in said


def test_a_run_that_has_not_says_so_in_its_place_though_nine_tenths_are_one_class(capsys):
    for split in ("train", "val"):
        pictures.write(f"data/{split}", {f"{'a' if n else 'b'}/{n}.jpg": "red" for n in range(10)})
    said = summary(capsys)
    assert "top-1 90.00%" in said
    assert "This run has not learnt: its best balanced accuracy is 50.0%, and guessing gives 50.0%" in said
    assert "limits this run" not in said


def test_with_several_labels_chance_is_how_common_they_are(capsys):
    rows = [f"{n}.jpg,{'a' if n % 2 else 'a|b'}" for n in range(12)]
    for split in ("train", "val"):
        pictures.write(f"data/{split}", {f"{n}.jpg": "red" for n in range(12)})
        pictures.write(f"data/{split}", {"labels.csv": "\n".join(["file,label", *rows])})
    assert "has not learnt: its best mAP is 75.0%, and guessing gives 75.0%" in summary(capsys, "--multi-label")


def test_without_validation_the_training_accuracy_is_judged_unless_the_run_is_cut_short(capsys):
    pictures.write("data", {f"{name}/{n}.jpg": "red" for name in "abc" for n in range(8)})
    assert "has not learnt: its last training top-1" in summary(capsys, "--hold-out", "0", "--output", "whole")
    assert "has not learnt" not in summary(capsys, "--hold-out", "0", "--max-steps", "5", "--output", "short")
