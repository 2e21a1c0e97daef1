"""Whatever could change a label or a split is refused with the flag that settles it. Clutter never is."""

import json
from pathlib import Path

import pytest

from hvdtrain import InputError, TrainConfig
from hvdtrain.data.classes import Known
from hvdtrain.run.data import open_images
from tests.support.pictures import COLOURS, assert_right, coloured, mask, opened, tar, write

ROWS = [(number, [*COLOURS][number % 3]) for number in range(12)]


def files(pattern, content=None):
    return {pattern.format(n=n, c=c): c if content is None else content for n, c in ROWS}


def table(header, pattern):
    lines = (pattern.format(n=n, c=c, odd=n % 2, third=n % 4 / 3, late=int(n >= 9)) for n, c in ROWS)
    return "\n".join([header, *lines]).lstrip()


FOLDERS, FLAT = files("{c}/{n}.jpg"), files("images/{n}.jpg")
LABELS = {"labels.csv": table("file,label", "{n}.jpg,{c}")}


@pytest.mark.parametrize(
    ("content", "message", "flags"),
    [
        (FOLDERS | files("{c}/{n}.png", mask()), r"--exclude '\*.png'\.", {"exclude": "*.png"}),
        (FOLDERS | files("{c}/{n}_anno.bmp", mask()), r"--exclude '\*_anno.bmp'", {"exclude": "*_ANNO.bmp"}),
        (files("{c}/{n}_sat.jpg") | files("{c}/{n}_mask.jpg", mask()), r"'\*_mask.jpg'", {"exclude": "*_mask.jpg"}),
        (files("{c}/images/{n}.jpg") | files("{c}/drawn/{n}.png", mask()), "--exclude drawn", {"exclude": "drawn/"}),
        (files("{c}/photos/{n}.png") | files("{c}/masks/{n}.png", mask()), None, {}),
        (FOLDERS | files("{c}/{n}.json", '{"class": "x"}'), "--class-folders top", {"class_folders": "top"}),
        (FOLDERS | {"t.csv": table("file,label", "{c}/{n}.jpg,{odd}")}, "other classes", {"exclude": "t.csv"}),
        (FLAT | LABELS | {"v2.csv": table("file,class", "{n}.jpg,{odd}")}, "Several files", {"exclude": "v2.*"}),
        (FLAT | {"a.csv": table("file,class,label", "{n}.jpg,{odd},{c}")}, "label, class", {"label_column": "label"}),
        (FLAT | {"labels.csv": table("", "images/{n}.jpg  {third:<20} {c}")}, "2 columns", {"label_column": "3"}),
        (FLAT | {"labels.txt": table("", "{n}.jpg {third} {c}")}, "--label-column", {"label_column": "3"}),
        (FLAT | LABELS | {"split.txt": table("", "{n}.jpg {late}")}, "--val-split 2=VALUE", {"val_split": "2=1"}),
        (files("{c}.{n}.jpg"), "--label-pattern", {"label_pattern": r"^([a-z]+)\."}),
        (files("x/{c}/shot/{n}.jpg") | files("y/{n}.txt", ""), None, {"label_pattern": r"([^/]+)/shot/"}),
        (FOLDERS | {"labels.xlsx": b"PK"}, "Save it as CSV", {"class_folders": "top"}),
        (FLAT | {"t.csv": table("file,label\nname,text", "{n}.jpg,{c}")}, None, {}),
        (
            FLAT | LABELS | {"labels.json": json.dumps({f"{n}.jpg": n % 2 for n, _ in ROWS})},
            "Several",
            {"exclude": "*.json"},
        ),
        (FOLDERS | {"plots/loss.png": mask()}, None, {}),
    ],
    ids=range(18),
)
def test_it_is_refused_and_the_flag_gives_the_truth(content, message, flags):
    write("d", content)
    if message:
        with pytest.raises(InputError, match=message):
            opened(data="d")
    assert_right(opened(data="d", **flags), 9, 3)


@pytest.mark.parametrize(
    "clutter",
    [
        {"red/2.png": "red"},
        files("{c}/{n}.json", '{"camera": "x", "shapes": [{"label": "a"}]}'),
        files("{c}/{n}.txt", "0 0.5 0.5 0.1 0.1"),
        {f"{c}/{n}.json": json.dumps({"label": c.upper()}) for n, c in ROWS},
        {"red/2.json": '{"label": "todo"}', "blue/0.json": '{"label": "todo"}'},
        {"metadata.csv": table("file,age,sex", "{c}/{n}.jpg,{n},{odd}")},
        {"crowd-labels.csv": table("file,clean,noisy", "{c}/{n}.jpg,{c},{odd}")},
        {"labels.csv": table("file,label", "{c}/{n}.jpg,{c}") + "\nred/deleted.jpg,red"},
    ],
    ids=range(8),
)
def test_clutter_beside_class_folders_is_no_reason_to_refuse(clutter):
    write("d", FOLDERS | clutter)
    assert_right(opened(data="d", hold_out=0), 12 + ("red/2.png" in clutter), 0)


def test_a_table_that_swaps_the_folders_names_does_not_pass_for_another_spelling():
    swapped = {"blue": "red", "green": "green", "red": "blue"}
    write("d", FOLDERS | {"labels.csv": "file,label\n" + "".join(f"{c}/{n}.jpg,{swapped[c]}\n" for n, c in ROWS)})
    with pytest.raises(InputError, match="other classes than their folders"):
        opened(data="d")


def test_second_images_are_kept_only_by_saying_so():
    write("d", FOLDERS | files("{c}/{n}.png") | files("{c}/{n}_mask.png"))
    with pytest.raises(InputError, match="--exclude none keeps them"):
        opened(data="d", class_folders="top")
    assert_right(opened(data="d", exclude="none", hold_out=0), 36, 0)


def test_a_resumed_run_goes_on_with_what_a_new_one_would_refuse():
    write("d", FOLDERS | files("{c}/{n}.png", mask()))
    config = TrainConfig(data="d", image_size=8, resize_size=8, hold_out=0)
    data = open_images(config, training=True, known=Known(list(COLOURS), is_resumed=True))
    assert len(data.train) == 24 and "goes on with the data as it began" in data.notices[0]


def test_excluded_images_may_stay_in_the_label_file_and_are_counted():
    write("d", FLAT | {"labels.csv": table("id,label", "{n},{c}")})
    data = opened(data="d", exclude=["1?.jpg", "images/0.*"], hold_out=0)
    assert_right(data, 9, 0)
    assert data.passed_over == {"excluded": 3}
    Path("d/images/5.jpg").unlink()
    with pytest.raises(InputError, match="there is no image '5'"):
        opened(data="d", exclude=["1?.jpg"])


def test_a_pattern_must_fit_nearly_every_name():
    write("d", files("train/{c}.{n}.jpg") | files("test1/{n}.jpg") | {"train/logo.png": "red"})
    data = opened(data="d", label_pattern=r"(\w+)\.\d+\.jpg")
    assert_right(data, 9, 3)
    assert "logo.png" in " ".join(data.notices)
    with pytest.raises(InputError, match="finds nothing in the names of 5 images"):
        opened(data="d", label_pattern="(red|blue)")
    with pytest.raises(InputError, match="parentheses around the label"):
        TrainConfig(label_pattern="red")


def test_val_and_test_lists_without_a_train_list_are_not_trained_on():
    write("d", FOLDERS | {"val.txt": "blue/0.jpg\nred/2.jpg\n", "test.txt": "green/1.jpg\n"})
    data = opened(data="d")
    assert (len(data.train), len(data.val), len(data.test)) == (9, 2, 1)


def test_unsure_findings_are_not_dropped_as_columns():
    write("d", FLAT | {"labels.csv": table("file,a,b,c", "{n}.jpg,{odd}.0,{late},") + "-1.0"})
    with pytest.raises(InputError, match="c have -1 beside"):
        opened(data="d", multi_label=True)


def test_the_same_image_in_two_splits_is_refused():
    write("d", FOLDERS | {"a.txt": table("", "{c}/{n}.jpg"), "b.txt": "red/2.jpg\nblue/0.jpg"})
    Path("link").symlink_to("d")
    for flags in (
        {"train_dir": "d", "val_dir": "link"},
        {"data": "d", "train_labels": "d/a.txt", "val_labels": "d/b.txt"},
    ):
        with pytest.raises(InputError, match="Validation images are in the training split too"):
            opened(**flags)


def test_folders_that_a_table_sorts_into_classes_are_no_classes():
    write("d", {f"P{n}/{shot}.jpg": c for n, c in ROWS for shot in range(3)})
    write("d", {"labels.csv": table("patient_id,label", "P{n},{c}")})
    with pytest.raises(InputError, match="gives labels to the folders"):
        opened(data="d")


def test_parts_that_were_unpacked_into_folders_of_their_own_name_are_no_classes():
    write("d", {f"imgs_part_{n % 2}/imgs_part_{n % 2}/{n}.jpg": c for n, c in ROWS})
    with pytest.raises(InputError, match="look like parts of one folder"):
        opened(data="d")


def test_an_empty_label_column_does_not_hand_over_to_another():
    write("d", FLAT | {"labels.csv": table("file,label,age", "{n}.jpg,,{odd}")})
    with pytest.raises(InputError, match="has no labels"):
        opened(data="d")


def shard(record):
    members = {}
    for n, c in ROWS:
        members |= {f"{n}.jpg": coloured(c), f"{n}.json": json.dumps(record(n, c)).encode()}
    return members


def test_a_table_that_contradicts_the_shards_beside_it_is_refused():
    write("d", {"train-0.tar": tar(shard(lambda n, c: {"label": "ab"[n % 2]}))} | LABELS)
    with pytest.raises(InputError, match="other labels or splits than the shards"):
        opened(data="d")
    assert_right(opened(data="d", train_labels="d/labels.csv"), 9, 3)


@pytest.mark.parametrize("is_packed", [False, True])
def test_splits_in_the_samples_json_are_not_pooled_unasked(is_packed):
    members = shard(lambda n, c: {"label": c, "split": "val" if n >= 6 else "train"})
    write("d", {"0.tar": tar(members)} if is_packed else members)
    with pytest.raises(InputError, match="--val-split split=val"):
        opened(data="d")
    assert_right(opened(data="d", val_split="split=val"), 6, 6)
    assert_right(opened(data="d", val_split="none"), 9, 3)


@pytest.mark.parametrize(
    "names",
    [
        ("train-0.tar", "train-0 (1).tar"),
        ("train-00000-of-00001.tar", "train-00000-of-00002.tar", "train-00001-of-00002.tar"),
        ("train-00000-of-00001-ab12.tar", "train-00000-of-00001-cd34.tar"),
    ],
)
def test_a_shard_that_was_downloaded_twice_is_refused(names):
    write("d", dict.fromkeys(names, tar(shard(lambda n, c: {"label": c}))))
    with pytest.raises(InputError, match="may hold the same images twice"):
        opened(data="d")


def test_a_third_partition_that_is_trained_on_is_named():
    write("d", FLAT | {"labels.csv": "file,label,partition\n" + "".join(f"{n}.jpg,{c},{n // 4}\n" for n, c in ROWS)})
    data = opened(data="d", val_split="partition=1")
    assert_right(data, 8, 4)
    assert "are all trained on" in " ".join(data.notices)


@pytest.mark.parametrize(("title", "train", "val"), [("subset", "train", "val"), ("is_valid", "False", "True")])
def test_a_manifest_may_call_its_split_column_otherwise(title, train, val):
    rows = "".join(f"d/images/{n}.jpg,{c},{val if n >= 6 else train},NA\n" for n, c in ROWS)
    write(".", {f"d/{name}": c for name, c in FLAT.items()} | {"m.csv": f"file,label,{title},group\n{rows}"})
    assert_right(opened(data="m.csv"), 6, 6)
