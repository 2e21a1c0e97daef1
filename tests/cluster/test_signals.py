"""Signals from outside, as schedulers and people send them. Signals to one worker are in test_failures.py."""

import os
import signal

import pytest

from tests.support import jobs, long_jobs
from tests.support.tiers import extended

pytestmark = pytest.mark.launch


def to_launcher(job, number):
    job.process.send_signal(number)


def to_group(job, number):
    os.killpg(job.process.pid, number)


def to_every_process(job, number):
    """As Slurm does. Loaders are among them."""
    for process in job.processes():
        process.send_signal(number)


@pytest.mark.parametrize(
    ("how", "send", "number"),
    [
        extended("gloo", to_launcher, signal.SIGTERM),
        ("gloo", to_launcher, signal.SIGKILL),
        extended("gloo", to_group, signal.SIGINT),
        ("gloo", to_every_process, signal.SIGTERM),
        extended("mpi", to_launcher, signal.SIGTERM),
        extended("mpi", to_group, signal.SIGINT),
        extended("mpi", to_every_process, signal.SIGUSR1),
        ("mpirun", to_launcher, signal.SIGTERM),
        extended("mpirun", to_launcher, signal.SIGKILL),
        extended("torchrun", to_launcher, signal.SIGTERM),
    ],
    ids=lambda value: getattr(value, "name", getattr(value, "__name__", value)),
)
def test_the_job_saves_its_last_step_and_leaves_no_orphan(how, send, number):
    loaders = int(send is to_every_process)
    with jobs.Job(
        long_jobs.command(jobs.launcher(2, how, fresh=True), fresh=True, loader_workers=loaders, **long_jobs.ENDLESS)
    ) as job:
        long_jobs.train_on(job, 2)
        send(job, number)
        job.finish(timeout=30)
    status = jobs.status("run")
    assert (status["state"], status["exit_code"]) == ("stopped", 143), job.output
    assert jobs.load("run/last.pt")["step"] == status["step"] == max(line["step"] for line in long_jobs.trained())
    assert job.code != 0
