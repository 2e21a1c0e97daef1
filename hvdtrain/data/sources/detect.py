"""Works out what the data flags point at. It looks only at the top folders, and indexes nothing."""

import dataclasses
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from hvdtrain.config import TrainConfig
from hvdtrain.data.indexing import devkit, tars
from hvdtrain.data.indexing.listing import is_image, is_visible
from hvdtrain.data.sources import demo, idx, named
from hvdtrain.data.sources import pack as pack_format
from hvdtrain.data.sources.base import Source
from hvdtrain.data.sources.places import Place
from hvdtrain.data.split import Storage
from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.system.files import missing

_SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation", "test", "testing")}
_TEST_NAMES = ("test", "testing")
_KAGGLE = "ILSVRC/Data/CLS-LOC"
_SMALL_IMAGES = {"arch": "small_cnn", "epochs": 10, "schedule": "cosine"}


@dataclass(frozen=True)
class Layout:
    description: str
    train: Callable[[], Source] | None = None
    val: Callable[[], Source] | None = None
    classes: list[str] | None = None  # where the data fixes their order
    small_side: int | None = None  # of images that are all small and alike
    mirrors: bool = True  # digits must not be flipped
    packed_side: int | None = None
    stored_as: Storage = "files"
    test: Callable[[], Source] | None = None
    brings: dict[str, Any] = field(default_factory=dict)

    def defaults(self, config: TrainConfig) -> dict[str, Any]:
        if not self.small_side:
            return self.brings
        size = config.image_size or self.small_side
        return _SMALL_IMAGES | {"image_size": size, "resize_size": size}


def is_demo(config: TrainConfig) -> bool:
    return not (config.data or config.train_dir or config.val_dir)


def detect(config: TrainConfig) -> Layout:
    if is_demo(config):
        if config.train_labels or config.val_labels:
            raise InputError("A label file was given, but no images. Add --data DIR.")
        return dataclasses.replace(_of_folder(demo.folder(), config), brings=demo.DEFAULTS)
    layout = _of_data(config.data, config) if config.data else Layout("")
    descriptions = [layout.description]
    for split, path in (("train", config.train_dir), ("val", config.val_dir), ("test", config.test_dir)):
        if path:
            _require(path, f"--{split}-dir")
            layout = dataclasses.replace(layout, **{split: _place(Path(path).absolute(), split, config)})  # type: ignore[arg-type]
            descriptions.append(path)
    for split, labels in (("train", config.train_labels), ("val", config.val_labels)):
        if labels and not isinstance(getattr(layout, split), Place):
            raise InputError(f"--{split}-labels has no images to label. Name their folder with --{split}-dir.")
    return dataclasses.replace(layout, description=" and ".join(filter(None, descriptions)))


def _require(path: str, flag: str) -> None:
    if not os.path.exists(path):
        if flag == "--data" and "/" not in path and (hint := did_you_mean(path.lower(), named.NAMES)):
            raise InputError(f"--data {path} is neither a folder nor a known data set.{hint}")
        raise missing(path, flag)
    if os.path.isfile(path) and not tars.is_archive(path):
        raise InputError(
            f"{flag} {path} is a file, but should be a folder or a tar file. Unpack it, or name its folder."
        )


def _of_data(data: str, config: TrainConfig) -> Layout:
    if not os.path.exists(data) and (name := named.canonical(data)):
        if name == "imagenette":
            return _of_folder(named.download(name) / "imagenette2-320", config)
        train, val = (partial(named.arrays, name, train=is_train) for is_train in (True, False))
        is_cifar = name.startswith("cifar")
        return Layout(name, train, val, small_side=32 if is_cifar else 28, mirrors=is_cifar)
    _require(data, "--data")
    root = Path(data).absolute()
    return Layout(str(root), _place(root, "train", config)) if root.is_file() else _of_folder(root, config)


def _contents(root: Path) -> tuple[list[str], list[str], bool]:
    """The folders, the files that are not images, and whether there are images."""
    folders, others, has_images = [], [], False
    try:
        with os.scandir(root) as entries:
            for entry in entries:
                if entry.is_dir():
                    folders.append(entry.name)
                elif is_image(entry.name):
                    has_images = has_images or is_visible(entry.name)
                else:
                    others.append(entry.name)
    except OSError as error:
        raise InputError(f"{root} cannot be listed: {error.strerror}. Check its permissions.") from None
    return sorted(filter(is_visible, folders)), sorted(filter(is_visible, others)), has_images


def _of_folder(root: Path, config: TrainConfig) -> Layout:
    if manifest := pack_format.manifest(root):
        packed = {split: partial(pack_format.open_split, root, split) for split in manifest["splits"]}
        classes, side = manifest["classes"], manifest["size"]
        layout = Layout(f"a pack in {root}", packed.get("train"), packed.get("val"), classes, packed_side=side)
        return dataclasses.replace(
            layout, test=packed.get("test"), stored_as="jpeg pack" if manifest["quality"] else "other"
        )
    for depth in range(3):
        if (inner := root.joinpath(*_KAGGLE.split("/")[depth:])).is_dir():
            return _of_folder(inner, config)
    folders, files, has_images = _contents(root)
    if idx.is_among(files):
        train_images, val_images = (partial(idx.read, root, split) for split in _SPLIT_NAMES)
        return Layout(f"IDX files in {root}", train_images, val_images, small_side=idx.side(root), mirrors=False)

    archives = [name for name in files if tars.is_archive(name) and not devkit.is_devkit(name)]
    train, val = (_find(root, split, folders, archives, config) for split in _SPLIT_NAMES)
    if train or val:
        others = [name for name in folders if not any(name.lower() in names for names in _SPLIT_NAMES.values())]
        if not train and not config.train_dir and (config.train_labels or len(others) > 1):
            raise InputError(
                f"{root} has validation images but no train/, so it is unclear what the rest is. "
                "Say which is which with --train-dir and --val-dir."
            )
    elif len(folders) == 1 and not has_images and not archives and not (config.train_labels or config.val_labels):
        return _of_folder(root / folders[0], config)  # as an archive is often unpacked
    else:
        train = None if config.val_labels and not config.train_labels else _place(root, "train", config)
        val = None if train else _place(root, "val", config)
    if train and config.val_labels and not val and not config.val_dir:
        train = dataclasses.replace(train, is_shared=True)
        val = dataclasses.replace(train, labels_flag="--val-labels", labels=os.path.abspath(config.val_labels))
    tests = [_place(root / name, "test", config) for name in folders if name.lower() in _TEST_NAMES]
    test = tests[0] if train and val and tests and tests[0].folder != val.folder else None
    return Layout(_describe(root, train, val), train, val, test=test)


def _describe(root: Path, *places: Place | None) -> str:
    parts = []
    for place in filter(None, places):
        what = f"{len(place.archives)} shards" if len(place.archives) > 1 else "".join(place.archives)
        what = what or f"{os.path.relpath(place.folder, root)}/"
        parts.append(what + (f" labelled by {os.path.basename(place.labels)}" if place.labels else ""))
    return str(root) + ("" if parts == ["./"] else f" ({', '.join(parts)})")


def _find(root: Path, split: str, folders: list[str], archives: list[str], config: TrainConfig) -> Place | None:
    for wanted in _SPLIT_NAMES[split]:
        found = [name for name in folders if name.lower() in (wanted, f"ilsvrc2012_img_{wanted}")]
        if len(found) > 1:
            raise InputError(f"{root} has both {found[0]}/ and {found[1]}/. Choose one with --{split}-dir.")
        if found:
            return _place(root / found[0], split, config)
        # ILSVRC2012 has a second training archive, of dogs only, and shards have their split among their words.
        shards = [n for n in archives if wanted in re.findall("[a-z]+", n.lower()) and "_train_t3" not in n.lower()]
        if shards and (not folders or shards[0].startswith("ILSVRC") or all(map(devkit.is_devkit, folders))):
            return dataclasses.replace(_place(root / shards[0], split, config), archives=tuple(shards))
    return None


def _place(path: Path, split: str, config: TrainConfig) -> Place:
    given = {"train": config.train_labels, "val": config.val_labels}.get(split)
    labels = os.path.abspath(given) if given else _imagenet_labels(path) if split == "val" else None
    if path.is_file():
        return Place(str(path.parent), f"--{split}-labels", labels, (path.name,))
    return Place(str(path), f"--{split}-labels", labels)


def _imagenet_labels(val: Path) -> str | None:
    """The devkit or Kaggle's solution file, if these are ImageNet's unsorted validation images."""
    is_unsorted = val.name.startswith("ILSVRC2012_img_val.") or (val.is_dir() and _has_unsorted_imagenet(val))
    for folder in val.parents[:4] if is_unsorted else ():
        for name in (f"{devkit.NAME}.tar.gz", f"{devkit.NAME}.tar", devkit.NAME, "LOC_val_solution.csv"):
            if (folder / name).exists():
                return str(folder / name)
    return None


def _has_unsorted_imagenet(folder: Path) -> bool:
    try:
        with os.scandir(folder) as entries:
            return any(entry.name.startswith("ILSVRC2012_val_") for entry in entries)
    except OSError:
        return False  # the scan will say why
