"""Labels that are no classes are refused."""

import pytest

from hvdtrain import InputError
from tests.support import pictures

IMAGE = pictures.encoded(pictures.photo(8, 8), "PNG")


def with_labels(labels):
    pictures.write("d", {f"{number}.png": IMAGE for number in range(len(labels))})
    pictures.write("d", {"labels.csv": "".join(f"{number}.png;{label}\n" for number, label in enumerate(labels))})
    return "d"


@pytest.mark.parametrize(
    ("labels", "problem"),
    [
        ([f"{n % 30 / 7 + 0.01:.3f}" for n in range(90)], "look like measurements"),
        ([f"{n % 30 + 1},25" for n in range(90)], "look like measurements"),
        ([f"case{n}" for n in range(40)], "nearly one each"),
    ],
)
def test_measurements_and_identifiers_are_refused_unless_a_list_makes_them_classes(labels, problem):
    with pytest.raises(InputError, match=problem):
        pictures.opened(data=with_labels(labels), train_labels="d/labels.csv")
    pictures.write(".", {"list.json": str(sorted(set(labels))).replace("'", '"')})
    assert len(pictures.opened(data="d", train_labels="d/labels.csv", classes="list.json").classes) == len(set(labels))


def test_a_folder_for_each_image_is_refused():
    pictures.write("d", {f"patient{number}/scan.png": IMAGE for number in range(25)})
    with pytest.raises(InputError, match="25 classes to 25 images"):
        pictures.opened(data="d")


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["5", "5,000", "20,000"], ["20,000", "5", "5,000"]),
        (["1", "2", "1,000", "2,000"], ["1", "1,000", "2", "2,000"]),
        (["5", "5.000", "20"], ["20", "5", "5.000"]),
        (["5", "5.0", "20,00", "7.000"], ["5", "7", "20"]),
    ],
)
def test_thousands_are_not_taken_for_decimals(labels, classes):
    assert pictures.opened(data=with_labels(labels * 2)).classes == classes


def test_a_few_grades_are_classes():
    assert pictures.opened(data=with_labels(["0.5", "1.5", "2.5"] * 4)).classes == ["0.5", "1.5", "2.5"]
