"""Several workers on data in a bucket."""

import contextlib
import json
from pathlib import Path

import pytest

from scripts.bucket_runs import survive
from tests.support import jobs, needs, shards

pytestmark = pytest.mark.launch

SMALL = ["--arch", "small_cnn", "--image-size", 16, "-b", 8, "--epochs", 2, "--no-tensorboard"]


@pytest.mark.extended
def test_the_imagenet_sample_scores_the_same_from_parquet_and_from_shards(minio, proxy):
    samples, classes = shards.imagenet()
    shards.write_parquet("data/parquet", "validation", samples, classes, files=3)
    shards.write_tars("data/tars", "val", samples, 40)
    bucket = minio.bucket("data")
    minio.put(bucket, "synsets.txt", "\n".join(classes).encode())
    minio.put(bucket, "model.safetensors", Path(needs.resnet18_weights()).read_bytes())
    model = ["eval", "--arch", "resnet18", "--weights", f"s3://{bucket}/model.safetensors"]
    sources = {
        "parquet": ["--data", f"s3://{bucket}/parquet"],
        "tars": ["--val-dir", f"s3://{bucket}/tars/val-{{000..006}}.tar", "--classes", f"s3://{bucket}/synsets.txt"],
    }
    for workers in (3, 1):
        commands = [json.dumps([*model, *flags, "--output", f"{name}{workers}"]) for name, flags in sources.items()]
        jobs.run([*jobs.launcher(workers), *jobs.python("tests.workers.commands", *commands)])
        for (record,) in (jobs.records(f"{name}{workers}", "validation") for name in sources):
            assert (record["total"], record["correct_top1"], record["correct_top5"]) == (250, 207, 237)


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["tars", "parquet"])
def test_two_hosts_with_small_caches_download_the_data_about_once(kind, minio, proxy):
    for split, count in {"train": 1280, "validation": 160}.items():
        samples = shards.noisy(count, side=64)
        if kind == "tars":
            shards.write_tars("data", split, samples, 40, counted=True)
        else:
            shards.write_parquet("data", split, samples, list("abc"), files=4, group=40)
    size, largest = sum(path.stat().st_size for path in Path("data").iterdir()), 0

    def is_over():
        nonlocal largest
        for host in "01":
            with contextlib.suppress(FileNotFoundError):
                largest = max(largest, sum(path.stat().st_size for path in [*Path(f"host{host}/data").glob("?/*")]))
        return job.code is not None

    own_disk = ["sh", "-c", 'HVDTRAIN_CACHE="host$HOROVOD_RANK" exec "$@"', "sh"]
    flags = [*SMALL, "--epochs", 1, "--global-batch-size", 32, "--loader-workers", 1, "--cache-size", size // 4]
    words = jobs.python("hvdtrain", "--data", f"s3://{minio.bucket('data')}", *flags, "--output", "run")
    with jobs.Job([*jobs.launcher(2, "gloo"), *own_disk, *words]) as job:
        job.until(is_over, must_run=False)
    assert job.code == 0 and "a request of its own" not in job.output, job.output
    print(proxy.downloaded() / size, proxy.downloaded("valid") / size)
    assert size / 8 < largest <= size / 4
    assert size * 0.9 < proxy.downloaded() <= 1.3 * size
    assert sum(record["images"] for record in jobs.records("run", "step")) == 1280


@pytest.mark.extended
def test_kills_and_failing_requests_change_no_bit_on_any_number_of_workers(minio, proxy):
    shards.write_tars("data", "train", shards.noisy(480), 20)
    bucket, flags = minio.bucket("data"), [*SMALL, "--global-batch-size", 24, "--exact", "--checkpoint-every", 4]
    jobs.hvdtrain(1, "--data", "data", *flags, "--shuffle", "shards", "--output", "alone")
    source = ["--data", f"s3://{bucket}/train-{{000..023}}.tar"]
    killed = survive(minio, bucket, [*source, *flags], 2, worker_counts=(3, 1, 2), program="tests.workers.short_lease")
    expected = [record["model_digest"] for record in jobs.records("alone", "validation")]
    assert [record["model_digest"] for record in killed] == expected and len(expected) == 2
