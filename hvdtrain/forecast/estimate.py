"""Extrapolates from a dry run's measurements to the whole run, and lists what that had to assume."""

import dataclasses
import math
import shutil
from typing import NamedTuple

from hvdtrain.forecast import scaling
from hvdtrain.forecast.calibration import Calibration
from hvdtrain.forecast.scaling import GBIT, Communication, Network, Pace
from hvdtrain.forecast.stand_in import StandIn
from hvdtrain.forecast.timed_steps import Measurements
from hvdtrain.plan.steps import Plan, Progress
from hvdtrain.run.summary import count
from hvdtrain.run.training import Training

# A usual cluster's network; and what two CPU workers on one host achieve.
FOR_GPUS, FOR_CPUS = Network(100 * GBIT, 1e-4), Network(10 * GBIT, 5e-4, copy_rate=10 * GBIT)


class Target(NamedTuple):
    """The cluster for which the user has asked a dry run to forecast."""

    workers: int | None = None
    workers_per_host: int | None = None
    bandwidth: float | None = None
    calibration: Calibration | None = None


class Estimate(NamedTuple):
    pace: Pace
    communication: Communication
    efficiency: float
    loader_cores: float  # with which a worker would not wait
    training: float  # seconds of an epoch
    between_epochs: float  # for a validation and a checkpoint
    remaining: float
    disk: int
    assumptions: list[str]


def estimate(training: Training, plan: Plan, progress: Progress, measured: Measurements, target: Target) -> Estimate:
    components, cluster, steps = training.components, training.session.team.cluster, measured.steps
    config, workers, pace, communication = components.config, cluster.size, steps.pace, Communication()
    assumptions: list[str] = []
    computing = pace.image - steps.data_wait
    if loaders := components.prefetcher.processes:  # a short rehearsal lives on what they have loaded ahead
        pace = dataclasses.replace(pace, image=max(pace.image, measured.loading / loaders))
    if isinstance(cluster, StandIn):
        network, slowdown, assumptions = _cluster(target, cluster, on_gpu=components.hardware.device.type == "cuda")
        blocking = round(steps.blocking_sums * plan.global_batch / workers)
        communication = scaling.communication(steps.buckets, blocking, network, workers, steps.blocking_bytes)
        pace = dataclasses.replace(pace, exposed=communication.exposed, slowdown=slowdown)
    if config.adaptive_batch:
        assumptions.append("a batch that stays as it is now")
    sides = getattr(components.data.train, "sides", ())
    if len(set(sides)) > 1:
        assumptions.append("smaller crops that are faster by their area")

    def scoring(images: int) -> float:
        size = components.evaluation.batch_size
        return min(images, size * math.ceil(math.ceil(images / size) / workers)) * measured.validation * pace.slowdown

    validation = scoring(len(components.data.val or ())) * len(training.train_step.weights_to_validate())
    left = scaling.remainder(plan, progress, config.validate_every, sides)
    epoch_seconds = pace.epoch(plan, workers)
    remaining = left.epochs * epoch_seconds + left.validations * validation + scoring(len(components.data.test or ()))
    # last.pt, previous.pt, best.pt, and the one that is being written.
    files = 4 if components.data.val else 3
    if config.checkpoint_format:
        files += left.checkpoints
    return Estimate(
        pace=pace,
        communication=communication,
        efficiency=pace.efficiency(plan, workers),
        loader_cores=measured.loading / computing if computing > 0 else 0,
        training=epoch_seconds,
        between_epochs=validation / config.validate_every + measured.checkpoint_seconds,
        remaining=remaining + left.checkpoints * measured.checkpoint_seconds,
        disk=files * measured.checkpoint_bytes,
        assumptions=assumptions,
    )


def _cluster(target: Target, cluster: StandIn, *, on_gpu: bool) -> tuple[Network, float, list[str]]:
    """Returns the target's network, how many times as slow its slowest worker is, and what was assumed for both."""
    network, slowdown, source = FOR_GPUS if on_gpu else FOR_CPUS, 1.0, "a guess: give --bandwidth or --calibration"
    known = target.calibration
    if known and len(known.workers) > 1:
        network, source = network._replace(bandwidth=known.bandwidth, latency=known.latency), "as calibrated"
    if known:
        slowdown = max(worker.compute_slowdown or 1 for worker in known.workers)
    if target.bandwidth:
        network, source = network._replace(bandwidth=target.bandwidth), "the bandwidth as given"
    # horovodrun prefers MPI, which polls for as long as a sum lasts, on a core that a CPU worker would compute on.
    polls = not on_gpu and ("MPI" in known.engine if known else bool(shutil.which("mpirun")))
    if polls or (not on_gpu and known and len({worker.host for worker in known.workers}) == 1):
        network = network._replace(copy_rate=network.bandwidth)
    milliseconds = 1e3 * network.allreduce_seconds(0, cluster.size)
    assumptions = [f"{network.bandwidth / GBIT:.3g} Gbit/s and {milliseconds:.2g} ms for an allreduce ({source})"]
    if polls:
        assumptions.append("MPI, whose polling lets a CPU worker hide no traffic; Gloo may hide some")
    assumptions += [
        f"hosts like this one, with {count(cluster.local_size, 'worker')} on each",
        f"one worker {slowdown:.1f} times as slow, as calibrated" if slowdown > 1 else "no slow worker",
        "storage that feeds all workers as it fed this one",
    ]
    return network, slowdown, assumptions
