"""The search for near-duplicates, beside cleanvision and ImageHash's pHash.

    python -m benchmarks.duplicates PHOTOS CIFAR

PHOTOS is a folder of distinct photos in class folders, such as a sample of ImageNet. Each gets six altered copies.
CIFAR has cifar10/train, cifar10/test and duplicates.csv, which lists the pairs of ciFAIR (Barz and Denzler, 2020) as
`test`, `train` and `kind`. The peers need `pip install cleanvision ImageHash`. Times are CPU seconds, without a cache.
"""

import argparse
import contextlib
import csv
import importlib
import io
import itertools
import os
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from hvdtrain import TrainConfig
from hvdtrain.data.duplicates.search import search
from hvdtrain.data.manifest import Part
from hvdtrain.run.data import open_images

KINDS = ("resized", "recompressed", "flipped", "brightened", "cropped", "all")


def save_altered(image, kind, chance, path):
    if kind in ("cropped", "all"):  # up to a tenth from each edge
        left, top, right, bottom = chance.uniform(0, 0.1, 4) * (image.size * 2)
        image = image.crop((left, top, image.width - right, image.height - bottom))
    if kind in ("resized", "all"):
        image = ImageOps.scale(image, chance.uniform(0.3, 0.8))
    if kind in ("flipped", "all"):
        image = ImageOps.mirror(image)
    if kind in ("brightened", "all"):
        image = ImageEnhance.Brightness(image).enhance(chance.uniform(1.1, 1.4))
    image.save(path, quality=int(chance.integers(20, 60)) if kind in ("recompressed", "all") else 90)


def source_of(folder):
    config = TrainConfig(train_dir=str(folder), hold_out=0, near_duplicates=False, image_size=32, resize_size=32)
    return open_images(config, training=True).train.source


def ours(parts):
    """Returns the pairs of paths, and the seconds that reading and searching took."""
    names = [part.source.name(row) for part in parts for row in part.all_rows.tolist()]
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, HVDTRAIN_CACHE=cache):
        began = time.process_time()
        pairs = search(parts).pairs.tolist()
    return [(names[one], names[other]) for one, other in pairs], time.process_time() - began


def cleanvision(paths, hash_size=8):
    """Returns all pairs within its sets of duplicates. It ranks none, and gives more only with a smaller hash."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        lab = importlib.import_module("cleanvision").Imagelab(filepaths=paths)
        lab.find_issues({"near_duplicates": {"hash_size": hash_size}, "exact_duplicates": {}}, n_jobs=1)
    sets = lab.info["near_duplicates"]["sets"] + lab.info["exact_duplicates"]["sets"]
    return list({pair for members in sets for pair in itertools.combinations(sorted(members), 2)})


def phash(ones, others, count):
    """Returns the `count` pairs whose hashes are nearest, and in the peer's favour all that tie with the last."""
    imagehash = importlib.import_module("imagehash")
    of_path = {path: int(str(imagehash.phash(Image.open(path))), 16) for path in {*ones, *others}}
    hashes, found = np.array([of_path[path] for path in others], np.uint64), []
    for path in ones:
        distances = np.bitwise_count(hashes ^ np.uint64(of_path[path]))
        near = np.flatnonzero(distances <= (24 if ones is others else 12))
        found += [(distances[n], path, others[n]) for n in near if ones is not others or path < others[n]]
    furthest = sorted(distance for distance, _, _ in found)[:count][-1]
    return [(one, other) for distance, one, other in found if distance <= furthest]


def altered_copies(photos, folder):
    chance = np.random.default_rng(0)
    originals = sorted(path for path in photos.glob("*/*") if path.is_file())
    for number, path in enumerate(originals):
        (own := folder / str(number)).mkdir()
        (own / "original.jpg").write_bytes(path.read_bytes())
        image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
        for kind in KINDS:
            save_altered(image, kind, chance, own / f"{kind}.jpg")
    source = source_of(folder)
    paths, (found, seconds) = list(source.names()), ours([Part(source)])
    print(f"{len(originals)} photos with {len(KINDS)} copies each, in {seconds:.1f} s. Found with their original:")
    results = {"hvdtrain": found, "cleanvision": cleanvision(paths), "pHash": phash(paths, paths, len(found))}
    for name, pairs in results.items():
        right = [{Path(one).stem, Path(other).stem} for one, other in pairs if Path(one).parent == Path(other).parent]
        kinds = Counter(kind for pair in right if "original" in pair for kind in pair - {"original"})
        each = ", ".join(f"{kind} {kinds[kind]}" for kind in KINDS)
        recall = kinds.total() / len(KINDS) / len(originals)
        print(f"  {name}: {recall:.1%} ({each}); {len(right) / len(pairs):.1%} of its {len(pairs):,} pairs are right")


def cifair(folder):
    with open(folder / "duplicates.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["kind"] == "near-duplicate"]
    known = {frozenset(str(folder / "cifar10" / row[split]) for split in ("test", "train")) for row in rows}
    sources = [source_of(folder / "cifar10" / split) for split in ("test", "train")]
    test, train = (list(source.names()) for source in sources)
    _, of_a_tenth = ours([Part(source, np.arange(0, len(source), 10, dtype=np.int32)) for source in sources])
    found, seconds = ours([Part(source) for source in sources])
    print(f"CIFAR-10 takes {seconds:.1f} s, and a tenth of it {of_a_tenth:.1f} s: {seconds / of_a_tenth:.1f} times")

    def across(pairs, is_test=frozenset(test).__contains__):
        return [pair for pair in pairs if is_test(pair[0]) != is_test(pair[1])]

    def show(name, pairs):
        print(f"  {name}: {len(known.intersection(map(frozenset, pairs)))} in {len(pairs):,} pairs")

    found, of_cleanvision = across(found), across(cleanvision(test + train))
    print(f"Of ciFAIR's {len(known)} near-duplicates, among pairs of a test and a training image:")
    show("hvdtrain", found)
    show("pHash", phash(test, train, len(found)))
    show("cleanvision", of_cleanvision)
    show("hvdtrain's closest, as many as cleanvision's", found[: len(of_cleanvision)])
    for size in (6, 5):
        show(f"cleanvision with hash_size {size}", across(cleanvision(test + train, size)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("cifar", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        altered_copies(arguments.photos, Path(folder))
    cifair(arguments.cifar.resolve())


if __name__ == "__main__":
    main()
