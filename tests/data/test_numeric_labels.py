"""The targets of --regression, from every kind of label to the batch."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hvdtrain import InputError
from hvdtrain.cli import main
from hvdtrain.plan.steps import BatchRequest
from tests.support import measured, pictures

AGES = [-1, 0, 2.5, 1200, 31.25, 7]
BOTH = [[age, 10 - age] for age in AGES]
IMAGES = {f"{n}.png": measured.picture(40 * n, 0) for n in range(6)}


def lines(header, cell, values=AGES):
    return "\n".join([header, *(f"{n}.png{cell(value)}" for n, value in enumerate(values))])


def opened(files=None, **settings):
    pictures.write("d", files or {})
    return pictures.opened(**{"data": "d", "hold_out": 0, "regression": True, "min_crop_area": 1} | settings)


def loaded(split):
    """Returns the images' targets, in the order that their pixels give."""
    batch = split.load(BatchRequest(np.arange(len(split))))
    return batch.targets[batch.inputs[:, 0, 0, 0].argsort()].tolist()


def assert_ages(data, name="age"):
    assert (data.classes, loaded(data.train)) == ([name], [[age] for age in AGES])


def assert_both(data, names=("age", "left")):
    assert (data.classes, loaded(data.train)) == (list(names), BOTH)


FILES = {
    "plain.csv": (lines("file,age", lambda x: f",{x}"), "age"),
    "excel.csv": ("\ufeff" + lines("file;age", lambda x: f";{x}".replace(".", ",")).replace("\n", "\r\n"), "age"),
    "quoted.csv": (lines("file,age", lambda x: f',"{x}"'.replace(".", ",")), "age"),
    "titled.csv": (lines("file,class,target", lambda x: f",3,{x}"), "target"),
    "pandas.csv": (",file,age\n" + "".join(f"{n},{n}.png,{float(x)}\n" for n, x in enumerate(AGES)), "age"),
    "labels.txt": (lines("", lambda x: f" {x:.18e}"), "value"),
    "typeset.tsv": (lines("file\tage", lambda x: f"\t{x:+}".replace("-", "\u2212")), "age"),
    "object.json": (json.dumps(dict(zip(IMAGES, AGES, strict=True))), "label"),
    "rows.jsonl": ("\n".join(json.dumps({"file": f"{n}.png", "age": x}) for n, x in enumerate(AGES)), "age"),
}


@pytest.mark.parametrize("name", FILES)
def test_label_files_as_people_save_them(name):
    text, target = FILES[name]
    assert_ages(opened(IMAGES | {name: text}), target)


@pytest.mark.parametrize("asked", ["age,left", "Age, LEFT", "4,2", ["age", "left"]])
def test_several_columns_come_in_the_order_in_which_they_are_named(asked):
    table = lines("file,left,note,age", lambda x: f",{10 - x},n,{x}")
    assert_both(opened(IMAGES | {"labels.csv": table}, label_column=asked))


def test_a_title_with_a_comma_is_one_column_and_a_list_is_several():
    table = lines('file,"age, years",age', lambda x: f",{x},0")
    assert_ages(opened(IMAGES | {"labels.csv": table}, label_column="age, years"), "age, years")
    lists = json.dumps([{"file": name, "place": both} for name, both in zip(IMAGES, BOTH, strict=True)])
    assert_both(opened({"a.json": lists}, train_labels="d/a.json", label_column="place"), ["place_1", "place_2"])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "", "3"], "line 3: 1.png has no value"),
        (["1", "NaN", "3"], "line 3: 1.png has no value"),
        (["1", "-inf", "3"], "line 3: the column age is '-inf', which is infinite"),
        (["1", "1e999", "3"], "line 3: .* infinite"),
        (["1", "12 kg", "3"], "line 3: .* no number"),
        (["1", "1_0", "3"], "line 3: .* no number"),
        (["1", '"1,234.5"', "3"], "line 3: .* without thousands separators"),
        (["1", "1 234", "3"], "line 3: .* without thousands separators"),
        (["950", '"1,200"', "3"], "line 3: .* decimals or thousands"),
        (["950", "1.200", "35.000"], "line 3: .* may separate thousands"),
        (["1.5", '"2,5"', "3"], "line 3: .* but another is '1.5'"),
        (["1", "2,5", "3"], "line 3 has 3 cells, and not 2"),
        (["1", "2|5", "3"], "line 3: .* equally many"),
        (["0.1", "0.10", ".1"], "same age, 0.1, so there is nothing to learn"),
    ],
)
def test_a_cell_that_is_not_plainly_a_number_is_refused_with_its_line(cells, message):
    with pytest.raises(InputError, match=message):
        opened(IMAGES | {"labels.csv": lines("file,age", lambda x: f",{x}", cells)})


@pytest.mark.parametrize(
    ("table", "asked", "message"),
    [
        ("file,a,b\n0.png,1,2\n1.png,3,", "a,b", "line 3: the column b has no value"),
        ("file,a,b\n0.png,1,2\n1.png,3,4", "a,c", "has no column c"),
        ("file,a,b\n0.png,1,2\n1.png,3,4", "a,a", "twice"),
        ("file,a,b\n0.png,1,2\n1.png,3,4", None, "--label-column.* put commas between them"),
        ("file,a,note\n0.png,1,\n1.png,3,5,", "a", "line 3 has 4 cells"),
        ("file a b\n0.png 1 2\n1.png  4\n2.png 5 6", "a", "line 3 has 2 cells under 3 titles"),
        ("file name a b\n0.png 1 2\n1.png 3 4", "a", "line 2 has 3 cells under 4 titles"),
        ("file,a,note\n0.png,1\n1.png,20,5\n2.png,3,dark", "a", "line 3 .* 20,5 may be one number"),
        ("file,label,value\n0.png,0,2.5\n1.png,1,4", None, "label, value .* could each be"),
        ("file,label,target\n0.png,0,2.5\n1.png,1,4", None, "label, target .* could each be"),
        ("file,NO2,temp\n0.png,41,2\n1.png,17,4\n2.png,30,5", None, "2 columns that could be the label"),
        ("file,年龄,temp\n0.png,41,2\n1.png,17,4\n2.png,30,5", None, "2 columns that could be the label"),
        ("file,a\n0.png,1\n1.png,3\n1.png,4", "a", "line 4: 1.png had another value"),
    ],
)
def test_unclear_columns_are_refused(table, asked, message):
    with pytest.raises(InputError, match=message):
        opened(IMAGES | {"labels.csv": table}, label_column=asked)


def test_measurements_without_the_flag_are_refused_with_its_name():
    measured.write("d", 40)
    for asked, message in (("taken", "look like measurements.* --regression"), ("age,taken", "add --regression")):
        with pytest.raises(InputError, match=message):
            opened(regression=False, label_column=asked)


def test_numbers_in_file_names_and_in_folder_names():
    ages = ["01", "1", "26", "100", "5", "26"]
    files = {f"{age}_0_{n}.png": image for n, (age, image) in enumerate(zip(ages, IMAGES.values(), strict=True))}
    data = opened(files, label_pattern=r"^(?P<age>\d+)_")
    assert (data.classes, loaded(data.train)) == (["age"], [[int(age)] for age in ages])
    pictures.write("f", {f"{age}/{name}": IMAGES[name] for age, name in zip(AGES, IMAGES, strict=True)})
    assert_ages(opened(data="f"), "value")


def test_a_table_goes_before_folders_that_are_numbered():
    files = {f"{n + 1}/{name}": image for n, (name, image) in enumerate(IMAGES.items())}
    assert_ages(opened(files | {"labels.csv": FILES["plain.csv"][0]}))


def test_numbered_folders_do_not_stand_in_for_a_column_that_was_named():
    pictures.write("v", {f"{n % 2}/{name}": image for n, (name, image) in enumerate(IMAGES.items())})
    with pytest.raises(InputError, match=r"has age\. .*--class-folders top"):
        opened(IMAGES | {"labels.csv": FILES["plain.csv"][0]}, val_dir="v", label_column="age")


def test_class_folders_are_refused_with_an_images_name():
    with pytest.raises(InputError, match=r"blue0.jpg is 'blue', which is no number.* --no-regression"):
        opened(data=pictures.class_folders(Path("photos")))


def sidecars(records):
    return IMAGES | {f"{n}.json": json.dumps(record).encode() for n, record in enumerate(records)}


@pytest.mark.parametrize("is_in_a_tar", [False, True])
def test_numbers_beside_each_image(is_in_a_tar):
    def stored(records):
        return {"train-0.tar": pictures.tar(dict(sorted(records.items())))} if is_in_a_tar else records

    records = [{"age": age, "left": left, "label": age} for age, left in BOTH]
    assert_both(opened(stored(sidecars(records)), label_column="age,left"))
    assert_ages(opened(), "value")
    records[2]["left"] = float("nan")
    pictures.write("e", stored(sidecars(records)))
    with pytest.raises(InputError, match=r"2.png has no value"):
        opened(data="e", label_column="age,left")


def test_minus_one_in_a_cls_file_is_a_number():
    members = IMAGES | {f"{n}.cls": str(age).encode() for n, age in enumerate(AGES)}
    assert_ages(opened({"train-0.tar": pictures.tar(dict(sorted(members.items())))}), "value")


def parquet(**columns):
    pq.write_table(pa.table({"image": list(IMAGES.values()), **columns}), content := io.BytesIO(), row_group_size=4)
    return content.getvalue()


def test_parquet_columns_of_numbers():
    left = pa.array([left for _, left in BOTH], pa.float32())
    files = {"train.parquet": parquet(left=left, age=AGES, label=BOTH, gap=[1, 2, None, 4, 5, 6])}
    assert_both(opened(files, label_column="age,left"))
    assert_both(opened(), ["label_1", "label_2"])
    with pytest.raises(InputError, match="row 2 has no value"):
        opened(label_column="age,gap")
    with pytest.raises(InputError, match="add --regression"):
        opened(label_column="age", regression=False)


def test_arrays_of_numbers_and_their_manifest():
    images = np.arange(6, dtype=np.uint8)[:, None, None].repeat(8, 1).repeat(8, 2) + 100
    for name, labels in {"one": AGES, "two": BOTH, "gap": [1, 2, np.nan, 4, 5, 6]}.items():
        np.savez(name, train_images=images, train_labels=np.array(labels, np.float32))

    def targets(data):
        return data.train.batch_targets(data.train.targets().tolist()).tolist()

    assert targets(opened(data="one.npz")) == [[age] for age in AGES]
    assert main(["check-data", "two.npz", "--regression", "--hold-out", "0", "--manifest", "m.csv"]) == 0
    assert targets(opened(data="two.npz")) == targets(opened(data="m.csv")) == BOTH
    with pytest.raises(InputError, match="train_images:2 has no value"):
        opened(data="gap.npz")
    with pytest.raises(InputError, match="add --regression"):
        opened(data="one.npz", regression=False)


@pytest.mark.parametrize("asked", ["age", "age,left"])
def test_a_manifest_and_a_pack_keep_the_numbers_and_need_no_flag(asked, capsys):
    pictures.write("d", IMAGES | {"labels.csv": lines("file,age,left", lambda x: f",{x},{10 - x}")})
    flags = ["--regression", "--label-column", asked, "--hold-out", "0"]
    assert main(["check-data", "d", *flags, "--manifest", "m.csv"]) == 0
    assert "age: -1 to 1200, median 4.75" in capsys.readouterr().out
    assert main(["pack", "m.csv", "pack", "--hold-out", "0", "--raw"]) == 0
    assert main(["check-data", "pack", "--hold-out", "0", "--manifest", "of-pack.csv"]) == 0
    for data in ("m.csv", "pack", "of-pack.csv"):
        (assert_ages if asked == "age" else assert_both)(opened(data=data))
        assert_ages(opened(data=data, label_column="age"))
        with pytest.raises(InputError, match="--label-column height"):
            opened(data=data, label_column="height")
    with tarfile.open("pack/train-000000.tar") as shard:
        stored = [json.load(shard.extractfile(member)) for member in shard if member.name.endswith(".json")]
    assert sorted(values[0] for values in stored) == sorted(AGES)


def test_the_hold_out_is_a_share_of_all_images_and_the_scale_is_the_training_splits():
    values = measured.write("d", 100)
    data = opened(label_column="age,taken", hold_out=0.2)
    assert (len(data.train), len(data.val)) == (80, 20)
    np.testing.assert_allclose(data.target_scale.mean, values[data.train.rows].mean(0), rtol=1e-14)
    np.testing.assert_allclose(data.target_scale.std, values[data.train.rows].std(0), rtol=1e-9)


def test_the_hold_out_keeps_groups_together():
    measured.write("d", 60)
    rows = "".join(f"{n:03}.png,{n / 7},p{n // 3}\n" for n in range(60))
    data = opened({"labels.csv": "file,age,patient_id\n" + rows}, hold_out=0.2)
    assert len(data.val) == 12 and set(data.val.rows // 3).isdisjoint(data.train.rows // 3)


def test_the_validation_tables_columns_are_found_by_their_titles():
    files = {f"{split}/{name}": image for split in ("train", "val") for name, image in IMAGES.items()}
    files["train.csv"] = lines("file,age,left", lambda x: f",{x},{10 - x}")
    files["val.csv"] = lines("file,left,age", lambda x: f",{10 - x},{x}")
    assert loaded(opened(files, label_column="2,3").val) == BOTH


@pytest.mark.parametrize("placeholder", ["", "-1"])
def test_a_test_split_without_its_numbers_is_left_out(placeholder):
    rows = [f"{n}.png,{age},train" for n, age in enumerate(AGES[:4])] + [f"{n}.png,{placeholder},test" for n in (4, 5)]
    data = opened(IMAGES | {"labels.csv": "\n".join(["file,age,split", *rows])})
    assert (loaded(data.train), data.val, data.test) == ([[age] for age in AGES[:4]], None, None)


def split_tables(train, val):
    return IMAGES | {"train.csv": f"file,{train}\n0.png,1,50\n1.png,2,60", "val.csv": f"file,{val}\n2.png,70,3"}


@pytest.mark.parametrize(("titles", "asked"), [("weight,age", "2,3"), ("Weight,Age", "age,weight")])
def test_the_tables_of_one_folder_are_joined_by_their_titles(titles, asked):
    data = opened(split_tables("age,weight", titles), label_column=asked)
    assert (data.classes, loaded(data.train), loaded(data.val)) == (["age", "weight"], [[1, 50], [2, 60]], [[3, 70]])


def test_splits_with_other_targets_are_refused():
    with pytest.raises(InputError, match=r"train.csv has the targets age, but .*val.csv has weight"):
        opened(split_tables("age,weight", "weight,age"), label_column="2")
    pictures.write("e", {f"{split}/{name}": image for split in ("train", "val") for name, image in IMAGES.items()})
    pictures.write("e", {"train.csv": lines("file,age", ",{}".format), "val.csv": lines("file,weight", ",{}".format)})
    with pytest.raises(InputError, match="has the targets age, but the validation data has weight"):
        opened(data="e")


def by_year(files):
    return {f"{2019 + int(name[0]) % 2}/{name}": content for name, content in files.items()}


@pytest.mark.parametrize("name", ["probability", "probe_depth", "defect_probability", "predators"])
def test_a_target_that_sounds_like_a_prediction_goes_before_numbered_folders(name):
    assert_ages(opened(by_year(IMAGES) | {"data.csv": lines(f"file,{name}", ",{}".format)}), name)


def test_numbered_folders_go_only_before_a_table_that_is_plainly_predicted():
    with pytest.raises(InputError, match=r"data.csv may hold the targets"):
        opened(by_year(IMAGES) | {"data.csv": lines("file,confidence", ",{}".format)})
    assert_ages(opened(label_column="confidence"), "confidence")
    assert loaded(opened({"data.csv": lines("file,predicted_value", ",{}".format)}).train) == [[2019], [2020]] * 3


def test_numbers_beside_each_image_go_before_numbered_folders():
    assert_ages(opened(by_year(sidecars({"target": age} for age in AGES))), "value")
    pictures.write("e", by_year(sidecars({"age": age} for age in AGES)))
    with pytest.raises(InputError, match="--label-column age"):
        opened(data="e")
    pictures.write("f", sidecars({"label": 1, "target": age} for age in AGES))
    with pytest.raises(InputError, match="label, target could each be"):
        opened(data="f")


def test_lines_may_leave_out_a_note_at_their_end():
    rows = "file,age,count,note\n0.png,20,5\n1.png,30,6,dark"
    assert loaded(opened(IMAGES | {"labels.csv": rows}, label_column="age").train) == [[20], [30]]


@pytest.mark.parametrize("data", ["d", "d/labels.csv"])
def test_the_title_in_the_same_letter_case_goes_first(data):
    files = IMAGES | {"labels.csv": lines("file,r,R", ",1,{}".format)}
    assert_ages(opened(files, data=data, label_column="R"), "R")
    pictures.write("d", {"labels.csv": lines("file,r,R", ",x,{}".format, "ababab")})
    assert opened(data=data, label_column="R", regression=False).classes == ["a", "b"]


def test_a_column_that_was_named_is_never_taken_for_row_numbers():
    files = IMAGES | {"labels.csv": lines("file,NO2,temp", ",{0},{0}.5".format, range(6))}
    assert loaded(opened(files, label_column="NO2").train) == [[n] for n in range(6)]
    assert opened().classes == ["temp"]


def test_parquet_with_a_label_and_a_target_is_refused():
    with pytest.raises(InputError, match="label, target could each be"):
        opened({"train.parquet": parquet(label=[0, 1] * 3, target=AGES)})


def test_one_target_of_a_pack_or_an_array_is_chosen_by_title_or_number():
    pictures.write("d", IMAGES | {"labels.csv": lines("file,target_1,target_2", lambda x: f",{10 - x},{x}")})
    assert main(["pack", "d", "pack", "--regression", "--label-column", "2,3", "--hold-out", "0", "--raw"]) == 0
    for asked in ("target_2", "2"):
        assert_ages(opened(data="pack", label_column=asked), "target_2")
    np.savez("two", train_images=np.arange(6 * 64, dtype=np.uint8).reshape(6, 8, 8), train_labels=BOTH)
    for asked in ("value_2", "2"):
        data = opened(data="two.npz", label_column=asked)
        assert (data.classes, data.target_scale.mean) == (["value_2"], pytest.approx([10 - np.mean(AGES)]))
    for data in ("pack", "two.npz"):
        for asked in ("3", "target_3", "age"):
            with pytest.raises(InputError, match="Name some of those"):
                opened(data=data, label_column=asked)


def test_each_named_group_of_a_pattern_is_a_target():
    files = {f"{n}_{age}_{left}_.png": IMAGES[f"{n}.png"] for n, (age, left) in enumerate(BOTH)}
    assert_both(opened(files, label_pattern=r"^(\d)_(?P<age>[^_]+)_(?P<left>[^_]+)_"))
