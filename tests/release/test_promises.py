"""What a release has offered still works, and what it has written still opens. programs.py made the fixtures."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import hvdtrain
from hvdtrain.cli import main
from tests.release import programs
from tests.support import jobs, needs

NEW_DEFAULTS = {"exif_rotate": True}  # each has its upgrade step in CHANGELOG.md


@pytest.fixture(params=sorted(needs.ROOT.glob("tests/fixtures/release-*")), ids=lambda path: path.name)
def release(request, monkeypatch):
    monkeypatch.syspath_prepend(Path(programs.__file__).parent)  # for --arch programs:net
    return request.param


def test_every_public_name_keyword_and_flag_is_still_there(release):
    then, now = json.loads((release / "inventory.json").read_text()), programs.inventory()
    assert then["members"].keys() - {"Loop.optimizer()"} <= set(hvdtrain.__all__)
    for name, members in then["members"].items():
        for member, parameters in members.items():
            present = now["members"][name][member]
            assert present[: len(parameters)] == parameters, f"{name}.{member}"
            assert all("=" in added for added in present[len(parameters) :]), f"{name}.{member}"
    assert {name: now["settings"][name] for name in then["settings"]} == then["settings"] | NEW_DEFAULTS
    for command, flags in then["flags"].items():
        assert {flag: now["flags"][command].get(flag) for flag in flags} == flags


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
