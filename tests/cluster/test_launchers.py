"""The same command and the same checkpoints under torchrun. The other suites run on both engines too."""

import json
import os
from pathlib import Path

import pytest

from hvdtrain.cluster import launcher
from tests.support import jobs, long_jobs

pytestmark = pytest.mark.launch


@pytest.mark.extended
def test_a_run_begun_under_horovodrun_ends_under_torchrun_which_needs_no_horovod_and_leaves_no_thread():
    jobs.run(long_jobs.command(jobs.launcher(2, "gloo"), max_steps=7))
    Path("hidden").mkdir()
    Path("hidden/horovod.py").write_text("raise SystemExit('Horovod was imported')")
    env = {"PYTHONPATH": f"{Path('hidden').resolve()}:{os.environ['PYTHONPATH']}"}
    command = long_jobs.command(jobs.launcher(3, "torchrun"), note_threads=True)
    assert "3 (torch.distributed)" in jobs.run(command, env=env)
    threads = [json.loads(line) for line in Path("threads.jsonl").read_text().splitlines()]
    has_gloo = [any("gloo" in name for name in names) for names in threads]
    assert sorted(has_gloo) == [False] * 3 + [True] * 3, "each worker has some after fit(), and none at its exit"
    long_jobs.assert_as_if_undisturbed(epochs=3)
    assert [record["world_size"] for record in jobs.records("run", "step")] == [2] * 7 + [3] * 14


@pytest.mark.extended
def test_torchruns_restart_finds_the_default_folder_and_resumes():
    *torchrun, last = jobs.launcher(2, "torchrun")
    kill = {"kind": "kill", "rank": 1, "step": 11}
    jobs.run(
        long_jobs.command(
            [*torchrun, "--max-restarts", 1, last], fresh=True, output=None, checkpoint_every=3, pause=0.05, fault=kill
        )
    )
    (folder,) = Path("runs").iterdir()
    folder.rename("run")
    assert [line.split(",")[0] for line in Path("run/starts.jsonl").read_text().splitlines()] == [
        '{"step": 0',
        '{"step": 9',
    ]
    long_jobs.assert_as_if_undisturbed(epochs=3)


@pytest.mark.parametrize(
    ("variables", "has_terminal", "size"),
    [
        ({"SLURM_STEP_ID": "0", "PMIX_RANK": "0"}, True, 1),
        ({"SLURM_STEP_ID": "0"}, False, 1),
        ({"SLURM_STEP_ID": "1"}, False, 4),
        ({"SLURM_STEP_ID": "0", "PMIX_RANK": "0"}, False, 4),
        ({"SLURM_STEP_ID": "0", "SLURM_PROCID": "2"}, False, 4),
    ],
)
def test_slurms_shell_is_one_process_and_a_step_from_it_is_not(monkeypatch, variables, has_terminal, size):
    for name, value in ({"SLURM_PTY_PORT": "4000", "SLURM_STEP_NUM_TASKS": "4"} | variables).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("psutil.Process.terminal", lambda _: "/dev/pts/1" if has_terminal else None)
    assert launcher.size() == size
