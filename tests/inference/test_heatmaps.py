"""`predict --heatmaps`, and the heat maps of the mistakes after `eval` and training."""

import base64
import contextlib
import copy
import io
import json
import random
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from hvdtrain import TrainConfig, Trainer
from hvdtrain.cli import main
from hvdtrain.inference.heatmaps import FileNames
from hvdtrain.models.small_cnn import small_cnn
from hvdtrain.run import mistake_maps
from hvdtrain.run.training import Training
from tests.support import jobs, pictures, planted

QUICK = {"batch_size": 6, "loader_workers": 0, "image_size": 32}


def colour_counter(num_classes):
    """Makes a model that has nothing to learn: its outputs are the amounts of red, green and blue above grey."""
    patches = nn.Conv2d(3, 3, 4, 4, groups=3, bias=False)
    nn.init.constant_(patches.weight, 0.1)
    return nn.Sequential(patches, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def without_places(num_classes):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, num_classes))


def squares(width=32, height=32, **places):
    """Draws squares of 8 pixels on black, each given as red=(top, left, brightness)."""
    pixels = np.zeros((height, width, 3), np.uint8)
    for colour, (top, left, brightness) in places.items():
        pixels[top : top + 8, left : left + 8, ("red", "green", "blue").index(colour)] = brightness
    return pictures.encoded(Image.fromarray(pixels), "PNG")


def peak(file, height=32):
    """Returns the hottest place of a picture in the pixels of the model's input, and in squares of 8 of them."""
    pixels = np.asarray(Image.open(file), int)
    heat = pixels[..., 0] - pixels[..., 2]
    return tuple((np.argwhere(heat >= heat.max() - 5).mean(0) * height / len(heat) // 8).astype(int).tolist())


def stored(folder):
    return json.loads(Path(folder, "mistakes.json").read_text())["worst"]


def counter_flags(model="colour_counter"):
    torch.save(globals()[model](3).state_dict(), "model.pt")
    Path("classes.txt").write_text("red\ngreen\nblue\n")
    flags = ["--arch", f"{__name__}:{model}", "--weights", "model.pt", "--classes", "classes.txt"]
    return [*flags, "--loader-workers", "0", "--image-size", "32", "--resize-size", "32"]


def predict(images, *more):
    return main(["predict", str(images), *map(str, more)])


def test_a_map_lies_over_the_crop_that_the_model_saw_and_explains_its_answer():
    pictures.write("new", {"a/wide.png": squares(96, green=(16, 32, 255), red=(0, 48, 200), blue=(8, 0, 255))})
    assert predict("new", *counter_flags(), "--heatmaps", "maps") == 0
    assert Image.open("maps/a/wide.png.png").size == (160, 160)
    assert peak("maps/a/wide.png.png") == (2, 0)


def test_a_map_includes_the_padding():
    pictures.write("new", {"flat.png": squares(32, 16, red=(0, 24, 255))})
    flags = counter_flags()[:-2]
    assert predict("new", *flags, "--resize-mode", "pad", "--heatmaps", "maps") == 0
    assert peak("maps/flat.png.png") == (1, 3)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    data = pictures.data_set(root / "data")
    shutil.copy(data / "val/blue/blue0.jpg", data / "val/green")
    Trainer(TrainConfig(data=data, arch="small_cnn", epochs=2, output=root / "run", **QUICK)).fit()
    shutil.copytree(data / "val", root / "new")
    pictures.write(root / "new", {f"blue/blue1{number}.jpg": "damaged" for number in range(4)})
    return root


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_maps_change_no_prediction_and_unreadable_images_have_none(trained):
    flags = ["--weights", trained / "run/best.pt", "--loader-workers", 0, "-b", 2, "--top-k", 2]
    assert predict(trained / "new", *flags, "-o", "plain.csv", "--embeddings", "plain.npz") == 0
    assert predict(trained / "new", *flags, "-o", "with.csv", "--embeddings", "with.npz", "--heatmaps", "maps") == 0
    assert Path("with.csv").read_bytes() == Path("plain.csv").read_bytes()
    assert np.array_equal(np.load("with.npz")["embeddings"], np.load("plain.npz")["embeddings"])
    assert set(contents("maps")) == {f"{name}.png" for name in contents(trained / "data/val")}


@pytest.mark.extended
@pytest.mark.launch
def test_two_workers_write_the_maps_of_one(trained):
    flags = ["--weights", trained / "run/best.pt", "--loader-workers", 0, "-b", 2]
    assert predict(trained / "new", *flags, "--heatmaps", "one") == 0
    jobs.hvdtrain(2, "predict", trained / "new", *flags, "--heatmaps", "two")
    assert contents("two") == contents("one")


def test_only_our_own_maps_are_replaced(capsys):
    pictures.write("new", {"a.png": squares(red=(0, 0, 255)), "b/c.png": squares(red=(8, 8, 255))})
    flags = counter_flags()
    assert predict("new", *flags, "--heatmaps", "maps") == predict("new", *flags, "--heatmaps", "maps") == 0
    pictures.write(".", {"mine/b/c.png.png": squares(), "blocked/b": "text"})
    Path("linked").mkdir()
    Path("linked/b").symlink_to("../maps/b")
    before = contents(".")
    for folder, reason in {
        "mine": "is not a heat map",
        "blocked": "a file has the name of its folder",
        "linked": "leads out of the folder",
        "new/maps": "among the images",
        "predictions.csv": "another output",
    }.items():
        assert predict("new", *flags, "--heatmaps", folder) == 2
        assert reason in capsys.readouterr().err
    assert contents(".") == before


def test_file_names_never_collide_or_leave_the_folder():
    images = ["a.jpg", "a.png", "A.JPG", "a.jpg", "../a.jpg", "/a.jpg", "a.jpg.png/b.jpg", "a.jpg.row4", "é" * 300, ""]
    names = list(map(FileNames().next, images))
    assert names[:4] == ["a.jpg.png", "a.png.png", "A.JPG.row3.png", "a.jpg.row4.png"]
    assert len({name.lower() for name in names}) == len(images)
    assert all("/" not in name and len(name.encode()) < 230 for name in names)


def test_members_of_a_tar_file_stay_inside_the_folder():
    with tarfile.open("new.tar", "w") as archive:
        for name in ("plain.png", "x/../../../../up.png"):
            member = tarfile.TarInfo(name)
            member.size = len(content := squares(red=(0, 0, 255)))
            archive.addfile(member, io.BytesIO(content))
    assert predict("new.tar", *counter_flags(), "--heatmaps", "a/b/c/maps") == 0
    assert len(contents("a/b/c/maps")) == len(contents("a")) == len(Path("predictions.csv").read_text().split()) - 1


def mislabelled():
    right = {f"{colour}/right.png": squares(**{colour: (0, 0, 255)}) for colour in ("red", "green", "blue")}
    pictures.write("val", right | {"red/wrong.png": squares(red=(0, 0, 200), blue=(24, 8, 255))})


def test_eval_shows_the_evidence_for_the_wrong_answer_in_the_report():
    mislabelled()
    assert main(["eval", "--val-dir", "val", *counter_flags(), "--output", "scored"]) == 0
    (mistake,) = stored("scored")
    assert peak(io.BytesIO(base64.b64decode(mistake["heatmap"]))) == (3, 1)
    assert main(["report", "scored"]) == 0
    assert mistake["heatmap"] in Path("scored/report.html").read_text()


def test_a_model_without_maps_is_refused_by_predict_and_scored_by_eval(capsys):
    mislabelled()
    flags = counter_flags("without_places")
    assert predict("val", *flags, "--heatmaps", "maps") == 2
    assert "No heat map can be made for this model: it has no convolution" in capsys.readouterr().err
    assert not Path("predictions.csv").exists()
    shutil.copy("val/red/right.png", "val/blue/copy.png")
    assert main(["eval", "--val-dir", "val", *flags, "--output", "scored"]) == 0
    assert {"heatmap" in one for one in stored("scored")} == {False}


def fit(data, output="run", *, model=None, watching=contextlib.nullcontext, **settings):
    """Trains, and calls `add_for_best` in the block `watching` as soon as the last step is saved."""
    add, save_if_due = mistake_maps.add_for_best, Training.save_if_due

    def then_add(training, step, votes):
        save_if_due(training, step, votes)
        if training.session.stepper.is_over:
            with watching(training):
                add(training.session, training.components)

    settings = QUICK | {"epochs": 2} | ({} if model else {"arch": "small_cnn"}) | settings
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Training, "save_if_due", then_add)
        patch.setattr(mistake_maps, "add_for_best", lambda *_: None)
        return Trainer(TrainConfig(data=data, output=output, **settings), model=model).fit()


@pytest.mark.extended
@pytest.mark.parametrize("settings", [{}, {"ema_decay": 0.5, "best_metric": "loss", "best_mode": "max"}])
def test_a_runs_maps_are_those_of_its_best_weights(trained, settings):
    fit(trained / "data", epochs=4, **settings)
    best = torch.load("run/best.pt", weights_only=True)
    if settings:
        assert best["ema_is_better"]
        assert best["epoch"] < 4
    flags = ["--data", str(trained / "data"), "--loader-workers", "0"]
    assert main(["eval", "--weights", "run/best.pt", *flags, "--output", "scored"]) == 0
    assert stored("run")
    assert [one["heatmap"] for one in stored("run")] == [one["heatmap"] for one in stored("scored")]


class Noisy(nn.Sequential):
    def forward(self, images):
        return super().forward(images) + 0 * (torch.rand(()) + random.random() + np.random.rand())


def state_of(model):
    tensors = [*model.state_dict().values(), *(one.grad for one in model.parameters()), torch.get_rng_state()]
    modes = [module.training for module in model.modules()]
    values = [None if one is None else one.tolist() for one in tensors]
    return copy.deepcopy((values, modes, random.getstate(), np.random.get_state()[1:3][1]))


@pytest.mark.extended
@pytest.mark.parametrize("settings", [{}, {"exact": True}, {"grad_checkpointing": True}])
def test_the_maps_leave_no_trace_in_the_model_or_the_random_numbers(trained, settings):
    model = Noisy(*small_cnn(3))

    @contextlib.contextmanager
    def unchanged(_training):
        before = state_of(model)
        yield
        assert state_of(model) == before

    fit(trained / "data", model=model, watching=unchanged, **settings)
    assert {"heatmap" in one for one in stored("run")} == {True}


def test_a_users_hooks_are_not_called_for_maps(trained):
    model, calls = small_cnn(3), []
    model.features.register_forward_hook(lambda *_: calls.append(1))

    @contextlib.contextmanager
    def uncalled(_training):
        calls.clear()
        yield
        assert not calls

    fit(trained / "data", model=model, watching=uncalled)
    assert {"heatmap" in one for one in stored("run")} == {False}


@pytest.mark.parametrize("damage", ["best.pt", "confusion.json"])
def test_a_failure_or_tables_of_another_step_cost_only_the_maps(trained, damage, capsys):
    @contextlib.contextmanager
    def damaged(_training):
        _training.session.checkpointer.finish_saving()
        Path("run", damage).write_text(json.dumps({"counts": [], "classes": [], "step": 1}))
        yield

    fit(trained / "data", watching=damaged)
    assert json.loads(Path("run/status.json").read_text())["state"] == "finished"
    assert {"heatmap" in one for one in stored("run")} == {False}
    assert ("have no heat maps" in "".join(capsys.readouterr())) == (damage == "best.pt")


@pytest.mark.extended
@pytest.mark.parametrize("form", ["bands", "grey", "multi_label", "regression"])
def test_every_kind_of_input_and_target_gets_maps(trained, form):
    data, settings = trained / "data", {}
    if form == "bands":
        data = planted.banded(Path("data"))
        shutil.copy("data/val/dark/0.tif", "data/val/light/copy.tif")
    elif form == "grey":
        settings = {"channels": 1, "image_size": "32x48"}
    else:
        data, settings = shutil.copytree(data / "train", Path("data")), {form: True, "hold_out": 0.3}
        labels = ["1.5", "7.25", "3.125"] if form == "regression" else ["a|b", "b|c", "a"]
        rows = [f"{name},{labels[number % 3]}" for number, name in enumerate(sorted(contents(data)))]
        Path("labels.csv").write_text("\n".join(["file,label", *rows]))
        settings["train_labels"] = "labels.csv"
    fit(data, epochs=1, **settings)
    assert {"heatmap" in one for one in stored("run")} == {True}
    assert predict(data, "--weights", "run/best.pt", "--loader-workers", 0, "--heatmaps", "maps") == 0
    assert len(contents("maps")) == len(contents(data))
    assert {Image.open(path).size for path in Path("maps").rglob("*.png")} == {
        (192, 128) if form == "grey" else (160, 160)
    }
