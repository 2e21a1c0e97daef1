import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from hvdtrain import Accumulator, Callback, HvdtrainError, InputError, Loop, TrainConfig
from hvdtrain.cli import main
from scripts import fault_injection, fault_mix
from tests.support import jobs, long_jobs, pictures, toy

FIXTURES = Path(__file__).parents[1] / "fixtures"


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.extended
@pytest.mark.launch
def test_kills_at_random_moments_end_bit_identical_to_an_undisturbed_run():
    fault_injection.inject(kills=4, seed=0)


@pytest.mark.launch
def test_a_run_killed_on_two_workers_goes_on_on_three_and_then_on_one():
    kill = {"kind": "kill", "rank": 0, "step": 11}
    jobs.run(long_jobs.command(jobs.launcher(2), checkpoint_every=3, pause=0.05, fault=kill), expect=137)
    assert jobs.load("run/last.pt")["step"] == 9
    jobs.run(long_jobs.command(jobs.launcher(3), global_batch_size=None, max_steps=14))
    jobs.run(long_jobs.command([], global_batch_size=None))
    long_jobs.assert_as_if_undisturbed(epochs=3)
    assert [record["world_size"] for record in jobs.records("run", "step")] == [2] * 9 + [3] * 5 + [1] * 7


@pytest.mark.extended
@pytest.mark.launch
def test_deterministic_repeats_every_bit_on_three_workers():
    jobs.run([*jobs.launcher(3), *jobs.python("tests.workers.repeated")])
    first, *others = (jobs.load(f"run{number}/last.pt") for number in range(3))
    for other in others:
        toy.assert_same_state(other["state_dict"], first["state_dict"], parameters=0, statistics=0)


@pytest.mark.parametrize(
    "options", [{}, {"precision": "fp16"}, {"optimizer": lambda parameters: torch.optim.AdamW(parameters, fused=True)}]
)
def test_optimizer_and_scaler_go_on_where_they_were(options):
    toy.trainer("whole", **options).fit()
    toy.trainer("run", max_steps=10, **options).fit()
    toy.trainer("run", net=toy.model(seed=1), **options).fit()
    resumed, whole = jobs.load("run/last.pt"), jobs.load("whole/last.pt")
    toy.assert_same_state(resumed["state_dict"], whole["state_dict"], parameters=0)
    assert resumed["scaler"] == whole["scaler"]


def test_a_finished_run_says_so_and_changes_nothing(capsys):
    first, before = toy.trainer("run").fit(), contents("run")
    again = toy.trainer("run", net=toy.model(seed=1))
    assert again.fit() == first
    assert again.validate() == first.validation
    assert "has finished, so there is nothing to do" in capsys.readouterr().out
    assert contents("run") == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.1, "seed": 3}, r"--lr 0.1 \(the run has --lr 0.05\); --seed 3 \(the run has --seed 0\)"),
        ({"lr": None, "base_lr": 0.05}, r"--base-lr 0.05 \(the run has --lr 0.05\)"),
        ({"global_batch_size": 64}, "--global-batch-size 64"),
        ({"train": toy.Images(seed=2)}, "other training data"),
        ({"val": toy.Images(44)}, "other validation data"),
        ({"net": toy.model()[:7]}, "does not fit this model"),
        ({"optimizer": torch.optim.Adam}, "other optimizer"),
    ],
)
def test_a_change_that_makes_another_run_is_refused_and_named(change, message):
    toy.trainer("run", max_steps=3).fit()
    before = contents("run")
    with pytest.raises(InputError, match=message):
        toy.trainer("run", **change).fit()
    assert contents("run") == before


def test_some_changes_are_allowed_with_a_notice(capsys):
    toy.trainer("run").fit()
    result = toy.trainer("run", epochs=4, batch_size=16, precision="bf16", log_every=3, checkpoint_every=2).fit()
    assert (result.step, jobs.records("run", "step")[-1]["global_batch"]) == (28, 32)
    notices = capsys.readouterr().err.splitlines()
    assert [notice.split()[2] for notice in notices] == ["--batch-size", "--epochs", "--precision"]


def test_the_folder_alone_resumes_and_the_data_may_move(tmp_path):
    pictures.data_set(tmp_path / "data")
    assert main(["--data", "data", "--arch", "small_cnn", "--epochs", "3", "--max-steps", "1", "--output", "run"]) == 0
    assert main(["--output", "run", "--max-steps", "2"]) == 0
    shutil.move("data", "moved")
    assert main(["--output", "run", "--data", "moved"]) == 0
    assert [record["step"] for record in jobs.records("run", "step")] == [1, 2, 3]


def flip_a_bit(path):
    raw = bytearray(path.read_bytes())
    raw[raw.index(jobs.load(path)["state_dict"]["7.weight"].numpy().tobytes())] ^= 1
    path.unlink()  # best.pt may be the same file
    path.write_bytes(raw)


def cut_short(path):
    raw = path.read_bytes()
    path.unlink()
    path.write_bytes(raw[:5000])


@pytest.mark.parametrize("damage", [flip_a_bit, cut_short, Path.unlink])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage, capsys):
    toy.trainer("run", max_steps=14).fit()
    damage(Path("run/last.pt"))
    with open("run/metrics.jsonl", "a") as log:
        log.write('{"event": "step", "st')
    toy.trainer("run").fit()
    assert "resuming from previous.pt, at step 7" in capsys.readouterr().err
    long_jobs.assert_as_if_undisturbed(epochs=3)


def test_a_run_with_no_whole_checkpoint_is_not_started_again():
    toy.trainer("run", max_steps=14).fit()
    for path in Path("run").glob("*.pt"):
        cut_short(path)
    with pytest.raises(InputError, match="are damaged"):
        toy.trainer("run").fit()


@pytest.mark.parametrize(
    ("content", "message"),
    [({"format_version": 3}, "format_version 3.*Upgrade"), ({"model": {}}, "not an hvdtrain checkpoint")],
)
def test_a_newer_or_foreign_checkpoint_is_refused(content, message):
    toy.trainer("run", max_steps=14).fit()
    torch.save(content, "run/last.pt")
    with pytest.raises(InputError, match=message):
        toy.trainer("run").fit()


@pytest.mark.launch
def test_two_jobs_cannot_share_a_folder():
    with jobs.Job(long_jobs.command([], **long_jobs.ENDLESS)) as job:
        long_jobs.train_on(job, 1)
        with pytest.raises(InputError, match="Another job is using run"):
            toy.trainer("run").fit()
        long_jobs.train_on(job, 1)


def test_two_steps_of_one_slurm_job_have_their_own_folders_and_find_them_again(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "4711")
    outputs = []
    for step, (rate, limit) in enumerate([(0.01, 7), (0.02, 7), (0.02, None), (0.01, None)]):
        monkeypatch.setattr("hvdtrain.run.folder._ended_runs", 0)  # as in a new process
        monkeypatch.setenv("SLURM_STEP_ID", str(step))
        outputs.append(toy.trainer(max_steps=limit, lr=rate).fit().output)
    assert outputs[0] == outputs[3] != outputs[1] == outputs[2]
    assert [len(jobs.records(output, "step")) for output in outputs] == [21] * 4


def test_a_requeued_slurm_job_finds_each_of_its_runs_folders(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "4711")
    for limit in (7, None):
        monkeypatch.setattr("hvdtrain.run.folder._ended_runs", 0)  # as in a new process
        outputs = [toy.trainer(max_steps=limit, lr=rate).fit().output for rate in (0.01, 0.02)]
        assert outputs == [Path("runs/Sequential-slurm4711"), Path("runs/Sequential-slurm4711-2")]
    assert [len(jobs.records(output, "step")) for output in outputs] == [21, 21]


def test_the_clock_triggers_checkpoints():
    class Crash(Callback):
        def on_step(self, trainer):
            assert trainer.step < 5

    with pytest.raises(AssertionError):
        toy.trainer("run", checkpoint_minutes=1e-9, callbacks=[Crash()]).fit()
    assert jobs.load("run/last.pt")["step"] == 4


def test_callbacks_state_is_saved_and_must_be_plain():
    class Keeper(Callback):
        def __init__(self, value):
            self.value = value

        def state_dict(self):
            return {"value": self.value}

        def load_state_dict(self, state):
            self.value = state["value"]

    toy.trainer("run", max_steps=2, callbacks=[Keeper(np.float64(1.5)), Keeper([2])]).fit()
    fresh = [Keeper(None), Keeper(None)]
    toy.trainer("run", callbacks=fresh).fit()
    assert [keeper.value for keeper in fresh] == [1.5, [2]]
    with pytest.raises(HvdtrainError, match=r"Keeper.state_dict\(\) holds an object"):
        toy.trainer("other", callbacks=[Keeper(json.JSONDecoder())]).fit()


def test_the_users_signal_handlers_and_config_file_survive():
    Path("run").mkdir()
    Path("run/config.yaml").write_text("epochs: 3  # mine")
    before = signal.getsignal(signal.SIGINT)
    toy.trainer("run").fit()
    assert signal.getsignal(signal.SIGINT) is before
    assert Path("run/config.yaml.orig").read_text() == "epochs: 3  # mine"


def test_a_format_1_adaptive_checkpoint_resumes_with_its_estimates():
    """The fixture is `toy.trainer("run", adaptive_batch=64, epochs=20, max_steps=100).fit()`."""
    Path("run").mkdir()
    saved = jobs.load(shutil.copy(FIXTURES / "checkpoint-v1-adaptive.pt", "run/last.pt"))["adaptive"]
    toy.trainer("run", epochs=20, max_steps=102).fit()
    first = jobs.records("run", "step")[0]
    assert (first["step"], first["global_batch"]) == (101, saved["layout"][1])
    assert first["variance"] == pytest.approx(saved["noise"]["variances"] / saved["noise"]["weight"])


def looped(output, max_steps=None):
    model = toy.model()
    with Loop(TrainConfig(**toy.SETTINGS, max_steps=max_steps, output=output), toy.Images()) as loop:
        optimizer = loop.optimizer(model, torch.optim.SGD(model.parameters(), momentum=0.9), schedule=True)
        loop.keep(losses=(losses := Accumulator()))
        for _ in loop.epochs():
            for step in loop.steps():
                for x, y in step:
                    optimizer.backward(loss := torch.nn.functional.cross_entropy(model(x), y))
                    losses.add(len(x), loss=loss.detach())
                optimizer.step()
    return model.state_dict(), losses.means()


def test_a_format_1_checkpoint_of_a_loop_resumes_to_the_same_end():
    """The fixture is `looped("run", 10)`."""
    Path("run").mkdir()
    shutil.copy(FIXTURES / "checkpoint-v1-loop.pt", "run/last.pt")
    (state, means), (expected_state, expected_means) = looped("run"), looped("whole")
    toy.assert_same_state(state, expected_state)
    assert means == pytest.approx(expected_means, abs=1e-5)
    assert json.loads(Path("run/starts.jsonl").read_text())["step"] == 10


def test_a_format_1_checkpoint_resumes_to_the_same_end():
    """The fixture is `toy.trainer("run", max_steps=10).fit()`. It is never to be written again."""
    Path("run").mkdir()
    shutil.copy(FIXTURES / "checkpoint-v1.pt", "run/last.pt")
    toy.trainer("run", net=toy.model(seed=1)).fit()
    toy.trainer("whole").fit()
    toy.assert_same_state(*(jobs.load(f"{name}/last.pt")["state_dict"] for name in ("run", "whole")))
    assert jobs.records("run", "step")[0]["step"] == 11


@pytest.mark.extended
@pytest.mark.launch
def test_a_mix_of_faults_on_changing_workers_loses_nothing():
    assert fault_mix.inject(faults=6, seed=1, least_workers=2).keys() == fault_mix.FAULTS.keys()
