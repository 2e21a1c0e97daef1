"""A run that is started again never gives the score of other test data, or of an earlier model."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from hvdtrain import TrainConfig, Trainer
from hvdtrain.cli import main
from tests.support import jobs, pictures, toy

CONFIG = TrainConfig(data="d", epochs=1, batch_size=8, loader_workers=0, output="run")


@pytest.mark.parametrize("change", ["nothing", "another folder", "one file of the same size"])
def test_changed_images_are_scored_again(change):
    pictures.data_set(Path("d"))
    pictures.class_folders(Path("d/test"), 30, size=(36, 30))
    Image.new("RGB", (36, 30), "blue").save("d/test/blue/plain.bmp")
    first, config, folder = Trainer(CONFIG).fit().test, CONFIG, "d/test"
    if change == "another folder":
        folder = str(pictures.class_folders(Path("other"), 2, size=(38, 30)))
        config = config.replace(test_dir=folder)
    elif change != "nothing":
        Image.new("RGB", (36, 30), "red").save("d/test/blue/plain.bmp")
    second, third = Trainer(config).fit().test, Trainer(config).fit().test
    scored = Trainer(TrainConfig(weights="run", val_dir=folder, loader_workers=0)).validate()
    assert second == third
    assert (second == first) == (change == "nothing")
    assert second.loss == pytest.approx(scored.loss, rel=1e-5)
    assert len(jobs.records("run", "test")) == (1 if change == "nothing" else 2)


def test_the_users_own_test_data_with_other_inputs_is_scored_again():
    test, config = toy.Images(20, augment=False, seed=1), TrainConfig(epochs=1, batch_size=8, output="run")
    first = Trainer(config, model=toy.model(), train_data=toy.Images(), test_data=test).fit().test
    test.images, model = -test.images, toy.model()
    second = Trainer(config, model=model, train_data=toy.Images(), test_data=test).fit().test
    with torch.no_grad():
        assert second.loss == pytest.approx(F.cross_entropy(model.eval()(test.images), test.labels).item(), rel=1e-5)
    assert second.loss != pytest.approx(first.loss)


def test_a_run_that_has_trained_on_without_its_test_split_has_no_test_score():
    pictures.data_set(Path("d"))
    pictures.class_folders(Path("d/test"), 3, size=(36, 30))
    assert Trainer(CONFIG).fit().test
    assert main(["report", "run", "--output", "before.html"]) == 0
    shutil.rmtree("d/test")
    assert Trainer(CONFIG.replace(epochs=2)).fit().test is None
    assert main(["report", "run", "--output", "after.html"]) == 0
    assert ["Test images" in Path(name).read_text() for name in ("before.html", "after.html")] == [True, False]


def test_a_score_that_cannot_be_checked_is_neither_repeated_nor_lost(capsys):
    pictures.data_set(Path("d"))
    pictures.class_folders(Path("d/test"), 3, size=(36, 30))
    first = Trainer(CONFIG).fit().test
    Path("run/best.pt").rename("deployed.pt")
    other = str(pictures.class_folders(Path("other"), 2, size=(38, 30)))
    assert Trainer(CONFIG.replace(test_dir=other)).fit().test is None
    assert "best.pt is missing, so the test split is not scored" in "".join(capsys.readouterr())
    Path("deployed.pt").rename("run/best.pt")
    assert first and Trainer(CONFIG).fit().test == first
    assert len(jobs.records("run", "test")) == 1
