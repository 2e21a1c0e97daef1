"""Data as img2dataset, the `datasets` library, timm and MedMNIST write it."""

import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hvdtrain import InputError
from tests.support import shards
from tests.support.pictures import COLOURS, assert_right, coloured, opened, seen, tar, write

NAMES = list(COLOURS)


def samples(count):
    return [(coloured(NAMES[number % 3]), number % 3) for number in range(count)]


def img2dataset(root, key="label", count=30):
    for number in range(count):
        shard, colour = f"{number // 10:05}", NAMES[number % 3]
        record = json.dumps({key: colour, "status": "success"})
        write(root, {f"{shard}/{number:09}.jpg": colour, f"{shard}/{number:09}.json": record})
        write(root, {f"{shard}_stats.json": '{"count": 10}'})


def test_img2datasets_folders_are_shards_also_within_splits():
    img2dataset("d")
    assert_right(opened(data="d"), 27, 3)
    img2dataset("splits/train")
    img2dataset("splits/val", count=6)
    assert_right(opened(data="splits"), 30, 6)
    assert_right(opened(train_dir="splits/train", val_dir="splits/val"), 30, 6)
    write("d", {"00000/000000000.json": '{"label": "pink"}'})
    assert "pink" in opened(data="d").classes


@pytest.mark.parametrize(("key", "hint"), [("caption", "KEY"), ("category", "category")])
def test_img2datasets_other_keys_must_be_named(key, hint):
    img2dataset("d", key)
    with pytest.raises(InputError, match=f"--label-column {hint}"):
        opened(data="d")
    assert_right(opened(data="d", label_column=key), 27, 3)


def test_failed_downloads_in_parquet_are_no_images_and_paths_alone_are_refused():
    images, labels = [image for image, _ in samples(6)], NAMES * 2
    status = ["success"] * 6 + ["failed_to_download"]
    columns = {"label": [*labels, "red"], "status": status, "error_message": [""] * 7, "jpg": [*images, None]}
    Path("d").mkdir()
    pq.write_table(pa.table(columns), "d/00000.parquet")
    assert_right(opened(data="d", hold_out=0), 6, 0)
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    paths = pa.array([{"bytes": None, "path": "a.jpg"}] * 6, kind)
    pq.write_table(pa.table({"image": paths, "label": labels}), "d/00000.parquet")
    with pytest.raises(InputError, match="only their paths"):
        opened(data="d")


def test_a_key_in_shards_is_named_and_minus_one_is_no_label():
    members = {}
    for number, colour in enumerate(NAMES * 2):
        members[f"{number}.jpg"] = coloured(colour)
        members[f"{number}.cls"] = b"%d" % (number % 2 if number else -1)
        members[f"{number}.json"] = json.dumps({"colour": colour}).encode()
    write("d", {"a.tar": tar(members)})
    assert_right(opened(data="d", label_column="colour", hold_out=0), 6, 0)
    data = opened(data="d", hold_out=0)
    assert (data.classes, len(data.train)) == (["0", "1"], 5)


def test_further_splits_of_the_hub_are_not_pooled():
    for split, count in {"train": 6, "train_noisy": 9, "dev": 3, "dev_ood": 12}.items():
        shards.write_parquet("d/data", split, samples(count), NAMES, files=1)
    data = opened(data="d")
    assert_right(data, 6, 3)
    assert "train_noisy-00000-of-00001.parquet are not used" in data.notices[0]
    for domain in ("photo", "sketch"):
        shards.write_parquet("domains", domain, samples(6), NAMES, files=1)
    with pytest.raises(InputError, match="photo, sketch, which would be pooled"):
        opened(data="domains")


def test_the_readme_names_the_files_and_their_counts():
    for folder, count in {"small/a": 6, "small/b": 3, "large/a": 9}.items():
        shards.write_parquet(f"d/{folder}", "part", samples(count), NAMES, files=1)
    large = "- config_name: large\n  data_files: large/a/*\n"
    small = "- config_name: small\n  data_files:\n  - split: train\n    path: small/a/part-*\n"
    small += "  - split: validation\n    path: ['**/b/*.parquet']\n"
    write("d", {"README.md": f"---\nconfigs:\n{large}{small}---\n"})
    with pytest.raises(InputError, match=r"large, small, and none is the default.*--data \S+/d/large/a"):
        opened(data="d")
    info = "dataset_info:\n- config_name: small\n  splits:\n  - name: train\n    num_examples: {}\n"
    write("d", {"README.md": f"---\n{info.format(6)}configs:\n{large}{small}  default: true\n---\n"})
    assert_right(opened(data="d"), 6, 3)
    write("d", {"README.md": f"---\n{info.format(7)}configs:\n{small}---\n"})
    with pytest.raises(InputError, match=r"has 7 images, but its files in \S+ hold 6"):
        opened(data="d")


@pytest.mark.parametrize(
    ("write_shards", "gone"),
    [
        (lambda: shards.write_parquet("d", "train", samples(18), NAMES, files=3), "train-00002-of-00003.parquet"),
        (lambda: shards.write_tars("d", "train", samples(18), 6), "train-001.tar"),
        (lambda: shards.write_tars("d", "train", samples(18), 6, counted=True), "train-002.tar"),
    ],
)
def test_a_missing_shard_is_refused_until_it_is_waived(write_shards, gone):
    write_shards()
    Path("d", gone).unlink()
    with pytest.raises(InputError, match=f"lacks {gone}.*--exclude {gone}"):
        opened(data="d")
    assert len(opened(data="d", exclude=gone, hold_out=0).train) == 12
    assert len(opened(train_dir="d/train-*", hold_out=0).train) == 12


def arrays(count):
    pixels = np.array([COLOURS[NAMES[number % 3]] for number in range(count)], np.uint8)
    return np.broadcast_to(pixels[:, None, None], (count, 8, 8, 3)), (np.arange(count) % 3)[:, None]


def test_medmnists_arrays():
    parts = {split: arrays(count) for split, count in {"train": 9, "val": 6, "test": 3}.items()}
    np.savez_compressed(
        "a.npz", **{f"{s}_{k}": x for s, pair in parts.items() for k, x in zip(KINDS, pair, strict=True)}
    )
    data = opened(data="a.npz")
    assert_right(data, 9, 6, dict(zip(NAMES, "012", strict=True)))
    assert seen(data, "test") == list(zip(NAMES, "012", strict=True))
    np.savez("b.npz", train_images=arrays(3)[0], train_labels=[[1, 0, 1], [0, 0, 0], [0, 1, 0]])
    with pytest.raises(InputError, match="--multi-label"):
        opened(data="b.npz")
    assert opened(data="b.npz", multi_label=True, hold_out=0).train.class_counts(3).tolist() == [1, 1, 1]


KINDS = ("images", "labels")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"pictures": arrays(3)[0]}, "Call them train_images"),
        ({"train_images": np.zeros((3, 64), np.uint8), "train_labels": [0, 1, 2]}, r"of shape \(3, 64\)"),
        ({"train_images": np.zeros((3, 8, 8), complex), "train_labels": [0, 1, 2]}, "is complex128"),
        ({"train_images": arrays(3)[0], "train_labels": [0, 1]}, "Give each image one label"),
        ({"train_images": arrays(3)[0], "train_labels": [0.5, 1, 2]}, "number of each image's class"),
        ({"train_images": arrays(3)[0], "train_labels": np.array([{}, {}, {}])}, "never unpickled"),
    ],
)
def test_other_arrays_are_refused(content, message):
    np.savez(file := io.BytesIO(), **content)
    write(".", {"a.npz": file.getvalue(), "cut.npz": file.getvalue()[:-30]})
    with pytest.raises(InputError, match=message):
        opened(data="a.npz")
    with pytest.raises(InputError, match="is cut short"):
        opened(data="cut.npz")


def test_arrays_are_paired_by_their_names_and_the_rest_is_named():
    images, labels = np.zeros((6, 8, 8), np.uint8), np.arange(6) % 2
    np.savez("d.npz", X_train=images, y_train=labels, x_valid=images[:4], y_valid=labels[:4], ages=labels)
    data = opened(data="d.npz")
    assert (len(data.train), len(data.val)) == (6, 4) and "are not used: ages" in " ".join(data.notices)
