"""Runs that a release began and was stopped in, with their data and the results that it reached undisturbed.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/release/stored_runs.py /data/stored

writes them once, to be copied to tests/fixtures/release-N/stored. Runs record the absolute paths of their data, and
a calibration its host's name, so use a folder and a host with names that say nothing about the machine.

The runs leave out every setting whose default a later release might change, so a resume that takes a new default
ends elsewhere. The models have no ReLU, which could turn another CPU's rounding into a visible difference.
"""

import contextlib
import importlib.metadata
import io
import itertools
import json
import random
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import hvdtrain
from hvdtrain import Callback, TrainConfig, Trainer

main = importlib.metadata.entry_points(group="console_scripts")["hvdtrain"].load()

CLASSES = ("ant", "bee", "cow")
BANDS = 5
STOPPED_AFTER = 5  # Each run has three steps an epoch, so this is inside the second of its four epochs.
NET = "stored_runs:net"
SETTINGS = {"batch_size": 4, "global_batch_size": 8, "epochs": 4, "log_every": 1, "device": "cpu", "tensorboard": False}
FLAGS = "--batch-size 4 --global-batch-size 8 --epochs 4 --log-every 1 --device cpu --no-tensorboard"
TINY_VIT = "--model-kwargs depth=1 embed_dim=8 num_heads=1 patch_size=4 qkv_bias=false --no-pretrained"
SOONER = "--optimizer muon --schedule poly --hflip 0.5 --alternate-flips --flip-tta --blur-pool"

# For each run of the command line: its folder of data, its model, and its other flags.
COMMANDS = {
    "hold-out": ("photos", NET, "--image-size 16 --lr 0.2 --hold-out 0.25"),
    "small-images": ("small", NET, "--lr 0.2"),
    "exact": ("photos", NET, "--image-size 16 --lr 0.2 --exact --ema-decay 0.5"),
    "multi-label": ("tagged", NET, "--image-size 16 --lr 0.2 --multi-label"),
    "shards": ("shards", NET, "--image-size 16 --lr 0.2 --shuffle shards"),
    "pack": ("pack", NET, "--image-size 16 --lr 0.2"),
    "frozen-backbone": ("photos", NET, "--image-size 16 --recipe finetune --freeze-backbone"),
    "finetune": ("photos", "timm:vit_tiny_patch16_224", f"--image-size 16 --recipe finetune {TINY_VIT}"),
    "muon": ("small", "stored_runs:deeper_net", f"--lr 0.002 {SOONER}"),
    "regression": ("measured", NET, "--image-size 12x16 --resize-mode pad --lr 0.02 --regression"),
    "bands": ("bands", "stored_runs:net_for_bands", "--lr 0.2"),
}
FIRST_WEIGHTS = {"frozen-backbone": ["--weights", "export.safetensors"]}
PROGRAMS = ("own-data", "frozen-by-callback")


def net(num_classes, channels=3):
    features = [nn.Conv2d(channels, 4, 3, 2, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.AdaptiveAvgPool2d(2)]
    return nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.2), nn.Linear(16, num_classes))


def net_for_bands(num_classes):
    return net(num_classes, BANDS)


def deeper_net(num_classes):
    """Has a hidden convolution for Muon, which is strided and wide enough for --blur-pool."""
    return nn.Sequential(nn.Conv2d(3, 16, 1, bias=False), nn.Tanh(), *net(num_classes, 16))


class NoisyImages(torch.utils.data.Dataset):
    """A user's data set, which draws from all three global generators and also keeps two of its own."""

    def __init__(self, size, *, augments):
        self.numpy_generator, self.torch_generator = np.random.default_rng(size), torch.Generator()
        self.images = torch.from_numpy(self.numpy_generator.random((size, 3, 8, 8), np.float32))
        self.augments = augments

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        self.torch_generator.manual_seed(index)
        image = self.images[index] + torch.rand((), generator=self.torch_generator)
        image[index % 3] += 1
        if self.augments:
            image += torch.rand(3, 1, 1) + random.random() + np.random.rand()
        return image, index % 3


class FreezeBatchNorm(Callback):
    """Freezes once, before the first validation, so that only the checkpoint can tell a resumed run of it."""

    def on_step(self, trainer):
        if trainer.step == 2:
            trainer.model[1].eval()
            trainer.model[1].requires_grad_(False)


def train(name, output, *more_flags):
    """Starts or resumes the run with that name, in a folder that holds the data. Returns the exit code."""
    try:
        if name in COMMANDS:
            data, arch, flags = COMMANDS[name]
            return main(["--data", data, "--arch", arch, *f"{FLAGS} {flags}".split(), "--output", output, *more_flags])
        torch.manual_seed(0)
        Trainer(
            TrainConfig(**SETTINGS, lr=0.2, output=output),
            model=net(len(CLASSES)),
            train_data=NoisyImages(22, augments=True),
            val_data=NoisyImages(7, augments=False),
            callbacks=[FreezeBatchNorm()] if name == "frozen-by-callback" else [],
        ).fit()
    except SystemExit as stop:
        return stop.code
    return 0


def _records(folder, event, names):
    records = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [{name: record[name] for name in names if name in record} for record in records if record["event"] == event]


def outcome(folder):
    """Returns what a run has reached: its weights, and each step's rate and each validation on the way."""
    saved = torch.load(Path(folder, "last.pt"), weights_only=True)
    return {
        "weights": dict(saved["state_dict"]),
        "averaged weights": dict(saved.get("state_dict_ema") or {}),
        "steps": _records(folder, "step", ("step", "lr", "images", "loss")),
        "validations": _records(folder, "validation", ("step", "total", "correct_top1", "loss")),
    }


def use(weights, data, arch):
    """Returns what `eval` makes of a file of weights, and what `hvdtrain.load` answers for photos with EXIF tags."""
    with tempfile.TemporaryDirectory() as scratch:
        scored = f"{scratch}/scored"
        assert main(["eval", "--weights", weights, "--data", data, "--arch", arch, "--output", scored]) == 0
        scores = _records(scored, "validation", ("total", "correct_top1", "loss"))
    classifier = hvdtrain.load(weights, arch=arch)
    assert classifier.classes == (["height"] if data == "measured" else list(CLASSES))
    answers = classifier.predict(sorted(Path("bands" if data == "bands" else "photos", CLASSES[0]).iterdir()))
    if data == "measured":
        return {"scores": scores, "values": [answer.value for answer in answers]}
    return {"scores": scores, "confidences": [answer.confidence for answer in answers]}


def _picture(number, width, height):
    """Returns an image in its class's colour, with slopes that any turn, flip or crop changes."""
    chance = np.random.default_rng(number)
    across, down = np.meshgrid(np.linspace(0, 1, width), np.linspace(0, 1, height))
    pixels = across[..., None] * chance.uniform(0, 110, 3) + down[..., None] ** 2 * chance.uniform(0, 80, 3)
    pixels[..., number % 3] += 60
    return Image.fromarray(pixels.astype(np.uint8))


def _photo(number):
    """Returns a JPEG file's bytes. The photos have each of the eight EXIF orientations in turn."""
    exif, content = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = 1 + number % 8
    _picture(number, 96, 72).save(content, "JPEG", exif=exif, quality=60, optimize=True)
    return content.getvalue()


def _new_file(*parts):
    Path(*parts).parent.mkdir(parents=True, exist_ok=True)
    return Path(*parts)


def _write_data():
    for number in range(24):
        _new_file("photos", CLASSES[number % 3], f"{number:02}.jpg").write_bytes(_photo(number))
    for number in range(24):
        split = "train" if number < 18 else "val"
        _picture(number, 28, 28).save(_new_file("small", split, CLASSES[number % 3], f"{number:02}.png"))
    rows = ["file,labels"]
    for number in range(21):
        _new_file("tagged", "images", f"{number:02}.jpg").write_bytes(_photo(number))
        rows.append(f"{number:02}.jpg,{'|'.join(sorted({CLASSES[number % 3], CLASSES[number // 7]}))}")
    Path("tagged", "labels.csv").write_text("\n".join(rows) + "\n")
    rows = ["file,height"]
    for number in range(21):
        _new_file("measured", "images", f"{number:02}.jpg").write_bytes(_photo(number))
        rows.append(f"{number:02}.jpg,{150 + 10 * (number % 3) + number / 8}")
        values = np.dstack([_picture(number, 12, 12), _picture(number + 30, 12, 12)])[..., :BANDS]
        np.save(_new_file("bands", CLASSES[number % 3], f"{number:02}.npy"), values.astype(np.float32) * 7.5)
    Path("measured", "labels.csv").write_text("\n".join(rows) + "\n")
    for shard, name in enumerate(["train-0", "train-1", "train-2", "train-3", "val-0"]):
        with tarfile.open(_new_file("shards", f"{name}.tar"), "w") as archive:
            for number in range(5 * shard, 5 * shard + 5):
                for ending, content in {"jpg": _photo(number), "cls": CLASSES[number % 3].encode()}.items():
                    member = tarfile.TarInfo(f"{number:02}.{ending}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    assert main(["pack", "photos", "pack", "--size", "20"]) == 0


def _preempting_after(last_step):
    steps = itertools.count(1)

    def count_step(*_):
        if next(steps) == last_step - 1:  # The workers vote on a stop in the step after the signal.
            signal.raise_signal(signal.SIGTERM)

    return register_optimizer_step_post_hook(count_step)


def write():
    _write_data()
    expected = {"outcomes": {}, "uses": {}}
    for name in (*COMMANDS, *PROGRAMS):
        first_weights = FIRST_WEIGHTS.get(name, [])
        assert train(name, f"undisturbed/{name}", *first_weights) == 0
        expected["outcomes"][name] = outcome(f"undisturbed/{name}")
        with _preempting_after(STOPPED_AFTER):
            assert train(name, f"stopped/{name}", *first_weights) == 143
        Path("stopped", name, ".lock").unlink()
        if name in COMMANDS:
            expected["uses"][name] = use(f"stopped/{name}/last.pt", *COMMANDS[name][:2])
        if name == "hold-out":
            trained = ["--weights", f"undisturbed/{name}/last.pt", "--arch", NET]
            assert main(["export", *trained, "--output", "export.safetensors"]) == 0
            expected["uses"]["export"] = use("export.safetensors", "photos", NET)
    shutil.rmtree("undisturbed")
    torch.save(expected, "expected.pt")
    calibrate = [sys.executable, "-m", "hvdtrain", "calibrate", "--data", "photos", "--device", "cpu"]
    subprocess.run(["horovodrun", "-np", "2", "--gloo", *calibrate], check=True)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with contextlib.chdir(sys.argv[1]):
        write()
