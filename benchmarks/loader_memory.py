"""A loader's resident memory over 500 batches of 256 images at 224 px.

python -m benchmarks.loader_memory FOLDER
"""

import contextlib
import itertools
import sys
import tempfile
from pathlib import Path

import psutil

from benchmarks.training import link_data_set
from hvdtrain import TrainConfig
from hvdtrain.data.loading.loader import Loader
from hvdtrain.plan.steps import Plan, Progress
from hvdtrain.run.data import open_images

BATCH, BATCHES = 256, 500

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        link_data_set(Path(sys.argv[1]), Path(folder), {"train": 10 * BATCH, "val": 10})
        split = open_images(TrainConfig(data=folder, image_size=224, resize_size=256), training=True).train
        requests = Plan(len(split), BATCH, BATCH, epochs=BATCHES).requests(Progress(), 0, 1)
        with contextlib.closing(Loader([split], 1)) as loader:
            batches = loader.stream(split, itertools.islice(requests, BATCHES))
            sizes = [psutil.Process().children(recursive=True)[-1].memory_info().rss / 1e6 for _ in batches]
    print(f"{sizes[0]:.0f} MB after the first batch, {max(sizes):.0f} MB at most, {sizes[-1]:.0f} MB after the last")
