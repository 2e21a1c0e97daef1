import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset
from PIL import Image

from hvdtrain import InputError
from hvdtrain.cli import main
from hvdtrain.data.tools import pack as packing
from hvdtrain.plan.steps import BatchRequest
from tests.support import jobs, needs, pictures
from tests.support.pictures import COLOURS, class_folders, opened, seen

FIXTURE = Path(__file__).parents[2] / "fixtures/pack-v1"


@pytest.fixture(autouse=True)
def source(monkeypatch):
    monkeypatch.setattr(packing, "SHARD_IMAGES", 10)
    monkeypatch.setattr(packing, "_CHUNK", 5)
    return pictures.data_set(Path("src"))


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize(("flags", "kind"), [([], "jpg"), (["--raw"], "ppm")])
def test_we_and_webdataset_read_a_pack(flags, kind):
    assert main(["pack", "src", "dst", "--size", "15", *flags]) == 0
    shutil.rmtree("src")
    data = opened(data=shutil.move("dst", "moved"))
    assert sorted(seen(data, "train")) == [(colour, colour) for colour in COLOURS for _ in range(8)]
    assert seen(data, "val") == [(colour, colour) for colour in COLOURS for _ in range(3)]

    samples = list(webdataset.WebDataset("moved/train-{000000..000002}.tar", shardshuffle=False).decode("rgb8"))
    assert [sample["cls"] for sample in samples] == data.train.targets().tolist()
    assert len({sample["cls"] for sample in samples[:8]}) > 1, "classes are mixed"
    for sample in samples:
        assert sample[kind].shape == (15, 20, 3)
        assert abs(sample[kind].mean((0, 1)) - COLOURS[data.classes[sample["cls"]]]).max() < 12


def test_a_stopped_pack_goes_on_in_parallel_and_ends_the_same(monkeypatch, capsys):
    assert main(["pack", "src", "whole"]) == 0
    write = packing._write_shard

    def interrupted(shard, number, samples, **options):
        if number == 2:
            raise KeyboardInterrupt
        write(shard, number, samples, **options)

    with monkeypatch.context() as patch:
        patch.setattr(packing, "_write_shard", interrupted)
        assert main(["pack", "src", "dst"]) == 143
    with pytest.raises(InputError, match="unfinished pack"):
        opened(data="dst")
    assert main(["pack", "src", "dst", "--raw"]) == 2
    first = Path("dst/train-000000.tar").stat()
    assert main(["pack", "src", "dst", "--loader-workers", "2"]) == 0
    assert Path("dst/train-000000.tar").stat().st_mtime_ns == first.st_mtime_ns
    assert contents("dst") == contents("whole")
    assert main(["pack", "src", "dst"]) == 0
    assert "already packed" in capsys.readouterr().out


def test_a_pack_trains_and_resumes_exactly():
    assert main(["pack", "src", "dst"]) == 0
    flags = ["--data", "dst", "--arch", "small_cnn", "--epochs", "2", "-b", "6", "--device", "cpu"]
    for more in (["--output", "whole"], ["--output", "run", "--max-steps", "3"], ["--output", "run"]):
        assert main([*flags, *more]) == 0
    torch.testing.assert_close(*(jobs.load(f"{name}/last.pt")["state_dict"] for name in ("run", "whole")))
    assert jobs.records("run", "validation")[-1]["total"] == 9


def loaded(data, split="val", **settings):
    split = getattr(opened(data=data, training=split != "val", **settings), split)
    return split.load(BatchRequest(np.arange(len(split))))


@pytest.mark.parametrize("flags", [[], ["--raw"], ["--size", "32", "--quality", "10"]])
def test_a_pack_validates_on_the_very_same_pixels_for_any_model(flags):
    for path in sorted((needs.imagenet_sample() / "val").iterdir())[::25]:
        shutil.copytree(path, Path("photos/val", path.name))
    photo = pictures.photo(400, 300)
    others = {f"{tag}.jpg": pictures.tagged(photo, tag) for tag in range(2, 9)}
    pictures.write(
        "photos/val/other", others | {"a.png": pictures.encoded(photo, "PNG"), "b.heic": pictures.heic(photo)}
    )
    assert main(["pack", "photos", "dst", *flags]) == 0
    for settings in (
        {"image_size": 224, "resize_size": 256},
        {"image_size": 384, "resize_size": 384, "squash": True, "interpolation": "bicubic"},
        {"image_size": 64, "resize_size": 70, "exif_rotate": False},
    ):
        original, packed = (loaded(name, **settings) for name in ("photos", "dst"))
        assert torch.equal(packed.inputs, original.inputs)
        assert torch.equal(packed.targets, original.targets)


def test_held_out_and_test_images_are_the_original_files_and_training_images_are_resized():
    files = {f"{'ab'[n % 2]}/{n}.jpg": pictures.encoded(pictures.photo(400, 300, n)) for n in range(20)}
    pictures.write("photos/train", files)
    assert main(["pack", "photos", "dst"]) == 0
    assert torch.equal(loaded("dst").inputs, loaded("photos").inputs)
    assert opened(data="dst").train.read(0)[0].size == (341, 256)
    pictures.write("photos/val", files)
    pictures.write("photos/test", files)
    assert main(["pack", "photos", "with-test"]) == 0
    test = opened(data="with-test").test
    assert {test.read(row)[0].file for row in range(len(test))} == set(files.values())


@pytest.mark.parametrize("flags", [[], ["--raw"]])
@pytest.mark.parametrize("exif_rotate", [True, False])
def test_packed_training_photos_are_turned_as_the_run_says(flags, exif_rotate):
    files = {f"{'ab'[tag % 2]}/{tag}.jpg": pictures.tagged(pictures.photo(160, 120), tag) for tag in range(1, 9)}
    pictures.write("photos/train", files)
    assert main(["pack", "photos", "dst", "--size", "90", "--hold-out", "0", *flags]) == 0
    splits = (opened(data=name, hold_out=0, exif_rotate=exif_rotate).train for name in ("photos", "dst"))
    original, packed = ({x.name(row)[-5:]: x.read(row)[0].image() for row in range(8)} for x in splits)
    for name, image in packed.items():
        assert image.size == tuple(side * 3 // 4 for side in original[name].size)
        assert abs(np.asarray(image).astype(int) - np.asarray(original[name].resize(image.size))).mean() < 5


def test_deep_originals_are_read_with_the_range_of_the_training_images():
    def deep(value):
        return pictures.encoded(Image.fromarray(np.full((80, 80), value, np.uint16)), "PNG")

    pictures.write("scans", {f"train/{name}/{n}.png": deep(4000) for name in "ab" for n in range(2)})
    pictures.write("scans", {f"val/{name}/0.png": deep(1000) for name in "ab"})  # alone, they would pass for 10 bits
    assert main(["pack", "scans", "dst"]) == 0
    assert loaded("dst").inputs.unique().tolist() == [round(255 * 1000 / 4095)]
    assert opened(data="dst").preprocessing.pixel_range == (0, 4095)
    with pytest.raises(InputError, match="were read with --pixel-range 0 4095"):
        opened(data="dst", pixel_range=[0, 1023])


def test_unreadable_images_are_treated_as_in_training(capsys):
    pictures.write("src", {"train/red/bad.jpg": b"", "val/red/worse.jpg": b""})
    assert main(["pack", "src", "dst"]) == 2
    assert "worse.jpg cannot be read" in capsys.readouterr().err
    assert main(["pack", "src", "dst", "--skip-unreadable"]) == 0
    assert capsys.readouterr().out.count("Left out") == 2
    data = opened(data="dst")
    assert (len(data.train), len(data.val)) == (24, 9)


def test_a_pack_with_another_scale_or_a_damaged_manifest_is_not_taken_for_done(capsys):
    assert main(["pack", "src", "dst", "--pixel-range", "0", "4095"]) == 0
    assert main(["pack", "src", "dst"]) == 2
    assert "differs in its pixel_range" in capsys.readouterr().err
    pictures.write("dst", {"hvdtrain-pack.json": "{"})
    assert main(["pack", "src", "dst"]) == 2
    assert "hvdtrain-pack.json cannot be read" in capsys.readouterr().err


def test_a_pack_of_a_newer_format_is_not_taken_for_done(capsys):
    assert main(["pack", "src", "dst"]) == 0
    path = Path("dst/hvdtrain-pack.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    assert main(["pack", "src", "dst"]) == 2
    assert "differs in its format_version" in capsys.readouterr().err


@pytest.mark.parametrize(("destination", "message"), [("other", "is not empty"), ("src/packed", "is inside src")])
def test_a_folder_in_use_is_not_packed_into(destination, message, capsys):
    pictures.write("other", {"thesis.txt": "mine"})
    assert main(["pack", "src", destination]) == 2
    assert message in capsys.readouterr().err
    assert contents("other") == {"thesis.txt": b"mine"}


def test_a_format_1_pack_opens():
    """The fixture holds two training images and one validation image of each colour. It is never written again."""
    data = opened(data=FIXTURE)
    assert sorted(seen(data, "train")) == [(colour, colour) for colour in COLOURS for _ in range(2)]
    assert seen(data, "val") == [(colour, colour) for colour in COLOURS]
    assert any("resized the validation images too" in notice for notice in data.notices)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("hvdtrain-pack.json", json.dumps({"format_version": 3}), "Upgrade hvdtrain"),
        ("hvdtrain-pack.json", "{", "cannot be read"),
        ("hvdtrain-pack.json", json.dumps({"format_version": 1}), "cannot be read"),
        ("val-000000.tar", "cut", "val-000000.tar is missing, or is not"),
        ("train.index.safetensors", "cut", "cannot be read"),
    ],
)
def test_a_newer_or_damaged_pack_is_refused(name, content, message):
    pictures.write(shutil.copytree(FIXTURE, "dst"), {name: content})
    with pytest.raises(InputError, match=message):
        opened(data="dst")


def test_a_pack_of_splits_that_overlap_can_be_scored_but_not_trained_on():
    class_folders(Path("linked/val"))
    Path("linked/train").symlink_to("val")
    assert main(["pack", "linked", "dst"]) == 0
    assert len(opened(data="dst", training=False).val) == 12
    with pytest.raises(InputError, match="Validation images are in the training split too"):
        opened(data="dst")
