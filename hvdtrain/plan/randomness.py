"""Random numbers that are functions of the run's seed and a place in the run, never of the worker."""

import hashlib

import numpy as np
from numpy.typing import NDArray

Seeds = NDArray[np.uint64]


def derive(*parts: int | str) -> int:
    """A 64-bit seed. Any difference in the parts gives an unrelated one."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def _split_mix(seeds: Seeds, counters: Seeds) -> Seeds:
    """SplitMix64 (Steele et al., 2014). It jumps to any draw, and no library's version can change it."""
    bits = seeds + (counters + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))


def sequence(seed: int, positions: range) -> Seeds:
    """The draws at these positions of the seed's infinite sequence."""
    counters = np.arange(positions.start, positions.stop, dtype=np.uint64)
    return _split_mix(np.array([seed], np.uint64), counters)


def permutation(seed: int, size: int) -> NDArray[np.int64]:
    # The draws never repeat, so every sorting algorithm agrees on their order.
    return np.argsort(sequence(seed, range(size)))


def uniforms(seeds: Seeds, count: int) -> NDArray[np.float64]:
    """For each seed, a row of `count` numbers in [0, 1)."""
    bits = _split_mix(seeds[:, None], np.arange(count, dtype=np.uint64))
    return (bits >> np.uint64(11)) * 2.0**-53
