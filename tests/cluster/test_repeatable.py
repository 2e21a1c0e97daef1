"""--exact, --deterministic and an elastic job on a GPU, for `make gpu-check`. The CPU cases rehearse the same steps."""

from pathlib import Path

import pytest

from tests.support import jobs, long_jobs
from tests.support.needs import DEVICES

pytestmark = [pytest.mark.launch, pytest.mark.extended]


def digests(folder):
    found = [record["model_digest"] for record in jobs.records(folder, "validation")]
    assert len(set(found)) == len(found) > 1
    return found


def train(workers, device, *arguments):
    sharing = jobs.sharing_a_gpu() if device == "cuda" else []
    worker = jobs.python("tests.workers.repeatable", device, *arguments)
    jobs.run([*jobs.launcher(workers, "gloo"), *sharing, *worker], gpus=device == "cuda")


@pytest.mark.parametrize("device", DEVICES)
def test_an_exact_run_has_the_same_bits_on_one_worker_and_on_two(device):
    train(1, device, "exact", "one")
    train(2, device, "exact", "two")
    assert digests("one") == digests("two")


@pytest.mark.parametrize("device", DEVICES)
def test_a_deterministic_run_repeats_its_bits(device):
    train(2, device, "deterministic", "first", "second")
    assert digests("first") == digests("second")


@pytest.mark.parametrize("device", DEVICES)
def test_an_exact_elastic_job_loses_a_worker_and_ends_with_the_undisturbed_bits(device):
    settings, on_gpu = {"device": device, "exact": True, "epochs": 4}, device == "cuda"
    # Each of the two hosts has one worker, so both take the first GPU.
    launcher = [*long_jobs.elastic("localhost", "127.0.0.1", least=1), *jobs.sharing_a_gpu(always=on_gpu)]
    with jobs.Job(long_jobs.command(launcher, **settings, pause=0.25), gpus=on_gpu) as job:
        long_jobs.train_on(job, 2, steps=9)
        long_jobs.worker(1).kill()
        long_jobs.train_on(job, 1)
        Path("hurry").touch()
        job.finish()
    assert job.code == 0, job.output
    jobs.run(long_jobs.command([], **settings, output="undisturbed"), gpus=on_gpu)
    assert digests("run") == digests("undisturbed")
