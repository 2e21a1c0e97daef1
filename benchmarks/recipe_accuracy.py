"""A shortened DeiT recipe on Fashion-MNIST, run to its end by hvdtrain and by a plain loop on timm's parts.

    python -m benchmarks.recipe_accuracy FOLDER [--seeds 3] [--only hvdtrain|timm]

FOLDER has the IDX files. Both train the same small ResNet with all of DeiT's augmentation. Images this small are
shifted and not cropped.
"""

import argparse
import contextlib
import io
import os
import random
import statistics
import tempfile

import numpy as np
import timm
import torch
from PIL import Image
from timm.data.distributed_sampler import RepeatAugSampler
from timm.data.random_erasing import RandomErasing
from torchvision import transforms

from hvdtrain import TrainConfig, Trainer
from hvdtrain.data.layouts import idx
from hvdtrain.storage.tree import local
from tests.support import timm_parts

SHORT = {"epochs": 4, "warmup_epochs": 0, "lr": 4e-3}
BATCH, MODEL, SMALL = (
    128,
    "resnet18",
    {"layers": (1, 1, 1, 1), "channels": (24, 32, 48, 64), "stem_type": "deep", "stem_width": 8},
)
MEAN, STD = 0.286, 0.353


def ours(folder, seed):
    own = {
        "arch": f"timm:{MODEL}",
        "model_kwargs": SMALL,
        "image_size": 28,
        "resize_size": 28,
        "mean": MEAN,
        "std": STD,
    }
    with tempfile.TemporaryDirectory() as run, contextlib.redirect_stdout(io.StringIO()):
        config = TrainConfig(
            recipe="deit-small", data=folder, global_batch_size=BATCH, seed=seed, output=run, **own, **SHORT
        )
        return (
            Trainer(config.replace(hflip=0.5, validate_every=SHORT["epochs"], threads=1))
            .fit()
            .validation.metrics["acc1"]
        )


def plain(folder, seed):
    source = timm_parts.SOURCES["deit-small"] | SHORT
    for generator in (torch.manual_seed, np.random.seed, random.seed):
        generator(seed)
    train, val = (idx.read(local(folder), split) for split in ("train", "val"))
    images, labels, val_images, val_labels = train.images, train.labels(), val.images, val.labels()
    known = {"translate_const": 12, "img_mean": (round(255 * MEAN),) * 3, "interpolation": Image.BICUBIC}
    steps = transforms.RandomCrop(28, 1), transforms.RandomHorizontalFlip()
    augment = transforms.Compose([*steps, timm.data.rand_augment_transform(source["aa"], known)])
    erase, mix = RandomErasing(source["reprob"], mode="pixel", device="cpu"), timm_parts.mixup(source, 10)
    model = timm.create_model(MODEL, num_classes=10, drop_path_rate=source["drop_path"], **SMALL)
    model, loss = model.to(memory_format=torch.channels_last), timm_parts.loss(source)
    scheduler = timm_parts.scheduler(optimizer := timm_parts.optimizer(model, source), source)
    sampler = RepeatAugSampler(range(len(labels)), 1, 0, num_repeats=3)

    def normalised(pixels):
        return (torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2) / 255 - MEAN) / STD

    for epoch in range(source["epochs"]):
        scheduler.step(epoch)
        sampler.set_epoch(1000 * seed + epoch)
        for rows in torch.utils.data.BatchSampler(sampler, BATCH, drop_last=True):
            inputs = normalised([augment(Image.fromarray(images[row]).convert("RGB")) for row in rows])
            inputs, targets = mix(erase(inputs), torch.tensor(labels[rows]).long())
            optimizer.zero_grad()
            loss(model(inputs), targets).backward()
            optimizer.step()
    with torch.no_grad():
        answers = [model.eval()(normalised(part)) for part in np.split(val_images[..., None].repeat(3, 3), 20)]
    return 100 * (torch.cat(answers).argmax(1).numpy() == val_labels).mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=os.path.abspath)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", choices=["hvdtrain", "timm"])
    asked = parser.parse_args()
    torch.set_num_threads(1)
    for name, train in {"hvdtrain": ours, "timm": plain}.items():
        if asked.only in (None, name):
            scores = [round(float(train(asked.folder, seed)), 2) for seed in range(asked.seeds)]
            print(f"{name}: {statistics.mean(scores):.2f}%, the mean of {scores}", flush=True)
