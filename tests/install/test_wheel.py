"""`install-horovod --wheel` and `--from`, on wheels that are packed again from the installed Horovod.

scripts/install-on-node.sh lets pip install a real one, in a second environment.
"""

import importlib.metadata
import json
import os
import sys
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from hvdtrain.cli import main
from hvdtrain.install import build, installer, patches, probe, toolchain, trial
from hvdtrain.install.probe import Installed
from hvdtrain.install.wheel import Wheel
from tests.support import needs

INSTALLED = importlib.metadata.distribution("horovod")
VERSION = f"0.28.1+{patches.revision()}"
PYTHON = f"cp3{sys.version_info.minor}"
TAG = f"{PYTHON}-{PYTHON}-linux_{os.uname().machine}"
(LIBRARY,) = (str(file) for file in INSTALLED.files if file.match("horovod/torch/mpi_lib_v2.*.so"))
WORKING = Installed(VERSION, ("Gloo", "MPI"))


def pack(folder="wheels", *, version=VERSION, tag=TAG, torch_version=None, changes=None):
    """Writes the installed Horovod as a wheel. `changes` maps the names of some files to other contents."""
    names = [str(file) for file in INSTALLED.files if file.parts[0].startswith("horovod") and file.suffix != ".pyc"]
    content = {name: INSTALLED.locate_file(name).read_bytes() for name in names} | (changes or {})
    if torch_version:
        content["horovod/metadata.json"] = json.dumps({"pytorch": torch_version})
    path = Path(folder, f"horovod-{version}-{tag}.whl")
    path.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in content.items():
            archive.writestr(name.replace(INSTALLED.version, version), data)
    return path


@pytest.fixture(autouse=True)
def pip(monkeypatch):
    """Stands in for pip, so that no test changes this environment."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with mock.patch.object(installer, "run", return_value=(True, "")) as pip:
        yield pip


@pytest.fixture
def node(monkeypatch):
    """A machine on which every wheel loads and adds. It has no Horovod until pip has been called."""
    node = mock.Mock(spec=[], present=None, loaded=WORKING, allreduce_problem=None, mpi="Open MPI")
    monkeypatch.setattr(probe, "examine", lambda: WORKING if installer.run.called else node.present)
    monkeypatch.setattr(probe, "examine_unpacked", lambda folder: node.loaded)
    monkeypatch.setattr(probe, "allreduce_problem", lambda *_: node.allreduce_problem)
    monkeypatch.setattr(toolchain, "mpi_version", lambda: node.mpi)
    return node


@pytest.fixture
def builder(monkeypatch):
    """Tools whose wheel is in the cache already."""
    monkeypatch.setattr(toolchain, "find", lambda gpu: toolchain.Toolchain("g++", "cmake", "Open MPI", None))
    monkeypatch.setattr(build, "cached_wheel", lambda tools: pack("cache"))


@pytest.fixture
def refusal(pip, capsys):
    """Runs the command, which must end in one message and install nothing, and returns the message on one line."""

    def run(*words, code=2):
        assert main(["install-horovod", *words]) == code
        message = capsys.readouterr().err
        assert message.count("hvdtrain: error") == 1 and "Traceback" not in message
        pip.assert_not_called()
        return " ".join(message.split())

    return run


def test_a_wheel_is_built_in_one_place_and_installed_in_another(node, builder, pip, capsys, monkeypatch):
    assert main(["install-horovod", "--wheel", "new/the wheels"]) == 0
    pip.assert_not_called()
    (wheel,) = Path("new/the wheels").iterdir()
    assert wheel.read_bytes() == next(Path("cache").iterdir()).read_bytes()
    assert wheel.name.endswith(f"_torch{torch.__version__.replace('+', '')}_gloo_mpi-{TAG}.whl")
    assert f"--from '{wheel.parent.absolute()}'" in " ".join(capsys.readouterr().out.split())

    monkeypatch.setattr(toolchain, "find", lambda gpu: pytest.fail("--from has looked for a compiler"))
    assert main(["install-horovod", "--from", "new/the wheels"]) == 0
    assert pip.call_args.args[-1] == wheel.absolute()


@pytest.mark.parametrize(
    ("built_with", "words"),
    [
        ({"torch_version": "2.0.0+cu118"}, f"torch 2.0.0+cu118 (this is torch {torch.__version__})"),
        ({"torch_version": torch.__version__.partition("+")[0] + "+cu118"}, "+cu118 (this is torch"),
        ({"tag": TAG.replace(PYTHON, "cp39")}, "Python 3.9 on"),
        ({"tag": f"{PYTHON}-{PYTHON}-linux_s390x"}, f"on s390x (this is Python 3.{sys.version_info.minor} on"),
        ({"version": "0.28.1+hvdtrain.r00000000"}, "another hvdtrain's patches"),
        ({"version": "0.28.1"}, "not built by hvdtrain"),
    ],
)
def test_a_wheel_for_something_else_is_refused_with_what_differs(node, refusal, built_with, words):
    pack(**built_with)
    message = refusal("--from", "wheels")
    assert words in message and "--wheel DIR" in message


@pytest.mark.parametrize(
    ("state", "flags", "words"),
    [
        ({"mpi": None}, [], "no mpirun on the PATH"),
        ({}, ["--gpu"], "without NCCL"),
        ({"allreduce_problem": "no kernel image is available"}, [], "no kernel image is available"),
        ({"loaded": Installed(VERSION, problem="libnccl.so.2: cannot open shared object file")}, [], "CUDA and NCCL"),
        ({"loaded": Installed(VERSION, problem="undefined symbol: ncclSplit")}, [], "undefined symbol: ncclSplit"),
        ({"present": Installed("0.28.1", ("Gloo",))}, [], "add --force"),
    ],
)
def test_a_wheel_that_does_not_suit_the_node_is_not_installed(node, refusal, state, flags, words):
    pack()
    node.configure_mock(**state)
    assert words in refusal("--from", "wheels", *flags)


def test_a_node_with_a_gpu_takes_a_wheel_without_nccl_only_if_told_to(node, refusal, pip, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    pack()
    assert "--no-gpu" in refusal("--from", "wheels")
    assert main(["install-horovod", "--from", "wheels", "--no-gpu"]) == 0
    pip.assert_called_once()


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data.replace(b"def ", b"fed ", 1)]
)
def test_a_damaged_copy_is_refused(node, refusal, damage):
    wheel = pack()
    wheel.write_bytes(damage(wheel.read_bytes()))
    assert "Copy it again" in refusal("--from", str(wheel))


def test_a_wheel_does_not_pass_under_another_versions_name(node, refusal):
    pack(version="0.28.1+hvdtrain.r00000000").rename(f"wheels/horovod-{VERSION}-{TAG}.whl")
    assert "another version than its name says" in refusal("--from", "wheels")


def test_of_several_wheels_the_node_takes_the_one_that_suits_it(node, refusal, pip):
    pack(tag=f"0_old_mpi-{TAG}", torch_version="2.0.0")
    pack(tag=TAG.replace(PYTHON, "cp39"))
    message = refusal("--from", "wheels")
    assert "torch 2.0.0" in message and "Python 3.9" in message and message.count("--wheel DIR") == 1
    _, best, _ = (pack(tag=f"0_{backends}-{TAG}") for backends in ("gloo", "gloo_mpi", "gloo_mpi_nccl"))
    assert main(["install-horovod", "--from", "wheels"]) == 0
    assert pip.call_args.args[-1] == best.absolute()


def test_the_installed_wheel_is_left_alone_unless_forced(node, pip):
    node.present = WORKING
    pack()
    assert main(["install-horovod", "--from", "wheels"]) == 0
    pip.assert_not_called()
    assert main(["install-horovod", "--from", "wheels", "--force"]) == 0
    pip.assert_called_once()


def test_another_build_of_the_same_version_does_not_count_as_installed(node, pip, capsys):
    node.present = WORKING
    assert not Wheel.read(pack(changes={LIBRARY: b"with NCCL"})).is_installed()
    assert main(["install-horovod", "--from", "wheels"]) == 1  # since the stand-in for pip has changed nothing
    pip.assert_called_once()
    assert "Python finds another Horovod" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    "state", [{"loaded": Installed(VERSION, problem="undefined symbol")}, {"allreduce_problem": "a wrong sum"}]
)
def test_a_new_build_that_fails_does_not_replace_the_present_horovod(node, builder, refusal, state):
    node.configure_mock(present=Installed("0.28.1+hvdtrain.r00000000", ("Gloo",)), **state)
    assert "Nothing was installed" in refusal(code=1)


def test_a_new_build_that_does_not_load_is_not_handed_to_the_nodes(node, builder, refusal):
    node.loaded = Installed(VERSION, problem="undefined symbol")
    assert "does not load" in refusal("--wheel", "wheels", code=1)
    assert list(Path("wheels").iterdir()) == []


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--from", "emty"], "Did you mean empty?"),
        (["--from", "empty"], "holds no Horovod wheel"),
        (["--from", "notes.txt"], "not named as a Horovod wheel"),
        (["--from", ""], "--from is empty"),
        (["--from", "s3://bucket/wheels"], "Download the wheel first"),
        (["--from", "empty", "--sdist", "notes.txt"], "no use for --sdist"),
        (["--from", "empty", "--wheel", "empty"], "not allowed with"),
        (["--wheel", ""], "--wheel is empty"),
        (["--wheel", "s3://bucket/wheels"], "must be on a disk"),
        (["--wheel", "notes.txt"], "must name a folder"),
        (["--wheel", "horovod.whl"], "must name a folder"),
        (["--wheel", "notes.txt/wheels"], "Choose another --wheel"),
    ],
)
def test_a_wrong_flag_is_refused_before_any_build(node, refusal, monkeypatch, flags, words):
    monkeypatch.setattr(toolchain, "find", lambda gpu: pytest.fail("the build has begun"))
    Path("empty").mkdir()
    Path("notes.txt").write_text("mine")
    assert words in refusal(*flags)
    assert Path("notes.txt").read_text() == "mine"


@pytest.mark.extended
@pytest.mark.launch
@pytest.mark.parametrize(
    ("needed", "absent", "words"),
    [
        (b"libmpi.so.40\0", b"libmpi.so.99\0", "needs the library libmpi.so.99, which this machine does not find"),
        (b"GLIBCXX_3.4.21\0", b"GLIBCXX_3.4.99\0", "needs a newer libstdc++.so.6"),
    ],
)
def test_the_real_loader_finds_a_library_that_the_node_lacks(refusal, monkeypatch, needed, absent, words):
    monkeypatch.setattr(probe, "examine", lambda: WORKING)
    library = INSTALLED.locate_file(LIBRARY).read_bytes()
    needs.need(needed in library, f"a Horovod that is linked to {needed[:-1].decode()}")
    pack(changes={LIBRARY: library.replace(needed, absent)})
    assert words in refusal("--from", "wheels")


@pytest.mark.extended
@pytest.mark.launch
def test_the_trial_allreduce_runs_the_wheel_and_not_the_installed_horovod():
    source = INSTALLED.locate_file("horovod/torch/__init__.py").read_bytes()
    adding_nothing = source + b"\ngrouped_allreduce = lambda tensors, op: tensors\n"
    with trial.unpacked(Wheel.read(pack(changes={"horovod/torch/__init__.py": adding_nothing}))) as folder:
        failure = trial.allreduce_failure(Installed(VERSION, ("Gloo",)), folder)
    assert "failed under Gloo" in failure and "[2.0]" in failure
    assert not folder.exists()
