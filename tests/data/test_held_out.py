"""What a run has validated on is what `eval` scores and a fine-tune leaves alone, whatever happens to the folder."""

import shutil
import zlib
from pathlib import Path

import pytest

from hvdtrain import TrainConfig, Trainer
from hvdtrain.cli import main
from hvdtrain.evaluation.validator import Validator
from tests.support import pictures

QUICK = {"arch": "small_cnn", "epochs": 1, "loader_workers": 0, "tensorboard": False}


def add(folder, *names):
    """Each image is another photo, since copies of one would be held out together."""
    photos = {name: pictures.photo(8, 8, zlib.crc32(name.encode())) for name in names}
    pictures.write(folder, {name: pictures.encoded(photo, "PNG") for name, photo in photos.items()})


@pytest.fixture
def scored(monkeypatch):
    """The names of the images of each validation."""
    seen, validate = [], Validator.validate

    def noting(self, split, *rest):
        seen.append({"/".join(Path(split.name(row)).parts[-2:]) for row in range(len(split))})
        return validate(self, split, *rest)

    monkeypatch.setattr(Validator, "validate", noting)
    return seen


def fit(output, **settings):
    return Trainer(TrainConfig(**QUICK | settings, output=output)).fit()


def evaluate(data, weights, *words):
    assert main(["eval", "--data", data, "--weights", weights, "--loader-workers", "0", *words]) == 0


def test_added_removed_and_moved_files_do_not_move_the_hold_out(scored):
    add("d", *(f"{name}/{number}.png" for name in "ab" for number in range(30)))
    fit("run", data="d")
    assert main(["export", "--weights", "run/last.pt", "--output", "m.safetensors"]) == 0
    first, gone = scored[0], min(scored[0])
    Path("d", gone).unlink()
    add("d", "a/00.png", "b/00.png", "b/000.png")
    shutil.move("d", "moved")
    for weights in ("run/last.pt", "m.safetensors"):
        evaluate("moved", weights)
    assert scored[1:] == [first - {gone}] * 2 and len(first) == 6

    add("moved", *(f"c/{number}.png" for number in range(20)))
    fit("tuned", data="moved", weights="run/last.pt", max_steps=1)
    fit("tuned", data="moved")
    assert scored[3] == scored[4] > first - {gone}
    assert [name[0] for name in scored[3] - first] == ["c", "c"]
    evaluate("moved", "tuned/last.pt", "--hold-out", "0.5")
    assert len(scored[5]) > 35


def test_other_data_gets_a_hold_out_of_its_own(scored):
    for folder, prefix in (("d", ""), ("other", "x")):
        add(folder, *(f"{name}/{prefix}{number}.png" for name in "ab" for number in range(20)))
    fit("run", data="d")
    fit("tuned", data="other", weights="run/last.pt")
    assert len(scored[1]) == 4


def test_eval_reads_the_table_as_the_run_did(scored):
    add("d", *(f"images/{number}.png" for number in range(30)))
    rows = "".join(f"images/{n}.png,{'ab'[n % 2]},{'xyz'[n % 3]},{n // 10}\n" for n in range(30))
    pictures.write(".", {"table.csv": f"file,colour,shape,fold\n{rows}"})
    fit("run", data="d", train_labels="table.csv", label_column="shape", val_split="fold=1")
    evaluate("d", "run/last.pt")
    evaluate("d", "run/last.pt", "--val-split", "fold=2")
    assert scored == [{f"images/{n}.png" for n in range(first, first + 10)} for first in (10, 10, 20)]


def refusal(capsys, data, *words):
    assert main(["eval", "--data", data, "--weights", "run/last.pt", "--loader-workers", "0", *words]) == 2
    return capsys.readouterr().err


def test_a_split_that_swaps_the_held_out_images_for_others_is_refused(scored, capsys):
    names = [f"{name}/{number}.png" for name in "ab" for number in range(20)]
    add("d", *names)
    fit("run", data="d")
    others = [name for name in names if name not in scored[0]][::9]
    rows = "".join(f"{name},{name[0]},{'val' if name in others else 'train'}\n" for name in names)
    pictures.write("d", {"labels.csv": f"file,label,split\n{rows}"})
    assert "has another split than the weights' run had" in refusal(capsys, "d")
    evaluate("d", "run/last.pt", "--val-split", "none")
    evaluate("d", "run/last.pt", "--val-split", "split=val")
    assert scored[1:] == [scored[0], set(others)]


def test_renamed_images_are_not_drawn_anew_on_the_runs_own_data(capsys):
    add("d", *(f"{name}/{number}.png" for name in "ab" for number in range(20)))
    fit("run", data="d")
    for path in [*Path("d").glob("*/*")]:
        path.rename(path.with_stem(f"x{path.stem}"))
    assert "have gone or have other paths now" in refusal(capsys, "d")


def test_after_a_move_eval_asks_for_the_flag_that_named_the_labels(scored, capsys):
    add("d", *(f"images/{number}.png" for number in range(40)))
    rows = "".join(f"images/{n}.png,{'ab'[n % 2]},{'ab'[n // 20]}\n" for n in range(40))
    pictures.write("d", {"table.csv": f"file,label,checked\n{rows}"})
    fit("run", data="d", label_column="checked")
    shutil.move("d", "moved")
    assert "--label-column checked" in refusal(capsys, "moved")
    evaluate("moved", "run/last.pt", "--label-column", "checked")
    assert scored[1] == scored[0]
