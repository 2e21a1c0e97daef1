"""Real searches on Ray, which runs in a network namespace of its own."""

import json
import re
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from hvdtrain import InputError, TrainConfig, tune
from hvdtrain.cli import main
from hvdtrain.tuning import epochs, trial
from hvdtrain.tuning.asha import Asha
from tests.support import hosts, jobs, needs, toy

pytestmark = pytest.mark.extended


@pytest.fixture
def on_loopback(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:  # short, for Ray's sockets
        monkeypatch.setenv("RAY_TMPDIR", folder)
        monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Ray's switch for using 127.0.0.1
        yield hosts.loopback_only()


@pytest.mark.launch
def test_the_example_returns_a_checkpoint_that_eval_scores_as_reported(on_loopback):
    script = [sys.executable, needs.ROOT / "examples/tune/search.py", "--trials", 2, "--epochs", 1]
    output = jobs.run([*on_loopback, *script], timeout=300)
    trials = sorted(Path("runs/search").glob("trial-*"))
    assert [jobs.records(run, "step")[-1]["world_size"] for run in trials] == [2, 2]
    settings = [jobs.load(run / "last.pt")["settings"] for run in trials]
    assert all(settings[0][name] != settings[1][name] for name in ("lr", "momentum"))
    reported, path = re.search(r"top-1 (\S+)%\ncheckpoint: (.+)", output).groups()
    assert main(["eval", "--weights", path, "--output", "scored"]) == 0
    scores = [jobs.records(folder, "validation")[-1]["acc1"] for folder in ("scored", *trials)]
    assert f"{scores[0]:.2f}" == reported
    assert scores[0] == max(scores[1:])


@pytest.mark.launch
def test_a_search_survives_a_dead_worker_and_resumes_on_more_workers_and_asha_stops_the_poor_trial(on_loopback):
    command, search = [*on_loopback, *jobs.python("tests.workers.search")], Path("search {0}")
    Path("hold").touch()
    with jobs.Job(command) as job:
        job.until(lambda: any(len(jobs.records(run, "step")) == 24 for run in search.glob("trial-000-*")), 300)
        job.until(lambda: jobs.load(next(search.glob("trial-000-*/last.pt")))["step"] == 21)
    assert Path("crashed").exists()
    Path("hold").unlink()
    jobs.run(command, timeout=300)
    found = json.loads(Path("found.json").read_text())

    (good, poor), folders = found["trainer"], sorted(search.glob("trial-*"))
    assert good["epochs"] == list(range(1, 13))
    assert [record["world_size"] for record in jobs.records(folders[0], "step")] == [2] * 21 + [3] * 63
    expected = toy.trainer("undisturbed", epochs=12).fit()
    reported = jobs.load(Path(good["checkpoint"], "last.pt"))["state_dict"]
    toy.assert_same_state(reported, jobs.load("undisturbed/last.pt")["state_dict"])
    assert good["metrics"]["loss"] == pytest.approx(expected.validation.loss, abs=1e-5)
    losses = [[record["loss"] for record in jobs.records(folder, "validation")] for folder in folders]
    assert [losses[1][epoch - 1] > losses[0][epoch - 1] for epoch in (1, 3)] == [False, True], "ASHA's two rungs"
    assert poor["epochs"] == [1, 2, 3]
    assert [jobs.status(folder)["state"] for folder in folders] == ["finished", "stopped"]

    looped, failed = found["loop"]
    assert looped["epochs"] == [1, 2, 3]
    (model,) = jobs.load(Path(looped["checkpoint"], "last.pt"))["models"]
    assert looped["metrics"]["answer"] == pytest.approx(float(model["weight"] + model["bias"]))
    assert "the planted fault" in failed["error"]
    assert Path("attempts").read_text() == "one\n"


def test_a_trial_with_other_settings_gets_another_folder(monkeypatch):
    monkeypatch.setattr(trial.tune, "get_context", lambda: SimpleNamespace(get_trial_id=lambda: "abc_00003"))
    config = TrainConfig(data="a", epochs=2)
    assert trial._name(config, {}) == trial._name(config.replace(epochs=9, log_every=1), {}) == "trial-003-abaa6431"
    others = [(config.replace(data="b"), {}), (config.replace(batch_size=8), {}), (config, {"epochs": 2}), (config, {})]
    assert len({trial._name(*other) for other in others}) == 4


def test_a_replayed_epoch_sets_the_bar_but_never_stops_its_trial():
    asha, actions = Asha(grace_epochs=1), []
    asha.set_search_properties("acc1", "max")
    for number, (score, replayed) in enumerate([(90, True), (10, True), (20, False)]):
        asha.on_trial_add(None, entrant := SimpleNamespace(trial_id=number))
        actions.append(asha.on_trial_result(None, entrant, {"epoch": 1, "acc1": score, "replayed": replayed}))
    assert actions == ["CONTINUE", "CONTINUE", "STOP"]


def test_the_averaged_weights_score_is_reported_where_eval_would_take_them():
    toy.trainer("run", epochs=4, ema_decay=0.5, best_metric="loss", max_steps=24).fit()
    both = zip(*(jobs.records("run", kind) for kind in ("validation", "validation_ema")), strict=True)
    scored = epochs.scored(Path("run"), "loss", "min")
    assert [epoch.values["loss"] for epoch in scored] == [min(plain["loss"], ema["loss"]) for plain, ema in both]
    assert [(epoch.number, epoch.is_whole) for epoch in scored] == [(1, True), (2, True), (3, True), (4, False)]


@pytest.mark.parametrize(
    ("settings", "space", "options", "message"),
    [
        ({}, {"momentun": 1}, {}, "Did you mean momentum?"),
        ({}, {"output": "x"}, {}, "sets output for each trial"),
        ({}, {"weights": {"grid_search": ["a.pt", "https://host/b.pt?sig=abc"]}}, {}, "Ray stores the space"),
        ({}, {}, {"workers": 0}, "workers is 0"),
        ({}, {}, {"train": print}, "set config.best_metric"),
        ({"best_metric": "auc"}, {}, {"train": print}, "Is more auc better"),
    ],
)
def test_a_faulty_search_is_refused_before_ray_starts(settings, space, options, message):
    with pytest.raises(InputError, match=message):
        tune(TrainConfig(**settings), space, **options)
    assert not Path("runs").exists()
