"""No command's output replaces anything but an earlier output of its kind."""

import contextlib
import json
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import onnx
import pyarrow.parquet
import pytest
import safetensors.torch
import torch

from hvdtrain.cli import main
from hvdtrain.errors import InputError
from hvdtrain.forecast import calibrate
from hvdtrain.inference.export_files import ExportedFile, ExportedFolder
from hvdtrain.system import files
from hvdtrain.system.outputs import Output
from hvdtrain.system.resources import cache_folder
from tests.support import pictures
from tests.support.tiers import extended

PREDICT = "predict data/val --weights run/best.pt --loader-workers 0"
COMMANDS = {
    "out.csv": f"{PREDICT} --top-k 2 --output",
    "out.jsonl": f"{PREDICT} --output",
    "out.npz": f"{PREDICT} --embeddings",
    "out.parquet": f"{PREDICT} --embeddings",
    "out.safetensors": "export --weights run/best.pt --output",
    "out.pt2": "export --weights run/best.pt --output",
    "out.onnx": "export --weights run/best.pt --output",
    "out.html": "report run --output",
    "out.png": "check-data data --sheet",
    "out.jpg": "check-data data --sheet",
    "out.json": "calibrate --data data --output",
}
# What a user might keep under each of those names.
PRECIOUS = {
    "out.csv": lambda path: path.write_text('"file","class"\n"red/red0.jpg","red"\n'),
    "out.jsonl": lambda path: shutil.copy("run/metrics.jsonl", path),
    "out.npz": lambda path: np.savez(path, images=np.ones(3), labels=np.arange(3)),
    "out.parquet": lambda path: pyarrow.parquet.write_table(pyarrow.table({"file": ["a"], "label": [1]}), path),
    "out.safetensors": lambda path: safetensors.torch.save_file({"weight": torch.ones(2)}, path),
    "out.pt2": lambda path: shutil.copy("run/last.pt", path),
    "out.onnx": lambda path: onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "mine", [], [])), path),
    "out.html": lambda path: path.write_text("<!doctype html><title>My notes on hvdtrain</title>"),
    "out.png": lambda path: pictures.photo(1168, 480).save(path),  # the size of a sheet
    "out.jpg": lambda path: pictures.photo(40, 30).save(path),
    "out.json": lambda path: shutil.copy("run/confusion.json", path),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    data = pictures.data_set(root / "data")
    flags = ["--arch", "small_cnn", "--image-size", "32", "--epochs", "1", "--loader-workers", "0"]
    assert main(["--data", str(data), *flags, "--output", str(root / "run")]) == 0
    return root


@pytest.fixture
def command(trained, monkeypatch, capsys):
    """Runs a command beside copies of the data and the run, and returns its exit code and its errors."""
    monkeypatch.setattr(calibrate, "_ROUND_SECONDS", 0.01)
    monkeypatch.setattr(calibrate, "_SIZES", (1024,))
    shutil.copytree(trained, ".", dirs_exist_ok=True)
    return lambda line: (main(line.split()), capsys.readouterr().err)


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_users_file_survives_under_any_spelling_and_so_does_a_pipe(command, name):
    PRECIOUS[name](Path(name))
    before = Path(name).read_bytes()
    os.symlink(name, f"soft-{name}")
    os.link(name, f"hard-{name}")
    for spelling in (name, f"soft-{name}", f"hard-{name}", f"data/../{name}"):
        code, said = command(f"{COMMANDS[name]} {spelling}")
        assert code == 2 and f"{spelling} exists and is not" in said
        assert Path(spelling).read_bytes() == before
    os.mkfifo(f"pipe-{name}")
    code, said = command(f"{COMMANDS[name]} pipe-{name}")
    assert code == 2 and "is not a regular file" in said and Path(f"pipe-{name}").is_fifo()


def test_predictions_that_an_editor_has_saved_anew_are_kept(command):
    name = next(name for name in COMMANDS if name.endswith(".csv"))
    assert command(f"{COMMANDS[name]} {name}")[0] == 0
    corrected = Path(name).read_text().replace("blue", "red")
    Path("saved").write_text(corrected)
    Path("saved").replace(name)
    assert command(f"{COMMANDS[name]} {name}")[0] == 2
    assert Path(name).read_text() == corrected


@pytest.mark.parametrize("name", [extended(name) if name == "out.onnx" else name for name in COMMANDS])
def test_an_earlier_output_is_refreshed_through_a_link_and_keeps_its_permissions(command, name):
    assert command(f"{COMMANDS[name]} first-{name}")[0] == 0
    is_table = name.endswith((".csv", ".jsonl"))
    (shutil.copy2 if is_table else shutil.copyfile)(f"first-{name}", name)  # the others need no seal
    os.chmod(name, 0o640)
    os.symlink(name, f"link-{name}")
    before = os.stat(name).st_ino
    assert command(f"{COMMANDS[name]} link-{name}")[0] == 0
    assert os.stat(name).st_ino != before and mode(name) == 0o640 and os.path.islink(f"link-{name}")
    assert not list(Path().glob(".*"))


def test_predictions_that_were_corrected_into_labels_survive(command):
    assert command(PREDICT)[0] == command(PREDICT)[0] == 0
    table = Path("predictions.csv")
    header, *rows = table.read_text().splitlines(keepends=True)
    table.write_text(corrected := "".join([header, *rows[1:]]))
    code, said = command(PREDICT)
    assert code == 2 and "has been edited" in said and table.read_text() == corrected

    table.unlink()
    table.write_text(resaved := corrected.replace('"', ""))  # as a spreadsheet saves it
    assert command(PREDICT)[0] == 2 and table.read_text() == resaved


def test_an_input_survives_although_it_is_of_the_outputs_kind(command):
    assert command("export --weights run/best.pt -o model.safetensors")[0] == 0
    os.link("model.safetensors", "twin.safetensors")
    code, said = command("export --weights model.safetensors -o twin.safetensors")
    assert code == 2 and "is an input" in said
    assert command("report run -o model.safetensors")[0] == 2

    assert command("check-data data --sheet data/train/red/sheet.png")[0] == 0
    code, said = command("check-data data --sheet data/train/red/sheet.png")
    assert code == 2 and "is an input" in said


def any_text(path):
    return Output(Path(path), "--output", "a text", lambda earlier: earlier.read_text().startswith("text"))


def test_two_writers_of_one_output_never_mix_their_bytes():
    with any_text("out").writing() as slow:
        slow.write(b"text" + b"a" * 100_000)
        any_text("out").write_text("text b")
        assert Path("out").read_text() == "text b"
        slow.write(b"a")
    assert Path("out").read_text() == "text" + "a" * 100_001
    assert os.listdir() == ["out"]


def test_a_file_that_appears_during_the_work_survives():
    any_text("out").require_free()
    with pytest.raises(InputError, match="is not a text"), any_text("out").writing():
        Path("out").write_text("labels")
    assert Path("out").read_text() == "labels" and os.listdir() == ["out"]


def test_an_empty_file_is_taken_and_a_device_or_a_deleted_file_is_refused():
    Path("out").touch(0o600)
    any_text("out").write_text("text")
    assert (Path("out").read_text(), mode("out")) == ("text", 0o600)
    controller, terminal = os.openpty()
    with open("out") as deleted, open(controller), open(terminal):
        os.unlink("out")
        for path in (os.ttyname(terminal), f"/dev/fd/{deleted.fileno()}"):
            with pytest.raises(InputError, match="not a regular file"):
                any_text(path).require_free()


def test_a_private_file_is_private_while_it_is_rewritten_and_a_new_one_follows_the_umask():
    Path("usual").touch()
    files.write_text(Path("new"), "")
    assert mode("new") == mode("usual")
    os.chmod("new", 0o600)
    with files.replacing(Path("new")):
        (draft,) = Path().glob(".new.*")
        assert mode(draft) == 0o600


def test_an_onnx_models_second_file_replaces_only_its_predecessor():
    def export(value):
        weight = onnx.numpy_helper.from_array(np.full(4, value, np.float32), "weight")
        model = onnx.helper.make_model(onnx.helper.make_graph([], "net", [], [], [weight]))
        onnx.helper.set_model_props(model, {"hvdtrain": json.dumps({})})
        (scratch := Path(f"scratch{value}")).mkdir()
        with contextlib.chdir(scratch):
            onnx.save(model, "m.onnx", save_as_external_data=True, location="m.onnx.data", size_threshold=0)
        ExportedFile(Path("m.onnx")).put_in_place(scratch / "m.onnx")

    Path("m.onnx.data").write_text("another model's tensors")
    with pytest.raises(InputError, match=r"m\.onnx\.data exists"):
        export(1)
    assert not Path("m.onnx").exists()
    Path("m.onnx.data").unlink()
    export(2)
    export(3)
    assert onnx.numpy_helper.to_array(onnx.load("m.onnx").graph.initializer[0]).tolist() == [3] * 4


def test_an_exported_folder_fills_an_empty_one_through_a_link_and_no_full_one():
    Path("private").mkdir(0o700)
    os.symlink("private", "link")
    for name in ("one", "two"):
        pictures.write(name, {"config.json": name.encode()})
    ExportedFolder(Path("link")).put_in_place(Path("one"))
    with pytest.raises(OSError, match="not empty"):
        ExportedFolder(Path("link")).put_in_place(Path("two"))
    assert (Path("link/config.json").read_text(), mode("private")) == ("one", 0o700)


def test_nobody_else_can_enter_the_cache_even_in_an_open_folder_or_one_from_an_earlier_release(monkeypatch):
    Path("cache/data").mkdir(parents=True)
    for folder in ("cache", "cache/data"):
        os.chmod(folder, 0o755)
    monkeypatch.setenv("HVDTRAIN_CACHE", str(Path("cache").absolute()))
    assert [mode(cache_folder(name)) for name in ("data", "files")] == [0o700, 0o700]
    assert mode("cache") == 0o755

    first = cache_folder("data")
    monkeypatch.setattr(os, "getuid", lambda: first.stat().st_uid + 1)
    assert cache_folder("data") != first and mode(cache_folder("data")) == 0o700
