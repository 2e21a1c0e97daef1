"""The test's side of tests/workers/long_job.py."""

import json
from pathlib import Path

import psutil

from tests.support import jobs, toy

ENDLESS = {"epochs": 10_000, "pause": 0.02}


def command(launcher, fresh=False, **options):
    return [*launcher, *jobs.python("tests.workers.long_job", json.dumps(options), fresh=fresh)]


def trained():
    lines = Path("trained.jsonl").read_text().split("\n")[:-1] if Path("trained.jsonl").exists() else []
    return [json.loads(line) for line in lines]


def train_on(job, workers, steps=3, timeout=120):
    """Waits for that many further steps on that many workers."""
    seen = len(trained())
    job.until(lambda: len({line["step"] for line in trained()[seen:] if line["size"] == workers}) >= steps, timeout)


def worker(rank):
    return psutil.Process(int(Path(f"rank{rank}.pid").read_text()))


def assert_each_step_once(last):
    assert [record["step"] for record in jobs.records("run", "step")] == list(range(1, last + 1))
    assert [record["step"] for record in jobs.records("run", "validation")] == list(range(7, last + 1, 7))


def assert_as_if_undisturbed(epochs, exact=False):
    """Against a run on one worker, which the equivalence tests tie to a plain loop."""
    toy.trainer("undisturbed", epochs=epochs, exact=exact).fit()
    toy.assert_same_state(*(jobs.load(f"{name}/last.pt")["state_dict"] for name in ("run", "undisturbed")))
    assert_each_step_once(7 * epochs)
    for event, field in [("step", "lr"), *[("step", "loss"), ("validation", "model_digest")] * exact]:
        found, expected = ([record[field] for record in jobs.records(name, event)] for name in ("run", "undisturbed"))
        assert found == expected
    assert jobs.status("run")["state"] == "finished"


def elastic(*hosts, least=2, most=3, interface="lo"):
    """An elastic launcher whose hosts the test changes with `set_hosts`."""
    set_hosts(*hosts)
    Path("discover").write_text("#!/bin/sh\ncat hosts\n")
    Path("discover").chmod(0o755)
    sizes = ["-np", len(hosts), "--min-np", least, "--max-np", most]
    network = ["--network-interface", interface] if interface else []
    return [*jobs.horovodrun(), *sizes, "--host-discovery-script", "./discover", *network]


def set_hosts(*hosts):
    Path("hosts.new").write_text("".join(f"{host}:1\n" for host in hosts))
    Path("hosts.new").replace("hosts")
