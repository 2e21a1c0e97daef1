"""Tells from a sample whether image files are small, so that they can be treated as those of IDX files are."""

import contextlib
import statistics
from typing import Any, NamedTuple

from hvdtrain.data.decoding import decode
from hvdtrain.data.discovery.layout import Layout
from hvdtrain.data.discovery.places import Place
from hvdtrain.data.formats.listing import EXTENSIONS
from hvdtrain.data.formats.source import Source
from hvdtrain.plan import randomness
from hvdtrain.system import heartbeat

LONGEST_SIDE = 64  # of a small image
_SAMPLED = 40
_LARGE_SHARE = 0.1  # of the sample may be larger or oblong, so that a few stray files do not decide


class Shape(NamedTuple):
    side: int  # the median short side
    is_square: bool = True


def defaults(side: int) -> dict[str, Any]:
    """Returns the settings for small images that enter the model at `side` px."""
    model = {"arch": "small_cnn"} if side <= LONGEST_SIDE else {}
    return model | {"epochs": 10, "schedule": "cosine", "image_size": side, "resize_size": side}


@heartbeat.doing("working", "opening the data")
def usual_shape(layout: Layout, *, at_any_size: bool = False) -> Shape | None:
    """Returns the typical shape of the training images, or None if they are not small."""
    if not layout.train:
        return None
    short_sides, large, oblong = [], 0, 0
    source = _source_to_sample(layout)
    rows = randomness.permutation(randomness.derive("image sizes"), len(source))[:_SAMPLED].tolist()
    for content in source.files(rows, EXTENSIONS):
        with contextlib.suppress(decode.Unreadable):
            size = decode.stored_size(content)
            short_sides.append(min(size))
            oblong += size[0] != size[1]
            large += max(size) > LONGEST_SIDE and not at_any_size
        if large > _LARGE_SHARE * len(rows):
            return None
    if not short_sides or large > _LARGE_SHARE * len(short_sides):
        return None
    return Shape(statistics.median_low(short_sides), oblong <= _LARGE_SHARE * len(short_sides))


def _source_to_sample(layout: Layout) -> Source:
    """Opens the source that training will, so that its index is built once. Of remote shards it opens the first."""
    assert layout.train
    if not isinstance(layout.train, Place):
        return layout.train()
    place = layout.train.asking(only="train") if layout.val and not layout.val_is_a_test_set else layout.train
    return place.first_remote_shard() or place()
