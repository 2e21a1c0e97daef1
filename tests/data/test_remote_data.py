"""Data at an address is the data that it would be on a disk."""

import contextlib
import csv
import json
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch

from hvdtrain import TrainConfig, Trainer
from hvdtrain.cli import main
from hvdtrain.data import pixel_checks
from hvdtrain.data.loading.loader import Loader
from hvdtrain.errors import InputError
from hvdtrain.plan.steps import Plan, Progress, validation_requests
from hvdtrain.run.data import open_images
from tests.support import pictures, shards

SMALL = {"arch": "small_cnn", "image_size": 16, "batch_size": 8, "global_batch_size": 16, "tensorboard": False}
SAMPLES, HELD_OUT = shards.noisy(320, side=32), shards.noisy(30, seed=1)


def folders(root):
    pictures.data_set(root)
    (root / "train/red/red0.jpg").rename(root / "train/red/r\u00f6d #1 100%.jpg")


def label_files(root):
    rows = [(f"{name}{n}.jpg", name, "val" if n < 2 else "train") for name in pictures.COLOURS for n in range(6)]
    pictures.write(root, {f"images/{file}": pictures.coloured(name) for file, name, _ in rows})
    (root / "labels.csv").write_text("\n".join(map(",".join, [("file", "label", "split"), *rows])))


def pack(root):
    assert main(["pack", str(pictures.data_set(Path("unpacked"))), str(root)]) == 0


def tars(root, counted=False):
    shards.write_tars(root, "train", SAMPLES, 20, counted)
    shards.write_tars(root, "validation", HELD_OUT, 15, counted)


def parquet(root):
    for split, samples in {"train": SAMPLES, "validation": HELD_OUT}.items():
        shards.write_parquet(root / "data", split, samples, ["moss", "slate", "amber"])


def stored(minio, write, **options):
    Path("data").mkdir()
    write(Path("data"), **options)
    return f"s3://{minio.bucket('data')}"


def everything(data):
    images = [(split.read(row), name) for name, split in data.splits.items() for row in range(len(split))]
    return data.classes, [(picture.image().tobytes(), label, name) for (picture, label), name in images]


def fit(data, output="run", **settings):
    return Trainer(TrainConfig(**{"epochs": 1} | SMALL | settings, data=data, output=output)).fit()


@pytest.mark.parametrize("write", [folders, label_files, pack, tars, parquet, pictures.idx_folder])
def test_each_layout_opens_as_on_a_disk_though_a_tenth_of_requests_fail(write, minio, proxy):
    address, proxy.failing, proxy.slow_seconds = stored(minio, write), 0.1, 0
    minio.put(address[5:], "train/", b"")  # as a console makes for a folder
    remote, local = pictures.opened(data=address), pictures.opened(data="data")
    assert everything(remote) == everything(local)
    assert remote.fingerprints() == local.fingerprints()
    assert address in remote.description and remote.train.name(0).startswith(address)
    assert not any("listings" in text for text in (*remote.notices, remote.description))


def test_patterns_name_shards_at_an_address_and_on_a_disk(minio, proxy):
    for root in (stored(minio, tars), "data"):
        data = pictures.opened(train_dir=f"{root}/train-{{001..003}}.tar", val_dir=f"{root}/val*.tar")
        assert (data.train.targets().tolist(), len(data.val)) == ([label for _, label in SAMPLES[20:80]], 30)


def test_a_refusal_names_the_address(minio, proxy):
    address = stored(minio, tars)
    minio.put(address[5:], "train-003.tar", Path("data/train-003.tar").read_bytes()[:30_000])
    with pytest.raises(InputError, match=f"^{address}/train-003.tar is cut short"):
        pictures.opened(data=address)


def test_shards_with_known_lengths_are_not_read_before_training(minio, proxy):
    address = stored(minio, tars, counted=True)
    remote = pictures.opened(data=address)
    assert len({request.path for request in proxy.requests if "/train-" in request.path}) == 2
    assert everything(remote) == everything(pictures.opened(data="data"))


def test_the_worker_loads_the_same_batches_until_its_loaders_have_started(minio, proxy):
    config = TrainConfig(data=stored(minio, tars), image_size=16, resize_size=16, auto_augment="rand-m9")
    split = open_images(config, training=True).train
    requests = list(Plan(len(split), 8, 8, 1).requests(Progress(), 0, 1))
    with contextlib.closing(Loader([split], 2)) as loader:
        os.kill(loader._pool._server.pid, signal.SIGSTOP)
        stream, generator = loader.stream(split, requests), torch.get_rng_state()
        batches = [next(stream) for _ in range(3)]
        assert torch.equal(torch.get_rng_state(), generator)
        os.kill(loader._pool._server.pid, signal.SIGCONT)
        while not loader._pool.has_answered:
            time.sleep(0.05)
        batches += stream
    torch.testing.assert_close(batches, list(map(split.load, requests)), rtol=0, atol=0)


def test_loaders_that_start_late_cost_a_small_cache_no_downloads(minio, proxy):
    address = stored(minio, tars, counted=True)
    size = sum(path.stat().st_size for path in Path("data").glob("train*"))
    config = TrainConfig(data=address, image_size=16, resize_size=16, cache_size=size // 3)
    split = open_images(config, training=True).train
    requests, before = validation_requests(len(split), 10, 0, 1), proxy.downloaded()
    with contextlib.closing(Loader([split], 1)) as loader:
        os.kill(loader._pool._server.pid, signal.SIGSTOP)
        (waking := threading.Timer(2, os.kill, [loader._pool._server.pid, signal.SIGCONT])).start()
        targets = [target for batch in loader.stream(split, requests) for target in batch.targets.tolist()]
        assert loader._pool.has_answered
        waking.join()
    assert targets == [label for _, label in SAMPLES]
    assert proxy.downloaded() - before < 1.3 * size


def test_shards_with_known_lengths_follow_a_class_list_that_counts_from_one(minio, proxy):
    def write(root):
        shards.write_tars(root, "train", [(SAMPLES[0][0], label) for label in (1, 2, 1, 2, 3, 3)], 2, counted=True)
        shards.write_tars(root, "validation", [(SAMPLES[0][0], label) for label in (1, 2, 3)], 3, counted=True)

    Path("classes.txt").write_text("1 moss\n2 slate\n3 amber")
    data = pictures.opened(data=stored(minio, write), classes="classes.txt")
    assert (data.train.targets().tolist(), data.val.targets().tolist()) == ([0, 1, 0, 1, 2, 2], [0, 1, 2])


@pytest.mark.parametrize(
    ("samples", "message"),
    [(SAMPLES[:19], "train-003.tar holds 19 images, but .*_info.json says 20"), ([(SAMPLES[0][0], 3)] * 20, "label 3")],
)
def test_a_shard_that_is_not_as_its_count_file_says_ends_the_run(samples, message, minio, proxy):
    address = stored(minio, tars, counted=True)
    minio.put(
        address[5:], "train-003.tar", Path(shards.write_tars("other", "x", samples, 20), "x-000.tar").read_bytes()
    )
    with pytest.raises(InputError, match=message):
        fit(address)


def test_indexing_hops_over_large_images_that_the_cache_could_not_keep(minio, proxy, monkeypatch):
    monkeypatch.setattr(pixel_checks, "_MOST_READ", 0)  # or the look at their bit depth reads all of these few PNGs
    address = stored(minio, lambda root: shards.write_tars(root, "train", shards.noisy(40, side=400), 8))
    data = pictures.opened(data=address, cache_size=1 << 20)
    assert len(data.train.source) == 40
    assert proxy.downloaded() < sum(path.stat().st_size for path in Path("data").iterdir()) / 2
    assert any("sizes.json" in notice for notice in data.notices)


@pytest.mark.parametrize("write", [folders, tars, parquet])
def test_epochs_that_fit_in_the_cache_download_nothing(write, minio, proxy):
    address = stored(minio, write)
    fit(address)
    proxy.requests.clear()
    assert fit(address, epochs=3).epoch == 3
    assert sum(proxy.downloaded(kind) for kind in (".jpg", "train-001.tar", "00001-of")) == 0


@pytest.mark.parametrize("shuffle", ["shards", "global"])
def test_the_model_is_the_same_from_a_disk_and_through_a_small_cache(shuffle, minio, proxy, capsys):
    address, size = stored(minio, tars, counted=True), sum(path.stat().st_size for path in Path("data").iterdir())
    remote = fit(address, shuffle=shuffle, cache_size=size // 4)
    said = "".join(capsys.readouterr())
    assert f"shuffle  {shuffle}" in said and ("a request of its own" in said) == (shuffle == "global")
    assert proxy.downloaded() < (1.3 if shuffle == "shards" else 2) * size
    assert sum(path.stat().st_size for path in Path("cache/data").glob("?/*")) <= size // 4
    assert remote.model_digest == fit("data", "local", shuffle=shuffle).model_digest


def test_the_default_follows_the_source_and_a_resume_keeps_it_and_its_lanes(minio, proxy, capsys):
    address = stored(minio, tars)
    fit(address, max_steps=3)
    fit("data", max_steps=6, batch_size=4)
    assert capsys.readouterr().out.count("shuffle  shards: 16 in 2 lanes") == 2
    with pytest.raises(InputError, match=r"--shuffle global \(the run has --shuffle shards\)"):
        fit("data", shuffle="global")
    fit("data", "local", max_steps=1)
    assert "shuffle  global" in capsys.readouterr().out


def test_shards_that_are_sorted_by_class_get_a_warning_and_the_remedy(minio, proxy, capsys):
    address = stored(minio, lambda root: shards.write_tars(root, "train", sorted(SAMPLES, key=lambda x: x[1]), 20))
    for shuffle, words in {None: "so they are shuffled globally", "shards": "Use --shuffle global"}.items():
        fit(address, f"run-{shuffle}", shuffle=shuffle, max_steps=1)
        said = "".join(capsys.readouterr())
        assert "sorted by class" in said and words in said and "hvdtrain pack" in said
    shards.write_tars("mixed", "train", SAMPLES, 20)
    fit("mixed", shuffle="shards", max_steps=1)
    assert "sorted by class" not in "".join(capsys.readouterr())


def test_sorted_parquet_that_is_too_large_to_mix_is_streamed_only_if_asked(minio, proxy, monkeypatch):
    monkeypatch.setattr("hvdtrain.data.shuffling._SMALL_ENOUGH", 0)
    by_class = sorted(SAMPLES, key=lambda x: x[1])
    address = stored(
        minio, lambda root: shards.write_parquet(root, "train", by_class, ["moss", "slate", "amber"], files=16)
    )
    with pytest.raises(InputError, match="--shuffle global"):
        fit(address, max_steps=1)
    assert fit(address, shuffle="shards", max_steps=1).step == 1


@pytest.mark.parametrize("write", [folders, parquet])
def test_the_other_commands_take_addresses(write, minio, proxy):
    address = stored(minio, write)
    result = fit("data")
    weights = ["--weights", f"s3://{minio.bucket('run')}/last.pt"]
    assert main(["eval", "--data", address, *weights, "--output", f"{address}-scores".replace("-", "/")]) == 0
    record = json.loads(minio.get(address[5:], "scores/metrics.jsonl"))
    assert (record["total"], record["correct_top1"]) == (result.validation.total, result.validation.correct_top1)
    part = "val" if write is folders else "data/validation-*.parquet"
    for root, name in ((address, "remote.csv"), ("data", "local.csv")):
        assert main(["predict", f"{root}/{part}", *weights, "--output", name]) == 0
    assert Path("remote.csv").read_text() == Path("local.csv").read_text()
    assert len(list(csv.DictReader(Path("remote.csv").read_text().splitlines()))) == result.validation.total
    assert main(["check-data", address]) == main(["pack", address, "pack", "--raw"]) == 0
    assert sorted(everything(pictures.opened(data="pack"))[1]) == sorted(everything(pictures.opened(data="data"))[1])
