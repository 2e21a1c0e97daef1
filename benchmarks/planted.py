"""One task, shown plainly and hidden in a band or at an edge.

    python -m benchmarks.planted FASHION_MNIST

The task is to tell trousers, sandals and bags apart. The other bands, and the rest of a wide image, are noise that is
far brighter than the garment. Each run has only --arch, --epochs and a seed.
"""

import argparse
import contextlib
import io
import statistics
import tempfile
from pathlib import Path

import imagecodecs
import numpy as np

from hvdtrain import TrainConfig, Trainer
from hvdtrain.data.layouts import idx
from hvdtrain.storage.tree import local

CLASSES, IMAGES = (1, 5, 8), {"train": 6000, "val": 3000}


def in_last_band(bands):
    def encode(image, chance):
        values = np.dstack([chance.integers(0, 20_000, (28, 28, bands - 1)), image]).astype(np.uint16)
        return "tif", imagecodecs.tiff_encode(values, photometric="minisblack", planarconfig="contig", extrasample=0)

    return encode


def at_the_edge(image, chance):
    return "png", imagecodecs.png_encode(np.hstack([image, chance.integers(0, 256, (28, 84), np.uint8)]))


FORMS = {
    "plainly": lambda image, _: ("png", imagecodecs.png_encode(image)),
    "in the last of 5 bands": in_last_band(5),
    "in the last of 13 bands": in_last_band(13),
    "at the edge of a 4:1 image": at_the_edge,
}


def write(source, root, encode):
    chance = np.random.default_rng(0)
    for split, count in IMAGES.items():
        found = idx.read(local(source), split)
        for row in np.flatnonzero(np.isin(found.labels(), CLASSES))[:count]:
            extension, content = encode(found.images[row], chance)
            (folder := root / split / f"class{found.labels()[row]}").mkdir(parents=True, exist_ok=True)
            (folder / f"{row}.{extension}").write_bytes(content)


def accuracy(root, seed):
    config = TrainConfig(data=root / "data", arch="small_cnn", epochs=5, seed=seed, output=root / f"run{seed}")
    with contextlib.redirect_stdout(io.StringIO()):
        return Trainer(config).fit().validation.metrics["acc1"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=2)
    asked = parser.parse_args()
    print("| The garment is shown | Top-1 (range) |\n|---|--:|")
    for form, encode in FORMS.items():
        with tempfile.TemporaryDirectory() as folder:
            write(asked.folder, Path(folder, "data"), encode)
            found = [accuracy(Path(folder), seed) for seed in range(asked.seeds)]
        print(f"| {form} | {statistics.mean(found):.2f}% ({min(found):.2f}-{max(found):.2f}) |", flush=True)
