"""Runs `hvdtrain calibrate`, which checks a cluster's sums and times its network, its workers and their reading."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from hvdtrain.cluster.placement import HardwareSettings, claim
from hvdtrain.cluster.reduction import Reduction
from hvdtrain.cluster.team import Team
from hvdtrain.config.inputs import input_paths
from hvdtrain.config.schema import TrainConfig, part
from hvdtrain.data import opening
from hvdtrain.data.classes import Known
from hvdtrain.data.discovery.layout import DataSettings
from hvdtrain.data.images import ImageSplit
from hvdtrain.errors import HvdtrainError
from hvdtrain.forecast import calibration
from hvdtrain.forecast.calibration import Allreduce, Calibration, Worker
from hvdtrain.forecast.scaling import GBIT
from hvdtrain.forecast.wording import span
from hvdtrain.plan.steps import BatchRequest
from hvdtrain.run.bottleneck import SLOWER
from hvdtrain.run.data import open_without_model
from hvdtrain.run.summary import count
from hvdtrain.storage.access import Storage
from hvdtrain.system import heartbeat, timing
from hvdtrain.system.device import Hardware
from hvdtrain.system.limits import shown
from hvdtrain.system.notices import Notices
from hvdtrain.system.outputs import Output
from hvdtrain.system.terminal import say
from hvdtrain.system.text import quoted

_SIZES = (1 << 10, 1 << 16, 1 << 20, 1 << 22, 1 << 24, 1 << 25)  # bytes, up to the largest bucket's
_SIZE_FOR_GPUS = 1 << 28  # NVLink moves a bucket in a fraction of Horovod's cycle, which is too short to time
_MOST_REPEATS, _SECONDS_FOR_A_SIZE, _LONGEST_ALLREDUCE = 20, 1.0, 1.0
_ROUNDS, _ROUND_SECONDS = 7, 0.4
_MOST_ROWS = 64


def calibrate(config: TrainConfig, path: Path, team: Team) -> None:
    output = Output(path, "--output", "a calibration", lambda earlier: calibration.read(str(earlier)))
    team.lead(partial(output.require_free, input_paths(config)))
    hardware = claim(part(config, HardwareSettings), team, Notices())  # the table shows each worker's device
    storage = Storage(config.cache_size)
    opening.index_shards(part(config, DataSettings), storage, Known(), team, training=True)
    data = team.each(partial(open_without_model, config, storage))
    split = data.train or data.val
    assert split
    allreduces = list(_allreduces(hardware, team))
    computing, reading = (_rates(work, team) for work in (_product(hardware), _reading(split, team.cluster.rank)))
    columns = zip(hardware.hosts, team.gather(hardware.name), computing, reading, strict=True)
    workers = [
        Worker(host=host, device=device, gflops=statistics.median(flops) / 1e9, images_per_s=statistics.median(images))
        for host, device, flops, images in columns
    ]
    for worker, compute, read in zip(workers, slowdowns(computing), slowdowns(reading), strict=True):
        worker.compute_slowdown, worker.read_slowdown = compute, read
    found = Calibration(format_version=1, engine=team.cluster.engine, workers=workers, allreduces=allreduces)

    def write() -> None:
        source = "the demo's images; --data reads yours" if data.is_demo else data.description
        say("\n".join(_lines(found, f"Matrix products are in {hardware.precision}. One process reads {source}.")))
        output.write_text(found.model_dump_json(indent=1) + "\n")
        say(f"Wrote {quoted(path)}. For a forecast with it: --dry-run --workers N --calibration {quoted(path)}")

    team.lead(write)


def _allreduces(hardware: Hardware, team: Team) -> Iterator[Allreduce]:
    """Times allreduces of growing sizes on the path that gradients take, and checks each sum.

    The values are small whole numbers that differ by place, worker and repeat, so there is exactly one right sum.
    """
    cluster, device = team.cluster, hardware.device
    cluster.prepare("calibration", Reduction(), device)
    of_ranks = sum(1 + rank % 7 for rank in range(cluster.size))
    sizes = (*_SIZES, _SIZE_FOR_GPUS) if device.type == "cuda" else _SIZES
    for size in sizes:
        flat, pattern = torch.empty(size // 4, device=device), torch.arange(size // 4, device=device) % 101
        channel, times = cluster.channel(flat, "calibration", str(size), Reduction()), list[float]()
        while len(times) < 2 or (len(times) < _MOST_REPEATS and sum(times[1:]) < _SECONDS_FOR_A_SIZE):
            flat.copy_((pattern + len(times)) * (1 + cluster.rank % 7))
            team.check()  # so that all begin together
            began = timing.mark(device)
            channel.start()
            channel.finish()
            seconds = timing.seconds_between(began, timing.mark(device))
            answers = team.gather((seconds, torch.equal(flat, ((pattern + len(times)) * of_ranks).float())))
            if wrong := [rank for rank, (_, is_right) in enumerate(answers) if not is_right]:
                team.fail_together(
                    f"An allreduce of {shown(size)} gave a wrong sum on {count(len(wrong), 'worker')}, such as worker "
                    f"{wrong[0]} on {hardware.hosts[wrong[0]]}. Do not train here. Check that all hosts have the same "
                    "Horovod, MPI and NCCL, and test their memory and network.",
                    HvdtrainError,
                )
            times.append(min(seconds for seconds, _ in answers))  # the last to arrive has waited for nobody
        yield Allreduce(bytes=size, seconds=(usual := max(1e-9, statistics.median(times[1:]))))
        if usual > _LONGEST_ALLREDUCE:
            return


def _product(hardware: Hardware) -> Callable[[], float]:
    """Returns a function that multiplies two matrices on the device, and returns how many operations that took."""
    side, device = 8192 if hardware.device.type == "cuda" else 768, hardware.device
    matrix = torch.rand(side, side, device=device, generator=torch.Generator(device).manual_seed(0))

    def work() -> float:
        with hardware.computing(training=True, is_usual=True):
            (matrix @ matrix)[0, 0].item()  # which waits for the device
        return 2 * side**3

    return work


def _reading(split: ImageSplit, rank: int) -> Callable[[], float]:
    """Returns a function that loads a few images and returns their number. Each worker reads different ones."""
    chance = np.random.default_rng(rank)
    place = int(chance.integers(len(split)))

    def work() -> float:
        nonlocal place
        place += 8
        rows = np.arange(place, place + 8) % len(split) if split.cache else chance.integers(len(split), size=8)
        split.load(BatchRequest(rows, rows.astype(np.uint64)))
        return len(rows)

    return work


def _rates(work: Callable[[], float], team: Team) -> list[Sequence[float]]:
    """Measures how much work each worker does in a second, in several rounds. All work at once, as in training."""

    def one_round() -> float:
        began, done = time.perf_counter(), 0.0
        while (seconds := time.perf_counter() - began) < _ROUND_SECONDS:
            done += work()
            heartbeat.beat()
        return done / seconds

    team.each(work)
    return list(zip(*(team.gather(team.each(one_round)) for _ in range(_ROUNDS)), strict=True))


def slowdowns(rates: Sequence[Sequence[float]]) -> list[float | None]:
    """Returns for each worker how many times as long as the median one it takes, or None unless it is always behind."""
    usual = [statistics.median_high(of_round) for of_round in zip(*rates, strict=True)]
    ratios = [sorted(theirs / mine for theirs, mine in zip(usual, own, strict=True)) for own in rates]
    return [statistics.median(own) if own[1] > SLOWER else None for own in ratios]


def _lines(found: Calibration, method: str) -> Iterator[str]:
    workers, hosts = found.workers, {worker.host for worker in found.workers}
    host_width, device_width = max(4, *map(len, hosts)), max(6, *(len(worker.device) for worker in workers))
    yield f"{count(len(workers), 'worker')} on {count(len(hosts), 'host')} ({found.engine}). {method}"
    yield f"worker  {'host':{host_width}}  {'device':{device_width}}    GFLOP/s   images/s"
    for rank, worker in enumerate(workers[:_MOST_ROWS]):
        place = f"{worker.host:{host_width}}  {worker.device:{device_width}}"
        yield f"{rank:6}  {place}  {worker.gflops:9,.0f}  {worker.images_per_s:9,.0f}"
    if len(workers) > _MOST_ROWS:
        yield f"The other {len(workers) - _MOST_ROWS:,} are in the file."
    if len(workers) == 1:
        yield "One worker has no network to check. Run this under the launcher of your job."
        return
    yield "allreduce       time     Gbit/s"
    for allreduce in found.allreduces:
        bandwidth = found.bandwidth_of(allreduce)
        rate = f"{bandwidth / GBIT:.4g}" if bandwidth else "-"
        yield f"{shown(allreduce.bytes):>9}  {span(allreduce.seconds):>9}  {rate:>9}"
    yield "All sums are right."
    slow = [
        f"Worker {rank} on {worker.host} takes {ratio:.1f} times as long as the others to {task}. Check its {suspect}, "
        "and what else runs there."
        for rank, worker in enumerate(workers)
        for ratio, task, suspect in (
            (worker.compute_slowdown, "compute", "device"),
            (worker.read_slowdown, "read", "disk"),
        )
        if ratio
    ]
    yield from slow or ["No worker is slower than the others."]
