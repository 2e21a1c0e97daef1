"""The image's entry point as the first process of a namespace, whose end kills all others, as in a container."""

import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support import jobs, long_jobs, needs
from tests.support.tiers import extended

ENTRY = [sys.executable, needs.ROOT / "docker/entrypoint.py"]


@pytest.mark.launch
@pytest.mark.parametrize(("workers", "how"), [(1, "any"), extended(2, "mpi"), extended(2, "gloo")])
def test_docker_stop_leads_to_a_checkpoint_even_if_a_step_outlasts_the_launchers_patience(workers, how):
    namespace = ["unshare", "--pid", "--fork", "--mount-proc"]
    needs.need(shutil.which("unshare") and not subprocess.call([*namespace, "true"], timeout=10), "PID namespaces")
    container = [*namespace, *ENTRY]
    pause = {"mpi": 2, "gloo": 6, "any": 0.02}[how]
    with jobs.Job(long_jobs.command([*container, *jobs.launcher(workers, how)], epochs=10_000, pause=pause)) as job:
        long_jobs.train_on(job, workers, steps=1)
        (first,) = psutil.Process(job.process.pid).children()
        first.send_signal(signal.SIGTERM)
        job.finish(timeout=60)
    assert (job.code, jobs.status("run")["state"]) == (143, "stopped"), job.output
    assert jobs.load("run/last.pt")["step"] == max(line["step"] for line in long_jobs.trained())


@pytest.mark.parametrize(
    ("words", "code", "text"),
    [
        (["sh", "-c", "echo ran; exit 7"], 7, "ran"),
        (["--epoch", 1], 2, "Did you mean --epochs?"),
        (["doctor"], 127, "such as: hvdtrain doctor"),
        (["sshd"], 2, "Mount the job's ssh key as /ssh/id_rsa"),
    ],
)
def test_it_passes_on_the_commands_result_or_says_what_is_missing(words, code, text, tmp_path):
    assert text in jobs.run([*ENTRY, *words], expect=code, env={"HOME": str(tmp_path)})
