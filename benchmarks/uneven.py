"""Fashion-MNIST made long-tailed, trained plainly, with class weights and with balanced sampling; and made multi-label.

    python -m benchmarks.uneven FOLDER [--only long-tail|pairs] [--seeds 3]

FOLDER has the IDX files. The long tail has 6,000 images of the first class, falling evenly on a log scale to 60 of the
last, and the whole test set. A pair is two images on the diagonal of a square, with the labels of both.
"""

import argparse
import contextlib
import io
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from hvdtrain import TrainConfig, Trainer
from hvdtrain.data.layouts import idx
from hvdtrain.storage.tree import local
from tests.support.pictures import write_idx

WAYS = {
    "plain": {},
    "--class-weights balanced": {"class_weights": "balanced"},
    "--sampling balanced": {"sampling": "balanced"},
}


def fit(**settings):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return Trainer(TrainConfig(arch="small_cnn", schedule="cosine", threads=1, **settings)).fit().validation.metrics


def long_tail(train, val, seeds):
    labels = train.labels()
    rows = np.sort(np.concatenate([np.flatnonzero(labels == c)[: round(6000 / 100 ** (c / 9))] for c in range(10)]))
    Path("tail").mkdir()
    for name, source, kept in (("train", train, rows), ("t10k", val, slice(None))):
        write_idx(Path(f"tail/{name}-images-idx3-ubyte"), source.images[kept])
        write_idx(Path(f"tail/{name}-labels-idx1-ubyte"), source.labels()[kept])
    print("| | balanced_acc (range) | macro_f1 |\n|---|--:|--:|")
    for title, own in WAYS.items():
        runs = [fit(data="tail", epochs=3, validate_every=3, seed=seed, **own) for seed in range(seeds)]
        balanced, f1 = ([run[name] for run in runs] for name in ("balanced_acc", "macro_f1"))
        spread = f"{statistics.mean(balanced):.1f}% ({min(balanced):.1f}-{max(balanced):.1f})"
        print(f"| {title} | {spread} | {statistics.mean(f1):.1f}% |", flush=True)


def pairs(train, val):
    for name, source, count in (("train", train, 8000), ("val", val, 2000)):
        Path(name).mkdir()
        labels, lines = source.labels(), ["file,tags"]
        for number in range(count):
            canvas = np.zeros((56, 56), np.uint8)
            canvas[:28, :28], canvas[28:, 28:] = source.images[2 * number : 2 * number + 2]
            Image.fromarray(canvas).save(f"{name}/{number}.png")
            lines.append(f"{number}.png,{labels[2 * number]}|{labels[2 * number + 1]}")
        Path(f"{name}.csv").write_text("\n".join(lines))
    data = {
        f"{name}_{kind}": name + ending
        for name in ("train", "val")
        for kind, ending in (("dir", ""), ("labels", ".csv"))
    }
    own = {"image_size": 56, "resize_size": 56, "min_crop_area": 1, "hflip": 0, "optimizer": "adamw", "lr": 0.003}
    print("pairs:", fit(multi_label=True, epochs=5, validate_every=5, **data, **own), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=["long-tail", "pairs"])
    parser.add_argument("--seeds", type=int, default=3)
    asked = parser.parse_args()
    torch.set_num_threads(1)
    sources = [idx.read(local(asked.folder), split) for split in ("train", "val")]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        if asked.only != "pairs":
            long_tail(*sources, asked.seeds)
        if asked.only != "long-tail":
            pairs(*sources)
