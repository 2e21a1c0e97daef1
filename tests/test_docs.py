"""The manual's commands and programs run, on small stand-ins for what they name. Those for a cluster are parsed."""

import argparse
import functools
import importlib.util
import math
import os
import re
import runpy
import shlex
import shutil
import sys
import tempfile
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
from hvdtrain.cli import COMMANDS, main, train
from hvdtrain.config import reference
from hvdtrain.forecast import timed_steps
from tests.support import jobs, needs, pictures, toy
from tests.support.needs import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]
EXTRAS = set(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"])
NOT_ABOUT_HVDTRAIN = ("python3 -m venv .venv", ". .venv/bin/activate")


def blocks(language):
    fenced = rf"(?ms)^( *)```{language}\n(.*?)^ *```"
    return [(page, code) for page in PAGES for _, code in re.findall(fenced, page.read_text())]


def commands():
    own = [code for page, code in blocks("sh") if page.parent.name != "finetune"]  # test_examples.py runs that
    lines = [line for code in own for line in re.split(r"\n|&&", code.replace("\\\n", " "))]
    found = dict.fromkeys(shlex.join(shlex.split(line, comments=True)) for line in lines)
    return [command for command in found if command and command not in NOT_ABOUT_HVDTRAIN]


def commands_in_sentences():
    """Returns the benchmarks and long checks that the pages give as the source of a figure."""
    text = "".join(page.read_text() for page in PAGES)
    return sorted(set(re.findall(r"`[^`\n]*(python -m (?:benchmarks|scripts)\.[^`\n]+)`", text)))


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


class Parsed(BaseException):
    """Ends a program once it has read its arguments."""


def accepts_its_arguments(program):
    """Runs `program` until argparse has read the command line, and returns whether every argument was known."""
    parse_known_args = argparse.ArgumentParser.parse_known_args

    def parse_and_stop(*arguments):
        _, unknown = parse_known_args(*arguments)
        raise Parsed(unknown)

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", parse_and_stop), pytest.raises(Parsed) as stop:
        program()
    return stop.value.args == ([],)


def check_script(path, arguments):
    source = path.read_text()
    if "argparse" in source:
        with (
            mock.patch.object(sys, "path", [str(path.parent), *sys.path]),
            mock.patch.object(sys, "argv", [str(path), *arguments]),
        ):
            assert accepts_its_arguments(lambda: runpy.run_path(str(path), run_name="__main__"))
    elif arguments:
        assert "sys.argv" in source, f"{path.name} takes no arguments"


def check_python(words):
    """Parses what follows `python` on a command line. Returns the arguments, if it trains with hvdtrain."""
    match words:
        case ["-m", "hvdtrain", command, *_] if command in COMMANDS:
            assert accepts_its_arguments(lambda: main(words[2:]))
        case ["-m", "hvdtrain", *arguments]:
            config, _ = train.parse(arguments)
            assert not config.recipe or (ROOT / f"hvdtrain/recipes/{config.recipe}.yaml").exists()
            return arguments
        case ["-m", module, *arguments]:
            check_script(ROOT / f"{module.replace('.', '/')}.py", arguments)
        case [script, *arguments]:
            check_script(ROOT / script, arguments)
    return None


def check_launch(words):
    """Parses the launcher's flags and the workers'. Returns the workers' arguments, if they train with hvdtrain."""
    start = [Path(word).name for word in words].index("python")
    if words[0] == "horovodrun":
        with mock.patch.object(sys, "argv", words):
            assert launch.parse_args().command == words[start:]
    return check_python(words[start + 1 :])


def launch_made_by(script_command):
    """Runs a shell script whose launchers only print their command line, and returns that line's words."""
    with tempfile.TemporaryDirectory() as folder:
        for name in ("horovodrun", "srun"):
            Path(folder, name).write_text(f'#!/bin/sh\nprintf "%s\\n" {name} "$@"')
            Path(folder, name).chmod(0o755)
        return jobs.run(script_command, env={"PATH": f"{folder}:{os.environ['PATH']}", "WORKERS": "8"}).splitlines()


def check_docker_run(words):
    image = words.index("hvdtrain")
    mounts = [words[place + 1].split(":")[1] for place in range(image) if words[place] == "-v"]
    dockerfile, inner = (ROOT / "Dockerfile").read_text(), words[image + 1 :]
    user = re.findall(r"(?m)^RUN useradd .* (\w+) \\$", dockerfile)[-1]
    working_folder = re.findall(r"(?m)^WORKDIR (\S+)", dockerfile)[-1]
    key = str(runpy.run_path(str(ROOT / "docker/entrypoint.py"))["MOUNTED_KEY"])
    for target in mounts:
        assert target in (working_folder, key, *inner) or target.startswith(f"/home/{user}/"), f"nothing reads {target}"
    if inner == ["sshd"] or "-H" in inner:
        assert key in mounts
    if inner != ["sshd"]:
        check(inner)


def check_make(target):
    commands = jobs.run(["make", "--dry-run", "--no-print-directory", "-C", ROOT, target])
    assert target == "setup" or "Nothing to be done" not in commands
    for script in re.findall(r"[\w/-]+\.sh\b", commands):
        assert os.access(ROOT / script, os.X_OK), script
    for module in re.findall(r"python -m ([\w.]+)", commands):
        assert importlib.util.find_spec(module), module


def check(words):
    match words:
        case ["hvdtrain", "install-horovod" | "doctor", *_]:  # tests/install runs them
            assert accepts_its_arguments(lambda: main(words[1:]))
        case ["hvdtrain", *arguments] if "--dry-run" in arguments:
            before = set(Path().rglob("*"))
            with mock.patch.object(timed_steps, "SECONDS", 0.01):
                assert main([*arguments, "--arch", "small_cnn", "--image-size", "32", "--loader-workers", "0"]) == 0
            assert set(Path().rglob("*")) == before
        case ["hvdtrain", *arguments]:
            assert main(arguments) == 0
            if "--output" in arguments:
                assert Path(arguments[arguments.index("--output") + 1]).stat().st_size > 0
        case ["horovodrun", "-np", "2", *_]:
            if (arguments := check_launch(words)) is not None:
                arguments = [str(needs.fashion_mnist()) if "fashion" in word else word for word in arguments]
                with tempfile.TemporaryDirectory() as output:
                    assert main([*arguments, "--max-steps", "2", "--output", output]) == 0
                    assert [record["step"] for record in jobs.records(output, "validation")] == [2]
        case ["horovodrun" | "mpirun", *_]:
            check_launch(words)
        case ["python", *arguments]:
            check_python(arguments)
        case ["docker", "build", *_]:
            for name in re.findall(r"--build-arg '?(\w+)=", shlex.join(words)):
                assert re.search(rf"(?m)^ARG {name}\b", (ROOT / "Dockerfile").read_text())
        case ["docker", "run", *_]:
            check_docker_run(words)
        case ["sbatch", script, *arguments]:
            assert check_launch(launch_made_by(["bash", ROOT / script, *arguments]))
        case [script, *arguments] if script.endswith(".sh"):
            assert check_launch(launch_made_by([ROOT / script, *arguments]))
        case ["kubectl", "apply", "-f", manifest]:
            assert yaml.safe_load((ROOT / manifest).read_text())["kind"] == "MPIJob"
        case ["pip", "install", target]:
            assert re.fullmatch(r"\.(\[[\w,]+\])?", target)
            assert set(re.findall(r"\w+", target)) <= EXTRAS
        case ["sudo", "apt-get", "install", *packages]:
            assert set(packages) <= set(re.findall(r"[\w+-]+", (ROOT / ".ci/run").read_text()))
        case ["make", target]:
            check_make(target)
        case ["ssh-keygen", *_]:
            needs.need(shutil.which("ssh-keygen"), "openssh-client")
            jobs.run(words)
            (mounted,) = set(re.findall(r"\$PWD/([\w.-]+):/ssh/", (ROOT / "docs/docker.md").read_text()))
            assert "PRIVATE KEY" in Path(mounted).read_text()
        case ["tensorboard", "--logdir", folder]:
            assert any(Path(folder).glob("*/tensorboard/events.*"))
        case _:
            pytest.fail(f"nothing checks {shlex.join(words)}")


def tier_of(code):
    """Returns the marks that leave a command or program with Ray or a real data set to `make test-all`."""
    return [pytest.mark.extended] if "ray.tune" in code or "hvdtrain --data /usr/share" in code else []


@pytest.mark.parametrize("command", [pytest.param(command, marks=tier_of(command)) for command in commands()])
def test_a_command(command, stand_ins, monkeypatch):
    monkeypatch.chdir(stand_ins)
    check(shlex.split(command))


@pytest.mark.parametrize("command", commands_in_sentences())
def test_a_script_that_a_sentence_names_takes_those_arguments(command):
    check_python(shlex.split(command)[1:])


@pytest.mark.parametrize(
    "command",
    [
        "hvdtrain doctor --thorough",
        "horovodrun -np 8 python -m hvdtrain --recipe goyle",
        "horovodrun -np 8 python -m hvdtrain calibrate --epochs 3",
        "python -m scripts.fault_mix --kills 3",
        "examples/imagenet/one-node.sh goyal imagenet --bach-size 4",
        "docker run -v key:/ssh/id_ed25519 hvdtrain sshd",
        "pip install .[s4]",
        "make tset",
    ],
)
def test_a_wrong_command_would_be_noticed(command):
    with pytest.raises((AssertionError, hvdtrain.InputError)):
        check(shlex.split(command))


def test_ci_runs_both_tiers_and_no_test_twice():
    lines = (shlex.split(line, comments=True) for line in re.findall(r"(?m)^make .*", (ROOT / ".ci/run").read_text()))
    commands = "".join(jobs.run(["make", "--dry-run", "-C", ROOT, *targets]) for _, *targets in lines)
    assert [shlex.split(line)[-2:] for line in commands.splitlines() if "/pytest " in line] == [
        ["-m", "not extended"],
        ["-m", "extended"],
    ]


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


def test_the_kubernetes_job_restarts_its_pods_and_requests_all_that_they_use():
    roles = yaml.safe_load((ROOT / "examples/imagenet/mpijob.yaml").read_text())["spec"]["mpiReplicaSpecs"]
    launcher, worker = (roles[role]["template"]["spec"] for role in ("Launcher", "Worker"))
    assert [role["restartPolicy"] for role in roles.values()] == ["OnFailure"] * 2
    for pod in (launcher, worker):
        resources = pod["containers"][0]["resources"]
        assert resources["requests"] == resources["limits"]
        assert resources["requests"].keys() >= {"cpu", "memory", "ephemeral-storage"}
    words = launcher["containers"][0]["args"]
    cache = words[words.index("--cache-size") + 1].removesuffix("GB")
    (volume,) = (x["emptyDir"]["sizeLimit"].removesuffix("G") for x in worker["volumes"] if x["name"] == "cache")
    requested = worker["containers"][0]["resources"]["requests"]["ephemeral-storage"].removesuffix("G")
    assert int(cache) < int(volume) < int(requested)


def test_the_image_asks_for_the_drivers_jpeg_decoder():
    capabilities = re.search(r"NVIDIA_DRIVER_CAPABILITIES=(\S+)", (ROOT / "Dockerfile").read_text())[1]
    assert set(capabilities.split(",")) >= {"compute", "utility", "video"}


def programs():
    """Returns the manual's programs, except those that test_horovod_page.py runs on 2 workers."""
    found = [(page, code) for page, code in blocks("python") if page.name != "horovod.md"]
    return [pytest.param(code, id=page.name, marks=tier_of(code)) for page, code in found]


@pytest.mark.parametrize("code", programs())
def test_a_program(code, stand_ins, monkeypatch, capsys):
    for name in ("imagenet", "photos", "r50"):
        Path(name).symlink_to(stand_ins / name.replace("r50", "runs/r50"))
    pictures.write(".", {"cat.jpg": "red"})
    code = code.replace('load("runs/r50")', 'load("r50")')
    if "imagenet" in code:
        short = {"max_steps": 1, "image_size": 32, "loader_workers": 0}
        short["batch_size"] = 2
        monkeypatch.setattr(hvdtrain, "TrainConfig", functools.partial(hvdtrain.TrainConfig, **short), raising=False)
    search = mock.create_autospec(hvdtrain.tune, return_value=mock.Mock())  # test_tuning.py runs this very search
    monkeypatch.setattr(hvdtrain, "tune", search, raising=False)
    names = {name: getattr(hvdtrain, name) for name in hvdtrain.__all__}
    names["launch"] = mock.create_autospec(hvdtrain.launch, side_effect=lambda function, workers, args: function(*args))
    names |= {"net": toy.model(), "train_set": toy.Images(), "val_set": toy.Images(45), "torch": torch}
    names |= {"F": torch.nn.functional, "math": math, "token_losses": print, "auc": print}
    exec(code, names)
    runs = [jobs.status(path.parent)["state"] for path in Path().glob("runs/*/status.json")]
    assert runs == (["finished"] if ".fit()" in code or "Loop(" in code else [])
    if "classifier.predict" in code:
        label, confidence = capsys.readouterr().out.split()
        assert label in pictures.COLOURS and 1 / 3 <= float(confidence) <= 1
    assert search.called == ("tune(" in code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if heading:
            titles = re.findall(r"(?m)^#+ (.+)", path.read_text().lower())
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_source_files_that_a_page_names_exist(page):
    folders = ("hvdtrain", "tests", "scripts", "benchmarks", "examples", "docker")
    files = [f"/{path.relative_to(ROOT)}" for folder in folders for path in (ROOT / folder).rglob("*.*")]
    of_other_projects = {"train.py", "main.py"}
    named = set(re.findall(r"`([\w/-]+\.(?:py|sh))`", page.read_text())) - of_other_projects
    assert [name for name in sorted(named) if not any(file.endswith(f"/{name}") for file in files)] == []


def test_every_extra_that_a_page_or_a_message_names_exists():
    text = "".join(path.read_text() for path in (*PAGES, *ROOT.glob("hvdtrain/**/*.py")))
    named = {extra for extras in re.findall(r"(?:hvdtrain|'\.)\[([\w,]+)\]", text) for extra in extras.split(",")}
    assert named and named <= EXTRAS


def test_the_manual_names_every_setting():
    text = "".join(page.read_text() for page in PAGES if page.name != "settings.md").replace("--no-", "--")
    named = {word.replace("-", "_") for word in re.findall(r"(?:--|`)(\w[\w-]*)", text)}
    assert [name for name in hvdtrain.TrainConfig.model_fields if name not in named] == []


def test_the_python_reference_lists_every_public_name():
    named = set(re.findall(r"`(\w+)", (ROOT / "docs/python.md").read_text()))
    for name in hvdtrain.__all__:
        members = [member for member in vars(getattr(hvdtrain, name)) if not member.startswith(("_", "model_"))]
        assert [word for word in (name, *members) if word not in named] == []


def test_the_reference_of_settings_is_current():
    assert (ROOT / "docs/settings.md").read_text() == reference.page(), "run: make docs"
