import json
from pathlib import Path

import pytest

from hvdtrain import InputError
from hvdtrain.data.tables import class_file
from tests.support.pictures import assert_right, data_set, opened, write

NAMES = ["red", "great dane", "blue"]
BY_INDEX = {"2": "blue", "0": "red", "1": "great dane"}


def read(content, name="c.txt", in_data=()):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return class_file.read(name, in_data).names


@pytest.mark.parametrize(
    "content",
    [
        "red\r\ngreat dane\r\n\r\nblue".encode("utf-16"),
        "red,great dane,blue\n",
        "0 red\n1 great dane\n2 blue\n",
        "3\tblue\n1\tred\n2\tgreat dane\n",
        "red 0\ngreat dane 1\nblue 2\n",
        'Our classes\n\nid;name\n0;red\n1;"great dane"\n2;blue\n',
        "sep=,\nname,index\nred,0\ngreat dane,1\nblue,2\n",
        "ClassId,SignName\n0,red\n1,great dane\n2,blue\n",
        ",0\n0,red\n1,great dane\n2,blue\n",
        "id,group,name\n0,a,red\n1,a,great dane\n2,b,blue\n",
        ",id,name\n0,1,red\n1,2,great dane\n2,3,blue\n",
        "name,id,colour\nblue,2,x\nred,0,y\ngreat dane,1,z\n",
        "0\nred\ngreat dane\nblue\n",
        '"x"\n"red"\n"great dane"\n"blue"\n',
        "0.0,red\n1.0,great dane\n2.0,blue\n",
        "```\nred\ngreat dane\nblue\n```\n",
        "nc: 3\nnames: ['red', 'great dane', 'blue']\n",
        "{0: 'red',\n 1: 'great dane',\n 2: 'blue'}",
        "['red', 'great dane', 'blue']",
        json.dumps(NAMES, indent=1),
    ],
)
def test_text_as_people_and_programs_write_it(content):
    assert read(content) == read(content, in_data=["blue", "red"]) == NAMES


@pytest.mark.parametrize(
    "content",
    [
        NAMES,
        BY_INDEX,
        {"1": "red", "3": "blue", "2": "great dane"},
        {"blue": 2, "red": 0, "great dane": 1},
        {"architectures": ["x"], "id2label": BY_INDEX},
        {"classes": NAMES},
        [{"id": int(index), "name": name} for index, name in BY_INDEX.items()],
        {index: [name, name.upper()] for index, name in BY_INDEX.items()},
    ],
)
def test_json_in_its_usual_shapes(content):
    assert read("\ufeff" + json.dumps(content), "c.json") == NAMES


def test_numbers_that_belong_to_the_names_stay():
    assert read("stage 2\nstage 1\n") == ["stage 2", "stage 1"]
    assert read("2 wheels\n1 wheel\n", in_data=["1 wheel"]) == ["2 wheels", "1 wheel"]
    assert read("10\n9\n") == ["10", "9"]


def test_of_two_spellings_the_one_that_the_data_uses_names_the_classes():
    index = json.dumps({"0": ["n01", "tench"], "1": ["n02", "crane"]})
    assert [read(index, "c.json", labels) for labels in ([], ["n02"], ["crane"])] == [
        ["n01", "n02"],
        ["n01", "n02"],
        ["tench", "crane"],
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('["a",\n"b"', "line 2: this is not valid JSON"),
        ('{"0": "a", "2": "b"}', "does not number its classes"),
        ('{"a": {"b": 1.5}}', "no list of classes"),
        ("[]", "is empty"),
        ("[" * 100_000, "nested deeper than the limit of 64"),
    ],
    ids=range(5),
)
def test_json_that_is_no_class_list_is_refused(content, message):
    with pytest.raises(InputError, match=message):
        read(content, "c.json")


def test_a_name_may_repeat_unless_a_label_uses_it():
    write(".", {"spare.txt": "blue\ngreen\nred\ncrane\ncrane\n", "used.txt": "blue\ngreen\nred\nred\n"})
    assert opened(data=data_set(Path("d")), classes="spare.txt").classes[3:] == ["crane", "crane"]
    with pytest.raises(InputError, match="lists red more than once"):
        opened(data="d", classes="used.txt")


def test_folders_that_count_from_one_follow_the_lists_own_ids():
    write("d", {f"{s}/{n}/a.jpg": colour for s in ("train", "val") for n, colour in ((1, "red"), (2, "blue"))})
    write(".", {"ids.json": '{"2": "sky", "1": "fire"}', "plain.txt": "fire\nsky\n"})
    assert_right(opened(data="d", classes="ids.json"), 2, 2, {"red": "fire", "blue": "sky"})
    with pytest.raises(InputError, match="run from 1 to 2"):
        opened(data="d", classes="plain.txt")
