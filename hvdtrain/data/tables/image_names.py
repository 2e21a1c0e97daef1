"""Finds the image that a cell of a label file means."""

from collections.abc import Sequence

from hvdtrain.data.formats.vocabulary import says_only_annotations
from hvdtrain.system.text import composed

SEVERAL = -1


class ImageNames:
    """Looks images up by an id, by their path, by a longer path, or by an end of their path.

    Letter case does not count, and the extension may be missing.
    """

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = paths
        self.ids: dict[str, int | None] = {}  # that a separate file gives the images; None for one that is not here
        self._exact = {composed(path): row for row, path in enumerate(paths)}
        self._ends: dict[int, dict[str, int]] = {}  # by how many folders they include
        self._deepest = max((path.count("/") for path in paths), default=0)

    def knows(self, cell: str) -> bool:
        return self.find(cell) is not None

    def find(self, cell: str) -> int | None:
        """Returns the image's place in `paths`, SEVERAL if the cell fits more than one, or None."""
        if cell in self.ids:
            return self.ids[cell]
        path = cell.replace("\\", "/").removeprefix("./").lstrip("/")
        row = self._by_end(path)
        if row is not None:
            return row
        # Only a whole path may end a longer one: cat/1.jpg is not dog/1.jpg.
        while "/" in path:
            path = path.partition("/")[2]
            row = self._by_end(path)
            if row is not None and row != SEVERAL and self.paths[row].count("/") == path.count("/"):
                return row
        return None

    def _by_end(self, path: str) -> int | None:
        if path in self._exact:
            return self._exact[path]
        depth = path.count("/")
        if depth > self._deepest:
            return None
        if depth not in self._ends:
            self._ends[depth] = self._ends_with(depth)
        return self._ends[depth].get(path.lower())

    def _ends_with(self, depth: int) -> dict[str, int]:
        """Maps the ends of the paths to the images. A file in masks/ or the like counts only where no other does."""
        of_images: dict[str, int] = {}
        of_masks: dict[str, int] = {}
        holds_masks: dict[str, bool] = {}
        for path, row in self._exact.items():
            names = path.lower().split("/")
            folder = "/".join(names[:-1])
            if folder not in holds_masks:
                holds_masks[folder] = any(map(says_only_annotations, names[:-1]))
            if len(names) > depth:
                ends, end = of_masks if holds_masks[folder] else of_images, "/".join(names[-depth - 1 :])
                for key in (end, end.rpartition(".")[0]):
                    ends[key] = SEVERAL if key in ends else row
        return of_masks | of_images if of_masks else of_images
