"""CUB-200-2011 and NABirds: text files without headers, which are joined by each image's id."""

from hvdtrain.data.discovery.layout import Candidate
from hvdtrain.data.discovery.request import Conventions
from hvdtrain.storage.access import table_file

_FILES = ("images.txt", "image_class_labels.txt", "train_test_split.txt")


def recognise(candidate: Candidate) -> Conventions | None:
    if not candidate.tree.is_folder():
        return None
    named = candidate.settings.train_labels
    folder = table_file(named, "--train-labels").parent if named else candidate.tree
    if not all((folder / name).is_file() for name in _FILES):
        return None
    return Conventions(titles={"train_test_split.txt": ("id", "is_train")})
