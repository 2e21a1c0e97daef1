"""--flip-tta scores the mean of the logits for both sides, changes no training, and says so with each score."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import hvdtrain
from hvdtrain import InputError, TrainConfig, Trainer
from hvdtrain.cli import main
from tests.support import jobs, pictures, toy


def test_the_scores_and_the_predictions_are_those_of_the_mean_logits_and_the_model_is_the_same():
    plain, trainer = toy.trainer("plain").fit(), toy.trainer("flipped", flip_tta=True)
    result, val = trainer.fit(), toy.Images(45, augment=False, seed=1)
    with torch.no_grad():
        mean = (trainer.model.eval()(val.images) + trainer.model(val.images.flip(3))) / 2
    assert result.validation.correct_top1 == (mean.argmax(1) == val.labels).sum()
    assert result.validation.loss == pytest.approx(F.cross_entropy(mean, val.labels).item())
    assert result.validation.loss != pytest.approx(plain.validation.loss)
    torch.testing.assert_close(trainer.predict(val), mean)
    assert (result.model_digest, result.validation.flip_tta, plain.validation.flip_tta) == (
        plain.model_digest,
        True,
        False,
    )


def test_each_place_that_shows_a_score_names_the_flips_and_eval_has_them_only_on_request(capsys):
    pictures.data_set(Path("data"))
    usual = ["--loader-workers", "0", "--data", "data"]
    assert main([*usual, "--arch", "small_cnn", "--epochs", "1", "--flip-tta", "--output", "run"]) == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if "top-1" in line and " step " not in line]
    assert len(lines) >= 4 and all("--flip-tta" in line for line in lines)
    assert main(["report", "run"]) == 0
    assert "Test-time augmentation" in Path("run/report.html").read_text()
    assert b"validation/" not in b"".join(file.read_bytes() for file in Path("run/tensorboard").iterdir())
    assert main(["eval", "run", *usual, "--output", "plain"]) == 0
    assert "The run's own scores were made with --flip-tta" in capsys.readouterr().err
    assert main(["eval", "run", *usual, "--flip-tta", "--output", "flipped"]) == 0
    of_run, plain, flipped = (jobs.records(name, "validation")[-1] for name in ("run", "plain", "flipped"))
    assert (of_run["flip_tta"], plain.get("flip_tta"), flipped["flip_tta"]) == (True, None, True)
    assert flipped["loss"] == pytest.approx(of_run["loss"], rel=1e-6)


def test_predict_answers_with_both_sides():
    pictures.data_set(Path("data"))
    Trainer(TrainConfig(data="data", arch="small_cnn", epochs=1, loader_workers=0, output="run")).fit()
    pictures.photo(40, 40).save("photo.png")
    assert main(["predict", "photo.png", "--weights", "run", "--flip-tta", "-o", "answers.jsonl"]) == 0
    classifier = hvdtrain.load("run")
    image = classifier.transform("photo.png")
    expected = classifier.model(torch.stack([image, image.flip(2)])).mean(0).softmax(0).max().item()
    assert json.loads(Path("answers.jsonl").read_text())["confidence"] == pytest.approx(expected, abs=1e-4)


def test_inputs_that_are_no_images_are_refused():
    rows = [(torch.randn(4), number % 2) for number in range(16)]
    trainer = Trainer(TrainConfig(flip_tta=True, epochs=1), model=torch.nn.Linear(4, 2), train_data=rows, val_data=rows)
    with pytest.raises(InputError, match="--flip-tta needs each input to be one image"):
        trainer.fit()


def test_maps_of_scores_are_refused_since_they_would_not_be_flipped_back():
    masks = [(torch.randn(1, 4, 4), torch.zeros(4, 4, dtype=torch.long))] * 4
    parts = {"model": torch.nn.Conv2d(1, 2, 1), "val_data": masks, "loss": torch.nn.CrossEntropyLoss()}
    with pytest.raises(InputError, match="one row of scores for each image"):
        Trainer(TrainConfig(flip_tta=True), **parts).validate()
    assert Trainer(TrainConfig(recipe="fast"), **parts).validate().flip_tta is False


@pytest.mark.parametrize(
    ("side", "settings", "is_flipped"),
    [(80, {}, True), (80, {"hflip": 0}, False), (16, {}, False), (16, {"hflip": 0.5}, True)],
)
def test_a_recipe_scores_mirror_images_only_if_the_run_trains_on_them(side, settings, is_flipped):
    pictures.class_folders(Path("data"), per_class=10, size=(side, side))
    small = {"arch": "small_cnn", "image_size": 32, "max_steps": 1, "loader_workers": 0}
    assert Trainer(TrainConfig(recipe="fast", data="data", **small | settings)).fit().validation.flip_tta == is_flipped
