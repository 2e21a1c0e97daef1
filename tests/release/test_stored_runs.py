"""What users stored with a release opens whole, and their runs resume as they began. stored_runs.py wrote it all."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors
import torch
import yaml

from tests.release import stored_runs
from tests.release.stored_runs import COMMANDS, FIRST_WEIGHTS, NET, PROGRAMS, STOPPED_AFTER, main
from tests.support import jobs, needs

RELEASES = sorted(needs.ROOT.glob("tests/fixtures/release-*/stored"))
ROUNDING = 1e-4  # Another CPU's kernels stay below this, and another orientation, rate or crop is far above it.


def for_each_run(*names):
    """Repeats a test for each release, with those of these runs that it has stored."""
    pairs = [(release, name) for release in RELEASES for name in names if (release / "stopped" / name).exists()]
    return pytest.mark.parametrize(("release", "name"), pairs, ids=[f"{x.parent.name}-{name}" for x, name in pairs])


for_each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.parent.name)


@pytest.fixture
def expected(release, monkeypatch):
    """Copies a release's files to the current folder, and returns what that release made of them."""
    monkeypatch.syspath_prepend(Path(stored_runs.__file__).parent)  # for --arch stored_runs:net
    shutil.copytree(release, ".", dirs_exist_ok=True)
    return jobs.load("expected.pt")


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=ROUNDING)


def places(name):
    """Returns the flags that any use of the run needs here: its data has moved, and its model is ours to name."""
    data, arch, _ = COMMANDS[name]
    return ["--data", data, "--arch", arch]


@for_each_run(*COMMANDS, *PROGRAMS)
def test_the_command_that_began_a_run_takes_it_to_where_its_release_would_have(expected, name):
    saved = jobs.load(f"stopped/{name}/last.pt")
    assert (saved["step"], saved["epoch"], saved["consumed"]) == (STOPPED_AFTER, 1, 16)
    assert stored_runs.train(name, f"stopped/{name}") == 0
    starts = Path("stopped", name, "starts.jsonl").read_text().splitlines()
    assert [json.loads(start)["step"] for start in starts] == [0, STOPPED_AFTER]
    assert_same(stored_runs.outcome(f"stopped/{name}"), expected["outcomes"][name])


@for_each_run(*COMMANDS)
def test_a_run_needs_none_of_its_settings_again_however_often_it_is_resumed(expected, name):
    assert main([*places(name), "--output", f"stopped/{name}", "--device", "cpu", "--max-steps", "9"]) == 0
    assert main([*places(name), "--output", f"stopped/{name}", "--device", "cpu"]) == 0
    assert_same(stored_runs.outcome(f"stopped/{name}"), expected["outcomes"][name])


@for_each_run(*COMMANDS)
def test_a_runs_config_repeats_the_run_and_keeps_every_setting(expected, name):
    config = f"stopped/{name}/config.yaml"
    assert main(["--config", config, *places(name), *FIRST_WEIGHTS.get(name, []), "--output", "again"]) == 0
    assert_same(stored_runs.outcome("again"), expected["outcomes"][name])
    then, now = (yaml.safe_load(Path(path).read_text()) for path in (config, "again/config.yaml"))
    kept = then.keys() - {"format_version", "data", "weights"}
    assert {setting: now[setting] for setting in kept} == {setting: then[setting] for setting in kept}


@for_each_run(*COMMANDS)
def test_a_checkpoint_scores_and_answers_as_it_did(expected, name):
    assert_same(stored_runs.use(f"stopped/{name}/last.pt", *COMMANDS[name][:2]), expected["uses"][name])


@for_each_release
def test_an_export_scores_and_answers_as_it_did(expected):
    assert_same(stored_runs.use("export.safetensors", "photos", NET), expected["uses"]["export"])


@for_each_release
def test_the_records_of_all_runs_make_a_report(expected):
    assert main(["report", *(f"stopped/{name}" for name in expected["outcomes"]), "--output", "all.html"]) == 0
    page = Path("all.html").read_text()
    assert [name for name in expected["outcomes"] if f">stopped/{name}<" not in page] == []


@for_each_release
def test_a_calibration_gives_a_forecast_its_bandwidth(expected, capsys):
    stored = json.loads(Path("calibration.json").read_text())
    largest = stored["allreduces"][-1]
    assert len(stored["workers"]) == 2  # so each has sent as many bytes as were summed
    transfer = largest["seconds"] - min(allreduce["seconds"] for allreduce in stored["allreduces"])
    gigabits = 8 * largest["bytes"] / transfer / 1e9
    forecast = ["--dry-run", "--workers", "4", "--calibration", "calibration.json"]
    assert main([*places("hold-out"), "--image-size", "16", "-b", "2", "--device", "cpu", *forecast]) == 0
    assert f"{gigabits:.3g} Gbit/s" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("data", "arch", "flags", "version", "of_pack"),
    [
        ("photos", NET, "--image-size 16", 1, 1),
        ("photos", NET, "--image-size 16 --resize-mode pad", 2, 1),
        ("photos", NET, "--image-size 12x16", 2, 1),
        ("measured", NET, "--image-size 16 --resize-mode crop --regression", 2, 2),
        ("bands", "stored_runs:net_for_bands", "", 2, 2),
    ],
)
@pytest.mark.parametrize("release", RELEASES[-1:], ids=[""])
def test_only_files_that_a_reader_of_version_1_could_misread_have_version_2(
    expected, data, arch, flags, version, of_pack
):
    quick = ["--max-steps", "1", "-b", "4", "--device", "cpu", "--output", "run"]
    assert main(["--data", data, "--arch", arch, *flags.split(), *quick]) == 0
    assert main(["export", "--weights", "run", "--arch", arch, "--output", "new.safetensors"]) == 0
    assert main(["pack", data, "new-pack", *(["--regression"] if data == "measured" else [])]) == 0
    with safetensors.safe_open("new.safetensors", "pt") as exported:
        assert json.loads(exported.metadata()["hvdtrain"])["format_version"] == version
    assert jobs.load("run/last.pt")["format_version"] == version
    assert json.loads(Path("new-pack/hvdtrain-pack.json").read_text())["format_version"] == of_pack
