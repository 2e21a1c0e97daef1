"""Small images that are held in memory as one array."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hvdtrain.data.decoding import arrays
from hvdtrain.data.decoding.decode import Decoding, Picture, picture_of_array
from hvdtrain.data.formats.listing import ARRAYS
from hvdtrain.data.formats.source import Reader, Source


class ArrayImages(Source):
    """Images of shape (N, H, W) or (N, H, W, bands). An image's name is `title:row`."""

    numbers = "positions"

    def __init__(self, images: NDArray[Any], labels: NDArray[np.integer], label_names: list[str], title: str) -> None:
        self.images, self._labels, self.label_names, self._title = images, labels, label_names, title

    def __len__(self) -> int:
        return len(self._labels)

    def readers(self, rows: Sequence[int], decoding: Decoding) -> Iterator[Reader]:
        return (partial(self._read, row, decoding) for row in rows)

    def _read(self, row: int, decoding: Decoding) -> tuple[Picture, int]:
        return picture_of_array(np.atleast_3d(self.images[row]), decoding), int(self._labels[row])

    def files(self, rows: Sequence[int], extensions: Sequence[str]) -> Iterator[bytes]:
        return (arrays.as_file(np.atleast_3d(self.images[row])) for row in rows if ARRAYS in extensions)

    def name(self, row: int) -> str:
        return f"{self._title}:{row}"

    def labels(self) -> NDArray[np.integer]:
        return self._labels

    def digest(self, content_of: Sequence[int]) -> bytes:
        return hashlib.sha256(self._labels.astype("<i8").tobytes() + self.images[list(content_of)].tobytes()).digest()
