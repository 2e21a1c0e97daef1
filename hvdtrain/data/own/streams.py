"""Adapts a user's IterableDataset, whose samples come in their own order and whose length may be unknown."""

import hashlib
import itertools
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree
from torch.utils.data import IterableDataset

from hvdtrain.cluster.team import Team
from hvdtrain.data.own.dataset import UserSplit
from hvdtrain.data.own.generators import Generators
from hvdtrain.data.split import Batch, Collate, Split, collated
from hvdtrain.plan import randomness
from hvdtrain.plan.steps import BatchRequest, assign
from hvdtrain.system import heartbeat
from hvdtrain.system.seeding import seed_generators

_COMPARED = 32  # samples
_END = object()


class Stream(Split):
    """A user's IterableDataset. If all workers see the same samples, it is *shared*, and its batches are dealt out.

    Otherwise each worker reads a stream of its own.
    """

    def __init__(self, dataset: IterableDataset, name: str, collate: Collate | None, seed: int) -> None:
        self._dataset, self.title, self._collate, self._seed = dataset, name, collate, seed
        self.is_shared, self._length = True, 0

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        """Returns the number of samples on all workers together, or 0 if the data set has no `__len__`."""
        return self._length

    def fingerprint(self) -> str:
        return "a stream"

    def examine(self, asked: str, team: Team, *, exact: bool) -> None:
        """Finds out whether the workers see the same stream, and its length.

        All must call it together, before any use.
        """
        with Generators(self._dataset).preserved():
            lengths, digests = zip(*team.gather(team.each(self._describe)), strict=True)
            if exact and team.gather(team.each(self._describe)[1]) != list(digests):
                team.fail_together(
                    f"--exact needs a stream that repeats, but {self.title} began differently when it was read again. "
                    "Draw from the global generators, or seed your own in set_epoch() or __iter__()."
                )
        if len(digests) == 1:
            self.is_shared = True
        elif asked == "auto":
            self.is_shared = len(set(digests)) == 1
        else:
            self.is_shared = asked == "shared"
        self._length = lengths[0] if self.is_shared else sum(lengths)

    def _describe(self) -> tuple[int, str]:
        digest = hashlib.sha256()
        for leaf in pytree.tree_leaves(list(itertools.islice(self.samples(0), _COMPARED))):
            if isinstance(leaf, torch.Tensor):
                leaf = leaf.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
            digest.update(leaf.tobytes() if hasattr(leaf, "tobytes") else ascii(leaf).encode())
        return len(self._dataset) if isinstance(self._dataset, Sized) else 0, digest.hexdigest()

    def samples(self, epoch: int) -> Iterator[Any]:
        """Yields one epoch's samples.

        The global generators are seeded alike on all workers, so a stream may shuffle.
        """
        if set_epoch := getattr(self._dataset, "set_epoch", None):
            set_epoch(epoch)
        seed_generators(randomness.derive("stream", self._seed, epoch))
        source = iter(self._dataset)
        for position in itertools.count():
            seed_generators(randomness.derive("stream", self._seed, epoch, position))
            with heartbeat.reading(f"sample {position} of {self.title}"):
                sample = next(source, _END)
            if sample is _END:
                return
            yield sample

    def batch(self, samples: list[Any], place: int = 0) -> Batch:
        """Collates samples into a batch.

        `place` seeds the generators, for a collate function that draws random numbers.
        """
        seed_generators(randomness.derive("collate", self._seed, place))
        return collated(samples, self._collate)

    def load(self, request: BatchRequest) -> Batch:
        """Returns a batch of the stream's first samples, as many as the request has indices, to try the model on."""
        with Generators(self._dataset).preserved():
            samples = list(itertools.islice(self.samples(0), len(request.indices)))
        return self.batch(samples) if samples else Batch(None, None, 0)

    def shard(self, batch_size: int, rank: int, workers: int) -> Iterator[Batch]:
        samples, places = self.samples(0), itertools.count(rank, workers)
        samples_per_round = batch_size * workers if self.is_shared else batch_size
        while taken := list(itertools.islice(samples, samples_per_round)):
            starts = range(0, len(taken), batch_size)
            my_starts = assign(starts, rank, workers) if self.is_shared else starts
            for start in my_starts:
                yield self.batch(taken[start : start + batch_size], next(places))


def of_user(dataset: Any, name: str, collate: Collate | None, seed: int) -> Split:
    is_stream = isinstance(dataset, IterableDataset)
    return Stream(dataset, name, collate, seed) if is_stream else UserSplit(dataset, name, collate)


class StreamSettings(NamedTuple):
    streams: str
    exact: bool


def examine(splits: list[Split | None], asked: StreamSettings, team: Team) -> None:
    """Checks that all workers have the same kind of data, and finds out for each stream whether they share it."""
    kinds = team.gather([isinstance(split, Stream) for split in splits])
    if any(theirs != kinds[0] for theirs in kinds):
        team.fail_together("Only some workers' data is an IterableDataset. Give all the same kind.")
    for split in splits:
        if isinstance(split, Stream):
            split.examine(asked.streams, team, exact=asked.exact)
    if asked.exact and (asked.streams == "own" or any(isinstance(x, Stream) and not x.is_shared for x in splits)):
        team.fail_together(
            "--exact does not work with a stream for each worker: the number of workers would decide what a step "
            "holds. Give all workers the same stream, which hvdtrain shares out, or leave it out."
        )
