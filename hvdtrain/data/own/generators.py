"""The random generators that a data set or its transforms own, as albumentations' do.

Each loader has a copy of them. Left alone, all copies would make the same draws.
"""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from hvdtrain import randomness
from hvdtrain.data.own.parts import parts

_KINDS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random, torch.Generator)
_MOST_PARTS, _MOST_ITEMS = 50_000, 1_000


class Generators:
    def __init__(self, *owners: Any) -> None:
        found = (x for x in parts(owners, most=_MOST_PARTS, most_items=_MOST_ITEMS) if isinstance(x, _KINDS))
        shared = (torch.default_generator, random.random.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]
        self._found = [
            x.bit_generator if isinstance(x, np.random.Generator) else x
            for x in found
            if not (isinstance(x, random.SystemRandom) or any(x is one for one in shared))
        ]

    def __len__(self) -> int:
        return len(self._found)

    def seed(self, seed: int) -> None:
        """Gives each a state of its own that follows from the seed."""
        for number, generator in enumerate(self._found):
            own = randomness.derive("generator", seed, number)
            if isinstance(generator, np.random.BitGenerator):
                generator.state = type(generator)(own).state
            elif isinstance(generator, torch.Generator):
                generator.manual_seed(own)
            else:
                generator.seed(own % 2**32)

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Afterwards they are as before, for whatever else of the user's draws from them."""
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


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
