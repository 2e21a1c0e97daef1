"""What a run has validated on is what `eval` scores and a fine-tune leaves alone, whatever happens to the folder."""

import shutil
from pathlib import Path

import pytest

from hvdtrain import TrainConfig, Trainer
from hvdtrain.cli import main
from hvdtrain.evaluation.validator import Validator
from tests.support import pictures

QUICK = {"arch": "small_cnn", "epochs": 1, "loader_workers": 0, "tensorboard": False}


def add(folder, *names):
    pictures.write(folder, {name: pictures.encoded(pictures.photo(8, 8), "PNG") for name in names})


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
