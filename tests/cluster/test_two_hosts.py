from pathlib import Path

import pytest

from tests.support import jobs, long_jobs
from tests.support.hosts import ADDRESSES, CABLE, two_hosts

pytestmark = [pytest.mark.launch, pytest.mark.extended]


@pytest.fixture
def hosts(tmp_path_factory):
    with two_hosts(tmp_path_factory.mktemp("ssh")) as made:
        yield made


@pytest.mark.parametrize("how", ["mpi", "gloo"])
def test_a_job_spans_two_hosts_of_which_only_rank_0_sees_the_folder(hosts, how):
    Path("elsewhere").mkdir()
    where = ["-H", ",".join(f"{address}:1" for address in ADDRESSES), "--network-interface", CABLE, "--disable-cache"]
    wander = ["sh", "-c", '[ "$(hostname)" = host0 ] || cd elsewhere; exec "$@"', "sh"]
    jobs.run(long_jobs.command([*hosts.on(0), *jobs.launcher(2, how), *where, *wander]))
    long_jobs.assert_as_if_undisturbed(epochs=3)
    assert sorted(path.name for path in Path("elsewhere").iterdir()) == ["rank1.pid", "trained.jsonl"]


def test_torchrun_spans_two_hosts_whose_names_resolve_to_loopback(hosts):
    """As Debian sets a host up. Rank 0's host also knows the master's address only as 127.0.1.1."""

    def node(number):
        master = "127.0.1.1" if number == 0 else ADDRESSES[0]
        Path(f"hosts{number}").write_text(f"127.0.0.1 localhost\n127.0.1.1 host{number}\n{master} master\n")
        names = ["unshare", "--mount", "sh", "-c", f'mount --bind hosts{number} /etc/hosts && exec "$@"', "sh"]
        torchrun = ["torchrun", "--nnodes", 2, "--node-rank", number, "--master-addr", "master", "--no-python"]
        return jobs.Job(long_jobs.command([*hosts.on(number), *names, *torchrun]))

    with node(0) as first, node(1) as second:
        assert (first.finish(90).code, second.finish(30).code) == (0, 0), first.output + second.output
    long_jobs.assert_as_if_undisturbed(epochs=3)


def test_a_worker_that_is_frozen_on_the_other_host_is_named(hosts):
    where = ["-H", ",".join(f"{address}:1" for address in ADDRESSES), "--network-interface", CABLE, "--disable-cache"]
    launcher = [*hosts.on(0), *jobs.launcher(2, "mpi"), *where]
    with jobs.Job(long_jobs.command(launcher, **long_jobs.ENDLESS, stall_timeout=4)) as job:
        long_jobs.train_on(job, 2)
        (frozen := long_jobs.worker(1)).suspend()
        job.finish(timeout=60)
        job.until(lambda: not frozen.is_running() or frozen.status() == "zombie", timeout=30, must_run=False)
    assert job.code != 0
    assert "worker 1 on host1 is frozen" in jobs.status("run")["message"], job.output


def test_an_elastic_job_survives_a_host_that_falls_silent(hosts):
    """The lost host is rank 0, and it closes no connection: its cable is pulled."""
    launcher = long_jobs.elastic(ADDRESSES[1], least=1, interface=CABLE)
    with jobs.Job(long_jobs.command([*hosts.on(0), *launcher], epochs=20, pause=0.25)) as job:
        long_jobs.train_on(job, 1)
        long_jobs.set_hosts(*ADDRESSES)
        long_jobs.train_on(job, 2, steps=9)
        hosts.unplug(1)
        long_jobs.train_on(job, 1, timeout=30)
        Path("hurry").touch()
        job.finish(timeout=60)
    assert job.code == 0, job.output
    long_jobs.assert_as_if_undisturbed(epochs=20)


@pytest.mark.parametrize("first", ADDRESSES, ids=["the launcher's own", "another"])
def test_an_elastic_job_starts_on_one_host_and_finds_the_interface_on_which_the_second_joins(hosts, first):
    launcher = long_jobs.elastic(first, least=1, interface=None)
    with jobs.Job(long_jobs.command([*hosts.on(0), *launcher], epochs=20, pause=0.25)) as job:
        long_jobs.train_on(job, 1)
        long_jobs.set_hosts(*ADDRESSES)
        long_jobs.train_on(job, 2)
        Path("hurry").touch()
        job.finish(timeout=60)
    assert job.code == 0, job.output
    long_jobs.assert_as_if_undisturbed(epochs=20)


def test_an_elastic_job_that_started_on_loopback_says_why_another_host_cannot_join(hosts):
    launcher = long_jobs.elastic("localhost", least=1, interface=None)
    with jobs.Job(long_jobs.command([*hosts.on(0), *launcher], epochs=20, pause=0.25)) as job:
        long_jobs.train_on(job, 1)
        long_jobs.set_hosts("localhost", ADDRESSES[1])
        job.until(lambda: "cannot join" in job.output, timeout=30)
        long_jobs.train_on(job, 1, steps=9)
        Path("hurry").touch()
        job.finish(timeout=60)
    assert job.code == 0, job.output
    assert job.output.count(f"{ADDRESSES[1]} cannot join") == 1 and "changing" not in job.output
