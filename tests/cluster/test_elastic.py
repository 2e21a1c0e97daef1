"""Elastic jobs on one machine, with several spellings of the loopback address as hosts."""

import signal
from pathlib import Path

import pytest

from tests.support import jobs, long_jobs, toy
from tests.support.long_jobs import command, elastic, set_hosts, train_on, worker

pytestmark = pytest.mark.launch

A, B, C, D, E = "localhost", "127.0.0.1", "127.1", "127.0.1", "127.000.0.1"


def test_rank_0_dies_and_workers_join_and_leave_without_changing_the_run():
    slow = {"kind": "slow", "rank": 1, "step": 2}  # for longer than a silent host is given
    with jobs.Job(command(elastic(A, B, C), epochs=20, pause=0.25, fault=slow)) as job:
        train_on(job, 3, steps=9)
        assert "lost" not in job.output, "a slow worker was taken for dead"
        worker(0).kill()
        train_on(job, 2)
        set_hosts(A, B, C, D)  # the dead one stays barred
        train_on(job, 3)
        worker(0).send_signal(signal.SIGTERM)
        train_on(job, 2)
        Path("hurry").touch()
        job.finish()
    assert job.code == 0, job.output
    assert job.output.count("Traceback") == 0, job.output
    long_jobs.assert_as_if_undisturbed(epochs=20)

    # Steps after the last commit are done again. What counts is each step's last go.
    last_size = {line["step"]: line["size"] for line in long_jobs.trained()}
    kept = {(x["step"], *x["indices"]) for x in long_jobs.trained() if x["size"] == last_size[x["step"]]}
    for epoch in range(20):
        images = [index for step, *indices in kept if (step - 1) // 7 == epoch for index in indices]
        assert sorted(images) == list(range(toy.SIZE))


@pytest.mark.extended
def test_an_exact_run_that_loses_rank_0_ends_with_the_same_bits():
    with jobs.Job(command(elastic(A, B, C), epochs=6, pause=0.25, exact=True)) as job:
        train_on(job, 3, steps=10)
        worker(0).kill()
        train_on(job, 2)
        Path("hurry").touch()
        job.finish()
    assert job.code == 0, job.output
    long_jobs.assert_as_if_undisturbed(epochs=6, exact=True)


def test_a_host_is_withdrawn_and_then_the_launcher_is_stopped():
    with jobs.Job(command(elastic(A, B, C), **long_jobs.ENDLESS)) as job:
        train_on(job, 3)
        set_hosts(B, C)
        train_on(job, 2)
        job.process.terminate()
        job.finish(timeout=30)
    assert job.code == 143, job.output
    assert "terminate called" not in job.output
    assert jobs.status("run")["state"] == "stopped"
    steps = [line["step"] for line in long_jobs.trained()]
    assert jobs.load("run/last.pt")["step"] == max(steps)
    assert len(steps) == sum(2 if step % 7 == 0 else 4 for step in set(steps)), "no step was lost and done again"


def test_a_job_starts_on_one_host_without_being_told_its_interface():
    jobs.run(command(elastic(A, least=1, interface=None), epochs=1), timeout=60)
    assert jobs.status("run")["state"] == "finished"


@pytest.mark.extended
def test_a_job_says_that_it_waits_for_slots_and_starts_when_one_host_has_them():
    launcher = elastic(A, B, interface=None)
    set_hosts(A)
    with jobs.Job(command(launcher, epochs=1)) as job:
        job.until(lambda: "the job needs 2 slots, and the usable hosts have 1" in job.output, timeout=60)
        Path("hosts").write_text(f"{A}:2\n")
        job.finish(timeout=60)
    assert job.code == 0, job.output
    assert jobs.records("run", "step")[-1]["world_size"] == 2


def test_an_exception_is_not_retried():
    with jobs.Job(command(elastic(A, B, least=1), fault={"kind": "raise", "rank": 1, "step": 9})) as job:
        job.until(long_jobs.trained)
        job.finish(timeout=30)
    assert job.code == 1
    assert job.output.count("hvdtrain: error: Worker 1 on") == 1
    assert jobs.status("run")["state"] == "failed"


def test_a_crash_that_recurs_is_not_retried_for_ever():
    launcher = elastic(A, B, most=2)
    set_hosts(A, B, C, D, E)
    output = jobs.run(command(launcher, fault={"kind": "kill", "rank": 1, "step": 2}), expect=1)
    assert "Workers died 3 times in a row" in output


def test_hosts_that_do_not_share_the_folder_are_refused():
    Path("elsewhere").mkdir()
    wander = ["sh", "-c", '[ "$HOROVOD_RANK" = 0 ] || cd elsewhere; exec "$@"', "sh"]
    output = jobs.run(command([*elastic(A, B), *wander]), expect=2)
    assert output.count("does not see rank 0's run") == 1
