"""Well-known data sets by name. torchvision downloads them and checks their hashes, once on each machine."""

import contextlib
import io
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from hvdtrain.data.sources.base import ArrayImages
from hvdtrain.errors import InputError
from hvdtrain.system.resources import cache_folder
from hvdtrain.system.terminal import is_live, say

_CLASSES = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "imagenette": "Imagenette",
}
NAMES = tuple(_CLASSES)


def canonical(name: str) -> str | None:
    plain = name.lower().replace("-", "").replace("_", "")
    return next((known for known in NAMES if known.replace("-", "") == plain), None)


def _dataset(name: str, root: Path, **options: bool) -> Any:
    import torchvision

    size = {"size": "320px"} if name == "imagenette" else {}
    return getattr(torchvision.datasets, _CLASSES[name])(str(root), **size, **options)


def download(name: str) -> Path:
    root = cache_folder("datasets") / name
    with FileLock(root.with_suffix(".lock")):
        if not root.exists():
            say(f"Downloading {name} to {root}", sys.stderr)
            partial = root.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            try:
                with contextlib.redirect_stderr(sys.stderr if is_live() else io.StringIO()):
                    _dataset(name, partial, download=True)
            except Exception as error:
                raise InputError(
                    f"{name} could not be downloaded ({' '.join(str(error).split())[:200]}). Check the network, or "
                    f"copy {root} from a machine that has it."
                ) from None
            partial.rename(root)
    return root


def arrays(name: str, *, train: bool) -> ArrayImages:
    """CIFAR's files are pickles, which torchvision opens only if they have the published hashes."""
    root = download(name)
    try:
        dataset = _dataset(name, root, train=train)
    except RuntimeError:
        raise InputError(f"{root} is damaged. Delete it, and it will be downloaded again.") from None
    labels = np.asarray(dataset.targets)
    # MNIST's classes stay numbers, as in a folder of its IDX files, so that weights fit both.
    names = dataset.classes if name.startswith("cifar") else map(str, range(labels.max() + 1))
    return ArrayImages(np.asarray(dataset.data), labels, list(names), name)
