"""Whole jobs from a bucket and into one. The tests run them small; this runs them on Fashion-MNIST, in half an hour.

    python -m scripts.bucket_runs [kills] [accuracy]

`kills` kills a run with its output in a bucket 20 times, while a tenth of all requests fail. `accuracy` trains with
each --shuffle, from 3 seeds.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import tempfile
import threading
from pathlib import Path
from urllib.parse import unquote

from tests.support import jobs, s3, shards


def records(server, bucket, run, event):
    lines = (server.get(bucket, f"{run}/metrics.jsonl") or b"").splitlines(keepends=True)
    return [record for line in lines if line.endswith(b"\n") and (record := json.loads(line))["event"] == event]


def survive(server, bucket, flags, kills, *, worker_counts=(1, 2, 3), program="hvdtrain"):
    """Each start has an empty disk. Every other kill comes during a checkpoint's upload. Returns the validations."""
    chance, uploads, is_time = random.Random(0), [], threading.Event()

    def watch(method, path):
        path = unquote(path)
        if method == "PUT" and "last.pt" in path:
            uploads.append(path)
        if len(uploads) >= 2 and ("last.pt" in path if kill % 2 else method == "GET") and kill < kills:
            is_time.set()
            return "reset" if chance.random() < 0.5 else "lost reply"

    for kill in range(kills + 1):
        uploads.clear()
        is_time.clear()
        with s3.Proxy(server.port, failing=0.1) as proxy, tempfile.TemporaryDirectory() as disk:
            proxy.before, proxy.chance = watch, random.Random(kill)
            words = jobs.python(program, *flags, "--output", f"{server.scheme}://{bucket}/killed")
            launcher = jobs.launcher(worker_counts[kill % len(worker_counts)])
            with jobs.Job([*launcher, *words], env=server.environment(proxy.url) | {"HVDTRAIN_CACHE": disk}) as job:
                job.until(is_time.is_set, 300) if kill < kills else job.finish(900)
            assert ("resumed after step" in job.output) == (kill > 0) and "unreadable" not in job.output, job.output
    assert job.code == 0, job.output
    return records(server, bucket, "killed", "validation")


def main(ways):
    shards.write_tars("data", "train", shards.fashion("train"), 1000, counted=True)
    shards.write_tars("data", "validation", shards.fashion("val"), 1000, counted=True)
    model = ["--arch", "small_cnn", "--image-size", 28, "--resize-size", 28, "--min-crop-area", 0.9]
    flags = [*model, "--global-batch-size", 192, "--schedule", "cosine", "--exact"]
    with s3.server(os.getcwd()) as minio:
        bucket = minio.bucket("data")
        if "kills" in ways:
            jobs.hvdtrain(
                2, "--data", "data", *flags, "--epochs", 2, "--shuffle", "shards", "--output", "alone", timeout=900
            )
            remote = ["--data", f"s3://{bucket}", *flags, "--epochs", 2, "--checkpoint-every", 12]
            digests = [
                [x["model_digest"] for x in run]
                for run in (survive(minio, bucket, remote, 20), jobs.records("alone", "validation"))
            ]
            print("killed 20 times, and left alone:", *digests, flush=True)
            assert digests[0] == digests[1]
    for shuffle in ("shards", "global") * ("accuracy" in ways):
        scores = []
        for seed in range(3):
            own = ["--epochs", 3, "--shuffle", shuffle, "--seed", seed, "--output", f"{shuffle}{seed}"]
            jobs.hvdtrain(2, "--data", "data", *flags, *own, timeout=900)
            scores.append(jobs.records(f"{shuffle}{seed}", "validation")[-1]["acc1"])
        print(f"--shuffle {shuffle}: {statistics.mean(scores):.2f}%, the mean of {scores}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ways", nargs="*", default=["kills", "accuracy"])
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), jobs.preloading():
        main(parser.parse_args().ways)
