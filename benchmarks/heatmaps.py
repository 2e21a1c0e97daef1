"""How often the peak of a heat map lies on an object that was planted in a photo.

    python -m benchmarks.heatmaps PHOTOS

A ball with stripes, checks or dots is put at a random place in a crop of a photo, and covers 5% of it. A pretrained
model is fine-tuned to name the pattern. `predict --heatmaps` then runs on crops of other photos, and the peak is read
from the files that it writes. Every image counts, whether or not the answer is right.
"""

import argparse
import contextlib
import csv
import io
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from hvdtrain.cli import main

SIDE, RADIUS = 112, 14
IMAGES = {"train": 300, "val": 30, "new": 200}
MODELS = {
    "timm:resnet18.a1_in1k": ["--epochs", "3", "--lr", "0.004"],
    "hf:facebook/dinov2-small": ["--epochs", "3"],
}
PATTERNS = {
    "stripes": lambda y, x: y // 4 % 2 == 0,
    "checks": lambda y, x: (y // 5 + x // 5) % 2 == 0,
    "dots": lambda y, x: (y % 8 < 3) & (x % 8 < 3),
}


def planted(photo, pattern, chance):
    """Returns a random crop of the photo with a ball in it, and the mask of the ball."""
    side = int(min(photo.size) * chance.uniform(0.6, 1))
    left, top = (int(chance.integers(length - side + 1)) for length in photo.size)
    pixels = np.array(photo.resize((SIDE, SIDE), box=(left, top, left + side, top + side)))
    y, x = np.mgrid[:SIDE, :SIDE] - chance.integers(RADIUS, SIDE - RADIUS, (2, 1, 1))
    ball = y**2 + x**2 <= RADIUS**2
    dark, light = chance.integers(0, 90, 3), chance.integers(166, 256, 3)
    pixels[ball] = np.where(PATTERNS[pattern](y, x)[..., None], dark, light)[ball]
    return Image.fromarray(pixels), ball


def write(photos, root, seed):
    """Writes the three splits, each from photos of its own, and returns the masks of the new images by name."""
    chance = np.random.default_rng(seed)
    paths = sorted(path for path in photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    shares = np.split(chance.permutation(len(paths)), [len(paths) * 5 // 10, len(paths) * 6 // 10])
    masks = {}
    for (split, count), share in zip(IMAGES.items(), shares, strict=True):
        for number in range(count):
            pattern = list(PATTERNS)[number % len(PATTERNS)]
            image, ball = planted(Image.open(paths[share[number % len(share)]]).convert("RGB"), pattern, chance)
            (root / split / pattern).mkdir(parents=True, exist_ok=True)
            image.save(root / split / pattern / f"{number}.png")
            if split == "new":
                masks[f"{pattern}/{number}.png"] = ball
    return masks


def run(*words):
    with contextlib.redirect_stdout(io.StringIO()):
        if code := main(list(map(str, words))):
            raise SystemExit(code)


def train(root, arch, output):
    data = ["--train-dir", root / "train", "--val-dir", root / "val"]
    whole = ["--image-size", SIDE, "--resize-size", SIDE, "--min-crop-area", 1]
    recipe = ["--recipe", "finetune", "--arch", arch, "-b", 10, "--global-batch-size", 10, *MODELS[arch]]
    run(*data, *whole, *recipe, "--loader-workers", 0, "--output", output)


def peak(path):
    """Finds the hottest pixel of a written map. The photo below is grey, so heat is the excess of red over blue."""
    pixels = np.asarray(Image.open(path), int)
    heat = pixels[..., 0] - pixels[..., 2]
    hottest = np.argwhere(heat == heat.max())
    return tuple(hottest[len(hottest) // 2] * SIDE // len(heat))


def measure(root, masks, output):
    """Returns the shares of the new images that get the right answer, and a peak on the ball."""
    table, maps = output / "predictions.csv", output / "maps"
    weights = ["--weights", output / "best.pt", "--loader-workers", 0]
    run("predict", root / "new", *weights, "--output", table, "--heatmaps", maps)
    with table.open() as file:
        right = [row["file"].startswith(row["class"]) for row in csv.DictReader(file)]
    return np.mean(right), np.mean([ball[peak(maps / f"{name}.png")] for name, ball in masks.items()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", type=Path, help="a folder with some hundred photos")
    parser.add_argument("--seed", type=int, default=0)
    asked = parser.parse_args()
    print("| Model | Right answers | Peak on the ball |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        masks = write(asked.photos, Path(folder), asked.seed)
        for number, arch in enumerate(MODELS):
            train(Path(folder), arch, output := Path(folder, f"run{number}"))
            right, on_ball = measure(Path(folder), masks, output)
            print(f"| `{arch}` | {right:.1%} | {on_ball:.1%} |", flush=True)
