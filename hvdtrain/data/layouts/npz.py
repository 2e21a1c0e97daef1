"""One .npz file with an array of images and one of labels for each split, as MedMNIST has them."""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from hvdtrain.data.decoding.arrays import has_bands_first
from hvdtrain.data.discovery.layout import Candidate, Layout, Pixels
from hvdtrain.data.formats import label_lists, numeric_labels
from hvdtrain.data.formats.arrays import ArrayImages
from hvdtrain.data.formats.listing import SPLITS, SplitName, is_image
from hvdtrain.data.formats.vocabulary import split_mentioned, words
from hvdtrain.errors import HvdtrainError, InputError, one_line
from hvdtrain.storage.tree import Tree
from hvdtrain.system import heartbeat, limits
from hvdtrain.system.text import quoted, some

_IMAGE_WORDS, _LABEL_WORDS = {"images", "imgs", "x", "data"}, {"labels", "y", "targets"}


def recognise(candidate: Candidate) -> Layout | None:
    file = _npz_file(candidate)
    if not file:
        return None
    with _opened(file) as archive:
        present = [name.removesuffix(".npy") for name in archive.namelist()]
        names = _arrays_by_split(present)
        if not names:
            raise InputError(
                f"{file} has the arrays {some(present, 8)}. Call them train_images and train_labels, and likewise "
                "for val and test."
            )
        shapes = [_image_shape(archive, file, images) for images, _ in names.values()]
    unused = [name for name in present if not any(name in pair for pair in names.values())]
    read = partial(_read, file, as_numbers=candidate.settings.regression)
    train, val, test = (partial(read, *names[split]) if split in names else None for split in SPLITS)
    return Layout(
        str(file),
        train,
        val or test,
        test if val else None,
        notices=[f"These arrays of {file} are not used: {some(unused, 8)}."] if unused else [],
        pixels=Pixels(stored_as="other", array_shape=shapes[0]),
    )


def _arrays_by_split(names: list[str]) -> dict[SplitName, tuple[str, str]]:
    """Pairs the arrays by their names: train_images with train_labels as in MedMNIST, or x_valid with y_valid."""

    def array_of(split: SplitName, kinds: set[str]) -> str | None:
        found = [x for x in names if split_mentioned(x) == split and len(words(x)) == 2 and kinds & {*words(x)}]
        return found[0] if len(found) == 1 else None

    pairs = {split: (array_of(split, _IMAGE_WORDS), array_of(split, _LABEL_WORDS)) for split in SPLITS}
    return {split: (images, labels) for split, (images, labels) in pairs.items() if images and labels}


def _npz_file(candidate: Candidate) -> Tree | None:
    """Returns the file itself, or the only .npz file of a folder that holds no images."""
    tree = candidate.tree
    if tree.name.lower().endswith(".npz") and tree.is_file():
        return tree
    names = [name for name in candidate.files if name.lower().endswith(".npz")]
    if not names or candidate.archives or tree.holds(is_image) or any("-ubyte" in name for name in candidate.files):
        return None
    if len(names) > 1:
        raise InputError(f"{tree} holds {some(names)}. Name one, as in --data {quoted(tree / names[0])}")
    return tree / names[0]


@contextlib.contextmanager
def _opened(file: Tree) -> Iterator[zipfile.ZipFile]:
    try:
        with heartbeat.reading(str(file)), zipfile.ZipFile(file.on_disk()) as archive:
            yield archive
    except HvdtrainError:
        raise
    except (OSError, EOFError, ValueError, KeyError, zlib.error, zipfile.BadZipFile) as error:
        raise InputError(f"{file} is cut short or is no .npz file ({one_line(error)}). Download it again.") from None


def _header(archive: zipfile.ZipFile, file: Tree, name: str) -> tuple[tuple[int, ...], np.dtype]:
    """Returns the shape and the type that an array claims, if it is within the limits and holds no pickles."""
    with archive.open(f"{name}.npy") as member:
        is_first_version = np.lib.format.read_magic(member) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, _, kind = read(member)
    if kind.hasobject:
        raise InputError(f"{name} in {file} holds Python objects, which are never unpickled. Save it as numbers.")
    size = math.prod(shape) * kind.itemsize
    if size > limits.ARRAY_BYTES:
        raise InputError(
            f"{name} in {file} has {limits.shown(size)}, and the limit is {limits.shown(limits.ARRAY_BYTES)}. "
            "Save its images as files."
        )
    limits.require_memory(size, f"{name} in {file}", "Save its images as files, which are read as they are needed.")
    return shape, kind


def _image_shape(archive: zipfile.ZipFile, file: Tree, name: str) -> tuple[int, int]:
    shape, kind = _header(archive, file, name)
    if kind.kind not in "biuf" or len(shape) not in (3, 4) or not math.prod(shape):
        raise InputError(
            f"{name} in {file} is {kind} of shape {shape}. Save it as numbers, of shape (N, H, W) or (N, H, W, bands)."
        )
    return (shape[2], shape[3]) if has_bands_first(shape[1:]) else (shape[1], shape[2])


def _read(file: Tree, images_name: str, labels_name: str, *, as_numbers: bool) -> ArrayImages:
    with _opened(file) as archive:
        _header(archive, file, labels_name)
        images, labels = (_array(archive, name) for name in (images_name, labels_name))
    if labels.ndim not in (1, 2) or len(labels) != len(images):
        raise InputError(
            f"{file} has {len(images):,} images in {images_name}, but {labels_name} has the shape {labels.shape}. "
            "Give each image one label."
        )
    distinct, places = np.unique(labels.reshape(len(labels), -1), axis=0, return_inverse=True)
    if has_bands_first(images.shape[1:]):
        images = np.moveaxis(images, 1, 3)
    if images.shape[3:] == (1,):
        images = images[..., 0]
    names = _number_labels(distinct) if as_numbers else _label_names(distinct, file, labels_name)
    source = ArrayImages(images, places.ravel(), names, f"{file}:{images_name}")
    if len(source.label_names) < len(distinct):
        raise InputError(f"{labels_name} in {file} spells one label in two ways. Save them as whole numbers.")
    return source


def _array(archive: zipfile.ZipFile, name: str) -> NDArray:
    with archive.open(f"{name}.npy") as member:
        return np.lib.format.read_array(member, allow_pickle=False)


def _number_labels(distinct: NDArray) -> list[str]:
    rows = distinct.astype(str) if distinct.dtype.kind == "S" else distinct
    return list(map(numeric_labels.label, rows.tolist()))


def _label_names(distinct: NDArray, file: Tree, name: str) -> list[str]:
    """Takes the distinct rows of the labels. A row is one number or name, or a 0 or 1 for each class."""
    if distinct.shape[1] == 1 and distinct.dtype.kind in "US":
        return distinct[:, 0].astype(str).tolist()
    is_whole = distinct.dtype.kind in "biu" or (distinct.dtype.kind == "f" and np.all(distinct == distinct.round()))
    if not is_whole or distinct.min() < 0 or (distinct.shape[1] > 1 and distinct.max() > 1):
        raise InputError(
            f"{name} in {file} should hold the number of each image's class from 0, or a 0 or 1 for each. "
            "For measurements, add --regression."
        )
    if distinct.shape[1] == 1:
        return [str(int(number)) for number in distinct[:, 0]]
    marked = [list(map(str, np.flatnonzero(row))) for row in distinct]
    is_one_hot = all(len(classes) == 1 for classes in marked)
    return [classes[0] if is_one_hot else label_lists.joined(classes) for classes in marked]
