"""The same samples as WebDataset shards and as Parquet files, written by those formats' own libraries."""

import io
import json
from pathlib import Path

import numpy as np
from PIL import Image

from tests.support import needs


def encoded(pixels, kind="PNG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def noisy(count, classes=3, side=16, seed=0):
    """Pairs of a file's content and its label, mixed. A class is a level of grey."""
    chance = np.random.default_rng(seed)
    labels = chance.permutation(count) % classes
    greys = (chance.integers(0, 40, (side, side, 3)) + 200 * label // classes for label in labels)
    return [(encoded(grey.astype(np.uint8)), int(label)) for grey, label in zip(greys, labels, strict=True)]


def imagenet():
    """The sample, and its classes."""
    classes = (needs.imagenet_sample() / "synsets.txt").read_text().split()
    files = sorted(needs.imagenet_sample().glob("val/*/*"))
    return [(file.read_bytes(), classes.index(file.parent.name)) for file in files], classes


def fashion(split):
    from hvdtrain.data.layouts import idx
    from hvdtrain.storage.tree import local

    source = idx.read(local(needs.fashion_mnist()), split)
    return [(encoded(image), int(label)) for image, label in zip(source.images, source.labels(), strict=True)]


def write_tars(folder, split, samples, each, counted=False):
    """With `counted`, they are added to an _info.json like timm's."""
    import webdataset

    Path(folder).mkdir(parents=True, exist_ok=True)
    lengths = {}
    for number, start in enumerate(range(0, len(samples), each)):
        lengths[name := f"{split}-{number:03}.tar"] = len(samples[start : start + each])
        with webdataset.TarWriter(str(Path(folder, name)), encoder=False) as writer:
            for key, (content, label) in enumerate(samples[start : start + each], start):
                kind = "png" if content.startswith(b"\x89PNG") else "jpg"
                writer.write({"__key__": f"{key:06}", kind: content, "cls": b"%d" % label})
    if counted:
        info = json.loads(path.read_text()) if (path := Path(folder, "_info.json")).exists() else {"splits": {}}
        about = {"name": split, "filenames": [*lengths], "shard_lengths": [*lengths.values()]}
        info["splits"][split] = about | {"num_samples": len(samples)}
        path.write_text(json.dumps(info))
    return folder


def write_parquet(folder, split, samples, classes, files=2, group=20, columns=("image", "label")):
    import datasets

    datasets.disable_progress_bars()
    image, label = columns
    rows = {image: [{"bytes": content, "path": None} for content, _ in samples], label: [x for _, x in samples]}
    features = datasets.Features({image: datasets.Image(), label: datasets.ClassLabel(names=classes)})
    whole = datasets.Dataset.from_dict(rows, features)
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number in range(files):
        path = Path(folder, f"{split}-{number:05}-of-{files:05}.parquet")
        whole.shard(files, number, contiguous=True).to_parquet(path, batch_size=group)
    return folder
