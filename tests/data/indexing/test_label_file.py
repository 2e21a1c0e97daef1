from pathlib import Path

import pytest

from hvdtrain import InputError
from hvdtrain.data.indexing import label_file

IMAGES = ["001.jpg", "my photo.JPG", "sub/é.png"]
EXPECTED = {0: "cat", 1: "great dane", 2: "cat"}
CLEAN = "001.jpg,cat\nmy photo.JPG,great dane\nsub/é.png,cat\n"


def read(content, images=IMAGES):
    Path("l.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return label_file.read("l.csv", "--val-labels", images, "val")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeffname,label\r\n" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        "sep=;\nDatei;Tier\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.encode("cp1252"),
        "My pets, 2024,\n,,\n\nfile,label,\n" + CLEAN.replace("\n", ",\n,,\n\n"),
        "# a comment\n" + CLEAN.replace(",", " , "),
        '"001.jpg","cat"\n"my photo.JPG","great dane"\n"sub/e\u0301.png","cat"\n',
        "cat,001.jpg\ngreat dane,my photo.JPG\ncat,é.png\n",
        "id,breed\n001,cat\nmy photo,great dane\né,cat\n",
        ",path,y\n0,./001.jpg,cat\n1,C:\\val\\my photo.JPG,great dane\n2,/data/val/sub/é.png,cat\n",
        "image,size,Class Name,split\n001.jpg,1,cat,a\nmy photo.jpg,2,great dane,a\nsub/é.png,3,cat,b\n",
        f"name,label\n{CLEAN}name,label\n{CLEAN}",
    ],
)
def test_ordinary_variants_give_the_clean_files_labels(content):
    assert read(content) == EXPECTED


def test_text_with_spaces_in_either_the_names_or_the_labels():
    assert read("001.jpg   3\nmy photo.JPG 0\n") == {0: "3", 1: "0"}
    assert read("001.jpg great dane\nsub/é.png cat\n") == {0: "great dane", 2: "cat"}


def test_numbers_as_names_are_not_taken_for_labels_or_row_numbers():
    images = ["0.png", "1.png", "2.png"]
    assert read("2,1.0\n0,1.0\n1,0.0\n", images) == {2: "1", 0: "1", 1: "0"}
    assert read("label,id\n1,2\n2,0\n0,1\n", images) == {2: "1", 0: "2", 1: "0"}
    assert read(",id,y\n0,2,a\n1,0,b\n2,1,c\n", images) == {2: "a", 0: "b", 1: "c"}
    with pytest.raises(InputError, match="two columns could be"):
        read("1,2\n2,0\n0,1\n", images)
    assert read("0,2.png\n1,0.png\n2,1.png\n", images) == {2: "0", 0: "1", 1: "2"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "names none of the images"),
        ("001.jpg\nmy photo.JPG\n", "names none of the images"),
        (CLEAN + "gone.jpg,cat\n", "line 4: there is no image 'gone.jpg'"),
        ("gone.jpg,bird\n" + CLEAN, "line 1: there is no image 'gone.jpg'"),
        ("002,cat\n001,cat\n", "line 1: there is no image '002'"),
        (CLEAN + "other/é.png,cat\n", "there is no image 'other/é.png'"),
        (CLEAN + "001.jpg,dog\n", "line 4: 001.jpg is labelled 'dog', but earlier 'cat'"),
        (CLEAN.replace("great dane", ""), "line 2: my photo.JPG has no label"),
        (CLEAN.replace("great dane", "Cat"), "'Cat' was spelt 'cat' before"),
        (CLEAN.replace("great dane", "cat."), "'cat.' was spelt 'cat' before"),
        ("name,label\n001.jpg,\n", "has no labels"),
        ("001.jpg,3,train\nsub/é.png,4,train\n", "2 columns that could be the label"),
        ("name,label\n001.jpg,cat\nsub/é.png,cat, tabby\n", "line 3"),
        (b"PK\x03\x04\0\0", "not a text file"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_line(content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_a_bare_name_that_two_images_share_is_refused():
    with pytest.raises(InputError, match="several images"):
        read("2.jpg,cat\n1.jpg,dog\n", ["a/1.jpg", "b/1.jpg", "b/2.jpg"])
