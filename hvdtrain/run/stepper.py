"""Keeps track of where a run is in its data, and of how large its next steps are."""

import dataclasses
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from hvdtrain.adaptive.control import BatchSettings, batch_control
from hvdtrain.checkpoint import Checkpoint
from hvdtrain.cluster.team import Team
from hvdtrain.config.resolve import require_adaptable
from hvdtrain.config.schema import TrainConfig, part
from hvdtrain.data.loading.prefetch import Prefetcher
from hvdtrain.data.loading.steps import LoadedMicroBatch, step_loader
from hvdtrain.data.own.streams import Stream
from hvdtrain.data.split import Split
from hvdtrain.errors import InputError
from hvdtrain.plan.sampling import Balanced
from hvdtrain.plan.shard_shuffle import Lanes
from hvdtrain.plan.steps import Plan, Progress, Step
from hvdtrain.system import limits
from hvdtrain.system.notices import Notices


class Stepper:
    """Owns a run's progress, its plan of steps and its batch sizes, and hands out the steps that remain.

    `lane_width` is the micro-batch for which a resumed run with `--shuffle shards` first dealt out its shards.
    """

    def __init__(
        self, config: TrainConfig, split: Split, prefetcher: Prefetcher, team: Team, lane_width: int | None
    ) -> None:
        _require_suitable(config, split)
        self.batch = batch_control(part(config, BatchSettings), team, prefetcher.hardware.device, len(split))
        self.loader = step_loader(split, _plan(config, split, lane_width), prefetcher, team)
        self._progress = Progress()

    @property
    def progress(self) -> Progress:
        return self._progress

    @property
    def plan(self) -> Plan:
        return self.loader.plan

    @property
    def is_over(self) -> bool:
        """Whether the run has taken the steps of all its epochs, or has reached --max-steps."""
        return self.plan.is_over(self._progress)

    def steps(self, waiting: AbstractContextManager[Any]) -> Iterator[tuple[Step, Iterator[LoadedMicroBatch]]]:
        """Yields the remaining steps with this worker's micro-batches. `waiting` is entered while data is awaited."""
        return self.loader.steps(self._progress, waiting)

    def advance(self, step: Step) -> None:
        """Moves the run's progress past a training step that has been taken."""
        self._progress = step.after

    def skip_to_epoch(self, epoch: int, step: int) -> None:
        """Moves the run to the beginning of an epoch, as if it had taken `step` steps so far."""
        self._progress = Progress(epoch, 0, step)
        self.loader.positions = []

    def state_dict(self) -> Checkpoint:
        return Checkpoint(
            epoch=self._progress.epoch,
            consumed=self._progress.consumed,
            step=self._progress.step,
            stream_positions=self.loader.positions,
            lane_width=self.plan.lanes.batch_size if self.plan.lanes else None,
            adaptive=self.batch.state_dict(),
        )

    def load_state_dict(self, saved: Checkpoint, notices: Notices) -> None:
        self.batch.load_state_dict(saved["adaptive"])
        self.loader.resize(*self.batch.sizes)
        progress = Progress(saved["epoch"], saved["consumed"], saved["step"])
        self._progress = self.loader.resume(progress, saved["stream_positions"], notices.add)


def _require_suitable(config: TrainConfig, split: Split) -> None:
    assert config.global_batch_size
    if isinstance(split, Stream) and (config.sync_bn or config.repeats > 1):
        raise InputError("sync_bn and repeats need a data set with numbered samples, not a stream. Leave them out.")
    if isinstance(split, Stream) and not len(split) and config.global_batch_size > limits.STREAM_BATCH:
        raise InputError(f"The limit for a step of a stream is {limits.STREAM_BATCH:,} samples. Lower the batch size.")
    require_adaptable(config)


def _plan(config: TrainConfig, split: Split, lane_width: int | None) -> Plan:
    assert config.global_batch_size
    lanes = None
    if config.shuffle == "shards" and (shards := split.shard_sizes()) is not None:
        lanes = Lanes(tuple(shards.tolist()), lane_width or config.batch_size, config.global_batch_size, config.repeats)
    plan = Plan(
        size=len(split),
        batch_size=config.batch_size,
        global_batch=config.global_batch_size,
        epochs=config.epochs,
        seed=config.seed,
        drop_last=config.drop_last,
        max_steps=config.max_steps,
        repeats=config.repeats,
        lanes=lanes,
    )
    if config.sampling == "balanced":
        return dataclasses.replace(plan, sampler=Balanced(split.strata()))
    return plan
