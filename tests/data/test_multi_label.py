"""Several labels for an image, from the label file to the prediction."""

import csv
import json
from pathlib import Path

import datasets
import numpy as np
import pytest

import hvdtrain
from hvdtrain import InputError
from hvdtrain.cli import main
from hvdtrain.plan.steps import BatchRequest
from tests.support import jobs, pictures

TAGS = [["red"], ["red", "blurred"], ["blue", "blurred", "cropped"], ["green", "cropped"], ["blue"], []]
CLASSES = ["blue", "blurred", "cropped", "green", "red"]


def lines(header, cell, tags=TAGS):
    return "\n".join([header, *(f"{number}.jpg{cell(own)}" for number, own in enumerate(tags))])


def marks(own, yes="1", no="0", between=","):
    return between.join(yes if name in own else no for name in CLASSES)


FILES = {
    "spaces.csv": lines("file,tags", lambda own: "," + " ".join(own)),
    "bars.csv": lines("id,Labels,age", lambda own: f",{'|'.join(own)},31"),
    "semicolons.tsv": lines("My photos\nfile\ttags\tcamera", lambda own: f"\t{'; '.join(own)}\tx"),
    "quoted.csv": lines("file,label", lambda own: f',"{", ".join(own)}"'),
    "unquoted.csv": lines("file,tags", lambda own: "," + ",".join(own)),
    "no header.csv": lines("", lambda own: "," + ",".join(own)),
    "pandas.csv": lines("file,labels", lambda own: f',"{own}"'),
    "numpy.csv": lines("file,labels", lambda own: f",{np.array(own)}"),
    "columns.csv": lines("file,label_1,label_2,label_3", lambda own: "," + ",".join([*own, "", "", ""][:3])),
    "r.csv": lines("file,tags", lambda own: "," + (" ".join(own) or "NA")),
    "r columns.csv": lines("file,tag1,tag2,tag3", lambda own: "," + ",".join([*own, "NA", "NA", "NA"][:3])),
    "one-hot.csv": lines("file;" + ";".join(CLASSES), lambda own: ";" + marks(own, "1,0", "0,0", ";")),
    "celeba.csv": lines("image_id," + ",".join(CLASSES), lambda own: "," + marks(own, no="-1")),
    "long.csv": "file,label\n" + "".join(f"{n}.jpg,{tag}\n" for n, own in enumerate(TAGS) for tag in own or [""]),
    "lists.json": json.dumps({f"{n}.jpg": own for n, own in enumerate(TAGS)}),
    "records.jsonl": "\n".join(json.dumps({"file_name": f"{n}.jpg", "labels": own}) for n, own in enumerate(TAGS)),
}


def opened(name, text, **more):
    pictures.write("d", {f"images/{number}.jpg": "red" for number in range(len(TAGS))} | {name: text})
    return pictures.opened(**{"data": "d", "train_labels": f"d/{name}", "hold_out": 0, "multi_label": True} | more)


def labels(data):
    targets = data.train.load(BatchRequest(np.arange(len(data.train)))).targets
    return [{data.classes[index] for index in row.nonzero()[:, 0]} for row in targets]


@pytest.mark.parametrize("name", FILES)
def test_label_files_as_people_save_them(name):
    data = opened(name, FILES[name])
    assert (data.classes, labels(data)) == (CLASSES, list(map(set, TAGS)))
    assert "1 training images have no label" in " ".join(data.notices)


def test_names_with_spaces_numbers_and_vectors():
    long = [[f"very {tag}" for tag in own] for own in TAGS]
    assert labels(opened("a.csv", lines("file,tags", lambda own: "," + "|".join(own), long))) == list(map(set, long))
    Path("classes.txt").write_text("\n".join(CLASSES))
    numbers = lines("file,tags", lambda own: "," + " ".join(str(CLASSES.index(tag)) for tag in own))
    vectors = json.dumps({f"{n}.jpg": [float(name in own) for name in CLASSES] for n, own in enumerate(TAGS)})
    for name, text in {
        "b.csv": numbers,
        "c.json": vectors,
        "d.txt": lines("", lambda own: " " + marks(own, between=" ")),
        "blank.csv": lines("file,tags", lambda own: "," + marks(own, between=" ") * bool(own)),
        "signs.csv": lines("file,tags", lambda own: "," + marks(own, no="-1", between=" ")),
        "truths.json": vectors.replace("1.0", "true").replace("0.0", "false"),
    }.items():
        assert labels(opened(name, text, classes="classes.txt")) == list(map(set, TAGS)), name


def test_classes_that_are_fixed_decide_the_separator():
    few = lines("file,tags", lambda own: "," + " ".join(own), [["red", "blurred"], ["green", "cropped"]])
    assert opened("a.csv", few, training=False, known_classes=CLASSES, hold_out=0.5).classes == CLASSES
    opened("a.csv", FILES["spaces.csv"])
    assert main(["pack", "d", "pack", "--train-labels", "d/a.csv", "--multi-label", "--hold-out", "0"]) == 0
    data = pictures.opened(data="pack", val_dir="d", val_labels="d/a.csv", multi_label=True)
    assert data.val.class_counts(5).tolist() == data.train.class_counts(5).tolist() == [2, 2, 2, 1, 2]


def test_a_test_splits_placeholder_is_no_class():
    data = opened("a.csv", lines("file,split,tags", lambda own: ",train," + "|".join(own) if own else ",test,-1"))
    assert (data.classes, len(data.train), data.val) == (CLASSES, 5, None)


def test_a_folder_called_test_that_was_trained_on_scores_what_was_held_out():
    pictures.write("test", {f"{n}.jpg": "red" for n in range(6)} | {"labels.csv": FILES["one-hot.csv"]})
    settings = {"data": "test", "multi_label": True, "hold_out": 0.5}
    scored = pictures.opened(training=False, known_classes=CLASSES, **settings).val
    assert len(scored) == 3 and scored.rows.tolist() == pictures.opened(**settings).val.rows.tolist()


def test_check_data_takes_a_split_without_labels_and_a_larger_head(capsys):
    opened("labels.csv", lines("file,split,tags", lambda own: ",train," + "|".join(own) if own else ",val,"))
    Path("config.yaml").write_text("num_classes: 7")
    for more in ([], ["-c", "config.yaml"]):
        assert main(["check-data", "d", "--multi-label", *more]) == 0
        assert "validation: 1 images in 0 classes" in capsys.readouterr().out


def test_lists_in_parquet():
    features = {"image": datasets.Image(), "labels": datasets.List(datasets.ClassLabel(names=CLASSES[::-1]))}
    rows = {"image": [{"bytes": pictures.coloured("red"), "path": None}] * len(TAGS), "labels": TAGS}
    datasets.Dataset.from_dict(rows, datasets.Features(features)).to_parquet("d/train.parquet")
    data = pictures.opened(data="d", hold_out=0, multi_label=True)
    assert (data.classes, labels(data)) == (CLASSES[::-1], list(map(set, TAGS)))
    with pytest.raises(InputError, match=r"are lists.*Add --multi-label"):
        pictures.opened(data="d")


@pytest.mark.parametrize(
    ("text", "multi_label", "message"),
    [
        (lines("file,label", lambda own: ",great dane" if own else ",golden retriever"), True, "has one label"),
        (lines("file,label", lambda own: f",{own[0]} fox" if own else ",wolf"), True, "has one label"),
        (lines("file,tags", lambda own: "," + marks(own, between=" ")) + " 1", True, "5 marks and others 6"),
        (lines("file,tags", lambda own: "," + marks(own, "0.9", between=" ")), True, "fractions, such as 0.9"),
        (FILES["bars.csv"].replace("red|", "Red|"), True, "also spelt"),
        (FILES["bars.csv"].replace("red|", "red;"), True, "Use one separator"),
        (FILES["one-hot.csv"], False, "Add --multi-label"),
        (FILES["long.csv"], False, "add --multi-label"),
    ],
)
def test_a_file_that_does_not_fit_the_mode_gets_one_message(text, multi_label, message):
    with pytest.raises(InputError, match=message):
        opened("a.csv", text, multi_label=multi_label)


def test_every_command_follows(capsys):
    colours = [("red", "green", "blue")[number % 3] for number in range(60)]
    tags = [[colour] + ["warm"] * (colour != "blue") for colour in colours]
    table = lines("file,tags", lambda own: "," + "|".join(own), tags)
    pictures.write("d", {f"images/{n}.jpg": colour for n, colour in enumerate(colours)} | {"labels.csv": table})
    assert (
        main(["check-data", "d", "--multi-label"])
        == main(["pack", "d", "pack", "--multi-label", "--hold-out", "0.3"])
        == 0
    )
    flags = "--arch small_cnn --epochs 12 -b 6 --optimizer adamw --lr 0.003 --sampling balanced --mixup-alpha 0.1"
    assert main(["--data", "pack", *flags.split(), "--output", "run"]) == 0
    assert main(["export", "--weights", "run/best.pt", "-o", "model.safetensors"]) == 0
    assert (
        main(["eval", "--weights", "model.safetensors", "--data", "d", "--hold-out", "0.3", "--output", "scored"]) == 0
    )
    assert [(x["total"], x["mAP"], x["micro_f1"]) for x in jobs.records("scored", "validation")] == [(18, 100, 100)]
    assert main(["predict", "d/images", "--weights", "model.safetensors"]) == main(["report", "run"]) == 0
    rows = csv.DictReader(Path("predictions.csv").read_text().splitlines())
    assert {row["file"]: row["labels"] for row in rows} == {f"{n}.jpg": "|".join(own) for n, own in enumerate(tags)}
    assert hvdtrain.load("run").predict("d/images/0.jpg")[0].labels == ("red", "warm")
    assert "Best mAP" in Path("run/report.html").read_text()
