"""Well-known data sets by name. torchvision downloads them and checks their hashes, once on each machine."""

import contextlib
import io
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.data.discovery.layout import Layout, Pixels
from hvdtrain.data.formats.arrays import ArrayImages
from hvdtrain.errors import InputError, did_you_mean, one_line
from hvdtrain.storage.tree import Tree, local
from hvdtrain.system.resources import cache_folder, made_once
from hvdtrain.system.terminal import is_live, say

_CLASSES = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "imagenette": "Imagenette",
}


def recognise_name(text: str) -> Layout | Tree | None:
    """Takes the value of --data. A folder of that name goes before the data set."""
    if os.path.exists(text):
        return None
    plain = text.lower().replace("-", "").replace("_", "")
    name = next((known for known in _CLASSES if known.replace("-", "") == plain), None)
    if not name:
        if "/" not in text and (hint := did_you_mean(text.lower(), _CLASSES)):
            raise InputError(f"--data {text} is neither a folder nor a known data set.{hint}")
        return None
    if name == "imagenette":
        return local(download(name) / "imagenette2-320")
    is_cifar = name.startswith("cifar")
    pixels = Pixels(stored_as="other", array_shape=(32, 32) if is_cifar else (28, 28), may_be_flipped=is_cifar)
    return Layout(name, partial(arrays, name, train=True), partial(arrays, name, train=False), pixels=pixels)


def _dataset(name: str, root: Path, **options: bool) -> Any:
    import torchvision

    size = {"size": "320px"} if name == "imagenette" else {}
    return getattr(torchvision.datasets, _CLASSES[name])(str(root), **size, **options)


def download(name: str) -> Path:
    root = cache_folder("datasets") / name

    def fetch(unfinished: Path) -> None:
        say(f"Downloading {name} to {root}", sys.stderr)
        try:
            with contextlib.redirect_stderr(sys.stderr if is_live() else io.StringIO()):
                _dataset(name, unfinished, download=True)
        except Exception as error:
            raise InputError(
                f"{name} could not be downloaded ({one_line(error)}). Check the network, or copy {root} from a "
                "machine that has it."
            ) from None

    return made_once(root, fetch)


def arrays(name: str, *, train: bool) -> ArrayImages:
    root = download(name)
    try:  # CIFAR's files are pickles, which torchvision opens only if they have the published hashes
        dataset = _dataset(name, root, train=train)
    except RuntimeError:
        raise InputError(f"{root} is damaged. Delete it, and it will be downloaded again.") from None
    labels = np.asarray(dataset.targets)
    # MNIST's classes stay numbers, as in a folder of its IDX files, so that weights fit both.
    names = dataset.classes if name.startswith("cifar") else map(str, range(labels.max() + 1))
    return ArrayImages(np.asarray(dataset.data), labels, list(names), f"{name}:{'train' if train else 'test'}")
