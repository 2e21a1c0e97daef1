"""The base of the splits that run the user's code for each sample, which must give the same wherever it runs."""

import random
import sys
from abc import abstractmethod
from typing import Any

import numpy as np

from hvdtrain.data.own.generators import Generators
from hvdtrain.data.own.samples import Sketches
from hvdtrain.data.split import Batch, Split
from hvdtrain.plan.steps import BatchRequest
from hvdtrain.system.seeding import seed_generators

_SAMPLED = 16


class SeededSplit(Split):
    """A split that loads each sample with all random generators seeded from that sample's seed."""

    title: str  # the argument of `Trainer` that it comes from
    _generators: Generators | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_generators": None}  # a loader finds those of its own copy

    @property
    @abstractmethod
    def owners(self) -> tuple[Any, ...]:
        """The user's objects that decide what a batch holds."""

    @abstractmethod
    def _load(self, request: BatchRequest, generators: Generators) -> Batch:
        """Loads a batch, and calls `seed_sample` before each sample."""

    def forget_generators(self) -> None:
        """Makes the next load search for random generators again, since there may be new transforms."""
        self._generators = None

    def load(self, request: BatchRequest) -> Batch:
        if self._generators is not None:
            return self._load_preserving(request, self._generators)
        before = Generators(*self.owners)
        batch = self._load_preserving(request, before)
        self._generators = Generators(*self.owners)
        # A generator that was created during that first load was not seeded, so then load the batch again.
        return batch if len(self._generators) == len(before) else self._load_preserving(request, self._generators)

    def _load_preserving(self, request: BatchRequest, generators: Generators) -> Batch:
        with generators.preserved():
            return self._load(request, generators)

    def probes(self) -> list[BatchRequest]:
        """Returns requests for a few single samples, which are the same for any data set of this length."""
        rows = sorted(random.Random(0).sample(range(len(self)), min(len(self), _SAMPLED)))
        return [BatchRequest(np.array([row])) for row in rows]

    def sketches(self) -> Sketches:
        return Sketches.of(map(self.load, self.probes()))

    def selection(self) -> int:
        """Returns a checksum of what the user's objects say about which samples there are."""
        return 0


def seed_sample(request: BatchRequest, place: int, generators: Generators) -> None:
    # Validation is seeded too, in case its transforms are random.
    seed = int((request.indices if request.seeds is None else request.seeds)[place])
    seed_generators(seed)
    generators.seed(seed)
    if opencv := sys.modules.get("cv2"):
        opencv.setRNGSeed(seed % 2**31)
