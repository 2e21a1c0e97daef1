"""`check-data --manifest` shows how the data was read, and --data takes the file back, edited or not."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

from hvdtrain import InputError, TrainConfig, Trainer
from hvdtrain.cli import main
from tests.support import pictures, shards
from tests.support.pictures import COLOURS, assert_right, opened, write

SAMPLES = shards.noisy(36)


def rows(path="m.csv"):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def written(data="d", *flags, to="m.csv"):
    assert main(["check-data", str(data), "--manifest", to, "--loader-workers", "0", *flags]) == 0
    return rows(to)


def save(edited, path="m.csv", **options):
    with open(path, "w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, list(edited[0]), **options)
        writer.writeheader()
        writer.writerows(edited)


def folders():
    write("d", {f"{'abc'[label]}/{number}.png": image for number, (image, label) in enumerate(SAMPLES)})


def one_hot():
    write("d", {f"{number}.png": image for number, (image, _) in enumerate(SAMPLES)})
    lines = (f"{n}.png,{int(x == 0)},{int(x == 1)},{int(x == 2)},P{n // 2}" for n, (_, x) in enumerate(SAMPLES))
    write("d", {"labels.csv": "\n".join(["file,z,y,x,patient", *lines])})


def tags():
    write("d", {f"{number}.png": image for number, (image, _) in enumerate(SAMPLES)})
    cells = ["a b;c", "", "c"]
    write("d", {"labels.csv": "file,tags\n" + "".join(f"{n}.png,{cells[x]}\n" for n, (_, x) in enumerate(SAMPLES))})
    return ["--multi-label"]


def tars():
    shards.write_tars("d", "train", SAMPLES[:24], 10)
    shards.write_tars("d", "val", SAMPLES[24:], 10)


def parquet():
    shards.write_parquet("d", "train", [(SAMPLES[0][0], -1), *SAMPLES], ["z", "y", "x"], group=5)


def pack():
    folders()
    shutil.move("d", "source")
    assert main(["pack", "source", "d", "--loader-workers", "0"]) == 0


def idx():
    pictures.idx_folder(Path("d"))


def arrays():
    Path("d").mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (30, 12, 12), np.uint8)
    np.savez("d/set.npz", train_images=pixels, train_labels=np.arange(30) % 3)


@pytest.mark.parametrize("make", [folders, one_hot, tags, tars, parquet, pack, idx, arrays])
def test_a_manifest_read_back_gives_the_same_run(make):
    flags = make() or []
    assert list(written("d", *flags)[0]) == ["file", "label", "split", "group"]
    quick = {"epochs": 1, "batch_size": 8, "loader_workers": 0, "tensorboard": False}
    first = Trainer(TrainConfig(data="d", output="first", multi_label=bool(flags), **quick)).fit()
    second = Trainer(TrainConfig(data="m.csv", output="second", **quick)).fit()
    assert (second.model_digest, second.validation) == (first.model_digest, first.validation)
    assert written("m.csv", to="again.csv") == rows()


def test_edits_of_labels_splits_and_rows_hold_as_a_spreadsheet_saves_them():
    pictures.data_set(Path("d"), train=4, val=2)
    edited = [row | {"label": row["label"].replace("red", "warm")} for row in written()][1:]
    edited[0]["split"] = "Validation"
    save(edited, delimiter=";")
    assert_right(opened(data="m.csv"), 10, 7, {"blue": "blue", "green": "green", "red": "warm"})
    assert main(["check-data", "d", "--manifest", "m.csv"]) == 2
    assert rows() != written(to="other.csv")


def test_one_inside_the_data_moves_with_it_and_groups_steer_a_new_hold_out():
    pictures.class_folders(Path("d"), 12)
    edited = [row | {"split": "", "group": f"{row['label']}{n % 4}"} for n, row in enumerate(written(to="d/m.csv"))]
    assert edited[0]["file"].startswith("blue/")
    save(edited, "d/m.csv")
    shutil.move("d", "moved")
    again = written("moved/m.csv")
    assert len({(row["group"], row["split"]) for row in again}) == 12
    assert_right(opened(data="moved/m.csv"), 27, 9)


def test_rows_move_between_archives_and_files():
    write("d", {"train-0.tar": pictures.tar({f"{c}.{x}": y for c in COLOURS for x, y in sample(c)}), "new.jpg": "red"})
    edited = [*written("d", "--hold-out", "0"), {"file": "d/new.jpg", "label": "red", "split": "train", "group": ""}]
    edited[2]["split"] = "val"
    save(edited)
    assert_right(opened(data="m.csv"), 3, 1)


def sample(colour):
    return ("jpg", pictures.coloured(colour)), ("cls", colour.encode())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("d/gone.jpg,red,train,", "gone.jpg, which does not exist"),
        ("d/c.jpg,,train,", "line 4 has no label"),
        ("d/c.jpg,Red,train,", "'Red' is also spelt 'red'"),
        ("d/c.jpg,red,,", "line 4: the split ''"),
        ("d/a.jpg,red,val,", "another label or split than line 2"),
        ("d/c.jpg,red,val,P1", "have images in both training and validation"),
        ("d/x.tar:1.jpg,red,val,", "x.tar, which does not exist"),
    ],
)
def test_a_wrong_line_is_refused(line, message):
    write("d", {"a.jpg": "red", "b.jpg": "blue", "c.jpg": "red"})
    write(".", {"m.csv": f"file,label,split,group\nd/a.jpg,red,train,P1\nd/b.jpg,blue,train,\n{line}\n"})
    with pytest.raises(InputError, match=message):
        opened(data="m.csv")


def test_another_table_is_pointed_to_its_flag():
    write(".", {"train.csv": "id,breed\n1,pug\n"})
    with pytest.raises(InputError, match=r"--data DIR --train-labels \S+train.csv"):
        opened(data="train.csv")
