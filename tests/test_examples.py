"""Every example, as its own text says to run it."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from hvdtrain.cli import main
from hvdtrain.data.layouts import idx
from hvdtrain.storage.tree import local
from tests.support import hosts, jobs, needs, pictures
from tests.support.needs import ROOT

pytestmark = pytest.mark.extended

EXAMPLES = ROOT / "examples"


@pytest.mark.launch
def test_the_large_batch_study_trains_each_variant_and_plots_them():
    Path("idx").mkdir()
    for split, count in (("train", 1100), ("t10k", 20)):
        pictures.write_idx(Path(f"idx/{split}-labels-idx1-ubyte"), labels := np.arange(count) % 10)
        pictures.write_idx(
            Path(f"idx/{split}-images-idx3-ubyte"), np.ones((count, 28, 28)) * 25 * labels[:, None, None]
        )
    flags = ["--data", "idx", "--epochs", 2, "--seeds", 1]
    output = jobs.run([*jobs.launcher(2), *jobs.interpreter(), EXAMPLES / "large_batch/study.py", *flags])
    runs = {path.name: jobs.records(path, "step")[0]["lr"] for path in Path("runs/large-batch").glob("batch*")}
    assert runs == {"batch128-warmup0-seed0": 0.05, "batch1024-warmup0.25-seed0": 0.05, "batch1024-warmup0-seed0": 0.4}
    assert "| 1,024 without warmup |" in output
    assert Image.open("runs/large-batch/accuracy.png").width > 500


@pytest.mark.extended
@pytest.mark.launch
def test_the_study_of_optimizers_trains_each_at_its_batch():
    Path("idx").mkdir()
    for split in ("train", "t10k"):
        pictures.write_idx(Path(f"idx/{split}-labels-idx1-ubyte"), labels := np.arange(20) % 10)
        pictures.write_idx(Path(f"idx/{split}-images-idx3-ubyte"), np.ones((20, 28, 28)) * 25 * labels[:, None, None])
    script = [*jobs.interpreter(fresh=True), EXAMPLES / "large_batch/optimizers.py"]
    output = jobs.run([*jobs.launcher(2), *script, "--data", "idx", "--epochs", 1, "--seeds", 1])
    runs = [jobs.load(path)["settings"] for path in Path("runs/large-batch-optimizers").glob("*/last.pt")]
    large = {run["optimizer"] for run in runs if run["global_batch_size"] == 32 * 128}
    assert large == {"sgd", "lars", "muon"}
    assert "| Muon at 4,096 |" in output


def test_the_launch_scripts_pass_on_paths_and_flags():
    pictures.write("bin", {"horovodrun": b'#!/bin/sh\nprintf "%s|" "$@"'})
    Path("bin/horovodrun").chmod(0o755)
    env = {"PATH": f"{Path('bin').resolve()}:{Path(sys.executable).parent}:/usr/bin:/bin", "WORKERS": "8"}
    rest = "|-m|hvdtrain|--recipe|goyal|--data|my data|--output|runs/goyal|-b|4|"
    assert jobs.run([EXAMPLES / "imagenet/one-node.sh", "goyal", "my data", "-b", 4], env=env) == f"-np|8|python{rest}"
    several = jobs.run([EXAMPLES / "imagenet/several-nodes.sh", "a:8,b:4", "goyal", "my data", "-b", 4], env=env)
    assert several == f"-np|12|-H|a:8,b:4|{Path(sys.executable).with_name('python')}{rest}"


@pytest.mark.launch
def test_the_elastic_script_trains_on_the_hosts_in_a_file():
    Path("my hosts").write_text("localhost:1\n127.0.0.1:1\n")
    pictures.data_set(Path("my data"))
    script = [EXAMPLES / "imagenet/elastic.sh", "my hosts", "torchvision-v1", "my data"]
    flags = ["--arch", "small_cnn", "--image-size", 32, "--epochs", 1]
    jobs.run([*hosts.loopback_only(), *script, *flags], env={"MIN_WORKERS": "2"})
    assert jobs.status("runs/torchvision-v1")["state"] == "finished"
    assert jobs.records("runs/torchvision-v1", "step")[-1]["world_size"] == 2


@pytest.mark.parametrize(
    ("code", "state", "is_requeued"),
    [
        (143, "RUNNING", True),
        (75, "RUNNING", True),
        (143, "COMPLETING", False),
        (0, "RUNNING", False),
        (2, "RUNNING", False),
    ],
)
def test_the_slurm_script_requeues_only_a_job_that_was_stopped_and_not_cancelled(code, state, is_requeued):
    programs = {"srun": f"kill $PPID; exit {code}", "squeue": f"echo {state}", "scontrol": 'echo "$@"'}
    pictures.write("bin", {name: f"#!/bin/sh\n{text}".encode() for name, text in programs.items()})
    for program in Path("bin").iterdir():
        program.chmod(0o755)
    env = {"PATH": f"{Path('bin').resolve()}:/usr/bin:/bin", "SLURM_JOB_ID": "7"}
    output = jobs.run(["bash", EXAMPLES / "imagenet/slurm.sbatch", "goyal", "data"], expect=code, env=env)
    assert ("requeue 7" in output) == is_requeued


def test_the_slurm_script_binds_workers_to_neither_gpus_nor_cores():
    pictures.write("bin", {"srun": b'#!/bin/sh\necho "$@"'})
    Path("bin/srun").chmod(0o755)
    env = {"PATH": f"{Path('bin').resolve()}:/usr/bin:/bin"}
    output = jobs.run(["bash", EXAMPLES / "imagenet/slurm.sbatch", "goyal", "data"], env=env)
    assert set(output.partition(" python ")[0].split()) >= {"--gpu-bind=none", "--cpu-bind=none"}


def example(name, workers, *arguments, how="any"):
    return [*jobs.launcher(workers, how), *jobs.interpreter(), EXAMPLES / "own_task" / name, *arguments]


@pytest.mark.launch
def test_roc_auc_on_three_workers_is_that_of_one_process():
    output = jobs.run(example("roc_auc.py", 3, needs.fashion_mnist()))
    net = nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10)).requires_grad_(False)
    net.load_state_dict(jobs.load("runs/roc-auc/last.pt")["state_dict"])
    test_set = idx.read(local(needs.fashion_mnist()), "val")
    scores = net(torch.tensor(test_set.images).flatten(1) / 255).double().softmax(1)
    expected = pytest.approx(roc_auc_score(test_set.labels(), scores, multi_class="ovr"), abs=1e-7)
    assert float(re.search(r"10000 predictions, ROC AUC (\S+)", output)[1]) == expected
    assert 0.95 < jobs.records("runs/roc-auc", "validation")[0]["auc"] == expected


@pytest.mark.launch
def test_the_regression_finds_its_line():
    weight, bias = re.search(r"y = (\S+) x \+ (\S+)", jobs.run(example("regression.py", 2))).groups()
    assert (float(weight), float(bias)) == pytest.approx((3, 4), abs=0.1)
    assert sorted({record["lr"] for record in jobs.records("runs/regression", "step")}) == pytest.approx(
        [0.002, 0.02, 0.2]
    )


@pytest.mark.launch
def test_the_language_models_perplexity_weighs_tokens_and_ignores_the_worker_count():
    jobs.run(example("language_model.py", 3))
    Path("runs/language-model").rename("on3")
    parts = runpy.run_path(EXAMPLES / "own_task/language_model.py", run_name="__main__")
    perplexities = [
        [r["perplexity"] for r in jobs.records(run, "validation")] for run in ("on3", "runs/language-model")
    ]
    assert perplexities[0] == pytest.approx(perplexities[1], abs=1e-4)
    best, model = jobs.load("on3/best.pt"), parts["Model"]().requires_grad_(False)
    assert best["epoch"] == 1 + np.argmin(perplexities[0])
    model.load_state_dict(best["state_dict"])
    losses = [F.cross_entropy(model(words[:-1]), words[1:], reduction="none") for words in parts["sentences"](101, 2)]
    assert 2.5 > jobs.records("on3", "test")[0]["perplexity"] == pytest.approx(torch.cat(losses).mean().exp().item())


@pytest.mark.launch
def test_the_gan_is_killed_and_resumes_and_tensorboard_has_both_workers_losses():
    with jobs.Job(example("gan.py", 2)) as job:
        job.until(lambda: len(jobs.records("runs/gan", "log")) >= 2)
    assert 0 < jobs.load("runs/gan/last.pt")["step"] < 320
    assert "resumed after step" in jobs.run(example("gan.py", 2))
    board = EventAccumulator("runs/gan/tensorboard").Reload()
    Path("runs/gan").rename("killed")
    runpy.run_path(EXAMPLES / "own_task/gan.py")
    alone = jobs.records("runs/gan", "log")
    for name in ("critic", "generator"):
        expected = [(record["step"], pytest.approx(record["values"][name], abs=1e-3)) for record in alone]
        assert [(scalar.step, scalar.value) for scalar in board.Scalars(name)] == expected
    assert len(alone) == 20
    assert (board.Scalars("x")[-1].value, board.Scalars("y")[-1].value) == pytest.approx((2, -1), abs=0.5)


@pytest.mark.launch
def test_the_sweep_trains_each_rate_on_its_own_pair_of_workers():
    assert "The best rate is 0.01," in jobs.run(example("sweep.py", 4, how="mpirun"))
    for rate in (0.001, 0.01):
        last = jobs.records(f"runs/sweep/lr{rate}", "step")[-1]
        assert (last["world_size"], last["global_batch"], last["lr"]) == (2, 64, pytest.approx(rate / 1000))


@pytest.mark.launch
def test_the_fine_tuning_example_from_published_weights():
    """Its two classes are real photos, in colour and in grey."""
    needs.resnet18_weights()
    for number, file in enumerate(sorted(needs.imagenet_sample().glob("val/*/*"))[:21]):
        name = "new.jpg" if number == 20 else f"photos/{('grey', 'colour')[number % 2]}/{number}.jpg"
        pictures.write(".", {name: pictures.encoded(Image.open(file).convert(("L", "RGB")[number % 2]))})
    *commands, last = re.search(r"(?s)```sh\n(.*?)\n```", (EXAMPLES / "finetune/README.md").read_text())[1].splitlines()
    for command in commands:
        assert main(command.split()[1:] + ["--image-size", "96"] * ("--recipe" in command)) == 0
    _, script, *arguments = last.split()
    assert re.fullmatch(
        r"new.jpg: (grey|colour) \(\d+%\)\n", jobs.run([*jobs.interpreter(), ROOT / script, *arguments])
    )
    losses = [record["loss"] for record in jobs.records("runs/photos", "step")]
    assert losses[-1] < 0.8 * losses[0] and len(commands) == 6
