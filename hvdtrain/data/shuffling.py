"""Chooses between --shuffle shards and global, and how the cache is used for it."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hvdtrain.data.images import ImageSplit
from hvdtrain.errors import InputError
from hvdtrain.plan import randomness
from hvdtrain.plan.shard_shuffle import Lanes
from hvdtrain.system import limits

Shuffle = Literal["global", "shards"]

_SMALL_ENOUGH = 20 * 10**9  # bytes of Parquet that every host can be expected to hold
_LEAST_VARIETY = 0.8  # of the entropy that a stretch of labels would have if they were mixed
_ENOUGH_LABELS = 1 << 18
_REMEDY = "`hvdtrain pack` writes mixed shards"


class ShuffleSettings(NamedTuple):
    shuffle: Shuffle | None
    batch_size: int
    global_batch_size: int
    repeats: int


def _entropy(rows: NDArray[np.integer]) -> float:
    shares = (np.unique(row, return_counts=True)[1] / len(row) for row in rows)
    return float(np.mean([-(share * np.log(share)).sum() for share in shares]))


def is_sorted_by_class(labels: NDArray[np.integer], stretch: int) -> bool:
    stretch = min(stretch, 1024, len(labels) // 4)
    if stretch < 8:
        return False
    rows = labels[: len(labels) - len(labels) % stretch].reshape(-1, stretch)
    rows = rows[:: -(-rows.size // _ENOUGH_LABELS)]
    mixed = rows.ravel()[randomness.permutation(0, rows.size)].reshape(rows.shape)
    return _entropy(rows) < _LEAST_VARIETY * _entropy(mixed)


def _fit_cache(split: ImageSplit, needed: int, purpose: str, other_remedy: str) -> list[str]:
    """Reads each image by itself if the cache cannot hold the `needed` bytes, or refuses Parquet. Returns notices."""
    source = split.source
    if not source.cache or needed <= source.cache.limit:
        return []
    problem = f"{purpose}, which needs {limits.shown(needed)} of cache, and it has {limits.shown(source.cache.limit)}"
    if source.needs_cache:
        raise InputError(f"{problem}. Parquet cannot be read an image at a time. Raise --cache-size{other_remedy}.")
    source.fills_cache = False
    return [
        f"{problem}. So each image is a request of its own. To read whole shards, raise --cache-size{other_remedy}."
    ]


def read_in_any_order(split: ImageSplit, purpose: str, other_remedy: str = "") -> list[str]:
    """Prepares a split for reads that jump between all its shards. Returns notices."""
    shards = split.source.shards() if split.source.cache else None
    return _fit_cache(split, int(shards.nbytes.sum()), purpose, other_remedy) if shards else []


def settle(split: ImageSplit, settings: ShuffleSettings, host_share: float) -> tuple[Shuffle, list[str]]:
    """Returns the kind of shuffle, which depends on the data alone, and notices.

    `host_share` is this host's share of the workers, which decides how much cache it needs.
    """
    source, asked = split.source, settings.shuffle
    if asked != "shards" and not source.cache:
        return "global", []
    if not (shards := source.shards()):
        if asked == "shards":
            raise InputError("--shuffle shards needs tar or Parquet files, or a pack. Use --shuffle global.")
        return "global", []
    lanes, notices = Lanes(tuple(shards.sizes.tolist()), *settings[1:]), []
    # Small shards that are each of one class are mixed by a window of many.
    is_sorted = lanes.shards_in_a_window < len(source.label_names) * 4 and is_sorted_by_class(
        source.known_labels(), int(shards.sizes.mean())
    )
    can_mix = not source.needs_cache or shards.nbytes.sum() <= _SMALL_ENOUGH
    if is_sorted and not asked and can_mix:
        asked = "global"
        notices.append(f"The shards are sorted by class, so they are shuffled globally and not streamed. {_REMEDY}.")
    if asked == "global":
        return "global", notices + read_in_any_order(split, "The shuffle is global", ", or use --shuffle shards")
    if is_sorted and not asked:
        raise InputError(
            "The shards are sorted by class, so streamed micro-batches would see few classes, and they are too large "
            f"to shuffle globally unasked. Use --shuffle global with a large --cache-size, or mix them: {_REMEDY}."
        )
    if is_sorted:
        notices.append(
            "The shards are sorted by class, so a micro-batch will see few classes, and accuracy will suffer. "
            f"Use --shuffle global, or mix them: {_REMEDY}."
        )
    mine = max(1, round(lanes.count * min(1, host_share * settings.repeats)))
    largest = np.sort(shards.nbytes)[-mine * lanes.shards_in_a_window :]
    return "shards", notices + _fit_cache(
        split, int(largest.sum()), f"This host streams {len(largest):,} shards at once", ""
    )
