"""Two epochs of Fashion-MNIST with --exact, in every way that must end with one model_digest. It takes half an hour.

    python -m scripts.exact_runs [workers] [kills] [elastic]

`workers` runs on 2, 3 and 8 of them, under all three engines. `kills` kills a run 20 times and restarts it on a random
number of workers. `elastic` kills rank 0 of an elastic job. Each is held against an undisturbed run on one worker.
"""

import argparse
import contextlib
import os
import random
import tempfile
import time
from pathlib import Path

from tests.support import jobs, long_jobs, needs
from tests.workers.exact import FASHION, outcome

SETTINGS = FASHION | {
    "epochs": 2,
    "global_batch_size": 256,
    "schedule": "cosine",
    "log_every": 10,
    "checkpoint_every": 7,
}
ENGINES = ("mpirun", "gloo", "torchrun")


def command(launcher, output):
    flags = [word for name, value in SETTINGS.items() for word in (f"--{name.replace('_', '-')}", value)]
    return [*launcher, *jobs.python("hvdtrain", "--exact", "--data", needs.fashion_mnist(), *flags, "--output", output)]


def last_step(output):
    return max((record["step"] for record in jobs.records(output, "step")), default=0)


def on_workers():
    for workers, engine in ((2, "gloo"), (3, "torchrun"), (8, "mpirun")):
        jobs.run(command(jobs.launcher(workers, engine), output := f"{workers} workers, {engine}"), timeout=900)
        yield output


def killed():
    chance, output = random.Random(0), "killed 20 times"
    for kill in range(1, 21):
        workers, engine = chance.randint(1, 4), chance.choice(ENGINES)
        with jobs.Job(command(jobs.launcher(workers, engine), output)) as job:
            job.until(lambda goal=20 * kill: last_step(output) >= goal, timeout=300)
            time.sleep(chance.uniform(0, 1))
        print(f"killed on {workers} workers, {engine}, after step {last_step(output)}", flush=True)
    jobs.run(command(jobs.launcher(2), output), timeout=900)
    yield output


def elastic():
    output = "elastic, without rank 0"
    with jobs.Job(command(long_jobs.elastic("localhost", "127.0.0.1", "127.1"), output)) as job:
        job.until(lambda: last_step(output) >= 100, timeout=300)
        for process in job.processes():
            if process.environ().get("HOROVOD_RANK") == "0":
                process.kill()
        job.finish(900)
    assert job.code == 0, job.output
    assert {record["world_size"] for record in jobs.records(output, "step")} == {3, 2}
    yield output


WAYS = {"workers": on_workers, "kills": killed, "elastic": elastic}


def main(ways):
    jobs.run(command([], "alone"), timeout=900)
    expected = outcome("alone")["records"]
    print("alone:", jobs.records("alone", "validation")[-1], flush=True)
    for way in ways:
        for output in WAYS[way]():
            print(f"{output}: {jobs.records(output, 'validation')[-1]['model_digest']}", flush=True)
            assert outcome(output)["records"] == expected, f"{output} has other records"
    print("Every run has the same records, with the same model_digest.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ways", nargs="*", default=list(WAYS))
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), jobs.preloading():
        main(parser.parse_args().ways)
