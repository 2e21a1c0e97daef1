"""What the file index costs at a tenth of ImageNet's size, and at its full size.

    python -m benchmarks.index_scale

The images are hard links to a few tiny files. Memory is resident size beyond that of the imports.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from PIL import Image

CLASSES = 1000


def make(root, images):
    for number in range(CLASSES):
        synset = f"n{number:08}"
        (root / synset).mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(first := root / synset / f"{synset}_0.JPEG")
        for image in range(1, images // CLASSES):
            os.link(first, root / synset / f"{synset}_{image}.JPEG")
    time.sleep(2.1)  # an index of folders that have only just changed is not kept


def start(root, with_epoch):
    """Runs in a new process: all that a worker does with the index before its first batch."""
    import resource

    from hvdtrain import TrainConfig
    from hvdtrain.data.loading.loader import Loader
    from hvdtrain.plan.steps import Plan, Progress
    from hvdtrain.run.data import open_images

    me, began = psutil.Process(), time.perf_counter()
    before = me.memory_info().rss
    data = open_images(TrainConfig(train_dir=root, hold_out=0, image_size=8, resize_size=8), training=True)
    data.fingerprints()
    plan = Plan(len(data.train), 256, 256, 1)
    data.train.load(next(plan.requests(Progress(), 0, 1)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    found = {"seconds": time.perf_counter() - began, "peak": (peak - before) / 1e6, "imports": before / 1e6}
    if with_epoch:
        loader, sizes = Loader([data.train], 2), []
        for number, _ in enumerate(loader.stream(data.train, plan.requests(Progress(), 0, 1))):
            if number % 50 == 10:
                sizes.append(max(process.memory_info().rss for process in me.children()[0].children()) / 1e6)
        loader.close()
        found["loader"] = sizes[0], sizes[-1]
    print(json.dumps(found))


def main():
    print("| Images | First start | Cached start | Its peak memory | A loader, early and late in an epoch |")
    print("|--:|--:|--:|--:|--:|")
    for images in (128_000, 1_280_000):
        with tempfile.TemporaryDirectory() as scratch:
            make(Path(scratch, "train"), images)
            env = os.environ | {"HVDTRAIN_CACHE": f"{scratch}/cache"}
            command = [sys.executable, "-m", __spec__.name, f"{scratch}/train"]
            outputs = (subprocess.check_output([*command, epoch], env=env) for epoch in ("", "yes"))
            first, cached = (json.loads(output.splitlines()[-1]) for output in outputs)
        times = f"{first['seconds']:.2f} s | {cached['seconds']:.2f} s"
        print(
            f"| {images:,} | {times} | {cached['peak']:.0f} MB | " + "{:.0f} MB, {:.0f} MB |".format(*cached["loader"])
        )
    print(f"\nThe imports, torch above all, take {cached['imports']:.0f} MB.")


if __name__ == "__main__":
    start(*sys.argv[1:]) if sys.argv[1:] else main()
