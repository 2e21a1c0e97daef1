import json
from pathlib import Path

import pytest

from hvdtrain import InputError
from hvdtrain.cli import main
from hvdtrain.data.discovery import labelling
from hvdtrain.data.discovery.request import Request
from hvdtrain.data.formats.listing import Listing
from hvdtrain.data.tables import tags
from hvdtrain.data.tables.columns import ColumnFlags
from hvdtrain.storage.tree import local
from tests.support import jobs, pictures

IMAGES = ["001.jpg", "my photo.JPG", "sub/é.png"]
EXPECTED = {0: "cat", 1: "great dane", 2: "cat"}
CLEAN = "001.jpg,cat\nmy photo.JPG,great dane\nsub/é.png,cat\n"


def listed(content, images=IMAGES, name="l.csv", **columns):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    listing = Listing(local("val"), list(images), [None] * len(images))
    labelling.label(listing, Request("val", local(name), ColumnFlags(**columns)), [], "val")
    return listing


def read(content, images=IMAGES, **options):
    listing = listed(content, images, **options)
    return {images.index(name): label for name, label in zip(listing.names, listing.labels, strict=True)}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeffname,label\r\n" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        "sep=;\nDatei;Tier\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.encode("utf-8-sig"),
        b"\xfe\xff" + CLEAN.encode("utf-16-be"),
        "My pets, 2024,\n,,\n\nfile,label,\n" + CLEAN.replace("\n", ",\n,,\n\n"),
        "# a comment\n" + CLEAN.replace(",", " , "),
        '"001.jpg","cat"\n"my photo.JPG","great dane"\n"sub/e\u0301.png","cat"\n',
        "cat,001.jpg\ngreat dane,my photo.JPG\ncat,é.png\n",
        "id,breed\n001,cat\nmy photo,great dane\né,cat\n",
        ",path,y\n0,./001.jpg,cat\n1,C:\\val\\my photo.JPG,great dane\n2,/data/val/sub/é.png,cat\n",
        "image,size,Class Name,owner\n001.jpg,1,cat,a\nmy photo.jpg,2,great dane,a\nsub/é.png,3,cat,b\n",
        f"name,label\n{CLEAN}name,label\n{CLEAN}",
        "#,file,label\n1,001.jpg,cat\n2,my photo.JPG,great dane\n3,é.png,cat\n",
        'file,label,note\n001.jpg,cat,"two\nlines, ""so"""\nmy photo.JPG,great dane,\né.png,cat,"a"\n',
        "file,cat,great dane\n001.jpg,1,\nmy photo.JPG,,1\né.png,1,\n",
        "filename, cat, great dane\n001.jpg, 1, 0\nmy photo.JPG, 0, 1\nsub/é.png, 1, 0\n",
        "Pets\n\nid;age;cat;great dane\n001;3;1,0;0,0\nmy photo;4;0,0;1,0\né;7;1,0;0,0\n",
        "file\tcat\tgreat dane\n001.jpg\tTRUE\tFALSE\nmy photo.JPG\tFALSE\tTRUE\né.png\tTRUE\tFALSE\n",
    ],
)
def test_ordinary_variants_give_the_clean_files_labels(content):
    assert read(content) == EXPECTED


PAIRS = dict(zip(IMAGES, EXPECTED.values(), strict=True))
RECORDS = [{"file_name": name, "width": 3, "label": label} for name, label in PAIRS.items()]
COCO = {
    "images": [{"id": 7 - row, "file_name": name} for row, name in enumerate(IMAGES)],
    "annotations": [{"id": row, "image_id": 7 - row, "category_id": 5 + row % 2} for row in range(3)],
    "categories": [{"id": 6, "name": "great dane"}, {"id": 5, "name": "cat"}],
}


@pytest.mark.parametrize(
    "content",
    [
        "".join(json.dumps(record) + "\r\n\r\n" for record in RECORDS),
        "\ufeff" + json.dumps(RECORDS, indent=2),
        json.dumps({"version": 2, "items": RECORDS}),
        json.dumps(PAIRS),
        json.dumps(list(PAIRS.items())),
        json.dumps({"cat": ["001", "sub/é"], "great dane": ["my photo"]}),
        json.dumps(COCO),
    ],
)
def test_json_in_its_usual_shapes(content):
    assert read(content, name="l.json") == EXPECTED


def parted(content, **columns):
    listing = listed(content, ["a.jpg", "b.jpg", "c.jpg"], **columns)
    return list(zip(listing.labels, listing.splits, strict=True))


@pytest.mark.parametrize(
    "content",
    [
        "file,label,split\na.jpg,bus,train\nb.jpg,train,val\nc.jpg,bus,train\n",
        "Data Set;Class;Path\nTRAINING;bus;a.jpg\nValidation;train;b.jpg\ntraining ;bus;c.jpg\n",
        "a.jpg,bus,train\nb.jpg,train,dev\nc.jpg,bus,train\n",
        "a.jpg bus train\nb.jpg train valid\nc.jpg bus train\n",
        "file label set\na.jpg bus train\nb.jpg train valid\nc.jpg bus train\n",
        "name,kind,is_valid\na.jpg,bus,False\nb.jpg,train,True\nc.jpg,bus,False\n",
        "name,label,is_val\na.jpg,bus,\nb.jpg,train,1\nc.jpg,bus,\n",
        "name,label,split_old,split\na.jpg,bus,val,train\nb.jpg,train,train,val\nc.jpg,bus,val,train\n",
        "name,label,train,val\na.jpg,bus,Y,N\nb.jpg,train,N,Y\nc.jpg,bus,Y,N\n",
        "name,bus,train,split\na.jpg,1,0,train\nb.jpg,0,1,val\nc.jpg,1,0,train\n",
        "name,bus,train,is_val\na.jpg,1,0,0\nb.jpg,0,1,1\nc.jpg,1,0,0\n",
    ],
)
def test_a_split_column_holds_however_it_is_written_also_beside_a_class_called_train(content):
    assert parted(content) == [("bus", "train"), ("train", "val"), ("bus", "train")]


def test_a_split_that_is_not_plain_is_refused_until_the_flag_settles_it():
    table = "file,label,split\na.jpg,x,0\nb.jpg,y,1\nc.jpg,x,2\n"
    with pytest.raises(InputError, match=r"line 2: the split '0'.*--val-split split=VALUE"):
        parted(table)
    assert parted(table, val_split="Split=1") == [("x", "train"), ("y", "val"), ("x", "train")]
    assert not listed(table, ["a.jpg", "b.jpg", "c.jpg"], val_split="none").splits
    with pytest.raises(InputError, match=r"no row .* has split 7\. It has 0, 1, 2"):
        parted(table, val_split="split=7")
    with pytest.raises(InputError, match="line 3: the split ''"):
        parted("file,label,split\na.jpg,x,train\nb.jpg,y,\nc.jpg,x,val\n")


def test_a_fold_column_gets_a_notice():
    assert "--val-split fold=0" in listed("file,y,fold\n001.jpg,x,0\nmy photo.JPG,y,1\né.png,x,1\n").notices[0]


@pytest.mark.parametrize("column", ["DX", "3"])
def test_the_label_column_is_named_by_its_title_or_number(column):
    table = "lesion,image,dx,age\nh1,001,cat,4\nh2,my photo,great dane,5\nh3,é,cat,4\n"
    assert read(table, label_column=column) == EXPECTED
    with pytest.raises(InputError, match=r"has no column dxx\. Did you mean dx"):
        read(table, label_column="dxx")


@pytest.mark.parametrize(
    ("labels", "are_tags"),
    [
        (["haze", "haze primary", "clear primary", "clear", "primary"], True),
        (["cat|indoor", "dog|grass"], True),
        (["cat", "dog", "cat,dog"], True),
        (["['cat', 'sofa']", "['dog']"], True),
        (["golden retriever", "labrador retriever", "great dane", "dane"], False),
        (["stage 1", "stage 2", "stage 3"], False),
        (["tench, Tinca tinca", "tiger", "cat", "tiger cat", "tiger shark", "wood rabbit"], False),
    ],
)
def test_tags_are_told_from_names_of_several_words(labels, are_tags):
    images = [f"{number}.jpg" for number in range(len(labels))]
    listing = listed("".join(f"{image}\t{label}\n" for image, label in zip(images, labels, strict=True)), images)
    assert listing.labels == labels
    assert bool(tags.doubt(labels, "labels.tsv")) == are_tags


@pytest.mark.parametrize(
    "labels", [["mild", "severe", "very mild", "very severe"], [f"{a} of {b}" for a in "AKQ" for b in "wxyz"]]
)
def test_names_whose_words_recombine_are_not_refused(labels):
    assert not tags.are_plainly_lists(labels)


@pytest.mark.parametrize("encoding", ["cp1252", "mac-roman", "utf-16-le"])
def test_text_that_does_not_say_its_encoding_is_never_guessed(encoding):
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read(CLEAN.encode(encoding))


def test_tags_are_trained_on_only_once_the_user_has_said_what_they_are(capsys):
    cells = ["sun", "sun sea", "sun rain sea", "rain"] * 2
    pictures.write("d", {f"{n}.png": pictures.encoded(pictures.photo(8, 8, n), "PNG") for n in range(8)})
    pictures.write("d", {"labels.csv": "".join(f"{n}.png,{cell}\n" for n, cell in enumerate(cells))})
    run = ["--data", "d", "--epochs", "1", "--loader-workers", "0"]
    assert main(run) == main(["check-data", "d"]) == 2
    assert capsys.readouterr().err.count("Add --multi-label") == 2
    for flag, classes in {"--multi-label": 3, "--no-multi-label": 4}.items():
        assert main([*run, flag, "--output", flag[2:]]) == 0
        assert len(jobs.load(Path(flag[2:], "last.pt"))["classes"]) == classes
    assert main(["--output", "no-multi-label", "--epochs", "2"]) == 0


def test_text_with_spaces_in_either_the_names_or_the_labels():
    assert read("001.jpg   3\nmy photo.JPG 0\n") == {0: "3", 1: "0"}
    assert read("001.jpg great dane\nsub/é.png cat\n") == {0: "great dane", 2: "cat"}


def test_numbers_as_names_are_not_taken_for_labels_or_row_numbers():
    images = ["0.png", "1.png", "2.png"]
    assert read("2,1.0\n0,1.0\n1,0.0\n", images) == {2: "1", 0: "1", 1: "0"}
    assert read("label,id\n1,2\n2,0\n0,1\n", images) == {2: "1", 0: "2", 1: "0"}
    assert read(",id,y\n0,2,a\n1,0,b\n2,1,c\n", images) == {2: "a", 0: "b", 1: "c"}
    for counter in ("Unnamed: 0", "index"):
        assert read(f"{counter},image_id,label\n0,2,a\n1,0,b\n2,1,c\n", images) == {2: "a", 0: "b", 1: "c"}
    with pytest.raises(InputError, match="could each be the images' names"):
        read("x,y,label\n0,2,a\n1,0,b\n2,1,c\n", images)
    for titles in ("0,1,2", "label_0,label_1,label_2"):
        assert read(f"file,{titles}\n0.png,0,1,0\n1.png,0,0,1\n2.png,1,0,0\n", images)[1] == titles.split(",")[2]
    with pytest.raises(InputError, match="two columns could be"):
        read("1,2\n2,0\n0,1\n", images)
    assert read("0,2.png\n1,0.png\n2,1.png\n", images) == {2: "0", 0: "1", 1: "2"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "names none of the images"),
        ("001.jpg\nmy photo.JPG\n", "has no labels"),
        (CLEAN + "gone.jpg,cat\n", "line 4: there is no image 'gone.jpg'"),
        ("gone.jpg,bird\n" + CLEAN, "line 1: there is no image 'gone.jpg'"),
        ("002,cat\n001,cat\n", "line 1: there is no image '002'"),
        (CLEAN + "other/é.png,cat\n", "there is no image 'other/é.png'"),
        (CLEAN + "001.jpg,dog\n", "line 4: 001.jpg is labelled 'dog', but earlier 'cat'"),
        (CLEAN.replace("great dane", ""), "line 2: my photo.JPG has no label"),
        (CLEAN.replace("great dane", "Cat"), "'Cat' was spelt 'cat' before"),
        (CLEAN.replace("great dane", "cat."), "'cat.' was spelt 'cat' before"),
        ("name,label\n001.jpg,\n", "has no labels"),
        ("001.jpg,3,a\nsub/é.png,4,b\n", "2 columns that could be the label.*--label-column"),
        ("name,label\n001.jpg,cat\nsub/é.png,cat, tabby\n", "line 3"),
        ("name,cat,dog\n001.jpg,1,0\nsub/é.png,1,1\n", r"line 3: .* several labels \(cat, dog\)"),
        ("name,cat,dog\n001.jpg,1,0\nsub/é.png,0,0\n", "line 3: sub/é.png has no label"),
        ("001.jpg 3 10 20\nsub/é.png 4 11 21\n", "3 columns that could be the label"),
        (CLEAN.replace("cat", "NA"), "line 1: 001.jpg has no label"),
        (CLEAN.replace("great dane", "NA"), "line 2: my photo.JPG has no label"),
        ("file,label1,label2\n001.jpg,a,x\né.png,b,y\n", "2 columns that could be the label"),
        ("file,label,is_valid\n001.jpg,a,FALSCH\né.png,b,WAHR\n", "--val-split is_valid=VALUE"),
        ("file,label,set\n001.jpg,a,0\né.png,b,1\n", "--val-split set=VALUE"),
        ("file,label,train_val\n001.jpg,a,0\né.png,b,1\n", "--val-split train_val=VALUE"),
        (b"PK\x03\x04\0\0", "not a text file"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_line(content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_a_bare_name_that_two_images_share_is_refused():
    with pytest.raises(InputError, match="several images"):
        read("2.jpg,cat\n1.jpg,dog\n", ["a/1.jpg", "b/1.jpg", "b/2.jpg"])
