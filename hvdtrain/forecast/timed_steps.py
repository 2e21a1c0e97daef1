"""Takes a few real steps of a run, a few validation batches and a checkpoint, and measures them."""

import contextlib
import dataclasses
import io
import re
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from hvdtrain.checkpoint import copied
from hvdtrain.cluster.team import Votes
from hvdtrain.data.loading.steps import LoadedMicroBatch
from hvdtrain.forecast.scaling import Pace, SentBucket
from hvdtrain.forecast.stand_in import StandIn
from hvdtrain.models.modes import evaluating
from hvdtrain.plan.steps import Progress, Step, validation_requests
from hvdtrain.run.training import Run
from hvdtrain.system import heartbeat
from hvdtrain.system.timing import mark, seconds_between

SECONDS = 8.0  # of timed steps
_WARM_STEPS, _LEAST_STEPS, _MOST_STEPS = 2, 3, 500  # the first two tune, compile and make the buckets
_MOST_MICRO_BATCHES = 2  # of a worker in a timed step


class Steps(NamedTuple):
    timed: int
    pace: Pace  # with the waiting for data, and under a launcher for the other workers
    data_wait: float  # seconds for an image
    buckets: list[SentBucket]
    blocking_sums: float  # for an image


class Memory(NamedTuple):
    """In bytes, at the peak."""

    worker: int
    leader: int  # rank 0, which copies the state to save it
    loaders: int
    device: int | None


class Rehearsal(NamedTuple):
    steps: Steps
    loading: float  # CPU-seconds for an image
    validation: float  # seconds for an image
    checkpoint_bytes: int
    checkpoint_seconds: float
    memory: Memory


class _Lap(NamedTuple):
    images: int
    began: Any
    computed: Any
    ended: Any
    sent: list[tuple[int, Any]]


def rehearse(run: Run) -> Rehearsal:
    """All workers call it together. It leaves the run's model and progress changed."""
    team, device = run.session.team, run.job.hardware.device
    steps = _steps(run)
    loading, validation = team.each(lambda: (_loading(run), _validation(run)))
    worker = _peak_memory()
    size, seconds = team.each(lambda: _checkpoint(run) if team.is_leader else (0, 0.0))
    on_device = torch.cuda.max_memory_reserved(device) if device.type == "cuda" else None
    memory = Memory(worker, _peak_memory(), _memory_of_loaders(), on_device)
    return Rehearsal(steps, loading, validation, size, seconds, memory)


def _endless(run: Run) -> Iterator[tuple[Step, Iterator[LoadedMicroBatch]]]:
    """The last epoch's, in which images have their full size."""
    loader, plan = run.session.step_loader, run.session.plan
    most = _MOST_MICRO_BATCHES * plan.batch_size * run.session.team.cluster.size
    loader.plan = dataclasses.replace(plan, global_batch=min(plan.global_batch, most), max_steps=None)
    while True:
        yield from loader.steps(Progress(plan.epochs - 1), run.train_step.meter.waiting_for_data)


def _steps(run: Run) -> Steps:
    session, train_step, device = run.session, run.train_step, run.job.hardware.device
    cluster, schedule = session.team.cluster, train_step.lr.schedule
    noted = cluster if isinstance(cluster, StandIn) else StandIn(1, 1)
    laps: list[_Lap] = []
    deadline = 0.0
    for step, my_micro_batches in _endless(run):
        began, images, timed = mark(device), 0, len(laps) + 1 - _WARM_STEPS
        run.job.task.losses.begin_step(session.plan, step)
        with train_step.computing():
            for micro_batch in my_micro_batches:
                train_step.backward(micro_batch)
                images += micro_batch.batch.size
        computed = mark(device)
        is_enough = timed >= _MOST_STEPS or (timed >= _LEAST_STEPS and time.monotonic() > deadline)
        votes = train_step.allreduce(Votes(stop=session.stop.is_requested, done=is_enough))
        if votes.stop:
            raise KeyboardInterrupt
        if votes.repeats_step:
            run.repeat_step(votes)
            continue
        train_step.update(step, schedule.lr(0), is_warming_up=False)
        heartbeat.beat()
        laps.append(_Lap(images, began, computed, mark(device), noted.sent[:]))
        noted.sent.clear()
        if not timed:
            train_step.meter.waiting_for_data.take_seconds()
            deadline, noted.blocking_sums = time.monotonic() + SECONDS, 0
        if votes.done:
            break
    laps = laps[_WARM_STEPS:]
    images = max(1, sum(lap.images for lap in laps))
    passes = sum(seconds_between(lap.began, lap.computed) for lap in laps)
    pace = Pace(passes / images, (seconds_between(laps[0].began, laps[-1].ended) - passes) / len(laps))
    data_wait = train_step.meter.waiting_for_data.take_seconds() / images
    return Steps(len(laps), pace, data_wait, _buckets(laps), noted.blocking_sums / images)


def _buckets(laps: list[_Lap]) -> list[SentBucket]:
    usual = statistics.mode(tuple(size for size, _ in lap.sent) for lap in laps)
    alike = [lap for lap in laps if tuple(size for size, _ in lap.sent) == usual]
    leads = ([seconds_between(lap.sent[n][1], lap.computed) for lap in alike] for n in range(len(usual)))
    return [SentBucket(size, max(0, statistics.median(own))) for size, own in zip(usual, leads, strict=True)]


def _loading(run: Run) -> float:
    split, plan, images = run.job.data.train, run.session.plan, 0
    assert split
    began, cpu_began = time.monotonic(), time.thread_time()
    for request in plan.requests(Progress(plan.epochs - 1), 0, run.session.team.cluster.size):
        images += len(request.indices)
        split.load(request)
        if time.monotonic() - began > SECONDS / 8:
            break
    return (time.thread_time() - cpu_began) / images


def _validation(run: Run) -> float:
    """The first batch counts only if there is no other."""
    job, size = run.job, run.job.validator.batch_size
    if not (split := job.data.val or job.data.test):
        return 0.0
    requests, device = validation_requests(len(split), size, 0, 1)[:_MOST_STEPS], job.hardware.device
    marks, sizes, deadline = [mark(device)], [], time.monotonic() + SECONDS / 4
    with torch.no_grad(), evaluating(job.model):
        for batch in job.prefetcher.batches(split, requests):
            if batch.size:
                with job.hardware.computing(training=False, is_usual=batch.size == size):
                    job.task.loss(job.model, batch, training=False)
                marks.append(mark(device))
                sizes.append(batch.size)
            if len(sizes) > 1 and time.monotonic() > deadline:
                break
    first = len(sizes) > 1
    return seconds_between(marks[first], marks[-1]) / max(1, sum(sizes[first:]))


class _Counting(io.RawIOBase):
    size = 0

    def write(self, data: Any) -> int:
        self.size += len(data)
        return len(data)


def _checkpoint(run: Run) -> tuple[int, float]:
    began, file = time.monotonic(), _Counting()
    torch.save(run.snapshot(copied), file)  # type: ignore[arg-type]
    return file.size, time.monotonic() - began


def _peak_memory() -> int:
    """getrusage would count the process that started this one."""
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) << 10


def _memory_of_loaders() -> int:
    """What they share counts once."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total
