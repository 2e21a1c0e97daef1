"""Gives a worker each step of a run together with its own micro-batches, ready for the model."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from hvdtrain.cluster.team import Team
from hvdtrain.data.loading.prefetch import Prefetcher
from hvdtrain.data.own.streams import Stream
from hvdtrain.data.split import Batch, Split
from hvdtrain.errors import InputError
from hvdtrain.plan.steps import MicroBatch, OpenPlan, Plan, Progress, Step

Waiting = AbstractContextManager[Any]  # entered whenever the worker waits for data


class LoadedMicroBatch(NamedTuple):
    """A micro-batch on the device, with its seed and its weight in the optimizer step."""

    batch: Batch
    seed: int
    share: float  # its fraction of the step's images, unreadable ones included
    is_last: bool  # whether it is this worker's last in the step


class StepLoader:
    """Loads the training steps of a map-style data set, for which the plan knows every batch in advance."""

    def __init__(self, split: Split, plan: Plan, prefetcher: Prefetcher, team: Team) -> None:
        self.split, self.plan, self._prefetcher, self._team = split, plan, prefetcher, team
        self.positions: list[int] = []  # samples that each rank has consumed, if each has a stream of its own
        self._repeats_step = False

    def resume(self, progress: Progress, positions: list[int], notice: Callable[[str], None]) -> Progress:
        return progress

    def resize(self, batch_size: int, global_batch: int, *, again: bool = False) -> None:
        """Changes the batch sizes from the next step on. With `again`, that step starts where the last one started."""
        self.plan = dataclasses.replace(self.plan, batch_size=batch_size, global_batch=global_batch)
        self._repeats_step = again

    def follow_changes(self, *, thorough: bool) -> None:
        """Makes the next step see what the user's code has done to the data set. It runs no collective."""
        if not isinstance(self.split, Stream) and len(self.split) != self.plan.size:
            raise InputError(
                f"train_data had {self.plan.size:,} samples and now has {len(self.split):,}, but a run's steps are "
                "planned from its length. Keep the length and change what an index stands for, or use an "
                "IterableDataset, whose epochs may differ in length."
            )
        if self._prefetcher.follow_changes(thorough=thorough):
            self.plan = dataclasses.replace(self.plan)  # a new plan object makes `steps` request its batches again

    def _following(self, step: Step) -> Progress:
        again, self._repeats_step = self._repeats_step, False
        return step.before if again else step.after

    def steps(self, progress: Progress, waiting: Waiting) -> Iterator[tuple[Step, Iterator[LoadedMicroBatch]]]:
        """Yields each step with this worker's micro-batches, which must be consumed before the next step is
        asked for.
        """
        rank, workers = self._team.cluster.rank, self._team.cluster.size
        while not (plan := self.plan).is_over(progress):
            batches = self._prefetcher.batches(self.split, plan.requests(progress, rank, workers))
            for step in plan.steps(progress):
                yield step, _loaded(step, plan.micro_batches(step, rank, workers), batches, waiting)
                progress = self._following(step)
                if self.plan is not plan:
                    break


def _loaded(
    step: Step, mine: Sequence[MicroBatch], batches: Iterator[Batch], wait: Waiting
) -> Iterator[LoadedMicroBatch]:
    for number, (positions, seed) in enumerate(mine, 1):
        with wait:
            batch = next(batches)
        yield LoadedMicroBatch(batch, seed, len(positions) / step.images, number == len(mine))


class _StreamStepLoader(StepLoader):
    """Loads the training steps of an IterableDataset, whose length is not known in advance.

    Before each step the workers tell each other how many samples they have for it, and whether more will come.
    """

    split: Stream

    def resume(self, progress: Progress, positions: list[int], notice: Callable[[str], None]) -> Progress:
        wanted = 0 if self.split.is_shared else self._team.cluster.size
        if progress.consumed and len(positions) != wanted:
            notice("Each worker has its own stream and their number has changed, so this epoch begins again.")
            return progress._replace(consumed=0)
        self.positions = positions
        return progress

    def steps(self, progress: Progress, waiting: Waiting) -> Iterator[tuple[Step, Iterator[LoadedMicroBatch]]]:
        while not self.plan.is_over(progress):
            done = self.positions[self._team.cluster.rank] if self.positions else progress.consumed
            samples = itertools.islice(self.split.samples(progress.epoch), done, None)
            ahead: list[Any] = []
            epoch = progress.epoch
            while progress.epoch == epoch and not self.plan.is_over(progress):
                positions = self.positions
                step, my_micro_batches, taken = self._next_step(progress, samples, ahead, waiting)
                loaded = map(self.split.batch, taken, (seed for _, seed in my_micro_batches))
                yield step, _loaded(step, my_micro_batches, self._prefetcher.ready(self.split, loaded), waiting)
                progress = self._following(step)
                if progress == step.before:  # the step is to be repeated
                    self.positions = positions
                    break

    def _next_step(
        self, progress: Progress, samples: Iterator[Any], ahead: list[Any], waiting: Waiting
    ) -> tuple[Step, Sequence[MicroBatch], list[list[Any]]]:
        plan, rank, workers = self.plan, self._team.cluster.rank, self._team.cluster.size
        is_shared = self.split.is_shared
        wanted = plan.global_batch if is_shared else _own_share(plan, rank, workers)
        with self._team.guard(), waiting:
            # Read far enough ahead to see whether another step follows: a whole one, or more than a lone sample.
            ahead += itertools.islice(samples, max(0, wanted + (wanted if plan.drop_last else 2) - len(ahead)))
        if plan.drop_last:
            count = wanted if len(ahead) >= wanted else 0
        else:
            count = len(plan.cut(range(len(ahead)), wanted)[0]) if ahead else 0
        mine, ahead[:] = ahead[:count], ahead[count:]
        answers = self._team.gather((count, len(ahead) >= (wanted if plan.drop_last else 1)))
        counts = [theirs for theirs, _ in answers]
        self._require_consistent(answers)

        first = progress.consumed
        images = count if is_shared else sum(counts)
        goes_on = any(has_more for _, has_more in answers)
        if goes_on:
            after = Progress(progress.epoch, first + images, progress.step + 1)
        else:
            after = Progress(progress.epoch + 1, 0, progress.step + 1)
        step, offset = Step(progress, after, images), first
        if is_shared:
            my_micro_batches = plan.micro_batches(step, rank, workers)
        else:
            offset += sum(counts[:rank])
            earlier = sum(len(plan.cut(range(size), plan.batch_size)) * n for size, n in Counter(counts[:rank]).items())
            pieces = enumerate(plan.cut(range(offset, offset + count), plan.batch_size), earlier)
            my_micro_batches = [MicroBatch(piece, plan.seed_of(progress.step, index)) for index, piece in pieces]
            before = self.positions or [0] * workers
            self.positions = [a + b for a, b in zip(before, counts, strict=True)] if goes_on else []
        taken = [mine[piece.start - offset : piece.stop - offset] for piece, _ in my_micro_batches]
        return step, my_micro_batches, taken

    def _require_consistent(self, answers: list[tuple[int, bool]]) -> None:
        if not any(count for count, _ in answers):
            self._team.fail_together(
                f"{self.split.title} has no samples for this step. Each iter() of it must start from the beginning "
                "and give at least one sample, or with drop_last a whole step."
            )
        if self.split.is_shared and len(set(answers)) > 1:
            self._team.fail_together(
                f"{self.split.title} begins alike on all workers but ends differently. "
                "If each worker has a stream of its own, set streams='own'."
            )


def _own_share(plan: Plan, rank: int, workers: int) -> int:
    return len(range(rank, plan.global_batch, workers))


def step_loader(split: Split, plan: Plan, prefetcher: Prefetcher, team: Team) -> StepLoader:
    if not isinstance(split, Stream):
        if not plan.epoch_images:
            raise InputError(
                f"--drop-last leaves nothing: there are {plan.size} training images, and a step takes "
                f"{plan.global_batch}. Lower the batch size, or leave the flag out."
            )
        return StepLoader(split, plan, prefetcher, team)
    if not split.is_shared and plan.global_batch < team.cluster.size:
        raise InputError(
            "A step has fewer samples than there are streams, so some would never be read. Raise global_batch_size."
        )
    return _StreamStepLoader(split, OpenPlan(**vars(plan)), prefetcher, team)
