"""--recipe speedrun follows the run's length and the workers, and its ingredients keep the trainer's guarantees."""

from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import hvdtrain
from hvdtrain import InputError, TrainConfig, Trainer
from hvdtrain.cli import main
from hvdtrain.config import yaml_file
from hvdtrain.models import blur_pool
from hvdtrain.models.speed_cnn import speed_cnn
from hvdtrain.plan.steps import Plan, Progress
from hvdtrain.upgrade import upgrade
from tests.support import jobs, pictures
from tests.support.recipes import resolved
from tests.workers.speedrun import RUNS


def test_a_longer_run_gets_a_larger_model_and_more_workers_a_higher_rate():
    short, long = (resolved(recipe="speedrun", epochs=epochs) for epochs in (2, 20))
    assert short.model_kwargs < long.model_kwargs
    assert (short.warmup_epochs, long.warmup_epochs, long.lr_scaling) == (0.1, 1, "sqrt")
    assert not (short.hflip or long.hflip or long.flip_tta)  # a mirrored digit or letter is another one


def test_another_model_gets_neither_the_width_nor_the_whitening():
    config = resolved(recipe="speedrun", arch="resnet18")
    assert (config.model_kwargs, config.whiten, config.optimizer) == ((), False, "muon")


def test_a_resume_with_more_epochs_keeps_its_model():
    pictures.data_set(Path("data"))
    usual = {"recipe": "speedrun", "data": "data", "loader_workers": 0, "output": "run"}
    Trainer(TrainConfig(**usual, epochs=1)).fit()
    first = yaml.safe_load(Path("run/config.yaml").read_text())
    assert Trainer(TrainConfig(**usual, epochs=7)).fit().epoch == 7
    later = jobs.load("run/last.pt")["settings"]
    assert (list(later["model_kwargs"]), later["shift"]) == (first["model_kwargs"], first["shift"])


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 28, 28), (13, 20, 64), (3, 2, 2)])
def test_the_model_takes_any_small_image(shape):
    assert speed_cnn(5, shape[0], width=4, depth=5)(torch.randn(2, *shape)).shape == (2, 5)


def bright_corners(epochs, **settings):
    """Where each epoch has put each image's one bright pixel, which is at row 2 and column 1 in the files."""
    pixels = np.zeros((8, 8, 3), np.uint8)
    pixels[2, 1] = 255
    file = pictures.encoded(Image.fromarray(pixels), "PNG")
    pictures.write("marked", {f"{n % 2}/{n}.png": file for n in range(200)})
    split = pictures.opened(train_dir="marked", hold_out=0, small_images=True, **settings).train
    places = np.zeros((epochs, 200, 2), int)
    for request in Plan(200, 50, 50, epochs).requests(Progress(), 0, 1):
        places[request.epoch, request.indices] = split.load(request).inputs[..., 0].nonzero()[:, 1:]
    return places[..., 0], places[..., 1]


def test_alternating_flips_show_each_image_from_both_sides_in_any_two_epochs():
    rows, columns = bright_corners(4, hflip=0.5, vflip=0.5, shift=0, alternate_flips=True)
    assert (columns[1:] + columns[:-1] == 1 + 6).all()
    assert 0.35 < (columns[0] == 1).mean() < 0.65
    assert 0.35 < (rows[0] == rows[1]).mean() < 0.65  # the flips upside down stay random


@pytest.mark.parametrize("chance", [0, 0.2, 1])
def test_alternating_flips_keep_their_chance(chance):
    _, columns = bright_corners(4, hflip=chance, shift=0, alternate_flips=True)
    assert (columns == 6).mean() == pytest.approx(chance, abs=0.05 if 0 < chance < 1 else 0)


def test_shift_is_how_far_images_move():
    rows, columns = bright_corners(1, shift=1)
    assert (set(rows.flat), set(columns.flat)) == ({1, 2, 3}, {0, 1, 2})
    with pytest.raises(InputError, match="--shift 8 could move an image of 8 px out of sight"):
        bright_corners(1, shift=8)


def test_a_run_or_a_config_of_0_2_0_with_the_fast_recipe_gets_neither_blur_nor_flips():
    old = {"recipe": "fast"}
    for settings in (upgrade({"settings": old})["settings"], yaml_file.settings(old | {"format_version": "1"}, "old")):
        assert (resolved(**settings).blur_pool, settings["flip_tta"]) == (False, False)
    assert resolved(**old).blur_pool


@pytest.mark.extended
@pytest.mark.launch
def test_the_ingredients_give_one_model_on_one_and_three_workers_and_across_a_resume_and_it_exports():
    for split, count in (("train", 30), ("val", 6)):
        photos = {
            f"{'abc'[n % 3]}/{n}.png": pictures.encoded(pictures.photo(32, 32, n + count * 9), "PNG")
            for n in range(count)
        }
        pictures.write(f"data/{split}", photos)
    for workers, *words in ((1, "alone", 9), (3, "resumed", 4), (3, "resumed", 9)):
        jobs.run([*jobs.launcher(workers), *jobs.python("tests.workers.speedrun", *words)])
    for name in RUNS:
        alone, resumed = (jobs.records(f"{run}/{name}", "validation") for run in ("alone", "resumed"))
        assert alone[-1]["model_digest"] == resumed[-1]["model_digest"] != resumed[0]["model_digest"]
        assert (alone[-1]["loss"], alone[-1]["flip_tta"]) == (resumed[-1]["loss"], True)
        for ending in ("onnx", "pt2", "safetensors"):  # each of which `export` checks against the model
            assert main(["export", "--weights", f"resumed/{name}", "--output", f"{name}.{ending}"]) == 0
        assert blur_pool.is_in(hvdtrain.load(f"{name}.safetensors").model.state_dict()) == (name == "fast")
