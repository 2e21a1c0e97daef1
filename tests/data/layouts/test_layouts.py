"""Each image's colour is its true class, so that every test here also checks the labels."""

import gzip
import io
import os
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import webdataset
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain import InputError
from hvdtrain.data.hold_out import draw
from tests.support import pictures
from tests.support.pictures import COLOURS, assert_right, class_folders, coloured, opened, seen, tar, write

SYNSETS = {"blue": "n01000001", "green": "n01000002", "red": "n01000003"}


@pytest.mark.parametrize(
    ("train", "val"), [("train", "val"), ("Train", "Valid"), ("TRAINING", "validation"), ("train", "test")]
)
def test_class_folders_under_their_usual_names(train, val):
    class_folders(Path("d/unpacked", train), 4)
    class_folders(Path("d/unpacked", val), 2)
    assert_right(opened(data="d"), 12, 6)


def test_val_comes_before_test_and_a_missing_class_shifts_nothing():
    class_folders(Path("d/train"))
    class_folders(Path("d/test"))
    class_folders(Path("d/val"), 1, ["red"])
    assert_right(opened(data="d"), 12, 1)
    assert opened(data="d", training=False).val.targets().tolist() == [2]


def test_nested_and_linked_folders_count_and_litter_does_not():
    class_folders(Path("d/val"), 1)
    write("elsewhere", {"a.JPG": "red", "deep/b.Png": "red"})
    images = {"blue/2024/may/a.jpeg": "blue", "blue/b.JPEG": "blue", "green/a.webp": "green"}
    litter = [".ipynb_checkpoints/a.jpg", "__MACOSX/blue/._a.jpg", "blue/._b.JPEG", "blue/Thumbs.db", "blue/notes.txt"]
    litter += [
        "blue/.ipynb_checkpoints/a.jpg",
        "green/@eaDir/a.jpg",
        ".DS_Store",
        "README.md",
        "docs/x.txt",
        "logo.png",
    ]
    write("d/train", images | dict.fromkeys(litter, b"litter"))
    Path("d/train/red").symlink_to("../../elsewhere")
    Path("d/train/blue/up").symlink_to("..")
    Path("d/train/green/out").symlink_to("../..")
    data = opened(data="d")
    assert_right(data, 5, 3)
    assert ["docs" in data.notices[0], "logo.png" in data.notices[1]] == [True, True]


def test_order_and_names_do_not_depend_on_how_the_files_were_made():
    names = ["b/é.jpg", "b/f.jpg", "b/Z.jpg", "b/10.jpg", "b/9.jpg", "é/a.jpg", "Z/a.jpg"]
    write("one", dict.fromkeys(names, "red"))
    write("two", dict.fromkeys([unicodedata.normalize("NFD", name) for name in reversed(names)], "red"))
    for root in ("one", "two"):
        data = opened(data=root, hold_out=0)
        found = [unicodedata.normalize("NFC", os.path.relpath(data.train.name(row), root)) for row in range(7)]
        assert found == ["Z/a.jpg", "b/10.jpg", "b/9.jpg", "b/Z.jpg", "b/f.jpg", "b/é.jpg", "é/a.jpg"]
        assert data.classes == ["Z", "b", "é"]


def test_a_name_that_is_not_text_still_loads():
    write("d", {os.fsdecode(b"red/caf\xe9.jpg"): "red", "blue/a.jpg": "blue"})
    assert seen(opened(data="d", hold_out=0), "train") == [("blue", "blue"), ("red", "red")]


def test_without_a_split_the_same_images_are_held_out_for_training_and_eval():
    class_folders(Path("d"), 20)
    data = opened(data="d", seed=5)
    assert_right(data, 54, 6)
    assert "6 images (10% of each class) are held out" in data.notices[0]
    assert opened(data="d", training=False).val.rows.tolist() == data.val.rows.tolist()


@given(st.lists(st.integers(0, 6), min_size=1, max_size=200), st.floats(0.01, 1))
def test_a_hold_out_is_a_stratified_partition(labels, share):
    labels = np.array(labels)
    held = draw(labels, share)
    assert len(held) == len(labels)
    for label, count in zip(*np.unique(labels, return_counts=True), strict=True):
        taken = (labels[held] == label).sum()
        assert abs(taken - count * share) <= 1
        assert 0 < taken < count or (count, taken) == (1, 0)


def devkit():
    """As in the real one, ids do not follow the synsets' order, and inner nodes come after the leaves."""
    fields = [(name, object) for name in ("ILSVRC2012_ID", "WNID", "words", "gloss", "num_children")]
    rows = [(number, SYNSETS[name], name, "", 0) for number, name in enumerate(["red", "blue", "green"], 1)]
    meta = io.BytesIO()
    scipy.io.savemat(meta, {"synsets": np.array([*rows, (4, "n00001740", "entity", "", 3)], fields)[:, None]})
    truth = b"3\n1\n2\n1\n"
    return {
        "ILSVRC2012_devkit_t12/data/meta.mat": meta.getvalue(),
        "ILSVRC2012_devkit_t12/data/ILSVRC2012_validation_ground_truth.txt": truth,
    }


VAL = {f"ILSVRC2012_val_{n:08}.JPEG": coloured(c) for n, c in ((3, "blue"), (1, "green"), (4, "red"), (2, "red"))}
BY_CLASS = {synset: {f"{synset}_{n}.JPEG": coloured(colour) for n in (7, 12)} for colour, synset in SYNSETS.items()}
CLASS_TARS = {f"{synset}.tar": tar(images) for synset, images in reversed(BY_CLASS.items())}
CLASS_FOLDERS = {f"{synset}/{name}": image for synset, images in BY_CLASS.items() for name, image in images.items()}


def below(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


def test_imagenet_is_read_in_place_as_downloaded():
    archives = {
        "ILSVRC2012_img_train.tar": tar(CLASS_TARS),
        "ILSVRC2012_img_train_t3.tar": tar(dict(list(CLASS_TARS.items())[:1])),
        "ILSVRC2012_img_val.tar": tar(VAL),
        "ILSVRC2012_img_test_v10102019.tar": tar({"test/ILSVRC2012_test_00000001.JPEG": coloured("red")}),
        "ILSVRC2012_devkit_t12.tar.gz": gzip.compress(tar(devkit())),
    }
    write("d", archives)
    assert_right(opened(data="d"), 6, 4, SYNSETS)
    assert sorted(os.listdir("d")) == sorted(archives)


@pytest.mark.parametrize("train", [CLASS_TARS, CLASS_FOLDERS], ids=["class tars", "class folders"])
def test_imagenet_partly_extracted(train):
    write("d", below("train", train) | below("val", VAL) | devkit())
    assert_right(opened(data="d"), 6, 4, SYNSETS)


@pytest.mark.parametrize("path", ["d", "d/ILSVRC", "d/ILSVRC/Data/CLS-LOC"])
def test_kaggles_imagenet(path):
    rows = [(4, "red"), (1, "green"), (3, "blue"), (2, "red")]
    solution = "".join(f"ILSVRC2012_val_{n:08},{SYNSETS[c]} 85 1 499 272 {SYNSETS[c]} 1 2 3 4 \n" for n, c in rows)
    mapping = "".join(f"{synset} {colour}, a colour\n" for colour, synset in SYNSETS.items())
    write("d", {"LOC_val_solution.csv": f"ImageId,PredictionString\n{solution}", "LOC_synset_mapping.txt": mapping})
    write("d/ILSVRC", {"Annotations/CLS-LOC/val/a.xml": b"", "Data/CLS-LOC/test/a.JPEG": "red"})
    write("d/ILSVRC/Data/CLS-LOC", below("train", CLASS_FOLDERS) | below("val", VAL))
    assert_right(opened(data=path), 6, 4, SYNSETS)
    assert_right(opened(data=path, classes="d/LOC_synset_mapping.txt"), 6, 4, SYNSETS)


@pytest.mark.parametrize(
    "patterns", [("set-train-%02d.tar", "set-validation-%02d.tar"), ("train/%d.tar", "val/%d.tar")]
)
def test_shards_that_webdataset_wrote(patterns):
    for pattern, count in zip(patterns, (9, 3), strict=True):
        Path("d", pattern).parent.mkdir(parents=True, exist_ok=True)
        with webdataset.ShardWriter(f"d/{pattern}", maxcount=4, verbose=0) as shards:
            for number in range(count):
                label = {"cls": number % 3} if count == 9 else {"json": {"label": number % 3}}
                shards.write({"__key__": f"x/{number}", "jpg": coloured([*COLOURS][number % 3]), **label})
    assert_right(opened(data="d"), 9, 3, dict(zip(COLOURS, "012", strict=True)))
    write(".", {"classes.txt": "blue\ngreen\nred\n"})
    assert_right(opened(data="d", classes="classes.txt"), 9, 3)


def test_numbered_classes_sort_as_numbers_and_members_are_never_written(tmp_path):
    members = {}
    for name, colour, label in (("/abs", "blue", b"2"), ("a/../b", "green", b"9"), ("./c", "red", b"10\n")):
        members |= {f"{name}.jpg": coloured(colour), f"{name}.cls": label}
    write("d", {"shard.tar": tar(members | {"../../escape.jpg": coloured("red"), "../../escape.cls": b"10"})})
    assert seen(opened(data="d", hold_out=0), "train") == [("blue", "2"), ("green", "9"), ("red", "10"), ("red", "10")]
    assert [path.name for path in tmp_path.rglob("*")] == ["d", "shard.tar"]
    assert not list(tmp_path.parent.glob("escape*"))


def test_one_flat_folder_with_two_label_files():
    write("d", {f"{colour}{n}.jpg": colour for colour in COLOURS for n in range(3)})
    for name, numbers in (("train.csv", (0, 1)), ("val.csv", (2,))):
        write("d", {name: "".join(f"{colour}{n}.jpg,{colour}\n" for colour in COLOURS for n in numbers)})
    data = opened(data="d", train_labels="d/train.csv", val_labels="d/val.csv")
    assert_right(data, 6, 3)
    assert not data.notices
    assert "does not list them" in opened(data="d", train_labels="d/train.csv").notices[0]


def test_numbers_beside_class_names_count_from_zero_or_are_refused():
    class_folders(Path("d/train"))
    write("d/val", {"a.jpg": "red", "b.jpg": "blue"})
    write(".", {"zero.txt": "a.jpg 2\nb.jpg 0\n", "one.txt": "a.jpg 3\nb.jpg 1\n", "either.txt": "a.jpg 2\nb.jpg 1\n"})
    data = opened(data="d", val_labels="zero.txt")
    assert_right(data, 12, 2)
    assert "0 is blue" in data.notices[0]
    for name in ("one.txt", "either.txt"):
        with pytest.raises(InputError, match="number them from 0"):
            opened(data="d", val_labels=name)


@pytest.mark.parametrize("content", ["red\nblue\ngreen", '\ufeffclass\r\n"red"\r\n\r\nblue ;\r\n# mine\r\ngreen\r\n'])
def test_a_class_file_fixes_the_order(content):
    write(".", {"classes.txt": content})
    assert_right(
        opened(data=pictures.data_set(Path("d")), classes="classes.txt"),
        24,
        9,
        {c: c for c in ("red", "blue", "green")},
    )


SHARD = tar({"a.jpg": coloured("red"), "a.cls": b"0", "b.jpg": coloured("blue"), "b.cls": b"1"})
TRAIN = {"train/red/a.jpg": "red", "train/blue/a.jpg": "blue"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.jpg": "red", "b.jpg": "blue"}, "without labels.*--train-labels"),
        ({"images/a.jpg": "red", "images/b.jpg": "blue"}, "without labels"),
        (TRAIN | {"val/a.jpg": "red"}, "without labels.*--val-labels"),
        (TRAIN | {"val/images/a.jpg": "red"}, "without labels.*--val-labels"),
        (TRAIN | {"val/Red/a.jpg": "red"}, r"Red\. Did you mean red\?"),
        (TRAIN | {"val/red/a.jpg": "red", "Val/red/a.jpg": "red"}, "both Val/ and val/"),
        ({"train/all/a.jpg": "red", "train/all/b.jpg": "blue"}, "only one class"),
        ({"exam/a.jpg": "red", "quiz/a.jpg": "red", "test/a.jpg": "red"}, "Say which is which"),
        ({"notes.txt": "hello"}, "holds no images"),
        ({"ILSVRC2012_img_train.tar": tar(CLASS_TARS), "ILSVRC2012_img_val.tar": tar(VAL)}, "put ILSVRC2012_devkit"),
        (below("train", CLASS_TARS) | below("val", VAL) | {"ILSVRC2012_devkit_t12.tar.gz": b"x"}, "not a whole"),
        ({"train_val-0.tar": SHARD, "test-0.tar": SHARD}, "train_val-0.tar mentions two splits"),
        ({"test_run-train-0.tar": SHARD}, "mentions two splits"),
        ({"train-0.tar": SHARD[:700]}, "cut short"),
        ({"train-0.tar": SHARD[: SHARD.index(b"b.jpg")]}, "cut short"),
        ({"train-0.tar.gz": gzip.compress(SHARD)}, "Decompress it first"),
        ({"train-0.tar": tar({"a.jpg": coloured("red")})}, "a .cls file beside each image"),
        ({"train-0.tar": tar({"a.jpg": b"", "a.mask.png": b"", "a.cls": b"0"})}, "more than one image"),
    ],
)
def test_data_that_could_be_mislabelled_is_refused_with_the_remedy(files, message):
    write("d", files)
    with pytest.raises(InputError, match=message):
        opened(data="d")


def test_a_class_whose_link_is_broken_is_not_silently_dropped():
    class_folders(Path("d"))
    Path("d/amber").symlink_to("/nowhere")
    with pytest.raises(InputError, match="amber is a link that leads nowhere"):
        opened(data="d")


def test_test_shards_that_are_not_scored_are_named():
    for split in ("train", "val", "test"):
        shard = {f"{split}{number}.jpg": coloured(colour) for number, colour in enumerate([*COLOURS] * 3)}
        labels = {f"{split}{number}.cls": str(number % 3).encode() for number in range(9)}
        write("d", {f"{split}-0.tar": tar(dict(sorted((shard | labels).items())))})
    data = opened(data="d")
    assert data.test is None
    assert any("test-0.tar are not scored" in notice for notice in data.notices)
    assert not any("are not scored" in notice for notice in opened(data="d", test_dir="d/test-0.tar").notices)
