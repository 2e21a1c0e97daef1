"""One reader cuts label files, class lists and class weights into cells."""

from pathlib import Path

import pytest

from hvdtrain import InputError
from hvdtrain.data.tables import cells, class_file, reader, weight_file
from hvdtrain.storage.tree import local


def cut(text, names=()):
    return reader.parse(local("t.csv"), text, names.__contains__).rows


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("a.jpg;1,5\nb.jpg;2,5", [["a.jpg", "1,5"], ["b.jpg", "2,5"]]),
        ("a.jpg,x;y\nb.jpg,y;z", [["a.jpg", "x;y"], ["b.jpg", "y;z"]]),
        ("n;file\n1,5;a.jpg\n2,5;b.jpg", [["n", "file"], ["1,5", "a.jpg"], ["2,5", "b.jpg"]]),
        ("a, b.jpg\tx\nc, d.jpg\ty", [["a, b.jpg", "x"], ["c, d.jpg", "y"]]),
        ("a.jpg tench, Tinca\nb.jpg shark, white", [["a.jpg", "tench,", "Tinca"], ["b.jpg", "shark,", "white"]]),
        ("a.jpg great dane val\nb.jpg pug train", [["a.jpg", "great dane", "val"], ["b.jpg", "pug", "train"]]),
        ("a.jpg 0.5 big dog\nb.jpg 1 cat", [["a.jpg", "0.5", "big dog"], ["b.jpg", "1", "cat"]]),
        ("big dog a.jpg\ncat b.jpg", [["big dog", "a.jpg"], ["cat", "b.jpg"]]),
        ('a.jpg,5" nail\nb.jpg,"x, y"', [["a.jpg", '5" nail'], ["b.jpg", "x, y"]]),
    ],
)
def test_the_separator_follows_fixed_rules(text, rows):
    assert cut(text) == rows


def test_a_stray_quote_cannot_swallow_rows():
    with pytest.raises(InputError, match="line 2 opens a quote"):
        cut('a.jpg,x,\nb.jpg,y,"big\nc.jpg,x,\nd.jpg,y,"small\ne.jpg,x,')


def test_spellings_of_a_number_merge_only_among_plain_numbers():
    assert set(cells.labels(["1", "1.0", "2.00", "2.5"]).values()) == {"1", "2", "2.5"}
    assert set(cells.labels(["1", "1.0", "v2"]).values()) == {"1", "1.0", "v2"}
    assert set(cells.labels(["10.000", "50.000", "50"]).values()) == {"10.000", "50.000", "50"}


@pytest.mark.parametrize(
    "text",
    ['a\n#\n,\n{\n"\n;\nb\n', '0,a\n1,#\n2,","\n3,{\n4,""""\n5,;\n6,b', 'a 0\n# 1\n, 2\n{ 3\n" 4\n; 5\nb 6'],
)
def test_symbols_are_classes(text):
    Path("c.txt").write_text(text)
    assert class_file.read("c.txt", ["a", "b"]).names == list('a#,{";b')


@pytest.mark.parametrize(
    "text",
    [
        "class,count,weight\ncat,500,1\ndog,50,10",
        "weight;class;count\n1,0;cat;500\n10,0;dog;50",
        ",class,class_weight\n0,cat,1\n1,dog,10",
        '[{"class": "cat", "count": 500, "weight": 1}, {"class": "dog", "count": 50, "weight": 10}]',
        "cat 1,0\ndog 10,0",
    ],
)
def test_the_weights_are_the_column_of_that_name(text):
    Path("w").write_text(text)
    assert weight_file.read("w", ["cat", "dog"]) == {0: 1, 1: 10}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cat,500,1\ndog,50,10", "several columns that could be the weights"),
        ("class,count\ncat,500\ndog,50", "has counts"),
        ('cat,"1,250"\ndog,2', "could be 1.250 or 1250"),
    ],
)
def test_weights_that_could_be_something_else_are_refused(text, message):
    Path("w").write_text(text)
    with pytest.raises(InputError, match=message):
        weight_file.read("w", ["cat", "dog"])
