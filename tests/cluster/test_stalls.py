"""Frozen workers and blocked reads, in real jobs."""

import os
import re
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain.cluster.stalls.verdict import Report, Rules, judge
from tests.support import jobs, long_jobs, pictures, toy
from tests.support.long_jobs import command, elastic, train_on, worker
from tests.support.tiers import extended

SECONDS = int(os.environ.get("STALL_SECONDS", 4))
SOON = {"epochs": 12, "pause": 0.1, "stall_timeout": SECONDS, "checkpoint_every": 2}


def assert_stalled(job, culprit):
    assert job.code not in (0, None), job.output
    assert job.output.count("hvdtrain: error: Nothing has advanced") == 1, job.output
    status = jobs.status("run")
    assert (status["state"], status["exit_code"]) == ("failed", 75)
    assert re.search(culprit, status["message"]), job.output
    assert re.search(r"waiting for the other workers:\n.*\.py:\d+ in ", job.output), job.output


def assert_resumes():
    Path("hurry").touch()
    jobs.run(command([], **SOON))
    long_jobs.assert_as_if_undisturbed(SOON["epochs"])


@pytest.mark.launch
@pytest.mark.parametrize(("how", "rank"), [("mpirun", 0), extended("gloo", 2), extended("torchrun", 1)])
def test_a_frozen_worker_is_named_and_the_job_ends_and_resumes(how, rank):
    with jobs.Job(command(jobs.launcher(3, how), **SOON)) as job:
        train_on(job, 3, steps=5)
        worker(rank).suspend()
        job.finish(timeout=90)
    assert_stalled(job, rf"worker {rank} on \S+ is frozen")
    assert_resumes()


@pytest.mark.launch
@pytest.mark.parametrize(("how", "loaders"), [extended("mpirun", 1), extended("gloo", 0), ("torchrun", 0)])
def test_a_blocked_read_is_named_and_the_job_ends_and_resumes(how, loaders):
    with jobs.Job(command(jobs.launcher(2, how), **SOON, loader_workers=loaders)) as job:
        train_on(job, 2)
        os.mkfifo("blocking")
        job.finish(timeout=90)
    assert_stalled(job, r"worker \d on \S+ is blocked in reading sample 0 of train_data")
    os.unlink("blocking")
    assert_resumes()


@pytest.mark.launch
def test_an_image_that_blocks_is_named_and_a_stop_signal_does_not_wait_for_the_timeout():
    pictures.data_set(Path("d"))
    flags = ["--data", "d", "--arch", "small_cnn", "--image-size", 8, "--epochs", 9999, "--output", "run"]
    with jobs.Job(jobs.python("hvdtrain", *flags, "--loader-workers", 0)) as job:
        job.until(lambda: jobs.records("run", "validation"))
        os.mkfifo("pipe")
        os.replace("pipe", "d/train/red/red3.jpg")
        time.sleep(2)
        job.process.terminate()
        job.finish(timeout=60)
    assert job.code == 143, job.output
    assert jobs.status("run")["state"] == "stopped"
    assert re.search(r"blocked in reading \S+/d/train/red/red3.jpg", jobs.status("run")["message"])


@pytest.mark.extended
@pytest.mark.launch
def test_an_elastic_job_drops_a_frozen_worker_and_goes_on():
    with jobs.Job(command(elastic("localhost", "127.0.0.1", "127.1"), **SOON | {"pause": 0.2})) as job:
        train_on(job, 3, steps=5)
        worker(0).suspend()
        time.sleep(1)
        train_on(job, 2)
        Path("hurry").touch()
        job.finish()
    assert job.code == 0, job.output
    assert re.search(r"Worker 0 on \S+ has been frozen", job.output)
    long_jobs.assert_as_if_undisturbed(SOON["epochs"])


@pytest.mark.launch
def test_a_job_that_is_suspended_as_a_whole_goes_on():
    with jobs.Job(command(jobs.launcher(2, "mpirun"), **SOON)) as job:
        train_on(job, 2)
        for number in (signal.SIGSTOP, signal.SIGCONT):
            for process in job.processes():
                process.send_signal(number)
            time.sleep(SECONDS + 2 if number == signal.SIGSTOP else 0)
        Path("hurry").touch()
        job.finish()
    assert job.code == 0, job.output
    assert "Nothing has advanced" not in job.output
    long_jobs.assert_each_step_once(7 * SOON["epochs"])


@pytest.mark.extended
@pytest.mark.launch
def test_honest_work_and_the_users_own_code_do_not_end_the_job():
    """Each takes over twice the timeout, and longer than Gloo's own."""
    env = {"HOROVOD_GLOO_TIMEOUT_SECONDS": "2"}
    output = jobs.run([*jobs.launcher(2, "gloo"), *jobs.python("tests.workers.slow_work")], env=env, expect=75)
    assert "is in your own code" in output, output
    assert jobs.status("honest")["state"] == jobs.status("callback")["state"] == "finished"
    assert re.search(r"note: Nothing has advanced .* worker 1 on \S+ is in a callback of yours\. The job waits", output)
    assert "is in your own code" in jobs.status("strict")["message"]


REPORTS = st.lists(
    st.tuples(st.floats(0, 100), st.sampled_from(["computing", "working", "loading", "waiting", "users", "silent"])),
    min_size=1,
    max_size=5,
).map(lambda rows: [Report(rank, "h", idle, kind, "") for rank, (idle, kind) in enumerate(rows)])


@given(REPORTS, st.booleans())
def test_a_job_ends_only_when_no_worker_advances_and_never_blames_one_that_waits(reports, is_strict):
    found, kinds = judge(reports, Rules(20, is_strict)), {report.kind for report in reports}
    assert (found is None) == any(report.idle < 20 for report in reports)
    if found:
        is_excused = "users" in kinds and not is_strict and not kinds & {"silent", "loading"}
        assert found.action == ("warn" if is_excused else "end")
        assert "waiting" not in {report.kind for report in found.culprits}
        assert found.culprits or kinds == {"waiting"}


def test_an_elastic_job_drops_only_those_that_are_stuck():
    reports = [Report(0, "h", 30, "waiting", ""), Report(1, "h", 30, "loading", "")]
    assert judge(reports, Rules(20, True, is_elastic=True))[:2] == ("drop", reports[1:])
    assert judge(reports[1:], Rules(20, True, is_elastic=True)).action == "end"


def test_a_run_leaves_no_watchdog_behind():
    before = set(threading.enumerate()), set(psutil.Process().children())
    toy.trainer("run", tensorboard=False, loader_workers=0).fit()
    assert (set(threading.enumerate()), set(psutil.Process().children())) == before
