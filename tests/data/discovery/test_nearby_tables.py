"""Tables that nobody has named: which of them give labels and splits, and which give nothing."""

import pytest

from hvdtrain import InputError
from tests.support.pictures import COLOURS, assert_right, opened, seen, write

ROWS = [(number, [*COLOURS][number % 3]) for number in range(12)]


def images(pattern, rows=ROWS):
    return {pattern.format(n=n, c=c): c for n, c in rows}


def table(header, pattern, rows=ROWS):
    cells = (pattern.format(n=n, c=c, k=n % 3, odd=n % 2, s="train" if n < 9 else "val") for n, c in rows)
    return "\n".join([header, *cells]).lstrip()


TRAIN, VAL = ROWS[:9], ROWS[9:]
FLAT, FOLDERS = images("images/{n}.jpg"), images("{c}/{n}.jpg")
LISTS = {"train_val_list.txt": table("", "{n}.jpg", TRAIN), "test_list.txt": table("", "{n}.jpg", VAL)}
LABELS = {"labels.csv": table("file,label", "{n}.jpg,{c}")}


@pytest.mark.parametrize(
    ("files", "flags"),
    [
        (FOLDERS | {"info.csv": table("file,split,photographer", "{n}.jpg,{s},person {odd}")}, {}),
        (FOLDERS | {"val.txt": table("", "{c}/{n}.jpg", VAL)}, {}),
        (FOLDERS | {f"ImageSets/{name}": text for name, text in LISTS.items()}, {}),
        (FLAT | LISTS | LABELS, {}),
        (FLAT | LISTS | LABELS, {"train_labels": "d/labels.csv"}),
        (
            images("train/{n}.jpg")
            | images("test/{n}.jpg", VAL)
            | {"train.csv": table("id,label,split", "{n},{c},{s}"), "test.csv": table("id,label", "{n},{c}", VAL)},
            {},
        ),
        (
            images("train/{c}/{n}.jpg")
            | images("test/{c}/t{n}.jpg")
            | {"folds.csv": table("file,fold", "{n}.jpg,{s}")},
            {"val_split": "fold=val"},
        ),
        (
            images("train/{c}/{n}.jpg", TRAIN)
            | images("val/{n}.jpg", VAL)
            | {"train.txt": table("", "{c}/{n}.jpg 1{k}", TRAIN), "val.txt": table("", "{n}.jpg 1{k}", VAL)},
            {},
        ),
    ],
    ids=range(8),
)
def test_splits_and_labels_are_taken_from_where_they_are(files, flags):
    write("d", files)
    assert_right(opened(data="d", **flags), 9, 3)


@pytest.mark.parametrize(
    "of_test",
    [
        images("test/t{n}.jpg") | {"test.csv": table("id,site", "t{n},{odd}")},
        images("test/t{n}.jpg") | {"test.csv": table("id,site,age", "t{n},{odd},{n}")},
        images("test/t{n}.jpg") | {"test.csv": table("id,site,label", "t{n},{odd},red")},
        images("test/{n}.jpg") | {"test.csv": table("id", "{n}")},
        images("test/test/{n}.jpg"),
        images("test/unknown/{n}.jpg"),
        images("train/t{n}.jpg") | {"test.csv": table("id,site", "t{n},{odd}")},
    ],
    ids=range(7),
)
def test_a_test_set_without_real_labels_is_not_scored(of_test):
    write("d", images("train/{n}.jpg") | {"train.csv": table("id,site,label", "{n},{odd},{c}")} | of_test)
    data = opened(data="d")
    assert_right(data, 9, 3)
    assert (data.test, "held out" in data.notices[-1]) == (None, True)


@pytest.mark.parametrize(
    "others",
    [
        {"train_log.csv": table("epoch,loss", "{n},0.{n}", TRAIN), "val_log.csv": table("epoch,loss", "{n},0.{n}")},
        {"labels.csv": "id,label\n0,red\n1,blue\n2,green\n"},
        {"metadata.csv": table("file_name,text", "{c}/{n}.jpg,picture number {n}")},
        {"out.csv": table("file,class,confidence", "{c}/{n}.jpg,thing {odd},0.5")},
    ],
)
def test_other_tables_leave_class_folders_as_they_are(others):
    write("d", FOLDERS)
    before = opened(data="d").fingerprints()
    write("d", others)
    assert opened(data="d").fingerprints() == before


def test_patients_folders_do_not_pass_for_the_classes_of_a_table():
    for split, rows in (("train", TRAIN), ("valid", VAL)):
        write("d", images(split + "/patient{n}/a.jpg", rows))
        write("d", {f"{split}.csv": table("Path,label", split + "/patient{n}/a.jpg,{c}", [*rows, rows[0]])})
    write(
        "d",
        {
            "valid/patient9/b.jpg": "red",
            "valid.csv": table("Path,label", "valid/patient{n}/a.jpg,{c}", VAL) + "\nvalid/patient9/b.jpg,red",
        },
    )
    with pytest.raises(InputError, match="other classes than their folders"):
        opened(data="d")
    assert_right(opened(data="d", label_column="label"), 9, 4)


def test_validation_numbers_need_no_class_0_where_the_training_numbers_have_it():
    write("d", images("train/{n}.jpg", TRAIN) | images("val/{n}.jpg", VAL[1:]) | {"classes.txt": "\n".join(COLOURS)})
    write("d", {"train.txt": table("", "{n}.jpg {k}", TRAIN), "val.txt": table("", "{n}.jpg {k}", VAL[1:])})
    named = {"train_labels": "d/train.txt", "val_labels": "d/val.txt", "classes": "d/classes.txt"}
    for flags in ({}, named):
        assert seen(opened(data="d", **flags), "val") == [("green", "green"), ("red", "red")]


def test_captions_are_no_classes():
    write("d", FLAT | {"metadata.csv": table("file_name,text", "images/{n}.jpg,picture number {n}")})
    with pytest.raises(InputError, match="without labels"):
        opened(data="d")
