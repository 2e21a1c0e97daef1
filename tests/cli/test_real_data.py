"""The whole product, from the command line, on real images."""

import re
from pathlib import Path

import pytest

from tests.support import jobs, needs
from tests.support.tiers import extended

pytestmark = pytest.mark.launch


def scored(workers, *flags, how="any"):
    jobs.hvdtrain(workers, "eval", *flags, "--output", f"on{workers}", how=how)
    (record,) = jobs.records(f"on{workers}", "validation")
    return record


@pytest.mark.extended
def test_the_demo_learns_on_eight_workers_as_typed():
    output = jobs.run(["horovodrun", "-np", 8, "python", "-m", "hvdtrain"], timeout=280)
    (folder,) = Path("runs").iterdir()
    last = jobs.records(folder, "validation")[-1]
    assert last["total"] == 600
    assert last["correct_top1"] >= 540
    lines = output.splitlines()
    assert re.search("This is the demo.*--data DIR", lines[0])
    assert all(re.fullmatch(r"\[(1,)?0\]<stdout>:[^<]+", line) for line in lines), "one prefix a line, from rank 0"
    assert "0.1 (0.1 x 256 / 256); warmup from 0.0125" in output
    assert re.search(
        r"loss \S+  top-1 \S+%  lr \S+  \S+ images/s  \(data \d+%, compute \d+%, comm \d+%\)  \S+ left", output
    )


@pytest.mark.extended
def test_fashion_mnist_is_learnt_and_counted_exactly_on_any_worker_count():
    flags = ["--data", needs.fashion_mnist(), "--batch-size", 64]
    jobs.hvdtrain(3, *flags, "--max-steps", 60, "--warmup-epochs", 0.05, "--output", "run")
    (trained,) = jobs.records("run", "validation")
    assert trained["total"] == 10_000
    assert trained["correct_top1"] > 6_000
    for workers in (1, 2, 7):
        record = scored(workers, *flags, "--weights", "run/last.pt", how="torchrun" if workers == 2 else "any")
        for name in ("total", "correct_top1", "correct_top5"):
            assert record[name] == trained[name]
        assert record["loss"] == pytest.approx(trained["loss"], abs=1e-6)


@pytest.mark.parametrize("workers", [1, extended(3)])
def test_published_weights_give_the_reference_result(workers):
    sample = needs.imagenet_sample()
    data = ["--val-dir", sample / "val", "--classes", sample / "synsets.txt"]
    record = scored(workers, "--arch", "resnet18", "--weights", needs.resnet18_weights(), *data)
    assert (record["total"], record["correct_top1"], record["correct_top5"]) == (250, 207, 237)
    assert record["loss"] == pytest.approx(0.7609, abs=1e-4)


@pytest.mark.extended
def test_folders_named_by_index_give_the_reference_result():
    sample = needs.imagenet_sample()
    synsets = (sample / "synsets.txt").read_text().split()
    Path("numbered").mkdir()
    for folder in (sample / "val").iterdir():
        Path("numbered", str(synsets.index(folder.name))).symlink_to(folder.absolute())
    record = scored(2, "--arch", "resnet18", "--weights", needs.resnet18_weights(), "--val-dir", "numbered")
    assert (record["total"], record["correct_top1"], record["correct_top5"]) == (250, 207, 237)
