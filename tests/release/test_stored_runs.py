"""What users stored with a release opens whole, and their runs resume as they began. stored_runs.py wrote it all."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from tests.release import stored_runs
from tests.release.stored_runs import COMMANDS, FIRST_WEIGHTS, NET, PROGRAMS, STOPPED_AFTER, main
from tests.support import jobs, needs

RELEASES = sorted(needs.ROOT.glob("tests/fixtures/release-*/stored"))
ROUNDING = 1e-4  # Another CPU's kernels stay below this, and another orientation, rate or crop is far above it.


@pytest.fixture(params=RELEASES, ids=lambda path: path.parent.name)
def expected(request, monkeypatch):
    """Copies a release's files to the current folder, and returns what that release made of them."""
    monkeypatch.syspath_prepend(Path(stored_runs.__file__).parent)  # for --arch stored_runs:net
    shutil.copytree(request.param, ".", dirs_exist_ok=True)
    return jobs.load("expected.pt")


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=ROUNDING)


def places(name):
    """Returns the flags that any use of the run needs here: its data has moved, and its model is ours to name."""
    data, arch, _ = COMMANDS[name]
    return ["--data", data, "--arch", arch]


@pytest.mark.parametrize("name", [*COMMANDS, *PROGRAMS])
def test_the_command_that_began_a_run_takes_it_to_where_its_release_would_have(expected, name):
    saved = jobs.load(f"stopped/{name}/last.pt")
    assert (saved["step"], saved["epoch"], saved["consumed"]) == (STOPPED_AFTER, 1, 16)
    assert stored_runs.train(name, f"stopped/{name}") == 0
    starts = Path("stopped", name, "starts.jsonl").read_text().splitlines()
    assert [json.loads(start)["step"] for start in starts] == [0, STOPPED_AFTER]
    assert_same(stored_runs.outcome(f"stopped/{name}"), expected["outcomes"][name])


@pytest.mark.parametrize("name", COMMANDS)
def test_a_run_needs_none_of_its_settings_again_however_often_it_is_resumed(expected, name):
    assert main([*places(name), "--output", f"stopped/{name}", "--device", "cpu", "--max-steps", "9"]) == 0
    assert main([*places(name), "--output", f"stopped/{name}", "--device", "cpu"]) == 0
    assert_same(stored_runs.outcome(f"stopped/{name}"), expected["outcomes"][name])


@pytest.mark.parametrize("name", COMMANDS)
def test_a_runs_config_repeats_the_run_and_keeps_every_setting(expected, name):
    config = f"stopped/{name}/config.yaml"
    assert main(["--config", config, *places(name), *FIRST_WEIGHTS.get(name, []), "--output", "again"]) == 0
    assert_same(stored_runs.outcome("again"), expected["outcomes"][name])
    then, now = (yaml.safe_load(Path(path).read_text()) for path in (config, "again/config.yaml"))
    kept = then.keys() - {"format_version", "data", "weights"}
    assert {setting: now[setting] for setting in kept} == {setting: then[setting] for setting in kept}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_checkpoint_scores_and_answers_as_it_did(expected, name):
    assert_same(stored_runs.use(f"stopped/{name}/last.pt", *COMMANDS[name][:2]), expected["uses"][name])


def test_an_export_scores_and_answers_as_it_did(expected):
    assert_same(stored_runs.use("export.safetensors", "photos", NET), expected["uses"]["export"])


def test_the_records_of_all_runs_make_a_report(expected):
    assert main(["report", *(f"stopped/{name}" for name in expected["outcomes"]), "--output", "all.html"]) == 0
    page = Path("all.html").read_text()
    assert [name for name in expected["outcomes"] if f">stopped/{name}<" not in page] == []


def test_a_calibration_gives_a_forecast_its_bandwidth(expected, capsys):
    stored = json.loads(Path("calibration.json").read_text())
    largest = stored["allreduces"][-1]
    assert len(stored["workers"]) == 2  # so each has sent as many bytes as were summed
    transfer = largest["seconds"] - min(allreduce["seconds"] for allreduce in stored["allreduces"])
    gigabits = 8 * largest["bytes"] / transfer / 1e9
    forecast = ["--dry-run", "--workers", "4", "--calibration", "calibration.json"]
    assert main([*places("hold-out"), "--image-size", "16", "-b", "2", "--device", "cpu", *forecast]) == 0
    assert f"{gigabits:.3g} Gbit/s" in capsys.readouterr().out
