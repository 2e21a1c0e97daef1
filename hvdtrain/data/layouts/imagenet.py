"""The validation labels in ILSVRC2012's development kit, packed or extracted."""

import io
import os
import re
from collections.abc import Sequence
from pathlib import Path

from hvdtrain.data.formats import tars
from hvdtrain.errors import InputError
from hvdtrain.storage import remote_tree

NAME = "ILSVRC2012_devkit_t12"
_FILES = ("data/meta.mat", "data/ILSVRC2012_validation_ground_truth.txt")
_LARGEST_FILE = 16 << 20  # the real ones have under one
_IMAGE = re.compile(r"ILSVRC2012_val_(\d{8})\.", re.IGNORECASE)


def is_devkit(path: str) -> bool:
    return os.path.basename(path).startswith(NAME)


def labels_near(val: Path) -> str | None:
    """The devkit or Kaggle's solution file, if these are ImageNet's unsorted validation images."""
    is_unsorted = val.name.startswith("ILSVRC2012_img_val.") or any(val.glob("ILSVRC2012_val_*"))
    names = f"{NAME}.tar.gz", f"{NAME}.tar", NAME, "LOC_val_solution.csv"
    paths = (folder / name for folder in val.parents[:4] for name in names)
    return next(map(str, filter(Path.exists, paths)), None) if is_unsorted else None


def files(path: str) -> list[str]:
    return [os.path.join(path, name) for name in _FILES] if os.path.isdir(path) else [path]


def _contents(path: str) -> list[bytes]:
    if os.path.isdir(path):
        return [Path(remote_tree.local(name)).read_bytes() for name in files(path)]
    wanted, found = [f"{NAME}/{name}" for name in _FILES], {}
    with tars.open_tar(remote_tree.local(path)) as tar:
        for member in tars.members(tar):
            if member.name in wanted and (file := tar.extractfile(member)):
                found[member.name] = file.read(_LARGEST_FILE)
    return [found[name] for name in wanted]


def read(path: str, images: Sequence[str]) -> dict[int, str]:
    """Each image's synset. Line n of the ground truth is for image n, and holds an id that only meta.mat explains:
    the ids are not in the synsets' sorted order."""
    import scipy.io

    try:
        meta, truth = _contents(path)
        synsets = scipy.io.loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        by_id = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
        by_number = {number: by_id[int(word)] for number, word in enumerate(truth.split(), 1)}
    except Exception as error:
        raise InputError(f"{path} is not a whole ILSVRC2012 devkit ({error}). Download it again.") from None
    labels = {}
    for row, name in enumerate(images):
        number = _IMAGE.search(name)
        if not number or int(number[1]) not in by_number:
            raise InputError(f"{path} has no label for {name}. It is for the 2012 validation images only.")
        labels[row] = by_number[int(number[1])]
    return labels
