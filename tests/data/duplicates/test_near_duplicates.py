"""Altered copies are found, stay on one side of our own splits, and are counted in the user's."""

import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from hvdtrain import TrainConfig
from hvdtrain.cli import main
from hvdtrain.data.classes import Known
from hvdtrain.data.duplicates import clusters, neighbours, pairs, search, thumbnails
from hvdtrain.data.formats.arrays import ArrayImages
from hvdtrain.data.manifest import Part
from hvdtrain.run.data import open_images
from hvdtrain.system import limits
from tests.support.pictures import class_folders, encoded, opened, photo, write

ALTERATIONS = {
    "resized": lambda image: image.resize((70, 40)),
    "recompressed": lambda image: image,
    "flipped": ImageOps.mirror,
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(1.2),
    "cropped": lambda image: image.crop((9, 2, 116, 84)),
}


def with_copies(root, photos=20, kinds=("flipped",)):
    """Writes photos and their copies, as CLASS/NUMBER-KIND.jpg."""
    for number in range(photos):
        image, stem = photo(120, 90, number), f"{'ab'[number % 2]}/{number}"
        copies = {f"{stem}-{kind}.jpg": encoded(ALTERATIONS[kind](image), quality=40) for kind in kinds}
        write(root, copies | {f"{stem}-original.jpg": encoded(image, quality=95)})


def photo_of(name):
    return int(Path(name).stem.partition("-")[0])


def photos_in(split):
    return [photo_of(split.name(index)) for index in range(len(split))]


def small(count):
    return np.stack([np.asarray(photo(32, 32, seed).convert("L")) for seed in range(count)])


def pairs_in(images):
    source = ArrayImages(images, np.zeros(len(images), int), ["a"], "images")
    return sorted(search.search([Part(source)]).pairs.tolist())


def test_check_data_writes_every_altered_copy_and_no_other_pair(capsys):
    with_copies("d", kinds=ALTERATIONS)
    assert main(["check-data", "d", "--duplicates", "pairs.csv"]) == 0
    with open("pairs.csv") as file:
        rows = list(csv.DictReader(file))
    assert all(photo_of(row["file"]) == photo_of(row["other"]) for row in rows)
    assert sum("original" in row["file"] + row["other"] for row in rows) == 20 * len(ALTERATIONS)
    assert "near-duplicates in different splits: 0" in capsys.readouterr().out


@pytest.mark.parametrize("place", ["d/pairs.csv", "pairs.csv"])
def test_the_table_of_pairs_changes_no_label_and_replaces_only_itself(place):
    with_copies("d")
    before = opened(data="d")
    for _ in range(2):
        assert main(["check-data", "d", "--duplicates", place]) == 0
    after = opened(data="d")
    assert (after.classes, after.held_out) == (before.classes, before.held_out)
    Path("mine.csv").write_text("file,label\n")
    assert main(["check-data", "d", "--duplicates", "mine.csv"]) != 0
    assert Path("mine.csv").read_text() == "file,label\n"


@pytest.mark.parametrize("split", [{"hold_out": 0.3}, {"folds": 3, "fold": 1}])
def test_our_own_splits_keep_copies_on_one_side(split):
    with_copies("d")
    data = opened(data="d", **split)
    assert set(photos_in(data.val)).isdisjoint(photos_in(data.train))
    assert len(set(zip(photos_in(data.val), data.val_groups, strict=True))) == len(data.val) / 2
    assert len(set(data.val_groups)) == len(data.val) / 2
    assert data.twins.tolist() == []
    careless = opened(data="d", near_duplicates=False, **split)
    assert set(photos_in(careless.val)) & set(photos_in(careless.train))
    assert careless.twins is None


def test_twins_are_the_validation_images_with_a_copy_in_training():
    with_copies("d/train", kinds=())
    images = {f"a/{number}-copy.jpg": encoded(ImageOps.mirror(photo(60, 45, number))) for number in (4, 6, 50, 51)}
    write("d/val", images)
    for data in (opened(data="d"), opened(training=False, data="d", near_duplicates=True)):
        assert [photos_in(data.val)[index] for index in data.twins] == [4, 6]
    assert opened(training=False, known_classes=["a", "b"], data="d").twins is None


@pytest.mark.parametrize("training", [True, False])
def test_a_stored_run_keeps_the_split_that_parted_its_copies(training):
    with_copies("d")
    earlier = opened(data="d", near_duplicates=False)
    config = TrainConfig(data="d", image_size=8, resize_size=8)
    for known in (Known(held_out=earlier.held_out), Known(predates_groups=True)):
        data = open_images(config, training=training, known=known._replace(is_resumed=training))
        assert data.val.rows.tolist() == earlier.val.rows.tolist()
        assert len(data.twins) == sum(number in photos_in(earlier.train) for number in photos_in(earlier.val)) > 0


def test_a_large_data_set_is_searched_only_on_request(monkeypatch):
    with_copies("d")
    monkeypatch.setattr(limits, "SEARCHED_FOR_DUPLICATES", 39)
    data = opened(data="d")
    assert data.twins is None
    assert any("more than 39 images. --near-duplicates" in notice for notice in data.notices)
    assert opened(data="d", near_duplicates=True).twins is not None


def test_flat_colours_are_no_copies(tmp_path):
    data = opened(data=str(class_folders(tmp_path / "d", 10)))
    assert (len(data.val), data.val_groups, data.twins.tolist()) == (3, None, [])


def test_one_picture_throughout_still_leaves_a_hold_out_and_folds():
    write("d", {f"{label}/{number}.jpg": encoded(photo(40, 30)) for label in "ab" for number in range(10)})
    for split in ({}, {"folds": 20}):
        data = opened(data="d", **split)
        assert 0 < len(data.twins) == len(data.val) <= 10


def test_images_that_only_look_alike_are_no_copies():
    alike = (0.85 * small(1) + 0.15 * small(300)[1:]).astype(np.uint8)
    assert np.corrcoef(alike[0].ravel(), alike[1].ravel())[0, 1] > 0.9
    assert pairs.among(np.concatenate([alike, alike[7:8, :, ::-1]])).tolist() == [[7, 299]]


def test_a_chain_of_pairs_makes_no_giant_cluster():
    chain = np.column_stack([np.arange(999), np.arange(1, 1000)])
    assert np.bincount(clusters.joined(np.arange(1000), chain)).max() == limits.DUPLICATE_CLUSTER


def test_copies_meet_although_the_images_are_compared_only_within_buckets(monkeypatch):
    monkeypatch.setattr(neighbours, "_BUCKET", 32)
    images = small(200)
    found = pairs.among(np.concatenate([images, images[:, :, ::-1] // 2]))
    assert sorted(found.tolist()) == [[number, number + 200] for number in range(200)]


def test_the_order_of_a_sum_cannot_change_a_similarity():
    described = neighbours.descriptors(small(40))[:, 0]
    whole = described.astype(np.int64)
    assert np.array_equal(neighbours.similarities(described, described), neighbours.similarities(whole, whole))


@pytest.mark.parametrize(("bands", "dtype", "scale"), [(1, "u1", 1), (1, "u2", 16), (5, "u2", 200), (2, "f4", -0.01)])
def test_copies_are_found_in_grey_images_and_in_bands(bands, dtype, scale):
    images = (small(30)[..., None].repeat(bands, 3).astype(float) * scale).astype(dtype)
    images[29] = images[3, :, ::-1]
    if dtype == "f4":
        images[:, 0, 0] = np.nan
    assert pairs_in(images) == [[3, 29]]


def test_twelve_bits_in_a_png_of_sixteen_keep_their_detail():
    images = small(20).astype(np.uint16) * 4
    images[19] = images[2]
    write("d", {f"{'ab'[n % 2]}/{n}.png": encoded(Image.fromarray(image), "PNG") for n, image in enumerate(images)})
    source = opened(data="d", pixel_range=(0, 1023)).train.source
    assert [sorted(photo_of(source.name(row)) for row in pair) for pair in search.search([Part(source)]).pairs] == [
        [2, 19]
    ]


def test_the_answer_is_cached_until_an_image_changes(monkeypatch):
    with_copies("d", kinds=())
    monkeypatch.setattr(search, "_WORTH_CACHING", 0)
    part = Part(opened(data="d").train.source)
    with monkeypatch.context() as patch:
        patch.delattr(thumbnails, "of_rows")
        assert len(search.search([part]).pairs) == 0
    Path(part.source.name(1)).write_bytes(Path(part.source.name(0)).read_bytes())
    assert search.search([part]).pairs.tolist() == [[0, 1]]
