"""A first epoch from S3, with 30 ms added to each request: against a local disk, and against other loaders.

    python -m benchmarks.streaming FOLDER [--only training|loaders]

FOLDER has class folders of JPEG files, which are repeated to fill the shards. MinIO and the delaying proxy run on this
machine, and take their share of its cores. Every run starts with an empty cache. LitData is included if installed.
"""

import argparse
import contextlib
import importlib.util
import io
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support import jobs, s3, shards

IMAGES, IN_A_SHARD, BATCH, LOADERS = 4000, 250, 50, 2
QUIET = {"LITDATA_DISABLE_VERSION_CHECK": "1", "OMP_NUM_THREADS": "1"}


def augmented(content):
    """torchvision's fastest pipeline, for the peers."""
    import torch
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    image = decode_image(torch.frombuffer(bytearray(content), dtype=torch.uint8), mode="RGB")
    return v2.RandomHorizontalFlip()(v2.RandomResizedCrop(224)(image))


def ours(bucket):
    from hvdtrain import TrainConfig
    from hvdtrain.data.loading.loader import Loader
    from hvdtrain.plan.shard_shuffle import Lanes
    from hvdtrain.plan.steps import Plan, Progress
    from hvdtrain.run.data import open_images

    config = TrainConfig(data=f"s3://{bucket}/tars", image_size=224, resize_size=256, num_classes=1000, hold_out=0)
    split = open_images(config, training=True).train
    plan = Plan(len(split), BATCH, BATCH, 1, lanes=Lanes(tuple(split.shard_sizes().tolist()), BATCH, BATCH))
    with contextlib.closing(Loader([split], LOADERS)) as loader:
        yield from loader.stream(split, plan.requests(Progress(), 0, 1))


def webdataset(bucket):
    import boto3
    import torch
    import webdataset

    sign = boto3.client("s3").generate_presigned_url
    keys = (f"tars/train-{number:03}.tar" for number in range(IMAGES // IN_A_SHARD))
    urls = [sign("get_object", {"Bucket": bucket, "Key": key}) for key in keys]
    samples = webdataset.WebDataset(urls, shardshuffle=len(urls)).shuffle(1000).to_tuple("jpg", "cls")
    yield from torch.utils.data.DataLoader(samples.map_tuple(augmented, int), BATCH, num_workers=LOADERS)


def litdata(bucket):
    import litdata

    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no setting for that
    samples = litdata.StreamingDataset(
        f"s3://{bucket}/lit",
        cache_dir=os.environ["HVDTRAIN_CACHE"],
        shuffle=True,
        storage_options={"endpoint_url": os.environ["AWS_ENDPOINT_URL"]},
        transform=lambda sample: (augmented(sample[0]), sample[1]),
    )
    yield from litdata.StreamingDataLoader(samples, batch_size=BATCH, num_workers=LOADERS)


def one_loader(name, bucket):
    import torchvision  # noqa: F401 (imports are not timed)

    importlib.import_module("hvdtrain.run.data" if name == "ours" else name)
    began, sizes, times = time.monotonic(), [], []
    for batch in globals()[name](bucket):
        sizes.append(len(batch[1]))
        times.append(time.monotonic() - began)
    assert sum(sizes) == IMAGES
    print(json.dumps([IMAGES / times[-1], times[0]]))


def load(name, bucket, environment):
    command = [sys.executable, "-m", "benchmarks.streaming", bucket, "--loader", name]
    output = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def train(data, environment):
    """The epoch's rate counts from the header, so it includes the wait for the first batch."""
    flags = ["--arch", "resnet18", "--image-size", 64, "--epochs", 1, "--hold-out", 0, "--num-classes", 1000]
    with tempfile.TemporaryDirectory() as run:
        began = time.time()
        jobs.hvdtrain(2, "--data", data, *flags, "--shuffle", "shards", "--output", run, env=environment, timeout=900)
        started, steps = json.loads(Path(run, "starts.jsonl").read_text())["time"], jobs.records(run, "step")
    return IMAGES / (steps[-1]["time"] - started), steps[0]["time"] - began


def write(folder, with_litdata):
    files = sorted(folder.glob("*/*"))
    classes = sorted({file.parent.name for file in files})
    pairs = itertools.cycle([(file.read_bytes(), classes.index(file.parent.name)) for file in files])
    samples = random.Random(0).sample(list(itertools.islice(pairs, IMAGES)), IMAGES)
    shards.write_tars("data/tars", "train", samples, IN_A_SHARD, counted=True)
    if with_litdata:
        from litdata.streaming import Cache

        Path("data/lit").mkdir()
        chunks = Cache(os.path.abspath("data/lit"), chunk_size=IN_A_SHARD)
        with contextlib.redirect_stdout(io.StringIO()):
            for number, sample in enumerate(samples):
                chunks[number] = sample
            chunks.done()
            chunks.merge()


def compare(title, ways, proxy, rounds):
    def measured(way):
        with tempfile.TemporaryDirectory() as cache:
            return way(proxy.environment | QUIET | {"HVDTRAIN_CACHE": cache})

    results = [[measured(way) for way in ways.values()] for _ in range(rounds)]
    print(f"\n| {title} | Images/s | Against the first (range) | Until the first batch |\n|---|--:|--:|--:|")
    for column, name in enumerate(ways):
        rate, start = map(statistics.median, zip(*(row[column] for row in results), strict=True))
        ratios = sorted(row[column][0] / row[0][0] for row in results)
        spread = f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f}-{ratios[-1]:.2f})"
        print(f"| {name} | {rate:,.0f} | {spread} | {start:.1f} s |", flush=True)


def main(folder, only, rounds):
    peers = {"WebDataset": "webdataset"} | ({"LitData": "litdata"} if importlib.util.find_spec("litdata") else {})
    write(folder, "LitData" in peers)
    with s3.server(os.getcwd()) as minio, s3.Proxy(minio.port, delay=0.03) as proxy:
        bucket = minio.bucket("data")
        if only != "training":
            names = {"hvdtrain": "ours"} | peers
            ways = {title: lambda env, name=name: load(name, bucket, env) for title, name in names.items()}
            compare("Loader", ways, proxy, rounds)
        if only != "loaders":
            places = {"a local disk": "data/tars", "S3": f"s3://{bucket}/tars"}
            ways = {title: lambda env, data=data: train(data, env) for title, data in places.items()}
            compare("Training from", ways, proxy, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--only", choices=["training", "loaders"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--loader", help=argparse.SUPPRESS)
    asked = parser.parse_args()
    os.environ.update(QUIET, PYTHONPATH=str(Path(__file__).parents[1]))
    if asked.loader:
        one_loader(asked.loader, asked.folder)
    else:
        images = Path(asked.folder).resolve()
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            main(images, asked.only, asked.rounds)
