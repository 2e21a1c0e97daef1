"""Images of any channels and any shape are trained on as they are, and every command then sees them alike."""

import csv
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image

import hvdtrain
from hvdtrain import InputError, TrainConfig, Trainer
from hvdtrain.cli import main
from hvdtrain.data.augmentation.transforms import RandomCropAndFlip
from hvdtrain.data.decoding import bands
from hvdtrain.data.decoding.arrays import as_file
from hvdtrain.data.decoding.decode import Picture
from hvdtrain.plan.steps import BatchRequest
from tests.support import jobs, pictures, planted
from tests.support.flags import parse_config
from tests.support.tiers import extended

QUICK = {"arch": "small_cnn", "epochs": 5, "batch_size": 8, "lr": 0.03, "loader_workers": 0, "tensorboard": False}
ALONE = ["--loader-workers", "0"]


def fit(output="run", **settings):
    return Trainer(TrainConfig(**QUICK | settings, output=output)).fit()


def settings_of(run="run"):
    return jobs.load(f"{run}/last.pt")["settings"]


def by_its_description(about, file):
    """Prepares an image by the steps in docs/formats.md, with nothing of hvdtrain's but the reading of bands."""
    if about["stored_bands"]:
        values = bands.stored(Path(file).read_bytes()).values
        values = values[..., [band - 1 for band in about["bands"]]] if about["bands"] else values
        values = values if values.dtype == np.uint8 else values.astype(np.float32)
    else:
        values = np.atleast_3d(Image.open(file).convert("L" if about["channels"] == 1 else "RGB"))
    target, own = np.broadcast_to(about["image_size"], 2), np.array(values.shape[:2])
    box = (target * about["resize_size"] / target.min()).round()
    if about["resize_mode"] == "pad":
        size = (own * (target / own).min()).round()
    else:
        size = box if about["squash"] or about["resize_mode"] == "squash" else np.floor(own * (box / own).max() + 1e-9)
    method = Image.Resampling[about["interpolation"].upper()]
    planes = [Image.fromarray(x).resize(tuple(size.astype(int))[::-1], method) for x in np.moveaxis(values, 2, 0)]
    resized, white = np.dstack(planes), 255 if values.dtype == np.uint8 else 1
    if about["resize_mode"] == "pad":
        fill = np.round(255 * np.array(about["mean"])) if white == 255 else about["mean"]
        (top, left), pixels = (target - resized.shape[:2]) // 2, np.zeros((*target, len(planes))) + fill
        pixels[top : top + len(resized), left : left + resized.shape[1]] = resized
    else:
        top, left = ((size - target) / 2).round().astype(int)
        pixels = resized[top : top + target[0], left : left + target[1]]
    return ((pixels / white - about["mean"]) / about["std"]).transpose(2, 0, 1).astype(np.float32)


CASES = {
    "5 bands": (planted.banded, {}),
    "13 bands in arrays": (lambda root: planted.banded(root, 13, ".npy"), {}),
    "picked bands, cropped": (planted.banded, {"bands": [5, 1], "image_size": "8x12", "min_crop_area": 0.5}),
    "at the edge": (planted.wide, {"image_size": 32}),
    "grey and padded": (planted.wide, {"image_size": "24x64", "resize_mode": "pad", "channels": 1}),
}


@pytest.mark.parametrize("case", [name if name in ("5 bands", "grey and padded") else extended(name) for name in CASES])
def test_a_planted_class_is_learnt_and_every_command_answers_alike(case):
    make, settings = CASES[case]
    data = make("d")
    result = fit(data=data, **settings).validation
    assert result.correct_top1 == result.total == 16

    assert main(["pack", data, "packed", *ALONE]) == 0
    for source in (data, "packed"):
        assert main(["eval", "--weights", "run/last.pt", "--data", source, "--output", "scored", *ALONE]) == 0
        assert jobs.records("scored", "validation")[-1]["loss"] == pytest.approx(result.loss, rel=1e-4)
    assert fit("of pack", data="packed", **settings).validation.correct_top1 == 16

    assert main(["predict", "d/val", "--weights", "run/last.pt", *ALONE]) == 0
    rows = list(csv.DictReader(Path("predictions.csv").read_text(encoding="utf-8-sig").splitlines()))
    files, expected = [f"d/val/{row['file']}" for row in rows], [float(row["confidence"]) for row in rows]
    for name in ("m.onnx", "m.safetensors"):
        assert main(["export", "--weights", "run/last.pt", "--output", name]) == 0
    loaded = hvdtrain.load("m.safetensors")
    assert [x.confidence for x in loaded.predict(files)] == pytest.approx(expected, abs=1e-5)
    session = onnxruntime.InferenceSession("m.onnx")
    about = json.loads(session.get_modelmeta().custom_metadata_map["hvdtrain"])
    images = np.stack([by_its_description(about["preprocessing"], file) for file in files])
    assert np.allclose(images[0], loaded.transform(files[0]), atol=1e-4)
    scores = torch.from_numpy(session.run(None, {"images": images})[0]).softmax(1)
    assert scores.max(1).values.tolist() == pytest.approx(expected, abs=1e-4)
    assert [about["classes"][index] for index in scores.argmax(1)] == [row["class"] for row in rows]

    assert main(["report", "run", "--output", "report.html"]) == 0
    assert main(["--dry-run", "--config", "run/config.yaml"]) == 0


def test_wide_images_are_kept_whole_unless_the_user_speaks_of_crops():
    data = planted.wide("d")
    for number, (settings, mode) in enumerate(
        [({}, "squash"), ({"min_crop_area": 0.5}, "crop"), ({"squash": True}, "crop"), ({"image_size": "8x32"}, "crop")]
    ):
        fit(f"run{number}", **{"data": data, "image_size": 16, "max_steps": 1} | settings)
        assert settings_of(f"run{number}")["resize_mode"] == mode
    assert settings_of("run0")["min_crop_area"] == 1
    with pytest.raises(InputError, match="--resize-size concerns validation's crop"):
        fit(data=data, image_size=16, resize_mode="pad", resize_size=20)


@pytest.mark.parametrize("channels", [1, 3, 4, 13])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("size", [(12, 20), (60, 90)])
def test_a_training_image_is_padded_and_flipped_as_pillow_would(channels, dtype, size):
    planes = [np.asarray(pictures.photo(60, 20, seed))[..., 0].astype(dtype) for seed in range(channels)]
    out, (rows, columns) = np.zeros((*size, channels), dtype), size
    RandomCropAndFlip(size, 1, hflip=1, vflip=1, keeps_shape=True, fill=(7,) * channels)(
        Picture(np.dstack(planes)), [0.3] * RandomCropAndFlip.draws, out
    )
    height = round(columns / 3)
    expected, top = np.full(out.shape, 7.0), (rows - height) // 2
    resized = [Image.fromarray(plane).resize((columns, height), Image.Resampling.BILINEAR) for plane in planes]
    expected[top : top + height] = np.dstack(resized)[::-1, ::-1]
    assert abs(out - expected).max() <= 1


def test_the_mean_and_deviation_are_those_of_the_training_images_unless_given():
    data = planted.banded("d")
    values = np.stack([bands.stored(path.read_bytes()).values for path in Path("d/train").glob("*/*")])
    fit(data=data, max_steps=1)
    assert settings_of()["mean"] == pytest.approx(values.mean((0, 1, 2)), rel=1e-6)
    assert settings_of()["std"] == pytest.approx(values.std((0, 1, 2)), rel=1e-6)
    for steps in (1, 2):
        fit("given", data=data, max_steps=steps, mean=-3, std=[1, 2, 3, 4, 5])
    assert (settings_of("given")["mean"], settings_of("given")["std"]) == ((-3,) * 5, (1, 2, 3, 4, 5))


def test_a_fine_tune_keeps_the_channels_of_its_weights_only_for_images_like_theirs():
    fit(data=planted.banded("d"), bands=[5, 2], pixel_range=5000, max_steps=1)
    names = ("channels", "bands", "stored_bands", "pixel_range")
    tuning = {"weights": "run/last.pt", "max_steps": 1}
    fit("same", data="d", **tuning)
    assert all(settings_of("same")[name] == settings_of()[name] for name in (*names, "mean", "std"))
    fit("more", data=planted.banded("e", 13), **tuning)
    assert [settings_of("more")[name] for name in names] == [13, (), "13xuint16", None]
    assert settings_of("more")["mean"][0] == pytest.approx(10_000, rel=0.05)
    fit("photos", data=pictures.data_set(Path("f")), **tuning)
    assert [settings_of("photos")[name] for name in names] == [3, (), None, None]
    assert max(settings_of("photos")["mean"]) < 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"auto_augment": "rand"}, "--auto-augment changes the colours"),
        ({"color_jitter": 0.4}, "--color-jitter changes the colours"),
        ({"gpu_decode": True, "min_crop_area": 0.5}, "--gpu-decode gives RGB"),
        ({"channels": 4}, "have 5 bands, but the model has 4"),
        ({"channels": 1}, "Pick the bands with --bands"),
        ({"bands": [6]}, "names band 6, but the images have 5"),
        ({"bands": [0]}, "count from 1"),
        ({"mean": [1, 2, 3]}, "--mean has 3 numbers, but the images have 5"),
    ],
)
def test_what_does_not_suit_the_bands_is_refused_by_name(settings, message):
    with pytest.raises(InputError, match=message):
        fit(data=planted.banded("d"), **settings)


def test_images_of_two_formats_are_refused_in_a_split_and_between_training_and_use(capsys):
    fit(data=planted.banded("d"), bands=[1, 2, 3], max_steps=1)
    for other in (planted.banded("e", 6), pictures.data_set(Path("f"))):
        assert main(["predict", f"{other}/val", "--weights", "run/last.pt"]) == 2
        assert "the run's are 5xuint16" in capsys.readouterr().err
    Path("e/train/dark").rename("d/train/more")
    with pytest.raises(InputError, match="--bands 1 --stored-bands uint16"):
        fit("mixed", data="d")
    assert fit("mixed", data="d", bands=[1], stored_bands="uint16", max_steps=1).step == 1


@pytest.mark.parametrize("policy", ["trivial", "augmix", "rand-m9-n4", "original"])
def test_grey_images_take_every_augmentation(policy):
    asked = {"auto_augment": policy, "color_jitter": 0.4, "random_erase": 0.5, "channels": 1}
    train = pictures.opened(data=pictures.data_set(Path("d")), **asked).train
    batch = train.load(BatchRequest(np.arange(24), np.arange(24, dtype=np.uint64)))
    assert batch.inputs.shape == (24, 8, 8, 1) and not batch.skipped


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_an_npz_file_may_hold_oblong_floats_with_any_bands(axes):
    chance, labels = np.random.default_rng(0), np.arange(64) % 2
    images = np.stack([planted.in_last_band(target, 6, chance)[:8] / 7 for target in labels]).transpose(axes)
    np.savez(
        "d.npz", train_images=images[:48], train_labels=labels[:48], val_images=images[48:], val_labels=labels[48:]
    )
    assert fit(data="d.npz").validation.correct_top1 == 16
    assert (settings_of()["image_size"], settings_of()["channels"]) == ((8, 16), 6)


def test_arrays_beside_pictures_are_no_images_and_arrays_in_shards_are():
    pictures.data_set(Path("d"))
    for path in list(Path("d").glob("*/*/*.jpg")):
        np.save(path.with_suffix(".npy"), np.zeros(512))
    pictures.assert_right(pictures.opened(data="d"), 24, 9)
    chance = np.random.default_rng(0)
    members = {f"{n}.npy": as_file(planted.in_last_band(n % 2, 4, chance)) for n in range(40)}
    pictures.write("e", {"train-0.tar": pictures.tar(members | {f"{n}.cls": b"%d" % (n % 2) for n in range(40)})})
    assert fit(data="e").validation.correct_top1 == 4


def test_check_data_shows_the_shapes_and_draws_what_the_run_would_see(capsys):
    planted.wide("d")
    assert main(["check-data", "d", "--hflip", "0", "--epochs", "3", "--image-size", "32"]) == 0
    assert "width / height: 4.00 to 4.00" in capsys.readouterr().out
    edge = np.asarray(Image.open("contact-sheet.png"))[10:130, 2:6]
    assert edge.max() < 5 or edge.min() > 250
    assert main(["check-data", "d", "--recipe", "goyal", "--resize-mode", "pad"]) == 0
    assert np.asarray(Image.open("contact-sheet.png"))[20, 70].tolist() == [124, 116, 104]
    assert main(["check-data", planted.banded("e")]) == 0


def test_timms_flags_for_the_input_work():
    config = parse_config("train", ["--model", "resnet18", "--input-size", "5", "64", "256", "--grad-checkpointing"])
    assert (config.channels, config.image_size, config.grad_checkpointing) == (5, (64, 256), True)
    assert parse_config("train", ["--in-chans", "1"]).channels == 1


@pytest.mark.extended
@pytest.mark.parametrize("mode", ["crop", "pad", "squash"])
def test_timm_prepares_an_image_for_an_exported_folder_as_we_do(mode):
    fit(data=planted.wide("d"), arch="resnet18", image_size="32x64", resize_mode=mode, channels=1, max_steps=1)
    assert main(["export", "--weights", "run/last.pt", "--output", "folder"]) == 0
    about = timm.data.resolve_data_config({}, model=timm.create_model("local-dir:folder", pretrained=True))
    image = pictures.photo(288, 72).convert("L")
    theirs, ours = timm.data.create_transform(**about)(image), hvdtrain.load("run/last.pt").transform(image)
    assert theirs.shape == ours.shape == (1, 32, 64) and (theirs - ours).abs().mean() < 0.1 * ours.std()


def test_a_regression_on_bands_sees_whole_unflipped_images():
    planted.data_set("d", lambda target, chance: planted.tiff(planted.in_last_band(target, 5, chance, 70)), ".tif")
    for split in ("train", "val"):
        rows = [
            f"{x.parent.name}/{x.name},{1990 + 10 * (x.parent.name == 'light')}" for x in Path("d", split).glob("*/*")
        ]
        Path(f"{split}.csv").write_text("\n".join(["file,year", *rows]))
    result = fit(
        data="d", train_labels="train.csv", val_labels="val.csv", regression=True, epochs=15, lr=0.003, image_size=16
    )
    assert result.validation.metrics["mae"] < 2
    assert [settings_of()[name] for name in ("resize_mode", "min_crop_area", "hflip")] == ["squash", 1, 0]


def test_a_pack_remembers_how_its_bands_are_read():
    assert main(["pack", planted.banded("d"), "packed", "--bands", "5", "--pixel-range", "50", "200"]) == 0
    fit(data="packed", max_steps=1)
    assert (settings_of()["bands"], settings_of()["pixel_range"]) == ((5,), (50, 200))


def test_a_mean_does_not_outlive_the_bands_or_the_range_that_it_was_measured_for(capsys):
    fit(data=planted.banded("d"), max_steps=1)
    for number, flags in enumerate([["--pixel-range", "0", "20000"], ["--bands", "5", "4", "3", "2", "1"]]):
        assert main(["eval", "--weights", "run/last.pt", "--data", "d", *flags]) == 2
        assert "give --mean and --std too" in capsys.readouterr().err
        assert main(["--config", "run/config.yaml", "--output", f"again{number}", *flags]) == 0
    assert settings_of("again0")["mean"] == pytest.approx(np.divide(settings_of()["mean"], 20_000), rel=1e-4)
    assert settings_of("again1")["mean"] == settings_of()["mean"][::-1]
    planted.data_set("e", lambda target, chance: planted.tiff(planted.in_last_band(target, 5, chance) + 9000), ".tif")
    with pytest.raises(InputError, match="Bring them to the same units"):
        fit("tuned", data="e", weights="run/last.pt")
    with pytest.raises(InputError, match="All sampled values lie outside --pixel-range 0 5000"):
        fit("clipped", data="e", pixel_range=5000)


def test_a_fine_tune_on_some_of_the_bands_keeps_their_filters():
    fit(data=planted.banded("d"), max_steps=1)
    fit("tuned", data="d", weights="run/last.pt", bands=[5, 2], lr=0, max_steps=1)
    before, after = (jobs.load(f"{run}/last.pt")["state_dict"]["features.0.weight"] for run in ("run", "tuned"))
    assert torch.allclose(after, before[:, [4, 1]] * 5 / 2)


def test_masked_values_of_an_array_are_missing_ones():
    fit(data=planted.banded("d"), max_steps=1)
    values = np.ma.masked_equal(np.full((5, 16, 16), 65_535, np.uint16), 65_535)
    assert not hvdtrain.load("run").transform(values).any()


def test_an_image_that_is_kept_whole_loses_no_column():
    whole, picture = RandomCropAndFlip(8, 1, keeps_shape=True), Picture(np.zeros((9, 100, 3), np.uint8))
    all_draws = np.random.default_rng(0).random((200, whole.draws))
    assert {whole.choose(picture, draws).box for draws in all_draws} == {(0, 0, 100, 9)}
