"""A resume notices image files that have been replaced under their old names."""

import shutil
from pathlib import Path

import pytest

from hvdtrain import TrainConfig, Trainer
from hvdtrain.cli import main
from tests.support import jobs, pictures


def test_a_repair_is_named_and_more_is_refused(capsys):
    pictures.class_folders(Path("d"), 30)
    words = ["--data", "d", "--hold-out", "0", "--epochs", "3", "--loader-workers", "0", "--output", "run"]
    assert main([*words, "--max-steps", "1"]) == 0
    other = pictures.encoded(pictures.photo(40, 30))
    pictures.write("d", {"blue/blue1.jpg": other})
    assert main([*words, "--max-steps", "2"]) == 0
    assert "1 have been replaced since the run was saved" in "".join(capsys.readouterr())
    pictures.write("d", {"blue/blue10.jpg": other, "blue/blue11.jpg": other})
    assert main([*words, "--max-steps", "3"]) == 2
    assert "blue10.jpg" in capsys.readouterr().err
    assert main([*words, "--max-steps", "3", "--max-unreadable", "0.1"]) == 0


@pytest.mark.parametrize("change", ["nothing", "another folder", "one file", "no test split"])
def test_a_finished_run_never_gives_the_score_of_other_test_images(change):
    pictures.data_set(Path("d"))
    pictures.class_folders(Path("d/test"), 30, size=(36, 30))
    config = TrainConfig(data="d", epochs=1, batch_size=8, loader_workers=0, output="run")
    first, folder = Trainer(config).fit().test, "d/test"
    if change == "another folder":
        folder = str(pictures.class_folders(Path("other"), 2, size=(38, 30)))
        config = config.replace(test_dir=folder)
    elif change == "one file":
        pictures.write("d/test", {"blue/blue1.jpg": pictures.encoded(pictures.photo(40, 30))})
    elif change == "no test split":
        shutil.rmtree("d/test")
    second, third = Trainer(config).fit().test, Trainer(config).fit().test
    assert second == third
    assert (second == first) == (change == "nothing")
    if change == "no test split":
        assert second is None
    else:
        scored = Trainer(TrainConfig(weights="run", val_dir=folder, loader_workers=0)).validate()
        assert second.loss == pytest.approx(scored.loss, rel=1e-5)
        assert len(jobs.records("run", "test")) == (1 if change == "nothing" else 2)
