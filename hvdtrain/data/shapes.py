"""Tells from a sample whether a data set's images are small, or so oblong that the usual crops would hide much."""

import contextlib
import statistics
from collections import Counter
from typing import Any, NamedTuple

from hvdtrain.data.decoding import decode
from hvdtrain.data.decoding.files import Unreadable
from hvdtrain.data.decoding.sizes import Size, short_side, sides, size_of
from hvdtrain.data.discovery.layout import Layout
from hvdtrain.data.discovery.places import Place
from hvdtrain.data.formats.listing import ARRAYS, EXTENSIONS
from hvdtrain.data.formats.source import Source
from hvdtrain.plan import randomness
from hvdtrain.system import heartbeat

LONGEST_SMALL_SIDE = 64
OBLONG = 1.7  # just below 16:9, of whose long side the validation crop shows less than half
_SAMPLED, _ENOUGH_IF_ORDINARY = 40, 8
_STRAYS = 0.1  # of the sample may be larger or of another shape, so that a few stray files do not decide


class Shapes(NamedTuple):
    """The height and the width of each sampled training image."""

    sampled: list[tuple[int, int]]

    def _nearly_all(self, count: int) -> bool:
        return bool(self.sampled) and count >= (1 - _STRAYS) * len(self.sampled)

    @property
    def are_small(self) -> bool:
        return self._nearly_all(sum(max(shape) <= LONGEST_SMALL_SIDE for shape in self.sampled))

    @property
    def are_square(self) -> bool:
        return self._nearly_all(sum(height == width for height, width in self.sampled))

    @property
    def own_size(self) -> Size:
        """The size that nearly all images have, or else a square of their median short side."""
        usual, count = Counter(self.sampled).most_common(1)[0]
        return size_of(*usual) if self._nearly_all(count) else statistics.median_low(map(min, self.sampled))

    def are_hidden_by_crops(self, size: Size) -> bool:
        """Returns whether most images are far wider or taller than an input of this size."""
        return 2 * sum(is_oblong(shape, size) for shape in self.sampled) > len(self.sampled)


def is_oblong(shape: tuple[int, int], size: Size = 1) -> bool:
    (height, width), (rows, columns) = shape, sides(size)
    return not 1 / OBLONG < width * rows / (height * columns) < OBLONG


def defaults_for_small_images(size: Size) -> dict[str, Any]:
    model = {"arch": "small_cnn"} if max(sides(size)) <= LONGEST_SMALL_SIDE else {}
    return model | {"epochs": 10, "schedule": "cosine", "image_size": size, "resize_size": short_side(size)}


@heartbeat.doing("working", "opening the data")
def sample(layout: Layout, *, rotate: bool, in_full: bool = False) -> Shapes:
    """Reads the sizes of some training images. Unless `in_full`, a few will do if they are all ordinary photos."""
    if layout.pixels.array_shape:
        return Shapes([layout.pixels.array_shape])
    shapes: list[tuple[int, int]] = []
    if not layout.train:
        return Shapes(shapes)
    source = _source_to_sample(layout)
    rows = randomness.permutation(randomness.derive("image sizes"), len(source))[:_SAMPLED].tolist()
    for content in source.files(rows, (*EXTENSIONS, ARRAYS)):
        with contextlib.suppress(Unreadable):
            shapes.append(decode.shape_of(content, rotate=rotate))
        is_ordinary = all(max(shape) > LONGEST_SMALL_SIDE and not is_oblong(shape) for shape in shapes)
        if len(shapes) == _SAMPLED or (len(shapes) == _ENOUGH_IF_ORDINARY and is_ordinary and not in_full):
            break
    return Shapes(shapes)


def _source_to_sample(layout: Layout) -> Source:
    """Opens the source that training will, so that its index is built once. Of remote shards it opens the first."""
    assert layout.train
    if not isinstance(layout.train, Place):
        return layout.train()
    place = layout.train.asking(only="train") if layout.val and not layout.val_is_a_test_set else layout.train
    return place.first_remote_shard() or place()
