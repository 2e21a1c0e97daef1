"""A run never replaces another run's files, or the user's."""

import errno
import fcntl
import json
import os
import shutil
import stat
import time
from pathlib import Path

import pytest
import torch

from hvdtrain import Callback, HvdtrainError, InputError, TrainConfig
from hvdtrain.cli import main
from hvdtrain.cluster.stalls.watchdog import Watchdog
from hvdtrain.run import epoch_files
from hvdtrain.run.folder import RunFolder, new_default_folder
from hvdtrain.storage import folder_lease, lease
from hvdtrain.storage.folder_lease import FolderLease
from tests.support import jobs, pictures, toy


class Disk:
    output = "run"

    def read(self):
        paths = filter(Path.is_file, Path("run").rglob("[!.]*"))
        return {str(path.relative_to("run")): path.read_bytes() for path in paths}

    def write(self, name, content):
        pictures.write("run", {name: content})

    def delete(self, name):
        Path("run", name).unlink()


class Bucket:
    def __init__(self, minio):
        self._minio, self._name = minio, minio.bucket()
        self.output = f"s3://{self._name}/run"

    def read(self):
        keys = (key for key in self._minio.keys(self._name) if key != "run/.lock")
        return {key.removeprefix("run/"): self._minio.get(self._name, key) for key in keys}

    def write(self, name, content):
        self._minio.put(self._name, f"run/{name}", content)

    def delete(self, name):
        self._minio.client.delete_object(Bucket=self._name, Key=f"run/{name}")


@pytest.fixture(params=["disk", "bucket"])
def place(request):
    if request.param == "disk":
        return Disk()
    request.getfixturevalue("proxy")
    return Bucket(request.getfixturevalue("minio"))


class At(Callback):
    def __init__(self, step, action):
        self._step, self._action = step, action

    def on_step(self, trainer):
        if trainer.step == self._step:
            self._action()


def crash(output, step, **settings):
    with pytest.raises(ZeroDivisionError):
        toy.trainer(output, callbacks=[At(step, lambda: 1 / 0)], **settings).fit()


def delete_checkpoints(place, but=None):
    for name in place.read():
        if name.endswith(".pt") and name != but:
            place.delete(name)


def test_a_finished_run_without_its_checkpoints_is_left_as_it_is(place):
    toy.trainer(place.output, epochs=1).fit()
    delete_checkpoints(place)
    before = place.read()
    for settings in ({"epochs": 1}, {"lr": 0.01}):
        with pytest.raises(InputError, match="records of a run of 7 steps, but not its checkpoints"):
            toy.trainer(place.output, **settings).fit()
    assert place.read() == before


def test_each_attempt_that_died_keeps_its_records_and_the_run_starts_again(place):
    crash(place.output, 3)
    first = place.read()
    crash(place.output, 10, lr=0.02)
    delete_checkpoints(place)
    second = place.read()
    assert toy.trainer(place.output, lr=0.01, epochs=1).fit().step == 7
    now = place.read()
    for name in ("config.yaml", "metrics.jsonl", "status.json"):
        assert (now[f"earlier/{name}"], now[f"earlier-2/{name}"]) == (first[name], second[name])
    records = map(json.loads, now["metrics.jsonl"].splitlines())
    assert [record["step"] for record in records if record["event"] == "step"] == list(range(1, 8))


def test_going_back_to_the_best_checkpoint_keeps_the_later_records(place):
    toy.trainer(place.output, max_steps=7).fit()
    best = place.read()["best.pt"]
    toy.trainer(place.output).fit()
    delete_checkpoints(place)
    place.write("best.pt", best)
    before = place.read()["metrics.jsonl"]
    toy.trainer(place.output, max_steps=8).fit()
    assert place.read()["earlier/metrics.jsonl"] == before


@pytest.mark.parametrize("name", ["metrics.jsonl", "status.json", "starts.jsonl", "mistakes.csv", "confusion.json"])
def test_a_users_file_under_one_of_a_runs_names_is_refused(place, name):
    place.write(name, content := b'{"step": 1, "state": "mine", "time": 3, "event": "step"}\n')
    with pytest.raises(InputError, match=f"{name} is not a record of hvdtrain's"):
        toy.trainer(place.output).fit()
    assert place.read() == {name: content}


def test_logs_configs_and_traces_of_the_user_survive_a_start_and_a_resume(place):
    mine = {"slurm-1.out": b"log", "config.yaml": b"epochs: 3 # a", "config.yaml.orig": b"b", "trace.json": b"c"}
    for name, content in mine.items():
        place.write(name, content)
    toy.trainer(place.output, max_steps=2).fit()
    place.write("config.yaml", edited := place.read()["config.yaml"] + b"# why this run matters\n")
    toy.trainer(place.output, max_steps=4, profile=True).fit()
    toy.trainer(place.output, max_steps=5).fit()
    now = place.read()
    kept = {name: content for name, content in now.items() if name.endswith((".orig", ".out"))}
    assert sorted(kept.values()) == sorted([*mine.values(), edited])
    assert "traceEvents" in json.loads(now["trace.json"])


def test_a_run_that_was_saved_during_a_slow_start_survives(place):
    seen = {}

    def slow_optimizer(parameters):
        toy.trainer(place.output, epochs=2).fit()
        seen.update(place.read())
        return torch.optim.SGD(parameters)

    with pytest.raises(InputError, match="while this one was starting"):
        toy.trainer(place.output, epochs=1, optimizer=slow_optimizer).fit()
    assert place.read() == seen and "last.pt" in seen


def test_a_stall_during_a_slow_start_leaves_another_runs_status_alone(monkeypatch):
    watchdogs, statuses = [], []
    meet = Watchdog.meet
    monkeypatch.setattr(Watchdog, "meet", lambda self, cluster: (watchdogs.append(self), meet(self, cluster)))

    def slow_optimizer(parameters):
        statuses.append(watchdogs[0].status("failed", 75, "stalled"))
        toy.trainer("run", epochs=1).fit()
        statuses.append(watchdogs[0].status("failed", 75, "stalled"))
        return torch.optim.SGD(parameters)

    with pytest.raises(InputError, match="while this one was starting"):
        toy.trainer("run", optimizer=slow_optimizer).fit()
    assert statuses[0][0] == Path("run/status.json") and statuses[1] is None


def test_eval_keeps_a_runs_tables_and_the_users_files_and_refreshes_its_own(place, capsys):
    pictures.data_set(Path("data"))
    common = ["--data", "data", "--arch", "small_cnn", "--image-size", "32", "--loader-workers", "0"]
    assert main([*common, "--epochs", "1", "--output", "other"]) == 0
    scoring = ["eval", *common, "--weights", "other/last.pt", "--output", place.output]
    place.write("mistakes.csv", b"mine")
    assert main(scoring) == 2 and place.read() == {"mistakes.csv": b"mine"}
    place.delete("mistakes.csv")
    assert main(scoring) == main(scoring) == 0
    scores = place.read()
    assert not any("/" in name for name in scores)

    assert main([*common, "--epochs", "1", "--output", place.output]) == 0
    trained = place.read()
    assert trained["earlier/per-class.csv"] == scores["per-class.csv"]
    assert trained["metrics.jsonl"].startswith(scores["metrics.jsonl"])
    assert main([*scoring, "--val-dir", "data/train"]) == 0
    now = place.read()
    assert "each class in eval/per-class.csv" in capsys.readouterr().out
    assert now["eval/per-class.csv"] != trained["per-class.csv"]
    assert now.pop("metrics.jsonl").startswith(trained.pop("metrics.jsonl")) and now.items() >= trained.items()


def test_a_record_that_is_an_input_or_a_pipe_is_refused():
    crash("run", 2)
    Path("run/mistakes.csv").write_text("file,class\n")
    os.symlink("run/mistakes.csv", "labels.csv")
    with pytest.raises(InputError, match=r"mistakes\.csv is an input"):
        (folder := RunFolder(Path("run"))).begin_scoring(TrainConfig(val_labels="labels.csv"))
    folder.close()
    os.mkfifo("run/last.pt")
    with pytest.raises(InputError, match=r"last\.pt is not a regular file"):
        toy.trainer("run").fit()


def test_two_evaluations_in_one_second_get_a_folder_each(monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda _: "now")
    assert new_default_folder("net", "") != new_default_folder("net", "")


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_resuming_a_copy_made_of_links_leaves_the_original_alone(link):
    toy.trainer("run", max_steps=7).fit()
    before = Disk().read()
    shutil.copytree(Path("run").absolute(), "copy", copy_function=link)
    assert toy.trainer("copy").fit().step == 21
    assert Disk().read() == before


def test_each_of_a_runs_files_keeps_its_permissions_and_half_written_ones_go():
    toy.trainer("run", max_steps=14).fit()
    modes = {"last.pt": 0o600, "best.pt": 0o640, "previous.pt": 0o660, "config.yaml": 0o600, "status.json": 0o604}
    for name, mode in modes.items():
        shutil.copyfile(f"run/{name}", "unlinked")
        os.chmod("unlinked", mode)
        os.replace("unlinked", f"run/{name}")
    Path("run/..new.pt.0123.partial").touch()
    result = toy.trainer("run", epochs=8).fit()
    assert jobs.load("run/best.pt")["step"] > 14 and jobs.load("run/last.pt")["step"] == result.step
    assert {name: stat.S_IMODE(os.stat(f"run/{name}").st_mode) for name in modes} == modes
    assert [path.name for path in Path("run").glob(".*")] == [".lock"]


@pytest.fixture(params=["refused", "granted on each host"])
def no_flock(request, monkeypatch):
    def flock(*_):
        if request.param == "refused":
            raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))
        Path("boot").write_text(os.urandom(8).hex())

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(folder_lease, "_BOOT_ID", Path("boot"))
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)


def test_without_flock_a_second_job_is_refused_and_the_first_goes_on(no_flock):
    def second_job():
        with pytest.raises(InputError, match=r"Another job, on .*, is using run"):
            toy.trainer("run", lr=0.01).fit()

    assert toy.trainer("run", callbacks=[At(2, second_job)]).fit().step == 21
    assert len(jobs.records("run", "step")) == 21


def test_without_flock_a_job_that_stood_still_loses_the_folder_and_writes_no_more(no_flock, monkeypatch):
    monkeypatch.setattr(FolderLease, "_keep_renewing", lambda _: None)
    monkeypatch.setattr(lease, "WATCH_SECONDS", 0.1)
    seen = {}

    def second_job():
        toy.trainer("run", lr=0.01, epochs=1, tensorboard=False).fit()
        seen.update(Disk().read())

    with pytest.raises(HvdtrainError, match="has taken over run"):
        toy.trainer("run", callbacks=[At(2, second_job)], tensorboard=False).fit()
    assert Disk().read() == seen and jobs.status("run")["state"] == "finished"


def test_a_lease_left_by_a_dead_job_of_this_host_is_not_waited_for(monkeypatch):
    first, second = FolderLease(Path(), "here"), FolderLease(Path(), "here")
    first.take(0)
    mark = Path(folder_lease.LEASE).read_bytes()
    first.close()
    Path(folder_lease.LEASE).write_bytes(mark)
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it waited"))
    second.take(0)
    second.check()
    second.close()


def test_without_flock_a_second_pack_is_refused(no_flock, capsys):
    pictures.data_set(Path("data"))
    Path("pack/.packing").mkdir(parents=True)
    (first := FolderLease(Path("pack/.packing"), "pack")).take(0)
    assert main(["pack", "data", "pack"]) == 2
    first.close()
    assert "Another `hvdtrain pack` is writing" in capsys.readouterr().err
    assert main(["pack", "data", "pack"]) == 0


def test_an_epochs_file_is_never_replaced_and_another_runs_is_named():
    for name, rate in (("a", 0.05), ("b", 0.01)):
        toy.trainer(name, epochs=1, lr=rate).fit()
    epoch_files.write("e{epoch}.pt", jobs.load("a/last.pt"))
    before = Path("e1.pt").read_bytes()
    epoch_files.write("e{epoch}.pt", jobs.load("a/last.pt"))
    with pytest.raises(FileExistsError, match=r"e1\.pt belongs to another run"):
        epoch_files.write("e{epoch}.pt", jobs.load("b/last.pt"))
    assert Path("e1.pt").read_bytes() == before


def test_a_resume_refuses_other_weights_and_goes_on_naming_the_start(capsys):
    def resume(step, weights):
        toy.trainer("run", max_steps=step, weights=weights).fit()
        assert jobs.load("run/last.pt")["settings"]["weights"] == os.path.abspath("a.pt")
        assert f"weights: {os.path.abspath('a.pt')}" in Path("run/config.yaml").read_text()
        return capsys.readouterr().err

    for seed, name in enumerate(["a.pt", "b.pt"]):
        torch.save(toy.model(seed=seed).state_dict(), name)
    resume(1, "a.pt")
    for other in ("b.pt", "run/best.pt"):
        with pytest.raises(InputError, match=rf"started from --weights .*a\.pt, and not from {other}"):
            resume(1, other)
    os.rename("a.pt", "moved.pt")
    assert "--weights" not in resume(2, "moved.pt") + resume(3, "a.pt") + resume(4, None)
    assert "--weights gone.pt is not used" in resume(5, "gone.pt")
    shutil.copy("b.pt", "a.pt")
    assert "--weights a.pt has changed" in resume(6, "a.pt")

    toy.trainer("scratch", max_steps=1).fit()
    with pytest.raises(InputError, match="started without --weights"):
        toy.trainer("scratch", weights="b.pt").fit()
