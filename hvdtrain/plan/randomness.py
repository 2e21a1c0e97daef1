"""Random numbers that depend only on the run's seed and a position in the run, and never on the worker."""

import hashlib

import numpy as np
from numpy.typing import NDArray

Seeds = NDArray[np.uint64]


def derive(*parts: int | str) -> int:
    """Hashes labels and numbers into a 64-bit seed. Any difference in them gives an unrelated seed."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def _split_mix(seeds: Seeds, counters: Seeds) -> Seeds:
    """Returns SplitMix64's output (Steele et al., 2014) for each seed and counter.

    It can jump to any position, and no library's version can change its numbers.
    """
    bits = seeds + (counters + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))


def sequence(seed: int, positions: range) -> Seeds:
    """Returns the 64-bit random numbers at a range of positions in the seed's endless sequence."""
    counters = np.arange(positions.start, positions.stop, dtype=np.uint64)
    return _split_mix(np.array([seed], np.uint64), counters)


def permutation(seed: int, size: int) -> NDArray[np.int64]:
    # The draws never repeat, so every sorting algorithm agrees on their order.
    return np.argsort(sequence(seed, range(size)))


def uniforms(seeds: Seeds, count: int) -> NDArray[np.float64]:
    """Returns, for each seed, a row of `count` uniform random numbers in [0, 1)."""
    bits = _split_mix(seeds[:, None], np.arange(count, dtype=np.uint64))
    return (bits >> np.uint64(11)) * 2.0**-53
