"""Whatever goes wrong on one worker, all of them end, the cause is named, and the last checkpoint stays good."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import jobs, long_jobs, needs, pictures, toy
from tests.support.tiers import extended


@pytest.fixture(scope="module", params=[extended("mpirun"), "gloo", extended("torchrun")])
def troubled(request, tmp_path_factory):
    """The launch's folder, and by trouble how it ended on each rank."""
    folder = tmp_path_factory.mktemp(request.param)
    command = [*jobs.launcher(2, request.param), *jobs.python("tests.workers.troubles")]
    jobs.run(command, cwd=folder, env={"HOROVOD_GLOO_TIMEOUT_SECONDS": "3"}, timeout=90)
    ranks = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]
    return folder, {name: [rank[name] for rank in ranks] for name in ranks[0]}


@pytest.mark.parametrize(
    ("trouble", "words", "saved_step"),
    [
        ("forward", ["Worker 1 on", "ArithmeticError: the planted fault"], 7),
        ("backward", ["Worker 1 on", "the planted fault"], 7),
        ("validation", ["Worker 1 on", "the planted fault"], 14),
        ("callback", ["Worker 1 on", "the planted fault"], 7),
        ("memory", ["Worker 1 on", "Lower --batch-size"], 7),
        ("loader", ["Worker 1 on", "loader process died", "SIGSEGV"], None),
        ("disk", ["Cannot write to disk", "Free some space"], 7),
        ("loss", ["The loss is nan by step 14", "Lower the learning rate"], 7),
        ("weights", ["0.bias is no longer finite at step 14"], 7),
        ("replica", ["worker 1's parameters differ"], 7),
    ],
)
def test_a_failure_ends_every_worker_with_its_cause(troubled, trouble, words, saved_step):
    folder, endings = troubled
    (kind, message), (other_kind, _) = endings[trouble]
    assert kind == "HvdtrainError"
    assert other_kind not in ("finished", "HorovodInternalError")
    status = jobs.status(folder / trouble)
    assert (status["state"], status["exit_code"]) == ("failed", 1)
    for word in words:
        assert word in message
        assert word in status["message"]
    last = folder / trouble / "last.pt"
    assert (jobs.load(last)["step"] if last.exists() else None) == saved_step
    assert not list((folder / trouble).glob(".*.pt*"))


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ("settings", "Worker 1 was started with --momentum 0.5, but worker 0 with --momentum 0.9"),
        ("data", "Worker 1 has other training data"),
        ("model", "Build the same model on every worker"),
    ],
)
def test_workers_that_differ_are_refused_at_the_start(troubled, trouble, words):
    folder, endings = troubled
    for kind, message in endings[trouble]:
        assert kind == "InputError"
        assert words in message
    assert not (folder / trouble).exists()


def test_slow_work_on_one_rank_outlasts_the_collectives_timeout(troubled):
    assert troubled[1]["slow"] == [["finished", ""]] * 2


@pytest.mark.parametrize(
    ("trouble", "step"), [("SIGTERM", 10), ("SIGINT", 10), ("SIGUSR1", 10), ("stop in validation", 14)]
)
def test_a_signal_to_one_worker_stops_all_at_one_step(troubled, trouble, step):
    folder, endings = troubled
    assert endings[trouble] == [["Stopped", "143"]] * 2
    assert jobs.status(folder / trouble) | {"epoch": 0} == {
        "state": "stopped",
        "exit_code": 143,
        "step": step,
        "epoch": 0,
        "message": "",
    }
    saved = jobs.load(folder / trouble / "last.pt")
    assert (saved["step"], saved["validated_step"]) == (step, 7)


@pytest.mark.parametrize("trouble", ["forward", "validation", "disk", "loss", "stop in validation", "SIGTERM"])
def test_after_the_trouble_the_run_resumes_as_if_undisturbed(troubled, trouble):
    shutil.copytree(troubled[0] / trouble, "run")
    toy.trainer("run").fit()
    toy.assert_same_state(*(jobs.load(path / "last.pt")["state_dict"] for path in (Path("run"), troubled[0] / "slow")))
    assert [record["step"] for record in jobs.records("run", "validation")] == [7, 14, 21]


@pytest.mark.launch
@pytest.mark.parametrize(
    ("how", "kind"),
    [
        ("mpirun", "raise"),
        ("mpirun", "stuck"),
        ("gloo", "kill"),
        extended("gloo", "raise"),
        extended("gloo", "stuck"),
        extended("mpirun", "kill"),
    ],
)
def test_an_uncaught_failure_ends_the_job(how, kind):
    command = long_jobs.command(jobs.launcher(2, how), fault={"kind": kind, "rank": 1, "step": 9})
    with jobs.Job(command) as job:
        job.until(long_jobs.trained)
        job.finish(timeout=30)
    assert job.code == (137 if kind == "kill" else 1), job.output
    if kind != "kill":
        assert job.output.count("Traceback") == 1
        assert job.output.count("hvdtrain: error: Worker 1 on") == 1
        assert "ArithmeticError: the planted fault" in job.output
    assert jobs.load("run/last.pt")["step"] == 7


@pytest.mark.extended
@pytest.mark.launch
def test_a_really_full_and_a_read_only_disk_are_reported(tmp_path):
    can_mount = shutil.which("unshare") and subprocess.run(["unshare", "-rm", "true"], timeout=10).returncode == 0
    needs.need(can_mount, "mount namespaces")
    pictures.data_set(tmp_path / "data")
    os.mkdir("disk")
    script = """
        mount -t tmpfs -o size=1200k none disk
        train() { python -m hvdtrain --data data --arch small_cnn --epochs 3 --output disk/run; echo "exit $?"; }
        train; cp disk/run/last.pt kept.pt
        mount -o remount,ro disk
        train
    """
    output = jobs.run(["unshare", "-rm", "sh", "-c", script])
    full, read_only, _ = output.split("exit ")
    assert "No space left on device. Free some space" in full
    assert read_only.startswith("1") and "Read-only file system" in read_only
    assert output.endswith("exit 2\n")
    assert jobs.load("kept.pt")["step"] == 1
