"""The commands print what a user needs, once, and in a form that can be pasted."""

import csv
import re
import shlex
from pathlib import Path

import pytest

from hvdtrain import ValidationResult
from hvdtrain.cli import COMMANDS, main
from hvdtrain.data.unreadable import SkippedImages, by_fault
from hvdtrain.reporting.console import scores
from hvdtrain.system import terminal
from tests.support import jobs, pictures, toy

QUICK = ["--arch", "small_cnn", "--image-size", "16", "--epochs", "1", "--loader-workers", "0", "--no-tensorboard"]


@pytest.fixture
def data():
    return pictures.data_set(Path("d"))


def test_three_classes_have_top5_in_their_records_only_and_no_loaders_are_not_counted(data, capsys):
    assert main([*QUICK, "--data", "d", "--output", "run"]) == 0
    assert main(["eval", "--weights", "run/best.pt", "--data", "d", "--loader-workers", "0"]) == 0
    said = capsys.readouterr().out
    assert len(re.findall(r"top-1 \S+ \(\d of 9\)", said)) == 4
    assert "top-5" not in said and not re.search(r"\b0 (--)?loader", said)
    assert re.search(r"(?m)^workers .* with 1 thread$", said)
    assert [(x["acc5"], x["correct_top5"]) for x in jobs.records("run", "validation")] == [(100, 9)]


@pytest.mark.parametrize(
    ("classes", "correct", "is_shown"), [("abcde", 4, False), ("abcdef", 4, True), ("", 4, False), ("", 3, True)]
)
def test_top5_is_shown_where_it_can_say_something(classes, correct, is_shown):
    result = ValidationResult(total=4, correct_top1=2, correct_top5=correct, loss=1.0)
    assert ("top-5" in scores(result, list(classes))) == is_shown


def test_without_a_bar_slow_steps_and_a_slow_validation_say_how_far_they_are(capsys, monkeypatch):
    def progress_lines(folder, seconds):
        monkeypatch.setattr(terminal, "SECONDS_OF_SILENCE", seconds)
        toy.trainer(folder, epochs=1, log_every=50).fit()
        return re.findall(r"(?m)^(step \d/7(?=  \w+ left$)|Evaluating: \d+%$)", capsys.readouterr().out)

    assert progress_lines("fast", float("inf")) == []
    steps, batches = [f"step {n}/7" for n in range(2, 8)], [f"Evaluating: {n / 6:.0%}" for n in range(6)]
    assert progress_lines("slow", 0) == steps + batches


def test_one_fault_in_300_images_is_one_message(data, capsys):
    empty = {f"train/red/empty{n}.jpg": b"" for n in range(300)}
    pictures.write("d", empty | {"train/blue/text.jpg": b"text"})
    assert main([*QUICK, "--data", "d", "--max-unreadable", "0.99", "--log-every", "1", "-b", "160"]) == 0
    out, err = capsys.readouterr()
    assert (err.count("it is empty"), err.count("text.jpg: it is not an image")) == (1, 1)
    assert "In all, 301 training images were skipped" in out and (out + err).count("/empty") <= 12

    assert main(["pack", "d", "pack", "--max-unreadable", "0.99"]) == 0
    out = capsys.readouterr().out
    assert out.count("Left out") == 2 and "Left out 300 images with the same fault (it is empty)" in out

    assert main(["check-data", "d", "--unreadable", "bad.csv"]) == 1
    out = capsys.readouterr().out
    assert "unreadable images: 301" in out and out.count("it is empty") == 1 and "text.jpg: it is not" in out
    rows = list(csv.DictReader(Path("bad.csv").read_text().splitlines()))
    assert len(rows) == 301
    assert {row["file"] for row in rows if row["reason"] == "it is empty"} == {str(data.resolve() / x) for x in empty}


def test_the_table_of_unreadable_images_replaces_no_other_file(data, capsys):
    Path("mine.csv").write_text("file,label\n")
    assert main(["check-data", "d", "--unreadable", "mine.csv"]) == 2
    assert Path("mine.csv").read_text() == "file,label\n"
    assert main(["check-data", "d", "--unreadable", "a.csv", "--manifest", "./a.csv"]) == 2
    assert "--unreadable and --manifest both name" in capsys.readouterr().err


def test_faults_that_differ_in_a_number_are_one_and_a_resume_does_not_announce_them_again():
    cut = [f"scan: {n}.jpg: it is damaged: truncated ({n} bytes not processed)" for n in (7, 12)]
    faults = by_fault([*cut, "a: b.jpg: permission denied"])
    assert [fault.names for fault in faults] == [["scan: 7.jpg", "scan: 12.jpg"], ["a: b.jpg"]]
    resumed = SkippedImages(cut[:1])
    assert resumed.add(cut) == [] and sorted(resumed) == sorted(cut)
    assert resumed.summary()[0].endswith("Not yet named: scan: 12.jpg")


def test_no_name_can_move_the_cursor_or_forge_a_line(capsys):
    name = "a\x1b[2J\nFinished"
    pictures.write(
        "d", {f"{split}/{kind}/{n}.jpg": "red" for split in ("train", "val") for kind in (name, "b") for n in "01"}
    )
    pictures.write("d", {f"val/b/{name}.jpg": b"", f"train/b/{name}.jpg": b""})
    assert main(["check-data", "d"]) == 1
    assert main([*QUICK, "--data", "d", "--output", "run"]) == 2
    assert main(["eval", "--weights", "run/last.pt", "--data", "d", "--skip-unreadable"]) == 0
    out, err = capsys.readouterr()
    assert all(line.isprintable() and not line.startswith("Finished") for line in (out + err).split("\n"))
    assert r"a\x1b[2J\nFinished" in out and err.count(r"a\x1b[2J\nFinished.jpg") == 2


def test_a_suggested_command_works_as_it_is_printed(data, capsys):
    assert main(["pack", "d", "Tom's pack"]) == 0
    suggested = shlex.split(capsys.readouterr().out.partition("Train on it with ")[2])
    assert main([*QUICK, *suggested, "--output", "my run", "--max-steps", "1", "-b", "8"]) == 0
    assert "--output 'my run'" in capsys.readouterr().out

    rows = "".join(
        f"{file.relative_to(data)},{file.parent.name},{'ab'[n % 2]}\n" for n, file in enumerate(data.glob("*/*/*"))
    )
    Path("my labels.csv").write_text(f"image,label,other\n{rows}")
    assert main(["check-data", "my labels.csv"]) == 2
    assert Path(shlex.split(capsys.readouterr().err.partition("--train-labels ")[2])[0]).samefile("my labels.csv")


@pytest.mark.parametrize(
    ("arch", "meant"),
    [
        ("resnet18.a1_in1k", "timm:resnet18.a1_in1k"),
        ("resnet18.a1_in1", "timm:resnet18.a1_in1k"),
        ("vit_small_patch16_224", "timm:vit_small_patch16_224"),
        ("timm/resnet18.a1_in1k", "timm:resnet18.a1_in1k"),
        ("hf_hub:timm/resnet18.a1_in1k", "timm:resnet18.a1_in1k"),
        ("microsoft/resnet-50", "hf:microsoft/resnet-50"),
        ("timm:microsoft/resnet-50", "hf:microsoft/resnet-50"),
        ("https://huggingface.co/microsoft/resnet-50", "hf:microsoft/resnet-50"),
        ("my run/best.pt", "--weights 'my run/best.pt'"),
        ("ResNet18", "resnet18"),
    ],
)
def test_a_model_without_its_prefix_is_refused_with_the_name_to_use(arch, meant, data, capsys):
    assert main(["--data", "d", "--arch", arch, "--pretrained"]) == 2
    assert capsys.readouterr().err.endswith(f"Did you mean {meant}?\n")


@pytest.mark.parametrize("command", COMMANDS)
def test_the_help_fits_80_columns(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert max(map(len, capsys.readouterr().out.splitlines())) <= 80


def test_one_fault_in_many_tables_is_one_message(capsys):
    pictures.class_folders(Path("d"))
    pictures.write("d", {f"labels-{letter}.csv": b"file,label\n\xff\xfe.png,a\n" for letter in "abcdef"})
    assert main(["check-data", "d"]) == main([*QUICK, "--data", "d"]) == 0
    err = capsys.readouterr().err
    assert err.count("is not used") == err.count("This holds for 6 files") == 2
