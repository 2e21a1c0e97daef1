import contextlib
import io
import json
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
import torch

from hvdtrain import Callback
from hvdtrain.cli import main
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.run.bucket_folder import run_folder
from hvdtrain.storage import lease
from hvdtrain.storage.stores import locate
from hvdtrain.system.notices import Notices
from tests.support import jobs, toy


@pytest.fixture
def bucket(minio, proxy, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.1)
    return minio.bucket()


class At(Callback):
    def __init__(self, step, action):
        self._step, self._action = step, action

    def on_step(self, trainer):
        if trainer.step == self._step:
            self._action()


def test_a_stop_waits_for_its_upload_and_an_empty_disk_resumes(bucket, minio, proxy):
    address, proxy.failing, proxy.slow_seconds = f"s3://{bucket}/run", 0.1, 0
    with pytest.raises(SystemExit, match="143"):
        toy.trainer(address, callbacks=[At(9, lambda: os.kill(os.getpid(), signal.SIGTERM))], exact=True).fit()
    assert torch.load(io.BytesIO(minio.get(bucket, "run/last.pt")))["step"] == 10
    assert json.loads(minio.get(bucket, "run/status.json"))["state"] == "stopped"
    shutil.rmtree("cache")
    result = toy.trainer(address).fit()
    assert result.output / "best.pt" == f"{address}/best.pt"
    assert result.model_digest == toy.trainer("alone", exact=True).fit().model_digest
    records = [json.loads(line) for line in minio.get(bucket, "run/metrics.jsonl").splitlines()]
    assert [one["loss"] for one in records if one["event"] == "step"] == [
        x["loss"] for x in jobs.records("alone", "step")
    ]
    assert json.loads(minio.get(bucket, "run/status.json"))["state"] == "finished"
    assert sum("tensorboard/" in key for key in minio.keys(bucket)) == 2 and "run/best.pt" in minio.keys(bucket)
    assert main(["report", address, "alone"]) == 0 and address in Path("report.html").read_text()


def test_training_goes_on_during_an_upload(bucket, proxy):
    has_gone_on, waited = threading.Event(), []

    def hold_back(method, path):
        if method == "PUT" and path.endswith("last.pt"):
            waited.append(has_gone_on.wait(60))

    proxy.before = hold_back
    toy.trainer(f"s3://{bucket}", callbacks=[At(13, has_gone_on.set)]).fit()
    assert waited == [True] * 3


def test_a_second_job_is_refused_and_the_first_goes_on(bucket):
    def second_job():
        with pytest.raises(InputError, match=f"Another job, on .*, is using s3://{bucket}/run"):
            lease.Lease(*locate(f"s3://{bucket}/run")).take(0)

    assert toy.trainer(f"s3://{bucket}/run", callbacks=[At(2, second_job)]).fit().epoch == 3


def test_a_job_that_was_taken_for_dead_writes_no_more(bucket, minio, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 1000)
    monkeypatch.setattr(lease, "WATCH_SECONDS", 0)
    other = lease.Lease(*locate(f"s3://{bucket}/run"))
    with pytest.raises(HvdtrainError, match="has taken over"):
        toy.trainer(f"s3://{bucket}/run", callbacks=[At(2, lambda: other.take(0))]).fit()
    assert "run/last.pt" not in minio.keys(bucket)
    other.check()


def step_of(content):
    return torch.load(io.BytesIO(content))["step"]


def test_a_run_whose_objects_vanish_puts_them_back(bucket, minio, capsys):
    def empty_the_bucket():
        for key in minio.keys(bucket):
            minio.delete(bucket, key)

    toy.trainer(f"s3://{bucket}/kept").fit()
    whole = {key.replace("kept/", "run/") for key in minio.keys(bucket) if "tensorboard" not in key}
    result = toy.trainer(f"s3://{bucket}/run", callbacks=[At(13, empty_the_bucket)]).fit()
    assert {key for key in minio.keys(bucket) if "tensorboard" not in key} == whole
    assert step_of(minio.get(bucket, "run/last.pt")) == result.step


@pytest.mark.parametrize(("state", "resumed_step"), [("running", 7), ("stopped", 3)])
def test_a_kill_between_the_uploads_of_best_and_last_resumes_from_best(bucket, minio, state, resumed_step):
    """A run that has ended in order has an older last.pt only if the user has put it there."""
    with pytest.raises(SystemExit):
        toy.trainer("run", callbacks=[At(2, lambda: os.kill(os.getpid(), signal.SIGTERM))]).fit()
    older = Path("run/last.pt").read_bytes()
    best = toy.trainer("run", max_steps=7).fit().best
    Path("run/last.pt").unlink()
    Path("run/last.pt").write_bytes(older)
    Path("run/status.json").write_text(json.dumps(jobs.status("run") | {"state": state}))
    for name in ("last.pt", "best.pt", "status.json", "metrics.jsonl", "starts.jsonl"):
        minio.put(bucket, f"run/{name}", Path("run", name).read_bytes())

    with contextlib.closing(run_folder(f"s3://{bucket}/run")) as folder:
        saved = folder.latest(Notices())
    assert saved["step"] == step_of(minio.get(bucket, "run/last.pt")) == resumed_step
    if state == "running":
        assert toy.trainer(f"s3://{bucket}/run", max_steps=7).fit().best == best


def left_by_a_killed_job(address):
    """Returns the checkpoint of a stopped run, in the folder where rank 0 of a job at this address works."""
    with pytest.raises(SystemExit):
        toy.trainer("stopped", callbacks=[At(9, lambda: os.kill(os.getpid(), signal.SIGTERM))], exact=True).fit()
    return shutil.copytree("stopped", run_folder(address).path) / "last.pt"


def test_the_only_checkpoints_outlast_the_next_start_and_resume(bucket, capsys):
    left_by_a_killed_job(f"s3://{bucket}/run")
    expected = toy.trainer(f"s3://{bucket}/run", exact=True).fit().model_digest
    (rescued,) = Path("cache/rescued-runs").iterdir()
    assert f"They are kept in {rescued.absolute()}" in capsys.readouterr().err
    assert jobs.load(rescued / "last.pt")["step"] == 10
    assert toy.trainer(rescued).fit().model_digest == expected


def test_a_start_that_fails_does_not_put_an_older_checkpoint_into_the_bucket(bucket, minio, proxy):
    result = toy.trainer(address := f"s3://{bucket}/run", exact=True).fit()
    shutil.rmtree(run_folder(address).path)
    left_by_a_killed_job(address)
    refusals = iter(["denied"] * 2)
    proxy.requests.clear()
    has_lease = lambda: any(request.method == "PUT" for request in proxy.requests)  # noqa: E731
    proxy.before = lambda _, path: next(refusals, None) if path.endswith(".pt") and has_lease() else None
    with pytest.raises(InputError, match="is refused"):
        toy.trainer(address).fit()
    assert step_of(minio.get(bucket, "run/last.pt")) == result.step > 10


def test_checkpoints_that_the_bucket_refuses_are_kept_on_the_disk(bucket, proxy, capsys):
    proxy.before = lambda method, path: "denied" if method == "PUT" and path.endswith(".pt") else None
    with pytest.raises(HvdtrainError, match="is refused"):
        toy.trainer(f"s3://{bucket}/run").fit()
    (rescued,) = Path("cache/rescued-runs").iterdir()
    assert jobs.load(rescued / "last.pt")["step"] > 0 and str(rescued) in capsys.readouterr().err


def test_another_run_that_is_copied_over_this_one_is_not_overwritten(bucket, minio):
    def replace():
        for key in minio.keys(bucket):
            minio.delete(bucket, key)
        minio.put(bucket, "run/last.pt", b"another run's")

    def once_nothing_is_being_saved():
        while not minio.get(bucket, "run/last.pt"):
            time.sleep(0.05)
        time.sleep(0.3)
        replace()

    with pytest.raises(HvdtrainError, match=r"run/last\.pt has been replaced"):
        toy.trainer(f"s3://{bucket}/run", callbacks=[At(13, once_nothing_is_being_saved)]).fit()
    assert minio.get(bucket, "run/last.pt") == b"another run's"
    assert len(list(Path("cache/rescued-runs").glob("*/last.pt"))) == 1


def test_a_record_that_has_expired_from_the_bucket_is_there_at_the_end(bucket, minio):
    def expire():
        while not minio.get(bucket, "run/config.yaml"):
            time.sleep(0.05)
        minio.delete(bucket, "run/config.yaml")

    toy.trainer(f"s3://{bucket}/run", callbacks=[At(13, expire)]).fit()
    assert minio.get(bucket, "run/config.yaml")
