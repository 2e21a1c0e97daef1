"""Words what a dry run has measured and estimated."""

import shutil
from pathlib import Path

import psutil

from hvdtrain.forecast import scaling
from hvdtrain.forecast.estimate import Estimate
from hvdtrain.forecast.read_only import nearest_existing
from hvdtrain.forecast.stand_in import StandIn
from hvdtrain.forecast.timed_steps import Measurements
from hvdtrain.plan.steps import Plan
from hvdtrain.run.summary import count
from hvdtrain.run.training import Training
from hvdtrain.schedule import Schedule
from hvdtrain.system.limits import free_memory, shown
from hvdtrain.system.terminal import duration


def span(seconds: float) -> str:
    if seconds < 1:
        return f"{1000 * seconds:.3g} ms" if seconds < 0.9995 else "1 s"
    return f"{seconds:.3g} s" if seconds < 60 else duration(seconds)


def lr_curve(schedule: Schedule) -> str:
    end = schedule.epochs
    turns = schedule.milestones[:4] if schedule.decay == "step" else (end / 4, end / 2, 3 * end / 4)
    epochs = sorted({epoch for epoch in (0, schedule.warmup, *turns) if epoch < end})
    rates = [f"{schedule.lr(epoch):.3g} at {epoch:g}" for epoch in epochs]
    return f"curve    by epoch: {', '.join(rates)}, {round(schedule.lr(end - 1e-6), 10):.3g} at the end"


def forecast(training: Training, plan: Plan, measured: Measurements, found: Estimate) -> list[str]:
    cluster, steps, memory = training.session.team.cluster, measured.steps, measured.memory
    images = min(plan.global_batch, plan.epoch_images)
    step, loaders = found.pace.step(plan, images, cluster.size), training.components.prefetcher.processes
    whose = "worker 0's share of " if isinstance(cluster, StandIn) else ""
    who_loads = f"has {count(loaders, 'loader')}" if loaders else "loads the images itself"
    lines = [
        f"measured {whose}{count(steps.timed, 'step')}: {span(steps.pace.image * plan.batch_size)} for a micro-batch, "
        f"{steps.data_wait / steps.pace.image:.0%} of it waiting for data, and {span(steps.pace.update)} for an update",
        f"loading  {span(measured.loading)} of a core for an image: a worker needs {found.loader_cores:.2g} cores for "
        f"it, and {who_loads}",
    ]
    if isinstance(cluster, StandIn):
        size, (seconds, _) = sum(bucket.size for bucket in steps.buckets), found.communication
        lines += [
            f"traffic  {shown(size)} of gradients a step; a worker sends {shown(scaling.traffic(size, cluster.size))} "
            f"in {span(seconds)}, of which the backward pass hides {found.communication.hidden_share:.0%}",
            f"scaling  efficiency {found.efficiency:.0%} on {count(cluster.size, 'worker')}",
        ]
    return [
        *lines,
        f"memory   {shown(memory.worker)} for a worker, and {shown(memory.leader)} for rank 0 while it saves"
        + (f"; {shown(memory.loaders)} for a worker's loaders" if loaders else "")
        + (f"; {shown(memory.device)} on its GPU" if memory.device else ""),
        f"disk     {shown(measured.checkpoint_bytes)} for a checkpoint, and at most {shown(found.disk)} for all",
        f"time     {span(step)} a step ({images / step:,.0f} images/s); {span(found.training + found.between_epochs)} "
        f"an epoch, {span(found.between_epochs)} of it to validate and save; {span(found.remaining)} for the "
        + ("rest of the run" if training.session.stepper.progress.step else "run"),
        *(f"{'' if number else 'assumed':9}{text}" for number, text in enumerate(found.assumptions)),
    ]


def note_shortages(training: Training, measured: Measurements, found: Estimate) -> None:
    """Warns if the disk or the host's memory looks too small. That is no error, since a real run would still start."""
    session, memory = training.session, measured.memory
    cluster, path, notices = session.team.cluster, session.output, session.notices
    if isinstance(path, Path) and (free := shutil.disk_usage(nearest_existing(path)).free) < found.disk:
        notices.add(f"The disk of {path} has only {shown(free)} free. Free some space, or choose another --output.")
    needed = cluster.local_size * (memory.worker + memory.loaders) + memory.leader - memory.worker
    at_hand = free_memory() + psutil.Process().memory_info().rss + memory.loaders
    if isinstance(cluster, StandIn) and needed > at_hand:
        notices.add(
            f"{cluster.local_size} workers need {shown(needed)} of memory, and this host has {shown(at_hand)}. "
            "Lower --batch-size or --loader-workers, or run fewer workers on a host."
        )
