"""Small images that are held in memory as one array."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from hvdtrain.data.decoding.decode import Decoding, Picture
from hvdtrain.data.formats.source import Reader, Source


class ArrayImages(Source):
    """Grey images of shape (N, H, W), or RGB ones of shape (N, H, W, 3). An image's name is `title:row`."""

    numbers = "positions"

    def __init__(
        self, images: NDArray[np.uint8], labels: NDArray[np.integer], label_names: list[str], title: str
    ) -> None:
        self.images, self._labels, self.label_names, self._title = images, labels, label_names, title

    def __len__(self) -> int:
        return len(self._labels)

    def readers(self, rows: Sequence[int], decoding: Decoding) -> Iterator[Reader]:
        return (partial(self._read, row) for row in rows)

    def _read(self, row: int) -> tuple[Picture, int]:
        pixels = self.images[row]
        return Picture(pixels if pixels.ndim == 3 else pixels[..., None].repeat(3, 2)), int(self._labels[row])

    def name(self, row: int) -> str:
        return f"{self._title}:{row}"

    def labels(self) -> NDArray[np.integer]:
        return self._labels

    def digest(self, content_of: Sequence[int]) -> bytes:
        return hashlib.sha256(self._labels.astype("<i8").tobytes() + self.images[list(content_of)].tobytes()).digest()
