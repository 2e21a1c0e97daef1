"""Kills a job again and again, and checks that each restart resumes and that the end is bit-identical.

    python -m scripts.fault_injection --kills 50

The job saves every step, and carries ballast so that writing takes most of its time. Every other kill is aimed
at a write; the rest fall at random, some of them during start-up.
"""

import argparse
import contextlib
import os
import random
import shutil
import signal
import tempfile
import time
from pathlib import Path

import psutil

from tests.support import jobs, long_jobs, toy

_STEPS_PER_KILL = 21  # more than any launch gets through


def _saved_step():
    return jobs.load("run/last.pt")["step"] if Path("run/last.pt").exists() else 0


def _is_writing(since):
    """Whether there is a half-written checkpoint, other than one left by an earlier kill."""
    with contextlib.suppress(FileNotFoundError):
        return any(path.stat().st_mtime > since for path in Path("run").glob(".*new.pt*"))
    return False


def _wait_for_a_moment(job, began, chance, aimed):
    saved, seen = _saved_step(), len(long_jobs.trained())
    if not aimed and chance.random() < 0.3:
        job.until(Path("run/status.json").exists)
        time.sleep(chance.uniform(0, 5))
        return
    first = job.until(lambda: long_jobs.trained()[seen:])[0]
    assert first["step"] == saved + 1, f"saved at step {saved}, but went on with step {first['step']}"
    time.sleep(chance.uniform(0, 0.6))
    deadline = time.monotonic() + 5
    while aimed and not _is_writing(began) and time.monotonic() < deadline:
        time.sleep(0.001)


def inject(kills, seed):
    """Works in the current folder. Returns how many kills cut a write short."""
    chance, in_writes = random.Random(seed), 0
    options = {"epochs": (kills + 1) * _STEPS_PER_KILL // 7, "checkpoint_every": 1, "ballast": 4_000_000, "pause": 0.03}
    command = long_jobs.command(jobs.launcher(2), **options)
    for number in range(kills):
        began = time.time()
        with jobs.Job(command) as job:
            processes = job.until(lambda job=job: len(found := job.processes()) > 2 and found)
            _wait_for_a_moment(job, began, chance, aimed=number % 2 == 0)
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(signal.SIGKILL)
        assert "hvdtrain:" not in job.output, job.output  # neither an error nor a damaged file
        in_writes += _is_writing(began)
        print(f"kill {number + 1}: saved at step {_saved_step()}{', during a write' * _is_writing(began)}", flush=True)
    assert _saved_step() < 7 * options["epochs"], "the run ended before the last kill"
    Path("hurry").touch()
    quick = long_jobs.command(jobs.launcher(2), **options | {"checkpoint_every": 1000, "ballast": 0})
    jobs.run(quick, timeout=600)
    long_jobs.assert_each_step_once(7 * options["epochs"])
    shutil.move("run", "killed")
    jobs.run(quick, timeout=600)
    killed, undisturbed = jobs.load("killed/last.pt"), jobs.load("run/last.pt")
    toy.assert_same_state(killed["state_dict"], undisturbed["state_dict"], parameters=0)
    return in_writes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        in_writes = inject(arguments.kills, arguments.seed)
    print(f"{arguments.kills} kills, {in_writes} during a write: every restart resumed, and the end is bit-identical.")
