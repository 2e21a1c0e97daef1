"""An unreadable image never puts the workers out of step."""

import shutil
from pathlib import Path

import pytest

from hvdtrain import HvdtrainError
from hvdtrain.cli import main
from tests.support import jobs, pictures, toy

FLAGS = ["--data", "d", "--arch", "small_cnn", "--epochs", "2", "--device", "cpu", "--output", "run"]


def spoil(*names):
    pictures.write("d", dict.fromkeys(names, b"not an image"))


@pytest.fixture(autouse=True)
def data():
    pictures.data_set(Path("d"))


@pytest.mark.launch
def test_training_skips_and_names_each_once_the_same_on_any_worker_count():
    # So many that some micro-batches of two lose one image, and some both. At 8 px, BatchNorm needs the two.
    spoil(*(f"train/red/bad{number}.jpg" for number in range(16)), "val/red/bad.jpg")
    flags = [*FLAGS, "-b", "2", "--global-batch-size", "6", "--image-size", "8", "--lr", "1e-4"]
    flags += ["--max-unreadable", "0.4", "--skip-unreadable"]
    output = jobs.hvdtrain(3, *flags, "--max-steps", 9, "--loader-workers", 1)
    assert [output.count(f"bad{number}.jpg") for number in range(16)] == [1] * 16
    assert sum(record["images"] for record in jobs.records("run", "step") if record["epoch"] == 0) == 24
    assert {(record["total"], record["skipped"]) for record in jobs.records("run", "validation")} == {(9, 1)}
    assert "1 unreadable left out" in output
    assert main([*flags, "--max-steps", "9", "--output", "alone"]) == 0
    together, alone = (jobs.load(f"{name}/last.pt")["state_dict"] for name in ("run", "alone"))
    toy.assert_same_state(together, alone, parameters=1e-4, statistics=float("inf"))


def test_too_many_stop_the_run(capsys):
    spoil("train/red/a.jpg", "train/red/b.jpg")
    assert main(FLAGS) == 2
    assert "2 of the 26 training images are unreadable: over --max-unreadable 0.01" in capsys.readouterr().err


@pytest.mark.launch
def test_validation_fails_with_the_name_and_the_epoch_is_not_lost(capsys):
    spoil("train/red/a.jpg", "val/red/bad.jpg")
    output = jobs.hvdtrain(2, *FLAGS, "-b", 4, expect=2)
    assert output.count("val/red/bad.jpg cannot be read: it is not an image") == 1
    assert jobs.load("run/last.pt")["epoch"] == 1
    pictures.write("d", {"val/red/bad.jpg": "red"})
    assert main(FLAGS) == 0
    assert [record["total"] for record in jobs.records("run", "validation")] == [10, 10]
    assert "a.jpg" not in capsys.readouterr().err


def test_a_disk_that_has_gone_is_not_mistaken_for_bad_images():
    data = pictures.opened(data="d")
    shutil.rmtree("d")
    with pytest.raises(HvdtrainError, match="Check the disk or the mount"):
        pictures.seen(data, "train")
