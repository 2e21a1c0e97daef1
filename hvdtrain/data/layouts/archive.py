"""One tar file."""

from hvdtrain.data.discovery.layout import Candidate, Layout
from hvdtrain.data.discovery.places import place, require_images


def recognise(candidate: Candidate) -> Layout | None:
    require_images(candidate.text, "--data")
    path = candidate.path
    return Layout(str(path), place(path, "train", candidate.settings)) if path.is_file() else None
