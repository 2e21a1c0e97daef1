"""A dry run says what the real one would, and leaves no trace."""

import fcntl
import json
import re
from pathlib import Path

import pytest
import torch

from hvdtrain.cli import main
from hvdtrain.forecast import timed_steps
from hvdtrain.models.small_cnn import small_cnn
from tests.support import jobs, pictures

FLAGS = "--data data --arch small_cnn --epochs 3 -b 4 --loader-workers 0 --output run"


@pytest.fixture
def say(capsys, monkeypatch):
    pictures.data_set(Path("data"))
    monkeypatch.setattr(timed_steps, "SECONDS", 0.01)

    def run(words, code=0):
        capsys.readouterr()
        assert main(f"{FLAGS} {words}".split()) == code
        return "".join(capsys.readouterr())

    return run


def everything():
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in Path().rglob("*")}


def test_it_has_the_real_header_and_checkpoint_and_writes_nothing(say, monkeypatch):
    before, dry = everything(), say("--dry-run --ema-decay 0.9 --checkpoint-format epoch-{epoch}.pt")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert main([*FLAGS.split()[:-2], "--dry-run"]) == 0
    assert everything() == before
    real = say("--ema-decay 0.9 --max-steps 7")
    assert dry.splitlines()[:5] == real.splitlines()[:5]
    assert "run: 3 epochs, 18 steps; it would be a new run" in dry
    size, most = map(float, re.search(r"disk +([\d.]+) MiB .* ([\d.]+) MiB", dry).groups())
    assert size == pytest.approx(Path("run/last.pt").stat().st_size / 2**20, abs=0.06)
    assert most == pytest.approx(7 * size, abs=0.4)
    before = everything()
    assert "resumed after step 7; it would resume" in say("--dry-run")
    assert "has finished, so there is nothing to do" in say("--dry-run --max-steps 7")
    assert everything() == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--data date", "Did you mean data?"),
        ("--arch resnet18 --weights small.pt", "small.pt"),
        ("--output old --seed 1", "holds a run with other settings"),
        ("--output old --data data/val --image-size 30x40", "other training data"),
        ("--output busy", "Another job is using busy"),
        ("--output small.pt", "Cannot write to small.pt: File exists"),
        ("--output small.pt/run", "Not a directory"),
        ("--output /proc/run", "Cannot write to /proc/run"),
        ("--output https://example.org/run", "cannot be written to"),
        ("--arch resnet50 --image-size 9000 -b 24", "of memory at hand. Lower --batch-size"),
    ],
)
def test_it_refuses_in_the_words_of_the_real_run(say, words, message):
    torch.save(small_cnn(3).state_dict(), "small.pt")
    if "old" in words:
        say("--output old --max-steps 1")
    Path("busy").mkdir()
    with open("busy/.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        dry, real = (re.sub(r"the \S+ GiB", "", say(f"{words} {more}", 2)) for more in ("--dry-run", ""))
    assert message in dry and dry == real


def test_memory_that_runs_out_in_a_step_is_a_refusal_too(say, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "float", lambda _: torch.empty(1 << 60, dtype=torch.uint8))
    dry, real = say("--dry-run", 2), say("", 1)
    assert "Lower --batch-size" in dry and dry.partition("hvdtrain: error")[2] == real.partition("hvdtrain: error")[2]


def test_a_forecast_has_the_batch_rate_and_traffic_of_that_many_workers(say):
    gradients = 4 * sum(parameter.numel() for parameter in small_cnn(3).parameters())

    def sent(words):
        text = say(f"--dry-run --workers 4 --bandwidth 0.1Mbit {words}")
        assert "16 a step" in text and "(0.1 x 16 / 256)" in text and "efficiency 0%" in text
        minutes, seconds = re.search(r"sends .* in (?:(\d+)m)?([\d.]+) ?s", text).groups(0)
        return (60 * int(minutes) + float(seconds)) * 12_500 / 1.5 / gradients

    assert [sent(""), sent("--fp16-allreduce"), sent("--exact")] == pytest.approx([1, 0.5, 2], rel=0.03)
    assert "utilisation 50%" in say("--dry-run --workers 8 --global-batch-size 16")
    assert "cannot be shared evenly by 3" in say("--dry-run --workers 3 --sync-bn --global-batch-size 16", 2)


@pytest.mark.parametrize(
    "words",
    [
        "--workers 1024",
        "--workers 2 --sync-bn",
        "--workers 2 --adaptive-batch 64 -b 16",
        "--workers 3 --start-size 16 --class-weights balanced --mixup-alpha 0.2 --global-batch-size 500",
        "--workers 1 --precision fp16 --hold-out 0 --data data/val",
    ],
)
def test_a_forecast_goes_with_other_settings(say, words):
    assert re.search(r"an epoch, .* for the run", say(f"--dry-run {words}"))


def test_a_forecasts_flags_are_checked(say):
    Path("c.json").write_text('{"format_version": 2}')
    assert "Add --dry-run --workers N" in say("--bandwidth 10", 2)
    assert "format_version" in say("--dry-run --workers 2 --calibration c.json", 2)
    assert "from 1 to 16384" in say("--dry-run --workers 99999", 2)


def test_a_bucket_is_read_and_its_permission_tried_without_a_write(say, proxy, minio):
    output = f"--output s3://{(bucket := minio.bucket())}/run"
    methods = []
    proxy.before = lambda method, _: methods.append(method)
    assert "a new run" in say(f"{output} --dry-run") and not minio.keys(bucket)
    assert [method for method in methods if method not in ("GET", "HEAD")] == ["POST", "DELETE"]
    say(f"{output} --max-steps 2")
    before = {key: minio.get(bucket, key) for key in minio.keys(bucket)}
    assert "it would resume" in say(f"{output} --dry-run")
    assert {key: minio.get(bucket, key) for key in minio.keys(bucket)} == before
    proxy.before = lambda method, _: "denied" if method in ("PUT", "POST") else None
    assert say(f"{output}2 --dry-run", 2) == say(f"{output}2", 2)


@pytest.mark.launch
def test_calibrate_names_a_slow_worker_and_wrong_sums_and_a_forecast_uses_it(say):
    commands = [
        ["calibrate", "--data", "data"],
        [*FLAGS.split(), "--dry-run"],
        ["calibrate", "--data", "data", "-o", "x"],
    ]
    text = jobs.run([*jobs.launcher(2), *jobs.python("tests.workers.calibrate", *map(json.dumps, commands))], expect=1)
    assert "All sums are right" in text and "Worker 0 on" not in text
    assert len(re.findall(r"Worker 1 on \S+ takes [\d.]+ times as long as the others to (?:compute|read)", text)) == 2
    assert "8 a step" in text and text.count("This was a dry run") == 1 and not Path("run").exists()
    assert "1 KiB gave a wrong sum on 1 worker, such as worker 1" in text and not Path("x").exists()
    slowdown = json.loads(Path("calibration.json").read_text())["workers"][1]["compute_slowdown"]
    forecast = say("--dry-run --workers 4 --calibration calibration.json")
    assert (
        "(as calibrated)" in forecast
        and "hides 0%" in forecast
        and f"one worker {slowdown:.1f} times as slow" in forecast
    )
