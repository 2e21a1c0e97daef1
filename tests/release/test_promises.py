"""What a release has offered still works, and what it has written still opens. programs.py made the fixtures."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import hvdtrain
from tests.release import programs
from tests.release.programs import main
from tests.support import jobs, needs

NEW_DEFAULTS = {"exif_rotate": True}  # each has its upgrade step in CHANGELOG.md
UNDOCUMENTED = ("Mean.then", "Sum.then")  # The inventories list these attributes, but no page has shown them.
RESULTS = ("FitResult", "ValidationResult")  # Users read their fields, and never construct them.


@pytest.fixture(params=sorted(needs.ROOT.glob("tests/fixtures/release-*")), ids=lambda path: path.name)
def release(request, monkeypatch):
    monkeypatch.syspath_prepend(Path(programs.__file__).parent)  # for --arch programs:net
    return request.param


@pytest.fixture(scope="module")
def now():
    return programs.inventory()


@pytest.fixture
def then(release):
    return json.loads((release / "inventory.json").read_text())


def test_every_documented_name_and_keyword_is_still_there(then, now):
    assert then["members"].keys() - {"Loop.optimizer()"} <= set(hvdtrain.__all__)
    for name, members in then["members"].items():
        for member, parameters in members.items():
            if f"{name}.{member}" in UNDOCUMENTED:
                continue
            present = now["members"][name][member]
            if name in RESULTS and member == "__init__":
                assert names_of(parameters) <= names_of(present), name
            else:
                assert present[: len(parameters)] == parameters, f"{name}.{member}"
                assert all("=" in added for added in present[len(parameters) :]), f"{name}.{member}"


def names_of(parameters):
    return {parameter.split()[0] for parameter in parameters}


def test_every_setting_keeps_its_default(then, now):
    assert {name: now["settings"][name] for name in then["settings"]} == then["settings"] | NEW_DEFAULTS


def test_every_flag_takes_as_many_values_as_it_did_and_sets_the_same_setting(then, now):
    """What argparse calls a command's own option, or an argument without a flag, is not shown to users."""
    for command, flags in then["flags"].items():
        present = now["flags"][command]
        for flag, (destination, values) in flags.items():
            if flag.startswith("-"):
                assert flag in present and present[flag][1] == values, f"{command} {flag}"
                if destination in then["settings"]:
                    assert present[flag][0] == destination, f"{command} {flag}"
        assert values_without_a_flag(present) == values_without_a_flag(flags), command


def values_without_a_flag(flags):
    return [values for name, (_, values) in flags.items() if not name.startswith("-")]


@pytest.mark.parametrize("train", [programs.with_trainer, programs.with_loop])
def test_a_run_resumes_in_mid_epoch_with_the_batches_that_it_would_have_had(release, train):
    Path("run").mkdir()
    assert jobs.load(shutil.copy(release / f"{train.__name__}.pt", "run/last.pt"))["consumed"] == 16
    ended, expected = train("run"), jobs.load(release / "expected.pt")[train.__name__]
    torch.testing.assert_close(ended["batches"], expected["batches"], rtol=0, atol=0)
    torch.testing.assert_close(ended, expected, rtol=0, atol=1e-5)


def test_its_config_trains_on_its_pack_as_it_did_and_its_export_scores_the_same(release):
    shutil.copytree(release / "pack", "pack")
    assert main(["--config", str(release / "config.yaml"), "--output", "run"]) == 0
    model = ["--weights", str(release / "export.safetensors"), "--arch", "programs:net"]
    assert main(["eval", *model, "--data", "pack", "--output", "scored"]) == 0
    expected = pytest.approx(jobs.load(release / "expected.pt")["run"], abs=1e-5)
    assert (programs.last_validation("run"), programs.last_validation("scored")) == (expected, expected)
