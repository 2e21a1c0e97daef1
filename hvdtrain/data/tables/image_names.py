"""Finds the image that a cell of a label file means."""

from collections.abc import Sequence

from hvdtrain.data.formats.listing import composed
from hvdtrain.data.tables.vocabulary import is_annotations

SEVERAL = -1


class Names:
    """A cell may be an id, the image's path, a longer path, or an end of its path; with the extension or without."""

    def __init__(self, names: Sequence[str]) -> None:
        self.images = names
        self.ids: dict[str, int | None] = {}  # that a separate file gives the images
        self._exact = {composed(name): row for row, name in enumerate(names)}
        self._ends: dict[int, dict[str, int]] = {}  # by how many folders they include
        self._deepest = max((name.count("/") for name in names), default=0)

    def find(self, cell: str) -> int | None:
        """The image's place in `images`, or SEVERAL."""
        if cell in self.ids:
            return self.ids[cell]
        path = cell.replace("\\", "/").removeprefix("./").lstrip("/")
        if (row := self._by_path(path)) is not None:
            return row
        # Only whole paths end a longer one: cat/1.jpg is not dog/1.jpg.
        while "/" in path:
            path = path.partition("/")[2]
            row = self._by_path(path)
            if row is not None and row != SEVERAL and self.images[row].count("/") == path.count("/"):
                return row
        return None

    def _by_path(self, path: str) -> int | None:
        if path in self._exact or (depth := path.count("/")) > self._deepest:
            return self._exact.get(path)
        if depth not in self._ends:
            self._ends[depth] = self._ends_with(depth)
        return self._ends[depth].get(path.lower())

    def _ends_with(self, depth: int) -> dict[str, int]:
        """A mask, which is called as its image is, answers only where no image does."""
        of_images: dict[str, int] = {}
        of_masks: dict[str, int] = {}
        is_mask: dict[str, bool] = {}
        for name, row in self._exact.items():
            *folders, _ = parts = name.lower().split("/")
            if (folder := "/".join(folders)) not in is_mask:
                is_mask[folder] = any(map(is_annotations, folders))
            if len(folders) >= depth:
                ends, end = of_masks if is_mask[folder] else of_images, "/".join(parts[-depth - 1 :])
                for key in (end, end.rpartition(".")[0]):
                    ends[key] = SEVERAL if key in ends else row
        return of_masks | of_images if of_masks else of_images
