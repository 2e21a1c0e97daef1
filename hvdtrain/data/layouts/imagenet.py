"""ImageNet as it is downloaded: ILSVRC2012's archives with the development kit, or Kaggle's copy."""

import io
import re
from dataclasses import dataclass

from hvdtrain.data.discovery.layout import Candidate
from hvdtrain.data.discovery.request import Conventions
from hvdtrain.data.formats import tars
from hvdtrain.data.formats.listing import Listing
from hvdtrain.data.formats.vocabulary import split_mentioned
from hvdtrain.errors import InputError
from hvdtrain.storage.access import table_file
from hvdtrain.storage.tree import Tree

_DEVKIT = "ILSVRC2012_devkit_t12"
_DEVKIT_FILES = ("data/meta.mat", "data/ILSVRC2012_validation_ground_truth.txt")
_LARGEST_DEVKIT_FILE = 16 << 20  # the real ones have under one
_LABEL_FILES = (f"{_DEVKIT}.tar.gz", f"{_DEVKIT}.tar", _DEVKIT, "LOC_val_solution.csv")
_WAYS_INTO_KAGGLES_COPY = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC", "CLS-LOC")
_VAL_IMAGE = re.compile(r"ILSVRC2012_val_(\d{8})\.", re.IGNORECASE)
_MOST_FOLDERS = 20


def recognise(candidate: Candidate) -> Tree | Conventions | None:
    if not candidate.tree.is_folder():
        return None
    inner = (candidate.tree / way for way in _WAYS_INTO_KAGGLES_COPY)
    return next((folder for folder in inner if folder.is_folder()), None) or conventions_of(candidate)


def conventions_of(candidate: Candidate) -> Conventions | None:
    val, named = _unsorted_validation_images(candidate), candidate.settings.val_labels
    labels = table_file(named, "--val-labels") if named else _labels_near(val) if val else None
    has_devkit = labels is not None and labels.name.startswith(_DEVKIT)
    names = (candidate.tree.name, *candidate.folders, *candidate.files)
    if not (val or has_devkit or any(name.upper().startswith("ILSVRC2012_") for name in names)):
        return None
    return Conventions(
        ignored=(f"{_DEVKIT}*", "*_train_t3*", "ILSVRC2012_img_test*"),  # t3 is the dogs again, and test has no labels
        archives_are_shards=True,
        split_folder_prefix="ilsvrc2012_img_",
        val_labels=labels,
        val_labeller=_DevkitLabels(labels) if labels and has_devkit else None,
        advice=f"For ImageNet, put {_DEVKIT}.tar.gz beside the data.",
    )


def _unsorted_validation_images(candidate: Candidate) -> Tree | None:
    """Returns the archive or folder that holds the validation images without class folders, if there is one."""
    root = candidate.tree
    folders = [root / name for name in candidate.folders[:_MOST_FOLDERS] if split_mentioned(name) in ("val", "test")]
    for folder in [*folders, root] if candidate.has_images else folders:
        if any(map(_VAL_IMAGE.match, folder.list().files[:100])):
            return folder
    if any(folder.list().folders for folder in folders if split_mentioned(folder.name) == "val"):
        return None  # they have been sorted into classes
    archives = (root, *(root / name for name in candidate.files))
    return next((file for file in archives if file.name.startswith("ILSVRC2012_img_val.")), None)


def _labels_near(val: Tree) -> Tree | None:
    folder = val
    for _ in range(4):
        folder = folder.parent
        for name in _LABEL_FILES:
            if (folder / name).exists():
                return folder / name
    return None


@dataclass(frozen=True)
class _DevkitLabels:
    """Labels the validation images by the development kit, packed or extracted.

    Line n of its ground truth is for image n, and holds an id that only meta.mat explains: the ids are not in the
    sorted order of the WordNet ids.
    """

    devkit: Tree

    def __call__(self, listing: Listing) -> None:
        synsets = self._synsets_by_image_number(listing)
        for row, name in enumerate(listing.names):
            number = _VAL_IMAGE.search(name)
            if not number or int(number[1]) not in synsets:
                raise InputError(f"{self.devkit} has no label for {name}. It is for the 2012 validation images only.")
            listing.labels[row] = synsets[int(number[1])]
        listing.numbers, listing.tables = "unsure", [str(self.devkit)]

    def _synsets_by_image_number(self, listing: Listing) -> dict[int, str]:
        import scipy.io

        try:
            meta, truth = self._contents(listing)
            synsets = scipy.io.loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
            by_id = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
            return {number: by_id[int(word)] for number, word in enumerate(truth.split(), 1)}
        except Exception as error:
            raise InputError(f"{self.devkit} is not a whole ILSVRC2012 devkit ({error}). Download it again.") from None

    def _contents(self, listing: Listing) -> list[bytes]:
        found = {}
        if self.devkit.is_folder():
            for name in _DEVKIT_FILES:
                listing.watched.add(self.devkit / name)
                with (self.devkit / name).open() as file:
                    found[name] = file.read(_LARGEST_DEVKIT_FILE)
        else:
            listing.watched.add(self.devkit)
            with tars.open_tar(self.devkit.on_disk()) as tar:
                for member in tars.members(tar):
                    name = member.name.removeprefix(f"{_DEVKIT}/")
                    if name in _DEVKIT_FILES and (content := tar.extractfile(member)):
                        found[name] = content.read(_LARGEST_DEVKIT_FILE)
        return [found[name] for name in _DEVKIT_FILES]
