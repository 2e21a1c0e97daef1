"""What every kind of bucket must do, on MinIO, Azurite and an emulator of GCS."""

import os
import pickle
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from hvdtrain.cli import main
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.storage import lease
from hvdtrain.storage.store import READ_OPTIONS
from hvdtrain.storage.stores import locate
from scripts.bucket_runs import survive
from tests.support import jobs, pictures, s3, shards, tiers

QUICK = ["--arch", "small_cnn", "--image-size", "16", "--epochs", "1", "--device", "cpu", "--no-tensorboard"]
only_on = lambda *names: pytest.mark.parametrize("cloud", names, indirect=True)  # noqa: E731


def new_store(cloud, folder=None):
    bucket = cloud.bucket(folder)
    return locate(f"{cloud.scheme}://{bucket}")[0], bucket


def test_objects_are_written_listed_and_read_as_the_stores_own_client_sees_them(cloud):
    store, bucket = new_store(cloud)
    keys = ["a/plain.jpg", "a/r\u00f6d #1 100%.jpg", "a/x+y=z&[0]?.jpg", "a/%2F.jpg", "a/deep/er/x", "ab/other"]
    contents = {key: os.urandom(1000 + number) for number, key in enumerate(keys)}
    for key in keys[::2]:
        cloud.put(bucket, key, contents[key])
    for key in keys[1::2]:
        store.put(key, contents[key])
    assert {key: cloud.get(bucket, key) for key in cloud.keys(bucket)} == contents
    listed = sorted(store.list("a"))
    assert [one.key for one in listed] == sorted(keys[:-1])
    in_a_loader = pickle.loads(pickle.dumps(store))
    for one in listed:
        assert store.stat(one.key) == one
        assert store.get(one.key) == contents[one.key]
        assert in_a_loader.read(one, 10, 10**6) == contents[one.key][10:]
    assert store.stat("a/none") is None and store.get("a/none") is None and not list(store.list("none"))


@pytest.mark.parametrize("fault", tiers.cases(["throttle", "reset", "short"], s3.FAULTS))
def test_each_fault_is_tried_again(fault, cloud, monkeypatch):
    monkeypatch.setitem(READ_OPTIONS, "read_timeout", "1s")
    store, _ = new_store(cloud)
    content, turns, cloud.proxy.slow_seconds = os.urandom(100_000), iter([fault, None] * 9), 5 * (fault == "slow")
    store.put("a/x", content)
    listed = store.stat("a/x")
    cloud.proxy.before = lambda *_: next(turns)
    assert store.read(listed, 10, 90_000) == content[10:90_000]
    assert list(store.list("a")) == [listed]
    assert [request.fault for request in cloud.proxy.requests].count(fault) == 2


@only_on("minio", "azurite")
def test_a_large_upload_is_whole_though_requests_fail(cloud):
    store, bucket = new_store(cloud)
    Path("large").write_bytes(content := os.urandom(20 << 20))
    turns = iter([None, "error", "reset", "lost reply"])
    cloud.proxy.before = lambda *_: next(turns, None)
    store.put("large", Path("large"))
    assert cloud.get(bucket, "large") == content


@pytest.mark.parametrize("change", ["replaced", "shortened", "deleted"])
def test_an_object_that_changes_is_noticed(change, cloud):
    store, bucket = new_store(cloud)
    store.put("x.tar", b"a" * 100)
    listed = store.stat("x.tar")
    store.put("x.tar", b"b" * (100 if change == "replaced" else 5))
    if change == "deleted":
        cloud.delete(bucket, "x.tar")
    with pytest.raises(HvdtrainError, match=f"{bucket}/x.tar has been replaced or deleted"):
        store.read(listed, 10, 20)


def test_a_missing_bucket_gets_one_message(cloud, capsys):
    assert main(["--data", f"{cloud.scheme}://no-such-bucket/x", *QUICK]) == 2
    assert "no-such-bucket/x does not exist" in capsys.readouterr().err


def test_a_second_job_is_refused_the_lease(cloud, monkeypatch):
    store, _ = new_store(cloud)
    first = lease.Lease(store, "run")
    first.take(0)
    monkeypatch.setattr(lease, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: first.renew()}))
    with pytest.raises(InputError, match="Another job"):
        lease.Lease(store, "run").require_free(0)
    first.release()
    assert not lease.Lease(store, "run").require_free(0)


@only_on("minio", "azurite")
def test_a_dry_run_finds_out_whether_it_could_write_and_writes_nothing(cloud, capsys):
    bucket = cloud.bucket()
    words = ["--data", str(pictures.data_set(Path("data"), 2, 1)), *QUICK, "--dry-run"]
    words += ["--output", f"{cloud.scheme}://{bucket}/run"]
    assert main(words) == 0 and cloud.keys(bucket) == []
    cloud.proxy.before = lambda method, _: "denied" if method in ("PUT", "POST") else None
    assert main(words) == 2 and "is refused" in capsys.readouterr().err


@only_on("azurite")
def test_a_shared_access_signature_gives_what_it_allows(cloud, monkeypatch):
    bucket = cloud.bucket(pictures.data_set(Path("data"), 2, 1))
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY")
    pictures.assert_right(pictures.opened(data=f"az://{bucket}?{cloud.signature(bucket, 'rl')}"), 6, 3)
    with pytest.raises(InputError, match="is refused"):
        locate(f"az://{bucket}")[0].try_put("run/last.pt")


@only_on("minio", "azurite")
def test_folder_markers_are_neither_images_nor_classes(cloud):
    names = {colour: f"00{number}.{colour}" for number, colour in enumerate(pictures.COLOURS)}
    bucket = cloud.bucket()
    for colour, name in names.items():
        cloud.put(bucket, f"train/{name}/", b"")
        cloud.put(bucket, f"train/{name}/x.jpg", pictures.coloured(colour))
    pictures.assert_right(pictures.opened(data=f"{cloud.scheme}://{bucket}", hold_out=0), 3, 0, names)


@pytest.mark.launch
@only_on("azurite", tiers.extended("gcs"))
def test_a_killed_run_resumes_from_an_empty_disk_to_the_same_digest(cloud):
    shards.write_tars("data", "train", shards.noisy(240), 20)
    flags = [*QUICK, "--epochs", 2, "-b", 8, "--global-batch-size", 24, "--exact", "--checkpoint-every", 3]
    jobs.hvdtrain(1, "--data", "data", *flags, "--shuffle", "shards", "--output", "alone")
    bucket = cloud.bucket("data")
    source = ["--data", f"{cloud.scheme}://{bucket}/train-{{000..011}}.tar"]
    killed = survive(cloud, bucket, [*source, *flags], 1, worker_counts=(2, 1), program="tests.workers.short_lease")
    expected = [record["model_digest"] for record in jobs.records("alone", "validation")]
    assert [record["model_digest"] for record in killed] == expected and len(expected) == 2
