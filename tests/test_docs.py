"""The manual's commands and programs run, on small stand-ins for what they name. Those for a cluster are parsed."""

import functools
import importlib.util
import math
import re
import shlex
import shutil
import sys
import tomllib
from pathlib import Path
from unittest import mock

import pytest
import torch
import torchvision
import yaml
from horovod.runner import launch
from safetensors.torch import save_file

import hvdtrain
from hvdtrain.cli import COMMANDS, calibrate, main, train
from hvdtrain.config import reference
from hvdtrain.forecast import timed_steps
from tests.support import jobs, needs, pictures, toy
from tests.support.needs import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]


def blocks(language):
    fenced = rf"(?ms)^( *)```{language}\n(.*?)^ *```"
    return [(page, code) for page in PAGES for _, code in re.findall(fenced, page.read_text())]


def commands():
    own = [code for page, code in blocks("sh") if page.parent.name != "finetune"]  # test_examples.py runs that
    lines = [line for code in own for line in re.split(r"\n|&&", code.replace("\\\n", " "))]
    return list(dict.fromkeys(shlex.join(words) for line in lines if (words := shlex.split(line, comments=True))))


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    data = pictures.data_set(folder / "imagenet")
    flags = ["--data", data, "--arch", "small_cnn", "--epochs", 1, "--loader-workers", 0]
    assert main([*map(str, flags), "--output", str(folder / "runs/r50")]) == 0
    for name in ("a", "b", "goyal"):
        shutil.copytree(folder / "runs/r50", folder / "runs" / name)
    for name in ("photos", "val"):
        (folder / name).symlink_to(data / "val")
    (folder / "synsets.txt").write_text("\n".join(pictures.COLOURS))
    save_file(torchvision.models.resnet18(num_classes=3).state_dict(), folder / "model.safetensors")
    return folder


def check_launch(words):
    """Returns the arguments for hvdtrain, if that is what the launcher starts."""
    start = words.index("python")
    if words[0] == "horovodrun":
        with mock.patch.object(sys, "argv", words):
            assert launch.parse_args().command == words[start:]
    if words[start + 1 : start + 3] != ["-m", "hvdtrain"]:
        return check(words[start:])
    if words[start + 3 : start + 4] == ["calibrate"]:
        return calibrate.parse(words[start + 4 :]) and None
    config, _ = train.parse(words[start + 3 :])
    assert not config.recipe or (ROOT / f"hvdtrain/recipes/{config.recipe}.yaml").exists()
    return words[start + 3 :]


def check(words):
    match words:
        case ["hvdtrain", "install-horovod" | "doctor"]:  # tests/install runs them
            assert words[1] in COMMANDS
        case ["hvdtrain", *arguments] if "--dry-run" in arguments:
            with mock.patch.object(timed_steps, "SECONDS", 0.01):
                assert main([*arguments, "--arch", "small_cnn", "--image-size", "32", "--loader-workers", "0"]) == 0
        case ["hvdtrain", *arguments]:
            assert main(arguments) == 0
        case ["horovodrun", "-np", "2", *_]:
            if (arguments := check_launch(words)) is not None:
                arguments = [str(needs.fashion_mnist()) if "fashion" in word else word for word in arguments]
                assert main([*arguments, "--max-steps", "2"]) == 0
        case ["horovodrun" | "mpirun", *_]:
            check_launch(words)
        case ["docker", "build", *_]:
            for name in re.findall(r"--build-arg '?(\w+)=", shlex.join(words)):
                assert re.search(rf"(?m)^ARG {name}\b", (ROOT / "Dockerfile").read_text())
        case ["docker", "run", *_]:
            inner = words[words.index("hvdtrain") + 1 :]
            assert inner == ["sshd"] or check(inner) is None
        case ["python", "-m", "venv", _] | ["python3", "-m", "venv", _] | [".", ".venv/bin/activate"]:
            assert importlib.util.find_spec("venv")
        case ["python", "-m", module, *_]:
            assert importlib.util.find_spec(module)
        case ["python" | "sbatch", script, *_] | ["kubectl", "apply", "-f", script] | [script, *_] if "/" in script:
            assert (ROOT / script).is_file()
        case ["pip", "install", target]:
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert set(re.findall(r"\w+", target.removeprefix("."))) <= extras.keys()
        case ["sudo", "apt-get", "install", *packages]:
            assert set(packages) <= set(re.findall(r"[\w+-]+", (ROOT / ".ci/run").read_text()))
        case ["make", target]:
            jobs.run(["make", "--dry-run", "-C", ROOT, target])
        case ["ssh-keygen", *_]:
            needs.need(shutil.which("ssh-keygen"), "openssh-client")
            jobs.run(words)
        case ["tensorboard", "--logdir", folder]:
            assert any(Path(folder).glob("*/tensorboard/events.*"))
        case _:
            pytest.fail(f"nothing checks {shlex.join(words)}")


@pytest.mark.parametrize("command", commands())
def test_a_command(command, stand_ins, monkeypatch):
    monkeypatch.chdir(stand_ins)
    check(shlex.split(command))


def test_the_kubernetes_job_launches_as_many_workers_as_it_has_gpus():
    spec = yaml.safe_load((ROOT / "examples/imagenet/mpijob.yaml").read_text())["spec"]
    launcher, worker = (spec["mpiReplicaSpecs"][role] for role in ("Launcher", "Worker"))
    words = launcher["template"]["spec"]["containers"][0]["args"]
    check(words)
    assert (
        spec["slotsPerWorker"] == worker["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    )
    assert int(words[2]) == worker["replicas"] * spec["slotsPerWorker"]
    assert f'"{spec["sshAuthMountPath"]}/id_rsa"' in (ROOT / "docker/entrypoint.py").read_text()


@pytest.mark.parametrize("code", [pytest.param(code, id=page.name) for page, code in blocks("python")])
def test_a_program(code, stand_ins, monkeypatch):
    for name in ("imagenet", "photos", "r50"):
        Path(name).symlink_to(stand_ins / name.replace("r50", "runs/r50"))
    pictures.write(".", {"cat.jpg": "red"})
    code = code.replace('load("runs/r50")', 'load("r50")')
    if "imagenet" in code:
        short = {"max_steps": 1, "image_size": 32, "loader_workers": 0}
        monkeypatch.setattr(hvdtrain, "TrainConfig", functools.partial(hvdtrain.TrainConfig, **short), raising=False)
    search = mock.create_autospec(hvdtrain.tune, return_value=mock.Mock())  # test_tuning.py runs this very search
    monkeypatch.setattr(hvdtrain, "tune", search, raising=False)
    names = {name: getattr(hvdtrain, name) for name in hvdtrain.__all__}
    names["launch"] = mock.create_autospec(hvdtrain.launch, side_effect=lambda function, workers, args: function(*args))
    names |= {"net": toy.model(), "train_set": toy.Images(), "val_set": toy.Images(45), "torch": torch}
    names |= {"F": torch.nn.functional, "math": math, "token_losses": print, "auc": print}
    exec(code, names)
    runs = [jobs.status(path.parent)["state"] for path in Path().glob("runs/*/status.json")]
    assert len(runs) == (".fit()" in code or "Loop(" in code)
    assert "failed" not in runs
    assert search.called == ("tune(" in code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if heading:
            titles = re.findall(r"(?m)^#+ (.+)", path.read_text().lower())
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_manual_names_every_setting():
    text = "".join(page.read_text() for page in PAGES if page.name != "settings.md").replace("--no-", "--")
    names = hvdtrain.TrainConfig.model_fields
    assert [name for name in names if not re.search(rf"--{name.replace('_', '-')}\b|`{name}\b", text)] == []


def test_the_reference_of_settings_is_current():
    assert (ROOT / "docs/settings.md").read_text() == reference.page(), "run: make docs"
