"""Training loaders side by side, in images per CPU-second.

    python -m benchmarks.loading FOLDER [--only loaders|recipes]

FOLDER has class folders of JPEG files. Every loader reads the same files, makes a 224 px random resized crop with a
flip, and assembles batches of 50, in this process and on one thread. The rounds are interleaved. The recipes'
pipelines are set beside timm's up to uint8, since both normalise, erase and mix on the device.
"""

import argparse
import contextlib
import importlib.util
import io
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torchvision
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from hvdtrain import TrainConfig, recipes
from hvdtrain.cli import main as hvdtrain
from hvdtrain.plan.steps import Plan, Progress
from hvdtrain.run.data import open_images

SIZE, BATCH = 224, 50
SCRATCH = tempfile.TemporaryDirectory()


def image_folder(folder, *steps, **options):
    return DataLoader(ImageFolder(folder, transforms.Compose(steps), **options), BATCH, shuffle=True).__iter__


def stock(folder):
    crop, flip = transforms.RandomResizedCrop(SIZE), transforms.RandomHorizontalFlip()
    return image_folder(
        folder, crop, flip, transforms.ToTensor(), transforms.Normalize(TrainConfig().mean, TrainConfig().std)
    )


def timm_uint8(folder, side=SIZE, **options):
    from timm.data import create_transform
    from timm.data.loader import fast_collate

    transform = create_transform(side, is_training=True, color_jitter=None, use_prefetcher=True, **options)
    return DataLoader(ImageFolder(folder, transform), BATCH, shuffle=True, collate_fn=fast_collate).__iter__


def torchvision_v2(folder):
    steps = v2.RandomResizedCrop(SIZE, antialias=True), v2.RandomHorizontalFlip()
    return image_folder(folder, *steps, loader=lambda path: torchvision.io.decode_image(path, mode="RGB"))


def dali(folder):
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=BATCH, num_threads=1, device_id=None, exec_async=False, exec_pipelined=False)
    def pipeline():
        files, labels = fn.readers.file(file_root=str(folder), random_shuffle=True, initial_fill=BATCH, name="files")
        crops = fn.decoders.image_random_crop(files, random_area=(0.08, 1))
        return fn.flip(fn.resize(crops, size=(SIZE, SIZE)), horizontal=fn.random.coin_flip()), labels

    pipe = pipeline()
    pipe.build()
    batches = pipe.epoch_size("files") // BATCH
    return lambda: ((None, np.array(pipe.run()[1].as_tensor())) for _ in range(batches))


def class_list(folder):
    """Names the classes in a file. Without it, folders with one image each would be refused."""
    path = Path(SCRATCH.name, "classes.txt")
    path.write_text("\n".join(ImageFolder(folder).classes))
    return str(path)


def ours(**settings):
    if "train_dir" in settings:
        settings["classes"] = class_list(settings["train_dir"])
    config = TrainConfig(**{"image_size": SIZE, "resize_size": 256, "hold_out": 0} | settings)
    split = open_images(config, training=True).train
    seeds = iter(range(10**9))
    return lambda: map(split.load, Plan(len(split), BATCH, BATCH, 1, next(seeds)).requests(Progress(), 0, 1))


def rate(epoch, seconds=1.0):
    images, began = 0, time.process_time()
    while time.process_time() - began < seconds:
        images += sum(len(batch[1]) for batch in epoch())
    return images / (time.process_time() - began)


def interleaved(loaders, count):
    _warm_up, *rounds = [[rate(epoch) for epoch in loaders] for _ in range(count + 1)]
    return rounds


def against_the_first(rounds, column):
    ratios = [rates[column] / rates[0] for rates in rounds]
    median = statistics.median(rates[column] for rates in rounds)
    return f"{median:,.0f} | {statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"


def compare_recipes(folder, count):
    print("| Recipe | timm | hvdtrain | Against timm (range) |\n|---|--:|--:|--:|")
    for name in ("rsb-a2", "rsb-a3", "deit-small"):  # the others have one of these pipelines
        own = recipes.load(name)
        side = own.get("train_size", SIZE)
        theirs = timm_uint8(folder, side, auto_augment=own["auto_augment"], interpolation=own["interpolation"])
        rounds = interleaved([theirs, ours(**own, train_dir=folder)], count)
        print(
            f"| `{name}` | {statistics.median(x[0] for x in rounds):,.0f} | {against_the_first(rounds, 1)} |",
            flush=True,
        )


def compare_loaders(folder, count):
    with tempfile.TemporaryDirectory() as scratch:
        for name, flags in (("jpeg", []), ("raw", ["--raw"])):
            with contextlib.redirect_stdout(io.StringIO()):
                options = ["--hold-out", "0", "--classes", class_list(folder), *flags]
                assert hvdtrain(["pack", str(folder), f"{scratch}/{name}", *options]) == 0
        loaders = {
            "ImageFolder, PIL, float32": stock(folder),
            "timm, uint8": timm_uint8(folder),
            "torchvision v2, uint8": torchvision_v2(folder),
            **({"DALI on the CPU": dali(folder)} if importlib.util.find_spec("nvidia.dali") else {}),
            "hvdtrain, original files": ours(train_dir=folder),
            "hvdtrain, JPEG pack": ours(data=f"{scratch}/jpeg"),
            "hvdtrain, raw pack": ours(data=f"{scratch}/raw"),
        }
        rounds = interleaved(loaders.values(), count)
    print("| Loader | Images per CPU-second | Against the first (range) |\n|---|--:|--:|")
    for column, name in enumerate(loaders):
        print(f"| {name} | {against_the_first(rounds, column)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", choices=["loaders", "recipes"])
    asked = parser.parse_args()
    torch.set_num_threads(1)
    if asked.only != "recipes":
        compare_loaders(asked.folder, asked.rounds)
    if asked.only != "loaders":
        compare_recipes(asked.folder, asked.rounds)
