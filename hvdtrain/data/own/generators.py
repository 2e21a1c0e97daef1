"""Finds and seeds the random generators that a data set or its transforms own, as albumentations' do.

Each loader has a copy of them. If they were not seeded for each sample, all copies would make the same draws.
"""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from hvdtrain.data.own.parts import parts
from hvdtrain.plan import randomness

_KINDS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random, torch.Generator)
_MOST_PARTS, _MOST_ITEMS = 50_000, 1_000
_SPREAD = 0x9E3779B97F4A7C15F39CC0605CEDC835  # 2^128 over the golden ratio, which spreads a seed over all bits


class Generators:
    """The random generators found inside some objects, which can be seeded together.

    Generators that start in the same state get the same seed, as the pipelines for an image and for its mask need.
    """

    def __init__(self, *owners: Any) -> None:
        every = list(parts(owners, most=_MOST_PARTS, most_items=_MOST_ITEMS))
        shared = (torch.default_generator, random.random.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]
        own = [x for x in every if isinstance(x, _KINDS) and not any(x is one for one in shared)]
        own = [x for x in own if not isinstance(x, random.SystemRandom)]
        self._found = [x.bit_generator if isinstance(x, np.random.Generator) else x for x in own]
        # albumentations gives one seed to all steps of a pipeline, which must not all make the same draws.
        steps = (x for x in every if str(type(x).__module__).startswith("albumentations."))
        roles = {id(value): type(step).__name__ for step in steps for value in getattr(step, "__dict__", {}).values()}
        starts = [(roles.get(id(x)), _as_text(_state(found))) for x, found in zip(own, self._found, strict=True)]
        numbers: dict[object, int] = {}
        self._numbers = [numbers.setdefault(start, len(numbers)) for start in starts]

    def __len__(self) -> int:
        return len(self._found)

    def seed(self, seed: int) -> None:
        """Seeds every generator that was found, each with a seed of its own that is derived from this one."""
        for number, generator in zip(self._numbers, self._found, strict=True):
            own = randomness.derive("generator", seed, number)
            if type(generator) is np.random.PCG64:  # NumPy's default, whose own seeding is slow
                state: Any = {"state": own * _SPREAD % 2**128, "inc": own << 1 | 1}
                generator.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}
            elif isinstance(generator, np.random.BitGenerator):
                generator.state = type(generator)(own).state
            elif isinstance(generator, torch.Generator):
                generator.manual_seed(own)
            else:
                generator.seed(own % 2**32)

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Restores the generators' states after the block, in case other code of the user's draws from them too."""
        states = [_state(generator) for generator in self._found]
        try:
            yield
        finally:
            for generator, state in zip(self._found, states, strict=True):
                _set_state(generator, state)


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _as_text(state: Any) -> str:
    return repr([leaf.tolist() if hasattr(leaf, "tolist") else leaf for leaf in pytree.tree_leaves(state)])


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
