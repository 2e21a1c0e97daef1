"""One tar or Parquet file."""

from hvdtrain.data.discovery.layout import Candidate, Layout
from hvdtrain.data.discovery.places import place
from hvdtrain.data.formats import archives


def recognise(candidate: Candidate) -> Layout | None:
    file = candidate.tree
    if not (archives.is_archive(file.name) and file.is_file()):
        return None
    return Layout(str(file), place(candidate, file, "train"))
