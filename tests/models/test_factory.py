"""A file names a model, and not any code."""

import sys
from pathlib import Path

import pytest
import torch

from hvdtrain.cli import main
from tests.support import jobs, pictures

FACTORY = """
import sys
from torch import nn
print("importing it", file=sys.stderr)
def net(num_classes):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, num_classes))
"""
COMMANDS = {
    "eval": ["eval", "--data", "d", "--weights", "run/last.pt"],
    "predict": ["predict", "d/val", "--weights", "run/last.pt"],
    "export": ["export", "--output", "m.safetensors", "--weights", "run/last.pt"],
    "fine-tune": ["--data", "d", "--epochs", "1", "--weights", "run/last.pt"],
    "resume": ["--output", "run", "--epochs", "2"],
}


@pytest.fixture(autouse=True)
def trained(own_folder, monkeypatch, capsys):
    Path("own_models.py").write_text(FACTORY)
    monkeypatch.syspath_prepend(".")
    pictures.data_set(Path("d"), 2, 1)
    assert (
        main(["--data", "d", "--arch", "own_models:net", "--image-size", "8", "--epochs", "1", "--output", "run"]) == 0
    )
    capsys.readouterr()
    del sys.modules["own_models"]
    yield
    sys.modules.pop("own_models", None)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_module_is_imported_only_once_the_user_names_it(command, capsys):
    assert main(COMMANDS[command]) == 2
    assert "add --arch own_models:net" in capsys.readouterr().err
    assert "own_models" not in sys.modules
    assert main([*COMMANDS[command], "--arch", "own_models:net"]) == 0
    assert "importing it" in capsys.readouterr().err


def test_a_resume_imports_no_teacher_that_only_the_checkpoint_names(capsys):
    student = ["--data", "d", "--arch", "small_cnn", "--image-size", "8", "--output", "student"]
    teacher = ["--teacher", "own_models:net"]
    assert main([*student, *teacher, "--teacher-weights", "run/last.pt", "--max-steps", "1"]) == 0
    del sys.modules["own_models"]
    assert main([*student, "--max-steps", "2"]) == 2
    assert "add --teacher own_models:net" in capsys.readouterr().err
    assert "own_models" not in sys.modules
    assert main([*student, *teacher, "--max-steps", "2"]) == 0


@pytest.mark.parametrize("command", COMMANDS)
def test_what_cannot_be_a_factory_is_refused_without_an_import(command, capsys):
    Path("tool").mkdir()
    Path("tool/__main__.py").write_text("open('ran', 'w')")
    saved = jobs.load(Path("run/last.pt"))
    for arch in ("this:s", "os.path:join", "tool.__main__:main", "__main__:net", ".own_models:net"):
        torch.save(saved | {"settings": saved["settings"] | {"arch": arch}}, "run/last.pt")
        assert main(COMMANDS[command]) == 2
        assert "nothing was imported" in capsys.readouterr().err
    assert not Path("ran").exists()
    assert not {"this", "tool", "own_models"} & sys.modules.keys()
    assert main([*COMMANDS["eval"], "--arch", "own_models:net"]) == 0
