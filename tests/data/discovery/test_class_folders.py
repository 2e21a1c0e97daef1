"""What lies where classes do, and is none."""

import os
from pathlib import Path

import pytest

from hvdtrain import InputError
from hvdtrain.run.summary import passed_over
from tests.support.pictures import COLOURS, assert_right, coloured, encoded, mask, opened, photo, tar, write

PHOTO = encoded(photo(40, 30))


def tree(pattern, count=2):
    return {pattern.format(c=colour, first=colour[0], n=n): colour for colour in COLOURS for n in range(count)}


def annotated(images, masks, suffix=""):
    return {
        path: x for n in range(3) for path, x in ((f"{images}/{n}.jpg", PHOTO), (f"{masks}/{n}{suffix}.png", mask()))
    }


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (annotated("images", "annotations/trimaps"), "images/ lies beside annotations/.*--train-labels"),
        (annotated("JPEGImages", "SegmentationClass"), "not classes"),
        (annotated("train/img", "train/ann") | tree("val/{c}/{n}.jpg"), "not classes"),
        (annotated("scans", "masks", "_mask"), "masks/ holds masks of the images in scans/"),
        (tree("cells/{c}/{n}.jpg") | tree("{c}/{n}.jpg"), "cells/ holds all the other classes again"),
        ({"valid/1.jpg": "red", "invalid/1.jpg": "blue"}, "If it is a class like invalid"),
        (annotated("fundus", "vessels"), "vessels/ holds masks"),
        (tree("images/{c}/{n}.jpg") | tree("thumbnails/{c}/{n}.jpg"), r"--train-dir \S+/d/images\."),
        (tree("skin_part_1/{c}{n}.jpg") | tree("skin_part_2/{c}{n}.jpg"), "parts of one folder"),
        (tree("entreno/{c}/{n}.jpg") | tree("prueba/{c}/{n}.jpg"), "same names.*--train-dir.*--class-folders inner"),
        (tree("train_all/{c}/{n}.jpg") | tree("spare/{c}/{n}.jpg"), "--train-dir"),
        (tree("a/{c}/{n}.jpg") | {"z/x/1.jpg": "red"}, "single letters"),
        ({"train/1.jpg": "red", "bus/1.jpg": "blue"}, r"If it is a class like bus, use --train-dir \S+/d in"),
        (tree("train_1/{c}/{n}.jpg") | tree("train_2/{c}/{n}.jpg") | tree("test_1/{c}/{n}.jpg"), "has both train_1/"),
    ],
)
def test_folders_that_may_not_be_classes_are_refused(files, message):
    write("d", files)
    with pytest.raises(InputError, match=message):
        opened(data="d")


def test_a_lone_folder_of_images_is_no_class_for_scoring_either():
    write("d", tree("images/{c}{n}.jpg"))
    with pytest.raises(InputError, match="without labels"):
        opened(val_dir="d", training=False, num_classes=1000)


def test_the_flag_settles_which_folders_are_the_classes():
    write("d", tree("day/{c}/{n}.jpg") | tree("night/{c}/{n}.jpg"))
    assert_right(opened(data="d", class_folders="inner", hold_out=0), 12, 0)
    assert opened(data="d", class_folders="top").classes == ["day", "night"]


@pytest.mark.parametrize(
    "names",
    [
        ("mask", "no_mask"),
        ("masks", "gloves"),
        ("label_0", "label_1"),
        ("bullet_train", "test_tube"),
        ("a", "b"),
        ("image", "table"),
    ],
)
def test_classes_with_suspect_names_are_still_classes(names):
    write("d", {f"{name}/{n}.png": encoded(photo(40, 30, n), "PNG") for name in names for n in range(3)})
    data = opened(data="d", hold_out=0)
    assert (data.classes, len(data.train), data.notices) == (sorted(names), 6, [])


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("seg_train/seg_train/{c}", "seg_test/seg_test/{c}"),
        ("Training Data/{c}", "Validation Data/{c}"),
        ("trainset/{c}", "devset/{c}"),
        ("train/images/{c}", "eval/images/{c}"),
        ("{c}/train", "{c}/test"),
        ("train/{first}/{c}", "val/{first}/{c}"),
    ],
)
def test_splits_under_other_names_and_in_other_places(train, val):
    write("d", tree(train + "/{n}.jpg", 3) | tree(val + "/{n}.jpg", 1))
    assert_right(opened(data="d"), 9, 3)


@pytest.mark.parametrize("pattern", ["{c}/masks/mask_{n}.png", "{c}/{c} GT/{n}.png", "{c}/{n}_label.png"])
def test_masks_are_known_by_their_content_too_and_a_photo_with_such_a_name_stays(pattern):
    write("d", dict.fromkeys([*tree("{c}/{n}.png"), "other/car.png", "other/car_gt.png"], PHOTO))
    write("d", dict.fromkeys(tree(pattern), mask()))
    assert len(opened(data="d", hold_out=0).train) == 8


def test_masks_inside_the_classes_are_left_out():
    files = tree("{c}/images/{n}.jpg") | dict.fromkeys(tree("{c}/masks/{n}.png"), mask())
    write("d", files | {"red/images/0_mask.png": mask()})
    data = opened(data="d", hold_out=0)
    assert_right(data, 6, 0)
    assert "and 4 more" in data.notices[0]


@pytest.mark.parametrize(
    "stray", ["runs/notes.txt", "runs/plot.png", "samples/red/a.jpg", "test/readme.txt", "sheet.png"]
)
@pytest.mark.parametrize("names", [("train-0.tar", "val-0.tar"), ("a-0.tar", "a-1.tar")])
def test_a_stray_folder_beside_shards_changes_nothing(stray, names):
    for name, count in zip(names, (9, 3), strict=True):
        samples = [(f"{name[:3]}{n}", [*COLOURS][n % 3]) for n in range(count)]
        write(
            "d",
            {
                name: tar(
                    {
                        f"{key}.{kind}": x
                        for key, c in samples
                        for kind, x in (("jpg", coloured(c)), ("cls", c.encode()))
                    }
                )
            },
        )
    before = opened(data="d")
    write("d", {stray: "red"})
    assert opened(data="d").fingerprints() == before.fingerprints()
    assert_right(before, 9, 3)


def test_numbered_folders_sort_as_numbers_and_are_indices_beside_a_list_or_a_head():
    write(
        "d",
        {f"{split}/{n}/a.jpg": c for split in ("train", "val") for n, c in ((10, "red"), (2, "blue"), (9, "green"))},
    )
    assert_right(opened(data="d"), 3, 3, {"blue": "2", "green": "9", "red": "10"})
    write(".", {"c.txt": "\n".join("abcdefghijkl")})
    for how in ({"classes": "c.txt"}, {"num_classes": 12}, {"known_classes": list("abcdefghijkl")}):
        for training in (True, False):
            assert opened(data="d", training=training, **how).val.targets().tolist() == [10, 2, 9]
    assert opened(data="d", training=False, known_classes=["10", "2", "9"]).val.targets().tolist() == [0, 1, 2]


def test_digits_beside_a_larger_models_names_are_classes_of_their_own():
    write("d", {f"{n}/a.jpg": "red" for n in range(3)})
    assert opened(data="d", known_classes=list("abcdef")).classes == ["0", "1", "2"]


def test_files_that_are_no_images_are_counted_and_a_pipe_is_never_opened():
    write("d", tree("{c}/{n}.jpg") | dict.fromkeys(["red/a.dcm", "red/b.DCM", "blue/c.nef", "blue/.DS_Store"], b""))
    os.mkfifo(Path("d/red/pipe.jpg"))
    data = opened(data="d", hold_out=0)
    assert_right(data, 6, 0)
    assert passed_over(data) == "; 4 files passed over (2 .dcm, 1 .nef, 1 not regular)"
