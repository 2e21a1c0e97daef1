"""A hub model's class names decide which output is which class, whatever order the data has."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers

from hvdtrain.cli import main
from tests.support import jobs, pictures

ORDER = ["red", "green", "blue"]  # the folders sort the other way round
QUICK = ["--image-size", "8", "--batch-size", "8", "--epochs", "1", "--no-tensorboard", "--loader-workers", "0"]


@pytest.fixture(autouse=True)
def colours(own_folder):
    """Saves a model that answers with an image's strongest channel."""
    sizes = {"image_size": 8, "patch_size": 8, "hidden_sizes": [3], "depths": [0], "num_stages": 1}
    model = transformers.ConvNextForImageClassification(
        transformers.ConvNextConfig(**sizes, id2label=dict(enumerate(ORDER)))
    )
    with torch.no_grad():
        model.convnext.embeddings.patch_embeddings.weight.copy_(torch.eye(3)[..., None, None])
        model.classifier.weight.copy_(10 * torch.eye(3))
    model.save_pretrained("model")
    transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained("model")
    pictures.data_set(Path("d"), 8, 4)


def evaluated(*words):
    shutil.rmtree("scored", ignore_errors=True)
    if code := main(["eval", "--arch", "hf:model", "--output", "scored", "--loader-workers", "0", *words]):
        return code
    record = jobs.records("scored", "validation")[-1]
    return record["correct_top1"], record["total"]


def test_eval_matches_them_by_name_also_for_some_of_the_classes(capsys):
    assert evaluated("--data", "d") == (12, 12)
    Path("sorted.txt").write_text("blue\ngreen\nred\n")
    assert evaluated("--data", "d", "--classes", "sorted.txt") == (12, 12)
    shutil.rmtree("d/val/green")
    assert evaluated("--val-dir", "d/val") == (8, 8)
    Path("d/val/red").rename("d/val/Red")
    assert evaluated("--val-dir", "d/val") == 2
    assert "not in the hub's model: Red" in capsys.readouterr().err


def test_wordnet_ids_go_by_their_order_as_imagenets_do():
    for number, name in enumerate(ORDER):
        Path("d/val", name).rename(f"d/val/n0000000{number}")
    assert evaluated("--val-dir", "d/val") == (12, 12)


def test_fine_tuning_keeps_each_row_with_its_class():
    assert main(["--data", "d", "--arch", "hf:model", *QUICK, "--lr", "0", "--output", "run"]) == 0
    assert jobs.load(Path("run/last.pt"))["classes"] == sorted(ORDER)
    assert jobs.records("run", "validation")[-1]["correct_top1"] == 12


def test_a_teacher_answers_with_the_students_indices(capsys):
    student = ["--data", "d", "--arch", "small_cnn", "--teacher", "hf:model", *QUICK, "--lr", "0"]
    assert main([*student, "--distillation-alpha", "1", "--output", "taught"]) == 0
    assert main([*student, "--distillation-alpha", "0", "--output", "labelled"]) == 0
    taught, labelled = ([x["loss"] for x in jobs.records(run, "step")] for run in ("taught", "labelled"))
    assert taught == pytest.approx(labelled)
    for split in ("train", "val"):
        Path("d", split, "red").rename(Path("d", split, "rose"))
    assert main([*student, "--output", "other"]) == 2
    assert "no output for rose" in capsys.readouterr().err
