"""Takes a few real training steps, a few validation batches and a checkpoint, and measures them for a dry run."""

import contextlib
import dataclasses
import io
import itertools
import re
import statistics
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from hvdtrain.checkpoint import copied
from hvdtrain.cluster.team import Votes
from hvdtrain.data.loading.steps import LoadedMicroBatch
from hvdtrain.data.split import Batch
from hvdtrain.forecast.scaling import Pace, SentBucket
from hvdtrain.forecast.stand_in import StandIn
from hvdtrain.plan.steps import Progress, Step
from hvdtrain.run.training import Training
from hvdtrain.system import heartbeat
from hvdtrain.system.timing import mark, seconds_between
from hvdtrain.trainer import take_step

SECONDS = 8.0  # of timed steps
_WARM_STEPS, _LEAST_STEPS, _MOST_STEPS = 2, 3, 500  # the first two tune, compile and make the buckets
_MOST_MICRO_BATCHES = 2  # of a worker in a timed step


class Steps(NamedTuple):
    """What a dry run has measured in its training steps."""

    timed: int
    pace: Pace  # with the waiting for data, and under a launcher for the other workers
    data_wait: float  # seconds for an image
    buckets: list[SentBucket]
    blocking_sums: float  # for an image
    blocking_bytes: float  # that those sums carry in a step


class Memory(NamedTuple):
    """The most memory, in bytes, that each kind of process has used during a dry run."""

    worker: int
    leader: int  # rank 0, which copies the state to save it
    loaders: int
    device: int | None


class Measurements(NamedTuple):
    """All that a dry run has measured, from which the whole run is estimated."""

    steps: Steps
    loading: float  # CPU-seconds for an image
    validation: float  # seconds for an image
    checkpoint_bytes: int
    checkpoint_seconds: float
    memory: Memory


class _TimedStep(NamedTuple):
    """The size of one step, and marks of the time on the device at each of its stages."""

    images: int
    began: Any
    computed: Any  # after the last backward pass
    ended: Any
    sent: list[tuple[int, Any]]  # each bucket's bytes, and when it was ready


def measure(training: Training) -> Measurements:
    """Times a run's steps, loading, validation and saving, which changes its model. All workers call it together."""
    team, device = training.session.team, training.components.hardware.device
    steps = _time_steps(training)
    loading = team.each(lambda: _time_loading(training))
    validation = _time_validation(training)
    before_saving = _peak_memory()
    size, seconds = team.each(lambda: _time_checkpoint(training) if team.is_leader else (0, 0.0))
    on_device = torch.cuda.max_memory_reserved(device) if device.type == "cuda" else None
    memory = Memory(worker=before_saving, leader=_peak_memory(), loaders=_memory_of_loaders(), device=on_device)
    return Measurements(
        steps=steps,
        loading=loading,
        validation=validation,
        checkpoint_bytes=size,
        checkpoint_seconds=seconds,
        memory=memory,
    )


def _endless_steps(training: Training) -> Iterator[tuple[Step, Iterator[LoadedMicroBatch]]]:
    """Yields the steps of the last epoch over and over, since images have their full size there, with small batches."""
    loader, plan = training.session.stepper.loader, training.session.stepper.plan
    most = _MOST_MICRO_BATCHES * plan.batch_size * training.session.team.cluster.size
    loader.plan = dataclasses.replace(plan, global_batch=min(plan.global_batch, most), max_steps=None)
    while True:
        yield from loader.steps(Progress(plan.epochs - 1), training.train_step.meter.waiting_for_data)


def _time_steps(training: Training) -> Steps:
    session, waiting_for_data = training.session, training.train_step.meter.waiting_for_data
    device, cluster = training.components.hardware.device, session.team.cluster
    traffic = cluster if isinstance(cluster, StandIn) else StandIn(1, 1)  # a real cluster's is not recorded
    taken: list[_TimedStep] = []
    deadline, images, computed = 0.0, 0, None

    def counted(micro_batches: Iterable[LoadedMicroBatch]) -> Iterator[LoadedMicroBatch]:
        nonlocal images
        for micro_batch in micro_batches:
            images += micro_batch.batch.size
            yield micro_batch

    def vote_after_passes() -> Votes:
        nonlocal computed
        computed = mark(device)
        timed = len(taken) + 1 - _WARM_STEPS
        is_enough = timed >= _MOST_STEPS or (timed >= _LEAST_STEPS and time.monotonic() > deadline)
        return Votes(stop=session.stop.is_requested, done=is_enough)

    for step, my_micro_batches in _endless_steps(training):
        began, images = mark(device), 0
        micro_batches = counted(training.begin_step(step, my_micro_batches))
        # With the learning rate of the run's beginning, which an untrained model can bear.
        votes, _ = take_step(training.train_step, step, micro_batches, epochs_done=0.0, my_votes=vote_after_passes)
        if votes.stop:
            raise KeyboardInterrupt
        if votes.repeats_step:
            training.repeat_step(votes)
            continue
        heartbeat.beat()
        taken.append(_TimedStep(images, began, computed, ended=mark(device), sent=traffic.sent[:]))
        traffic.sent.clear()
        if len(taken) == _WARM_STEPS:
            waiting_for_data.take_seconds()
            deadline, traffic.blocking_sums, traffic.blocking_bytes = time.monotonic() + SECONDS, 0, 0
        if votes.done:
            break
    timed = taken[_WARM_STEPS:]
    images = max(1, sum(one.images for one in timed))
    in_passes = sum(seconds_between(one.began, one.computed) for one in timed)
    in_updates = seconds_between(timed[0].began, timed[-1].ended) - in_passes
    return Steps(
        timed=len(timed),
        pace=Pace(image=in_passes / images, update=in_updates / len(timed)),
        data_wait=waiting_for_data.take_seconds() / images,
        buckets=_buckets(timed),
        blocking_sums=traffic.blocking_sums / images,
        blocking_bytes=traffic.blocking_bytes / len(timed),
    )


def _buckets(steps: list[_TimedStep]) -> list[SentBucket]:
    usual = statistics.mode(tuple(size for size, _ in step.sent) for step in steps)
    alike = [step for step in steps if tuple(size for size, _ in step.sent) == usual]
    leads = ([seconds_between(step.sent[n][1], step.computed) for step in alike] for n in range(len(usual)))
    return [SentBucket(size, max(0, statistics.median(own))) for size, own in zip(usual, leads, strict=True)]


def _time_loading(training: Training) -> float:
    """Returns the CPU-seconds that reading, decoding and augmenting one training image takes."""
    split, plan, images = training.components.data.train, training.session.stepper.plan, 0
    assert split
    began, cpu_began = time.monotonic(), time.thread_time()
    for request in plan.requests(Progress(plan.epochs - 1), 0, training.session.team.cluster.size):
        images += len(request.indices)
        split.load(request)
        if time.monotonic() - began > SECONDS / 8:
            break
    return (time.thread_time() - cpu_began) / images


def _time_validation(training: Training) -> float:
    """Returns the seconds that validating an image takes. The first batch warms up, and counts only if it is alone."""
    components = training.components
    split, loop, device = components.data.val or components.data.test, components.evaluation, components.hardware.device
    if not split:
        return 0.0
    tally = components.validator.new_tally()
    marks, deadline = [mark(device)], time.monotonic() + SECONDS / 4
    sizes: list[int] = []

    def score(batch: Batch, number: int) -> None:
        tally.add(batch, number)
        if batch.size:
            marks.append(mark(device))
            sizes.append(batch.size)

    batches = loop.load(split, range(min(_MOST_STEPS, loop.batch_count(split))))
    loop.run(itertools.takewhile(lambda _: len(sizes) < 2 or time.monotonic() <= deadline, batches), score)
    first = 1 if len(sizes) > 1 else 0
    return seconds_between(marks[first], marks[-1]) / max(1, sum(sizes[first:]))


class _ByteCounter(io.RawIOBase):
    size = 0

    def write(self, data: Any) -> int:
        self.size += len(data)
        return len(data)


def _time_checkpoint(training: Training) -> tuple[int, float]:
    """Returns the bytes of a checkpoint, and the seconds that copying and serialising it take."""
    began, file = time.monotonic(), _ByteCounter()
    torch.save(training.session.checkpointer.snapshot(training, copied), file)  # type: ignore[arg-type]
    return file.size, time.monotonic() - began


def _peak_memory() -> int:
    """Returns this process's peak resident memory. getrusage would also count the process that started it."""
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) << 10


def _memory_of_loaders() -> int:
    """Returns the memory of all loader processes together. Pages that they share count once."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total
