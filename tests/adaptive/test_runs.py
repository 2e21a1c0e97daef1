"""Adaptive runs on real workers. No test says when the batch changes, since measured times decide that."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hvdtrain import InputError, TrainConfig, Trainer
from hvdtrain.adaptive.choice import Bounds
from hvdtrain.adaptive.control import AdaptiveBatch
from hvdtrain.adaptive.timing import BatchSizes
from hvdtrain.cli import main
from tests.support import jobs, long_jobs, toy
from tests.workers.adaptive import GROWING, ROWS, Point, SlowUpdate

LOGGED = ("global_batch", "batch_size", "world_size", "signal", "variance", "gain", "goodput")


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    """For a number of workers: the folder, what each rank has ended with, and the output."""

    def launch(workers):
        folder, how = tmp_path_factory.mktemp("adaptive"), "torchrun" if workers == 3 else "any"
        output = jobs.run([*jobs.launcher(workers, how), *jobs.python("tests.workers.adaptive")], cwd=folder)
        return folder, [jobs.load(folder / f"rank{rank}.pt") for rank in range(workers)], output

    return jobs.SharedLaunches(launch)


@pytest.mark.extended
@pytest.mark.parametrize(("workers", "run"), [(1, "still"), (2, "still"), (3, "still"), (1, "one part"), (1, "fp16")])
def test_the_estimates_are_within_15_percent_of_the_closed_form(launches, workers, run):
    last = jobs.records(launches[workers][0] / run, "step")[-1]
    signal, variance = float(ROWS.mean(0).square().sum()), float(ROWS.var(0).sum()) / 40
    print(f"signal {last['signal'] / signal:.3f} and variance {last['variance'] / variance:.3f} of the true values")
    assert (last["signal"], last["variance"]) == pytest.approx((signal, variance), rel=0.15)
    assert last["variance"] / last["signal"] == pytest.approx(variance / signal, rel=0.15)


def steps_of(ranks, run):
    return [torch.cat([x for rank in ranks for x in rank[run]["seen"][step]]) for step in ranks[0][run]["seen"]]


@pytest.mark.extended
@pytest.mark.parametrize(
    ("workers", "run"),
    [(2, "grown"), (3, "grown"), (2, "cramped"), (3, "cramped"), (2, "stream"), (2, "loop")],
)
def test_a_growing_run_is_a_plain_loop_with_its_batches_and_gains(launches, workers, run):
    folder, ranks, _ = launches[workers]
    steps = steps_of(ranks, run)
    for epoch in torch.cat(steps).view(3, -1):
        assert epoch.sort().values.tolist() == list(range(len(ROWS)))
    records = jobs.records(folder / run, "step") or [record["values"] for record in jobs.records(folder / run, "log")]
    assert len(records) == len(steps)
    assert records[0]["global_batch"] == 32
    assert 64 <= records[-1]["global_batch"] <= 192
    assert max(record["batch_size"] for record in records) <= 64
    if run == "loop":  # it logs after a step, when the estimates may have moved on
        assert records[130]["global_batch"] >= records[129]["global_batch"] > 32, "the resume kept the batch"
        assert records[-1]["gain"] > 1.5
        assert float((torch.cat(list(ranks[0][run]["state"].values())[:2]) - ROWS.mean(0)).square().mean()) < 0.02
        return
    weights = torch.zeros(200)
    for indices, record in zip(steps, records, strict=True):
        multiple, signal, variance = record["global_batch"] / 32, record.get("signal", 0), record.get("variance", 1)
        assert record["lr"] == pytest.approx(0.01 * (variance + signal) / (variance / multiple + signal))
        weights -= record["lr"] * (weights - ROWS[indices]).sum(0) / record["global_batch"]
    for rank in ranks:
        state = rank[run]["state"]
        torch.testing.assert_close(torch.cat([state["halves.0"], state["halves.1"]]), weights, rtol=0, atol=1e-5)
        assert float(state["witness.running_mean"]) == pytest.approx(1, abs=1e-4)
        assert state["witness.num_batches_tracked"] == len(steps)


@pytest.mark.extended
@pytest.mark.parametrize("workers", [2, 3])
def test_all_workers_back_off_when_one_runs_out_of_memory(launches, workers):
    folder, _, output = launches[workers]
    assert output.count("Memory ran out") == {2: 2, 3: 1}[workers]  # once a run: it does not try again
    assert max(record["batch_size"] for record in jobs.records(folder / "cramped", "step")) == 32


@pytest.mark.launch
def test_a_run_grows_until_one_worker_runs_out_of_memory_and_still_trains_on_each_row_once():
    output = jobs.run([*jobs.launcher(2), *jobs.python("tests.workers.adaptive", "only cramped")])
    assert output.count("Memory ran out") == 1
    records = jobs.records("cramped", "step")
    assert max(record["batch_size"] for record in records) == 32
    assert records[0]["global_batch"] == 32 < records[-1]["global_batch"]
    ranks = [jobs.load(f"rank{rank}.pt") for rank in range(2)]
    for epoch in torch.cat(steps_of(ranks, "cramped")).view(3, -1):
        assert epoch.sort().values.tolist() == list(range(len(ROWS)))


@pytest.mark.extended
def test_adam_gets_the_gains_square_root(launches):
    last = jobs.records(launches[2][0] / "adam", "step")[-2]
    assert last["gain"] > 1.2
    assert last["lr"] == pytest.approx(0.01 * last["gain"] ** 0.5)


@pytest.mark.extended
def test_the_values_reach_the_screen_tensorboard_and_the_report(launches):
    folder, _, output = launches[2]
    assert re.search(r"batch \d+ on 2  gain \S+  signal \S+  variance \S+  goodput \S+", output)
    assert re.search(r"Prediction: training the whole run would take \S+ on 4, \S+ on 8, \S+ on 16 workers", output)
    assert "Prediction: training the rest would take" in output
    board, last = (
        EventAccumulator(str(folder / "grown/tensorboard")).Reload(),
        jobs.records(folder / "grown", "step")[-1],
    )
    assert {name: board.Scalars(f"train/{name}")[-1].value for name in LOGGED} == pytest.approx(
        {name: last[name] for name in LOGGED}
    )
    assert main(["report", str(folder / "grown"), "--output", "report.html"]) == 0
    page = Path("report.html").read_text()
    assert [title for title in ("Global batch", "s signal", "s variance", "Gain", "Goodput") if title not in page] == []


@pytest.mark.extended
@pytest.mark.launch
def test_a_killed_run_resumes_with_its_batch_and_estimates_and_survives_a_resize():
    options = {"adaptive_batch": 96, "epochs": 10_000, "update_pause": 0.02}
    with jobs.Job(long_jobs.command(jobs.launcher(2), **options)) as job:
        job.until(lambda: sum(record["global_batch"] > 32 for record in jobs.records("run", "step")) > 12)
    saved = jobs.load("run/last.pt")
    batch, noise = saved["adaptive"]["layout"][1], saved["adaptive"]["noise"]
    assert batch > 32

    hosts = ("localhost", "127.0.0.1", "127.1")
    with jobs.Job(long_jobs.command(long_jobs.elastic(*hosts[:2]), **options)) as job:
        long_jobs.train_on(job, 2, steps=10)
        first = jobs.records("run", "step")[saved["step"]]
        assert first["global_batch"] == batch
        assert first["variance"] == pytest.approx(noise["variances"] / noise["weight"])
        assert first["signal"] == pytest.approx(max(0, noise["signals"] / noise["weight"]))
        long_jobs.set_hosts(*hosts)
        long_jobs.train_on(job, 3, steps=10)
        job.process.terminate()
        job.finish(timeout=30)
    assert job.code == 143, job.output
    records = jobs.records("run", "step")
    assert [record["step"] for record in records] == list(range(1, len(records) + 1))
    assert jobs.load("run/last.pt")["adaptive"]["noise"]["count"] > noise["count"]
    for epoch in range(records[-1]["epoch"]):
        assert sum(record["images"] for record in records if record["epoch"] == epoch) == toy.SIZE


def test_it_chooses_again_for_another_number_of_workers():
    """With no noise, only the starting batch is worth having, and four workers should share it."""
    team = SimpleNamespace(cluster=SimpleNamespace(size=4))
    control = AdaptiveBatch(Bounds(BatchSizes(64, 128), 1024, 16, 256), team, torch.device("cpu"))
    noise = {"start": 128, "signals": 1.0, "variances": 1e-3, "weight": 1.0, "count": 50}
    times = {"of_pass": {64: 0.066, 128: 0.130}, "of_communication": {2: 0.001}, "of_update": 0.001}
    state = {"layout": (64, 128), "steps": 64, "noise": noise, "times": times, "by_epoch": {}}
    for workers_before, expected in ((4, (64, 128)), (2, (32, 128))):
        control.load_state_dict(state | {"workers": workers_before})
        assert control.sizes == expected


def test_the_batch_stays_within_the_data_set():
    config = TrainConfig(**GROWING | {"adaptive_batch": 8192, "epochs": 70, "lr": 0}, output="run")
    noise = torch.cat([ROWS[:64], -ROWS[:64]])  # with no signal, larger is always better
    Trainer(config, model=Point(), train_data=noise, step=lambda model, rows: model(rows), optimizer=SlowUpdate).fit()
    assert 32 < max(record["global_batch"] for record in jobs.records("run", "step")) <= 128


def test_without_the_flag_nothing_is_measured(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "register_hook", None)
    toy.trainer("run", epochs=1).fit()
    assert jobs.load("run/last.pt")["adaptive"] is None
    assert not {"gain", "signal"} & jobs.records("run", "step")[-1].keys()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"adaptive_batch": 16}, "would start from 32"),
        ({"adaptive_batch": 64, "drop_last": True}, "does not work with --drop-last"),
        ({"adaptive_batch": 64, "repeats": 2}, "does not work with --repeats"),
        ({"adaptive_batch": 64, "min_batch_size": 17}, "Lower it to 16"),
        ({"max_batch_size": 64}, "is a bound for --adaptive-batch"),
    ],
)
def test_settings_that_cannot_adapt_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        toy.trainer("run", **settings).fit()
    assert not Path("run").exists()
