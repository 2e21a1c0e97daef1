"""The images of one patient, lesion or other group stay on one side of the split."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain import InputError, TrainConfig
from hvdtrain.cli import main
from hvdtrain.data.classes import Known
from hvdtrain.data.formats import groups
from hvdtrain.data.hold_out import draw_groups
from hvdtrain.run.data import open_images
from tests.support.pictures import coloured, opened, tar, write

ROWS = [(number, "ab"[number // 4 % 2], f"P{number // 4}") for number in range(80)]
IMAGE = coloured("red")


def table(title, rows=ROWS, folders=False):
    paths = [f"{label if folders else 'images'}/{number}.jpg" for number, label, _ in rows]
    lines = [f"{path},{label},{patient}" for path, (_, label, patient) in zip(paths, rows, strict=True)]
    write("d", dict.fromkeys(paths, IMAGE) | {"info.csv": "\n".join([f"file,label,{title}", *lines])})


def patients(split):
    return {int(Path(split.name(row).rpartition(":")[2]).stem) // 4 for row in range(len(split))}


def assert_apart(data):
    assert (len(data.val), patients(data.train) & patients(data.val)) == (8, set())


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-1, 12)), min_size=1, max_size=120), st.floats(0.01, 1))
def test_a_draw_keeps_groups_whole_and_every_class_in_training(pairs, share):
    labels, group_of = map(np.array, zip(*pairs, strict=True))
    is_held = draw_groups(labels, group_of, share)
    assert set(group_of[is_held]) & set(group_of[~is_held]) <= {groups.NO_GROUP}
    assert set(labels[~is_held]) == set(labels)


def test_of_two_columns_the_wider_one_counts_wherever_it_is_filled():
    found = groups.numbered({"lesion_no": ["1", "2", "1", "7", None], "patient": ["A", "A", "B", None, None]})
    names = [found.names[code] if code >= 0 else None for code in found.of_images]
    assert names == ["A", "A", "B", "lesion_no 7", None]


@pytest.mark.parametrize("title", ["patient_id", "Lesion ID", "subject", "StudyInstanceUID"])
@pytest.mark.parametrize("folders", [False, True])
def test_a_column_that_plainly_names_a_group_is_kept_together(title, folders):
    table(title, folders=folders)
    data = opened(data="d")
    assert_apart(data)
    assert f"all images of one {title} on one side" in data.notices[-1]
    ungrouped = opened(data="d", group_column="none")
    assert patients(ungrouped.train) & patients(ungrouped.val)


def test_another_column_is_named_and_a_wrong_name_is_refused():
    table("patient_age")
    assert len(patients(opened(data="d").val)) > 2
    assert_apart(opened(data="d", group_column="PATIENT_AGE"))
    with pytest.raises(InputError, match="--group-column who: no table"):
        opened(data="d", group_column="who")


def test_groups_come_from_a_second_table_sidecars_shards_parquet_and_a_pack():
    table("age", [(number, label, 30) for number, label, _ in ROWS])
    write("d", {"patients.csv": "id,patient\n" + "".join(f"{number},{patient}\n" for number, _, patient in ROWS)})
    members = {}
    for number, label, patient in ROWS:
        record = json.dumps({"label": label, "patient_id": patient}).encode()
        members |= {f"{number}.jpg": IMAGE, f"{number}.json": record}
    write("sidecars", members)
    write(".", {"shard.tar": tar(members)})
    numbers, labels, patient_ids = zip(*ROWS, strict=True)
    columns = {"image": [IMAGE] * 80, "file": [f"{n}.jpg" for n in numbers], "label": labels, "patient": patient_ids}
    pq.write_table(pa.table(columns), "rows.parquet", row_group_size=30)
    assert main(["pack", "d", "pack", "--hold-out", "0", "--loader-workers", "0"]) == 0
    assert_apart(opened(data="d", train_labels="d/info.csv"))
    for data in ("d", "sidecars", "shard.tar", "rows.parquet", "pack"):
        assert_apart(opened(data=data))


def test_the_users_own_split_must_keep_groups_apart_too():
    table("patient,split", [(n, label, f"{patient},{'val' if n % 5 == 0 else 'train'}") for n, label, patient in ROWS])
    with pytest.raises(InputError, match=r"16 values of patient.*--group-column none"):
        opened(data="d")
    assert len(opened(data="d", group_column="none").val) == 16
    assert_apart(opened(data="d", val_split="none"))


def test_a_group_for_each_class_is_asked_about():
    table("subject", [(number, label, label) for number, label, _ in ROWS])
    with pytest.raises(InputError, match="each class has a single value of subject"):
        opened(data="d")


def reopened(known, training=True):
    return open_images(TrainConfig(data="d", image_size=8, resize_size=8), training=training, known=known)


def test_a_new_photo_of_a_held_out_patient_is_held_out_too():
    table("patient")
    first = opened(data="d")
    held = min(patients(first.val))
    table("patient", [*ROWS, (999, "ab"[held % 2], f"P{held}"), (1000, "a", "new")])
    later = reopened(Known(first.classes, held_out=first.held_out))
    assert patients(later.val) == patients(first.val) | {999 // 4}


def test_a_run_from_before_groups_resumes_and_is_scored_with_the_split_that_it_had():
    table("patient")
    then = opened(data="d", group_column="none")
    resumed = reopened(Known(then.classes, is_resumed=True, predates_groups=True))
    assert resumed.fingerprints() == then.fingerprints()
    assert "the score would be too high" in resumed.notices[-1]
    known = Known(then.classes, predates_groups=True, validation_fingerprint=then.val.fingerprint())
    assert reopened(known, training=False).val.rows.tolist() == then.val.rows.tolist()
    table("patient", [*ROWS, (999, "a", "new")])
    with pytest.raises(InputError, match="would score images that were trained on"):
        reopened(known, training=False)


def test_a_table_of_groups_counts_whatever_its_name_and_a_running_number_is_no_group():
    table("series_number", [(number, label, number % 4) for number, label, _ in ROWS], folders=True)
    assert len(patients(opened(data="d").val)) > 2
    write("d", {"export_2024.csv": "id,patient\n" + "".join(f"{n},{patient}\n" for n, _, patient in ROWS)})
    assert_apart(opened(data="d"))


def test_a_named_column_without_values_is_refused():
    table("site", [(number, label, "NA") for number, label, _ in ROWS])
    with pytest.raises(InputError, match="--group-column site"):
        opened(data="d", group_column="site")
