"""The user's transforms run on hvdtrain's images as they would in a data set of the user's own."""

from pathlib import Path

import albumentations as A
import numpy as np
import pytest
import torch
from torchvision import datasets
from torchvision.transforms import v2

import hvdtrain
from hvdtrain import Callback, InputError, TrainConfig, Trainer
from hvdtrain.cli import main
from tests.support import pictures, planted

QUICK = {"arch": "small_cnn", "epochs": 2, "batch_size": 8, "lr": 0.02, "schedule": "cosine", "loader_workers": 0}
FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.9], [0.1])]
TRAINING = v2.Compose([v2.RandomResizedCrop(12), v2.RandomRotation(30), *FLOATS])
VALIDATION = v2.Compose([v2.Resize((12, 12)), *FLOATS])


def fit(output="run", settings=None, **parts):
    if not Path("d").exists():
        pictures.data_set(Path("d"), 8, 4)
    data = {} if "train_data" in parts else {"data": "d"}
    return Trainer(TrainConfig(**QUICK | data | (settings or {}), output=output), **parts).fit()


def test_the_run_equals_one_on_an_image_folder_with_the_same_transforms():
    ours = fit(settings={"channels_last": True}, transform=TRAINING, val_transform=VALIDATION)
    train, val = datasets.ImageFolder("d/train", TRAINING), datasets.ImageFolder("d/val", VALIDATION)
    theirs = fit("theirs", {"channels_last": True}, train_data=train, val_data=val)
    assert (ours.model_digest, ours.validation) == (theirs.model_digest, theirs.validation)


def test_the_preprocessing_is_recorded_as_the_users_and_a_resume_needs_it(capsys):
    fit(settings={"max_steps": 2}, transform=TRAINING, val_transform=VALIDATION)
    assert main(["predict", "d/val", "--weights", "run/last.pt"]) == 2
    assert "transforms of its own" in capsys.readouterr().err
    with pytest.raises(InputError, match="transforms of its own"):
        hvdtrain.load("run").predict("d/val/red/red0.jpg")
    with pytest.raises(InputError, match=r"other transform \(your own, and now none\)"):
        fit()
    result = fit(transform=TRAINING, val_transform=VALIDATION)
    config = TrainConfig(data="d", weights="run/last.pt", loader_workers=0)
    assert Trainer(config, val_transform=VALIDATION).validate().loss == pytest.approx(result.validation.loss, rel=1e-5)


def test_a_result_of_8_bits_is_normalised_by_the_run_which_then_knows_its_preprocessing():
    plain = {"image_size": 12, "resize_mode": "squash", "mean": 0.9, "std": 0.1}
    ours = fit(settings=plain, transform=v2.Resize((12, 12)))
    theirs = fit("theirs", plain, transform=VALIDATION, val_transform=VALIDATION)
    assert ours.validation.loss == pytest.approx(theirs.validation.loss, rel=1e-2)
    assert main(["predict", "d/val", "--weights", "run/last.pt"]) == 0


def test_each_sample_of_each_epoch_gets_its_own_draws_also_from_albumentations_on_bands():
    seen = []

    def step(model, batch):
        seen.extend(batch[0].sum((1, 2, 3)).tolist() if model.training else [])
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])

    planted.banded("d")
    scaled = A.Normalize(mean=0, std=1, max_pixel_value=20_000)
    transform = A.Compose([A.Rotate(p=1), scaled], seed=1)
    fit(transform=transform, val_transform=A.Compose([scaled]), step=step)
    assert len(set(seen)) == len(seen) == 96


class Scale:
    factor = 1.0

    def __call__(self, image):
        return np.full((8, 8, 3), self.factor, np.float32)


@pytest.mark.launch
def test_a_callbacks_change_to_the_transform_reaches_the_loaders():
    transform, seen = Scale(), []

    class Grow(Callback):
        def on_step(self, trainer):
            transform.factor = 1.0 + trainer.step

    def step(model, batch):
        seen.extend([float(batch[0].mean())] if model.training else [])
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])

    fit(settings={"loader_workers": 1}, transform=transform, val_transform=Scale(), step=step, callbacks=[Grow()])
    assert seen == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"transform": TRAINING}, "Pass a val_transform that normalises"),
        ({"val_transform": VALIDATION}, "Pass a transform that normalises"),
        ({"transform": TRAINING, "val_transform": v2.Resize((12, 12))}, "Pass a val_transform that normalises"),
        ({"transform": v2.Resize((12, 12))}, "Set image_size=12"),
        ({"transform": v2.RandomResize(8, 20), "val_transform": v2.Resize((12, 12))}, "End it with a Resize"),
        ({"transform": v2.Grayscale()}, "returns 1 channels"),
        ({"transform": lambda image: [image, image]}, "returns a list"),
        ({"transform": [v2.Resize(8)]}, "takes a function"),
        ({"transform": TRAINING, "train_data": [0]}, "Give them to your data set"),
    ],
)
def test_transforms_that_would_show_the_model_something_else_are_refused(parts, message):
    with pytest.raises(InputError, match=message):
        fit(**parts)


def test_exact_refuses_a_transform_that_does_not_repeat():
    def unseeded(image):
        return np.random.default_rng().integers(0, 255, (30, 40, 3), np.uint8)

    with pytest.raises(InputError, match="--exact needs samples that repeat, but transform"):
        fit(settings={"exact": True}, transform=unseeded)
