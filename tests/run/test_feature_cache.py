"""A frozen backbone without augmentation sees each image once, and the run is the same as if it saw them all."""

import pytest
import torch
from torch import nn

from hvdtrain import Callback, TrainConfig, Trainer
from hvdtrain.system import limits
from tests.support import jobs, pictures, toy

TRAIN, VAL, TRIED = 24, 9, 7  # the last is for checking that the model allows for a cache
SETTINGS = {
    "freeze_backbone": True,
    "resize_mode": "squash",
    "hflip": 0,
    "small_images": False,
    "image_size": 12,
    "batch_size": 5,
    "epochs": 3,
    "lr": 0.1,
    "loader_workers": 0,
    "channels_last": False,
}


@pytest.fixture
def data(tmp_path):
    for split, count in (("train", TRAIN), ("val", VAL)):
        for number in range(count):
            (folder := tmp_path / "data" / split / "abc"[number % 3]).mkdir(parents=True, exist_ok=True)
            pictures.photo(20, 20, seed=count + number).save(folder / f"{number}.png")
    return tmp_path / "data"


class Centring(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


def fit(data, output, *, middle=None, last=None, callbacks=(), **settings):
    """Returns the result, the weights, and the number of images that went through the backbone."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 5, 4), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), middle, nn.Linear(16, 3), last]
    net, seen = nn.Sequential(*filter(None, layers)), []
    net[0].register_forward_hook(lambda _layer, _inputs, outputs: seen.append(len(outputs)))
    config = TrainConfig(**SETTINGS | settings, data=data, output=output)
    return Trainer(config, model=net, callbacks=callbacks).fit(), net.state_dict(), sum(seen)


@pytest.mark.parametrize("more", [{}, {"ema_decay": 0.9, "class_weights": "balanced", "resize_mode": "pad"}])
def test_the_training_is_the_same_with_too_little_memory_for_the_cache(data, more, monkeypatch, capsys):
    cached, cached_weights, seen = fit(data, "cached", **more)
    assert seen == TRAIN + VAL + TRIED
    monkeypatch.setattr(limits, "free_memory", lambda: 8000)
    plain, plain_weights, seen = fit(data, "plain", near_duplicates=False, **more)
    assert seen >= 3 * (TRAIN + VAL) and "too much of the free memory" in "".join(capsys.readouterr())
    toy.assert_same_state(cached_weights, plain_weights)
    assert cached.validation.metrics == pytest.approx(plain.validation.metrics, abs=1e-4)


def test_unreadable_images_are_skipped_as_without_the_cache(data):
    for path in (data / "train/b/4.png", data / "val/b/4.png"):
        path.write_bytes(path.read_bytes()[:60])
    cached, cached_weights, seen = fit(data, "cached", skip_unreadable=True)
    plain, plain_weights, _ = fit(data, "plain", skip_unreadable=True, callbacks=[Callback()])
    assert seen < 2 * TRAIN and cached.validation.skipped == plain.validation.skipped == 1
    toy.assert_same_state(cached_weights, plain_weights)
    assert jobs.load("cached/last.pt")["unreadable"] == jobs.load("plain/last.pt")["unreadable"] != []


@pytest.mark.parametrize("target", [{"regression": True}, {"multi_label": True}])
def test_other_targets_train_the_same_with_the_cache(data, target):
    paths = sorted(data.glob("train/*/*.png"))
    rows = [
        f"{path},{('a|b', 'b|c', 'a')[number % 3]},{number % 2},{number % 5},{number}"
        for number, path in enumerate(paths)
    ]
    (table := data.parent / "table.csv").write_text("\n".join(["file,tags,x,y,z", *rows]))
    more = target | {"label_column": "x,y,z" if "regression" in target else "tags"}
    _, cached_weights, seen = fit(table, "cached", **more)
    assert seen == TRAIN + TRIED
    toy.assert_same_state(cached_weights, fit(table, "plain", callbacks=[Callback()], **more)[1])


def test_a_resume_goes_on_with_the_same_features(data):
    fit(data, "parts", max_steps=7)
    assert fit(data, "parts")[0].model_digest == fit(data, "whole")[0].model_digest


def test_the_trials_of_lr_auto_share_the_features(data):
    searched, _, seen = fit(data, "auto", lr="auto")
    assert seen == TRAIN + VAL + TRIED
    assert searched.model_digest == fit(data, "given", lr=jobs.load("auto/last.pt")["settings"]["lr"])[0].model_digest


@pytest.mark.parametrize(
    "obstacle",
    [
        {"hflip": 0.5},
        {"vflip": 0.5},
        {"resize_mode": "crop"},
        {"min_crop_area": 0.9},
        {"small_images": True},
        {"color_jitter": 0.1},
        {"train_interpolation": "random"},
        {"mixup_alpha": 0.2},
        {"random_erase": 0.5, "erase_mode": "pixel"},
        {"exact": True},
        {"freeze_backbone": False},
        {"callbacks": [Callback()]},
        {"middle": nn.Dropout(1e-6)},
        {"middle": Centring()},
        {"last": nn.Tanh(), "head_init_std": 0},
        {"last": nn.Hardtanh(inplace=True), "head_init_std": 0},
    ],
    ids=lambda obstacle: next(iter(obstacle)),
)
def test_nothing_is_cached_that_could_change_the_run(data, obstacle):
    assert fit(data, "run", epochs=2, **obstacle)[2] >= 2 * (TRAIN + VAL)
