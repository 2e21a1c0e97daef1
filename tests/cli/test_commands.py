import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from hvdtrain.cli import main
from hvdtrain.models.small_cnn import small_cnn
from tests.support import jobs, needs, pictures
from tests.support.tiers import extended

QUICK = ["--data", "data", "--arch", "small_cnn", "--epochs", "2", "-b", "6", "--device", "cpu"]


@pytest.fixture(autouse=True)
def data(tmp_path):
    return pictures.data_set(tmp_path / "data")


@pytest.fixture
def without_horovod(tmp_path):
    """An environment in which importing Horovod raises the given error."""

    def environment(error):
        (tmp_path / "hidden").mkdir()
        (tmp_path / "hidden/horovod.py").write_text(f"raise {error}")
        return {"PYTHONPATH": f"{tmp_path / 'hidden'}:{os.environ['PYTHONPATH']}"}

    return environment


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--batchsize", "4"], "Did you mean --batch-size?"),
        (["--epoch", "4"], "Did you mean --epochs?"),
        (["--epochs"], "--epochs: expected one argument"),
        (["--epochs", "many"], "--epochs is 'many', but should be a valid integer"),
        (["evl"], "Did you mean eval?"),
        (["--data", "dta"], "--data dta does not exist. Did you mean data?"),
        (["--data", "data", "--arch", "resnet-50"], "Did you mean resnet50?"),
        ([*QUICK, "--image-size", "128"], "up to 64 px"),
        ([*QUICK, "--resize-size", "16"], "--resize-size 16 is smaller"),
        ([*QUICK, "--drop-last", "-b", "100"], "--drop-last leaves nothing"),
        ([*QUICK, "--weights", "data"], "is a folder"),
        ([*QUICK, "--output", "data/val/red/red0.jpg"], "Cannot write to"),
        (["--val-dir", "data/val", "--arch", "small_cnn"], "nothing to train on"),
        (["eval", "--data", "data"], "Give --weights FILE"),
        (["--arch", "small_cnn", "--drop"], "--drop has no value"),
        (["--amp=maybe"], "--amp is 'maybe', but should be true or false"),
        (["--amp", "data"], "does not take data"),
        (["--model", "resnet18", "--data-dir", "data", "--pretrained", "false"], "does not take false"),
        (["data", "--model=resnet18", "--epochs", "0"], "--epochs is '0'"),
        (["--arch", "small_cnn", "--crop-pct", "0.9"], "Add --image-size"),
        (["--train-split", "first"], "inside --data-dir"),
        (["predict", "data", "--threads", "1"], "does not take --threads. See"),
        (["predict", "data/val", "--data", "data/train"], "--data: not allowed with argument PATH"),
        (["check-data", "data/val", "--data", "data/train"], "--data: not allowed with argument PATH"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_folder(words, message, capsys):
    assert main(words) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("runs").exists()


@pytest.mark.parametrize("sheet", ["missing/sheet.png", "sheet.txt"])
def test_a_sheet_that_cannot_be_written_is_refused_before_the_data_is_read(sheet, capsys):
    assert main(["check-data", "data", "--sheet", sheet]) == 2
    out, err = capsys.readouterr()
    assert not out and sheet in err


def test_eval_without_data_says_that_it_takes_the_demo(capsys):
    assert main(["eval", "--weights", "missing.pt"]) == 2
    assert "the demo's images" in "".join(capsys.readouterr())


@pytest.mark.launch
@pytest.mark.parametrize(("how", "words"), [("gloo", ["--data", "dta"]), extended("mpi", ["--bach-size", "4"])])
def test_under_a_launcher_a_mistake_is_reported_once(how, words):
    output = jobs.hvdtrain(3, *words, how=how, expect=2)
    assert output.count("hvdtrain: error:") == output.count("Did you mean") == 1
    assert "Traceback" not in output


def test_a_runs_files_serve_eval_the_stock_model_and_a_second_run():
    assert main([*QUICK, "--output", "run"]) == 0
    saved = jobs.load("run/last.pt")
    assert (saved["arch"], saved["classes"], saved["epoch"], saved["step"]) == ("small_cnn", [*pictures.COLOURS], 2, 8)
    small_cnn(3).load_state_dict(saved["state_dict"])

    assert main(["eval", "--weights", "run/last.pt", "--val-dir", "data/val", "--output", "run"]) == 0
    *_, trained, scored = jobs.records("run", "validation")
    assert (scored["command"], scored["step"], scored["epoch"]) == ("eval", 8, 1)
    assert scored["loss"] == pytest.approx(trained["loss"])

    assert main(["--config", "run/config.yaml", "--output", "again"]) == 0
    assert jobs.records("again", "validation")[-1]["loss"] == trained["loss"]


@pytest.mark.launch
def test_one_worker_needs_no_horovod_and_shows_a_bar_on_a_terminal(without_horovod):
    env = os.environ | without_horovod("ImportError") | {"TERM": "xterm", "COLUMNS": "120"}
    screen, terminal = pty.openpty()
    with subprocess.Popen(jobs.python("hvdtrain", *QUICK, fresh=True), env=env, stdout=terminal) as process:
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError, match="Input/output"):  # how a terminal says that it has closed
            while True:
                shown += os.read(screen, 4096)
    os.close(screen)
    assert process.returncode == 0
    assert "━" in shown.decode()
    assert b"Finished at step 8" in shown


@pytest.mark.launch
@pytest.mark.parametrize(
    ("error", "message"),
    [
        ("ModuleNotFoundError('no', name='horovod')", "Horovod is not installed"),
        extended("ImportError('undefined symbol: _ZN3c10')", "does not load with torch"),
    ],
)
def test_under_a_launcher_a_missing_or_stale_horovod_is_an_error(without_horovod, error, message):
    variables = [f"{name}={value}" for name, value in without_horovod(error).items()]
    output = jobs.run([*jobs.launcher(2), "env", *variables, *jobs.python("hvdtrain", *QUICK)], expect=2)
    assert output.count(message) == output.count("install-horovod") == 1
    assert not Path("runs").exists()


@pytest.mark.launch
def test_workers_that_horovod_does_not_connect_do_not_train_alone():
    output = jobs.hvdtrain(1, *QUICK, env={"SLURM_STEP_NUM_TASKS": "4"}, expect=2)
    assert "each would train alone" in output


@pytest.mark.launch
def test_names_that_the_locale_cannot_show_are_escaped(data):
    pictures.write(data, {"train/émeu/a.jpg": "red"})
    output = jobs.hvdtrain(1, "check-data", data, env={"PYTHONIOENCODING": "ascii"})
    assert r"no images of: \xe9meu" in output


def test_version_is_that_of_the_package(capsys):
    assert main(["--version"]) == 0
    assert f'version = "{capsys.readouterr().out.split()[1]}"' in (needs.ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize("words", [["--help"], ["report", "."]])
def test_help_and_the_report_do_not_wait_for_torch(words):
    step = {"event": "step", "step": 1, "epoch": 0, "epochs_done": 1, "loss": 0.5, "lr": 0.1}
    Path("metrics.jsonl").write_text(json.dumps(step) + "\n")
    command = [sys.executable, "-X", "importtime", "-m", "hvdtrain", *words]
    printed = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stderr
    imported = {line.rpartition("|")[2].strip() for line in printed.splitlines()}
    assert "hvdtrain.cli" in imported
    assert "torch" not in imported
