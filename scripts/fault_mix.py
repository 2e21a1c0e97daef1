"""Puts one run through faults of every kind, and checks that each step is in its log once and that nothing is lost.

    python -m scripts.fault_mix --faults 200

Each launch has 1 to 3 workers under one of the engines, and meets one fault.
"""

import argparse
import os
import random
import resource
import tempfile
import time
from collections import Counter
from contextlib import chdir, suppress
from pathlib import Path

import psutil

from tests.support import jobs, long_jobs, toy
from tests.support.long_jobs import worker

_STEPS_PER_FAULT = 14
_OPTIONS = {"checkpoint_every": 1, "ballast": 100_000, "pause": 0.2, "stall_timeout": 3}


def _kill_all(job, _victim):
    job.kill()


def _kill_loader(_job, victim):
    server = next(child for child in victim.children() if "loader_process" in " ".join(child.cmdline()))
    server.children()[0].kill()


def _fill_disk(_job, _victim):
    """No file of rank 0's may grow to a checkpoint's size."""
    worker(0).rlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))


FAULTS = {
    "SIGKILL to a worker": lambda _job, victim: victim.kill(),
    "SIGKILL to all": _kill_all,
    "SIGTERM": lambda _job, victim: victim.terminate(),
    "SIGSTOP": lambda _job, victim: victim.suspend(),
    "dead loader": _kill_loader,
    "full disk": _fill_disk,
}


def _saved_step():
    return jobs.load("run/last.pt")["step"] if Path("run/last.pt").exists() else 0


def _one_launch(fault, workers, how, chance, epochs):
    saved = _saved_step()
    for path in (Path("trained.jsonl"), *Path().glob("rank*.pid")):
        path.unlink(missing_ok=True)
    options = _OPTIONS | {"epochs": epochs, "loader_workers": int(fault == "dead loader")}
    with jobs.Job(long_jobs.command(jobs.launcher(workers, how), **options)) as job:
        job.until(lambda: len(list(Path().glob("rank*.pid"))) == workers)
        assert long_jobs.trained()[0]["step"] == saved + 1, f"saved at step {saved}, but went on elsewhere"
        time.sleep(chance.uniform(0, 0.8))
        with suppress(psutil.NoSuchProcess):
            FAULTS[fault](job, worker(chance.randrange(workers)))
        job.finish(timeout=90)
    assert job.code != 0, job.output
    assert "damaged" not in job.output, job.output
    # Every step is saved. One may be under way, and the one before it still on its way to the disk.
    lost = long_jobs.trained()[-1]["step"] - _saved_step()
    assert 0 <= lost <= (0 if fault == "SIGTERM" else 2), f"{lost} steps were lost:\n{job.output}"
    return job


def inject(faults, seed, least_workers=1):
    """Works in the current folder. Returns how often each fault has struck."""
    chance, epochs = random.Random(seed), (faults + 1) * _STEPS_PER_FAULT // 7
    order = [fault for _ in range(0, faults, len(FAULTS)) for fault in chance.sample(list(FAULTS), len(FAULTS))][
        :faults
    ]
    for number, fault in enumerate(order, 1):
        workers, how = chance.randint(least_workers, 3), chance.choice(["any", "gloo", "torchrun"])
        began = time.monotonic()
        _one_launch(fault, workers, how, chance, epochs)
        took = time.monotonic() - began
        print(f"{number}: {fault} on {workers} ({how}): saved at step {_saved_step()}, {took:.0f} s", flush=True)
    Path("hurry").touch()
    quick = long_jobs.command([], epochs=epochs, checkpoint_every=1000)
    jobs.run(quick, timeout=600)
    long_jobs.assert_each_step_once(7 * epochs)
    assert jobs.load("run/last.pt")["callbacks"]["Script.1"]["steps"] == 7 * epochs
    os.rename("run", "disturbed")
    jobs.run(quick, timeout=600)
    for name in ("lr", "images"):
        assert [x[name] for x in jobs.records("disturbed", "step")] == [x[name] for x in jobs.records("run", "step")]
    states = [jobs.load(f"{name}/last.pt")["state_dict"] for name in ("disturbed", "run")]
    difference = max((states[0][name] - states[1][name]).abs().max() for name in states[0])
    print(f"The largest difference from an undisturbed run: {difference:.1e}")
    toy.assert_same_state(*states, parameters=1e-4, statistics=1e-4)
    return Counter(order)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    os.environ |= {"PYTHONPATH": str(Path(__file__).parents[1]), "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder, chdir(folder), jobs.preloading():
        counts = inject(arguments.faults, arguments.seed)
    print(f"{dict(counts)}: every step is in the log once, and nothing was lost.")
