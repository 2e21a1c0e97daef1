"""Oxford-IIIT Pet: images/Abyssinian_1.jpg, and a list for each split with the ids of class, species and breed."""

from hvdtrain.data.discovery.layout import Candidate
from hvdtrain.data.discovery.request import Conventions

_LISTS = ("trainval.txt", "test.txt")


def recognise(candidate: Candidate) -> Conventions | None:
    annotations = candidate.tree / "annotations"
    if "images" not in candidate.folders or not all((annotations / name).is_file() for name in _LISTS):
        return None
    with (annotations / _LISTS[0]).open() as file:
        name, *ids = file.read(200).partition(b"\n")[0].split() or [b""]
    if len(ids) != 3 or not all(map(bytes.isdigit, [*ids, name.rpartition(b"_")[2]])):
        return None
    return Conventions(
        titles=dict.fromkeys(_LISTS, ("file", "label", "species", "breed")),
        ignored=("list.txt",),  # both lists again
        class_name_pattern=r"([^/]+)_\d+\.\w+$",
    )
