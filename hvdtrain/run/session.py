"""How an attempt at a run begins and ends. A first start, a resume and an elastic regrouping are all one path."""

import contextlib
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hvdtrain.callbacks import Callback
from hvdtrain.checkpoint import Checkpoint
from hvdtrain.cluster.base import Regroup
from hvdtrain.cluster.ending import Failure
from hvdtrain.cluster.team import Team
from hvdtrain.config import resolve as settings
from hvdtrain.config.schema import TrainConfig, given, layered
from hvdtrain.errors import HvdtrainError, InputError, Stopped
from hvdtrain.models import weights
from hvdtrain.models.modes import Switches
from hvdtrain.plan import Progress
from hvdtrain.reporting.console import Console
from hvdtrain.reporting.dashboards import dashboards
from hvdtrain.reporting.events import Started
from hvdtrain.reporting.profile import Profile
from hvdtrain.reporting.records import Records
from hvdtrain.run import defaults as presets
from hvdtrain.run import epoch_files
from hvdtrain.run import summary as describe
from hvdtrain.run.assembly import assemble
from hvdtrain.run.folder import RunFolder, default_path
from hvdtrain.run.training import Run
from hvdtrain.step.overrides import Parts
from hvdtrain.step.train_step import Learner
from hvdtrain.system.terminal import say

# After a regrouping, the former rank 0 may be slow to notice, and a network file system slower to free
# the lock of a host that has died.
_HANDOVER_SECONDS = 120
_MOST_LOSSES_WITHOUT_PROGRESS = 3


class Left(Stopped):
    """This worker leaves an elastic job, which goes on without it."""


@dataclass
class Memory:
    """What a worker of an elastic job carries from one attempt to the next."""

    committed: Checkpoint | None = None
    losses: int = 0  # of workers, since the last commit that got further
    switches: Switches | None = None  # as the user's model came, which is how a worker that joins will have it


@contextlib.contextmanager
def attempt(
    config: TrainConfig, parts: Parts, callbacks: Sequence[Callback], team: Team, memory: Memory
) -> Iterator[Run]:
    """Yields the run, ready to train and the same on all workers, and reports how the block ends."""
    with contextlib.ExitStack() as cleanup:
        yield _begin(config, parts, callbacks, team, memory, cleanup)


def _begin(
    config: TrainConfig,
    parts: Parts,
    callbacks: Sequence[Callback],
    team: Team,
    memory: Memory,
    cleanup: contextlib.ExitStack,
) -> Run:
    if parts.model is not None:
        memory.switches = memory.switches or Switches.of(parts.model)
        memory.switches.apply(parts.model)
    committed = _best_commit(team, memory)
    found = find_run(config, team, cleanup, lambda: _default_output(config, parts, team.cluster.group), committed)
    folder, saved = found.folder, found.saved

    job = assemble(found.config, parts, team, training=True, load_weights=not saved)
    with team.guard():
        learner = Learner(job, team, parts.optimizer, parts.scheduler)
        cleanup.callback(learner.close)
        run = Run(job, learner, callbacks, team, folder)
        if job.config.sync_bn:
            _require_lockstep(run)
    team.check()
    # Parameters, buffers and optimizer state all come from rank 0. Horovod's broadcast_optimizer_state is no use
    # here: it takes a real step on a fresh optimizer, and weight decay moves the weights.
    start = saved or team.lead(lambda: _first_state(run))
    team.each(lambda: run.restore(start))
    if saved and not committed and run.is_over and not (run.owes_validation or run.owes_test):
        _say_finished(run)
        return run

    with team.guard():
        cleanup.callback(job.supply.close)
        job.start_loaders([job.data.train, job.data.val, job.data.test])
        if folder:
            folder.begin(job.config)
    team.check()
    if team.cluster.elastic:
        _require_shared_folder(run)
    cleanup.enter_context(_ending(run, memory))
    _announce(run, found.notices)
    run.keep(start | {"settings": job.config.model_dump()}, save=bool(committed))
    team.check()
    run.meter.restart()
    return run


class Found(NamedTuple):
    config: TrainConfig  # with a saved run's settings
    output: str
    folder: RunFolder | None  # on rank 0
    saved: Checkpoint | None
    notices: list[str]


def find_run(
    config: TrainConfig,
    team: Team,
    cleanup: contextlib.ExitStack,
    default_output: Callable[[], str],
    committed: Checkpoint | None = None,
) -> Found:
    """Takes the run's folder, and gives all workers what there is to resume from."""
    configs = team.gather(config)
    team.each(lambda: settings.require_same(configs))
    output = team.lead(lambda: committed["settings"]["output"] if committed else config.output or default_output())
    folder = None
    if team.is_leader:
        folder = RunFolder(Path(output), lock_patience=_HANDOVER_SECONDS if committed else 0)
        cleanup.callback(folder.close)
    saved = committed or team.lead(lambda: folder.latest() if folder else None)
    notices: list[str] = []
    if saved:
        config, notices = team.each(lambda: settings.resumed(config, saved["settings"], output))
    return Found(layered([given(config), {"output": output}]), output, folder, saved, notices)


def _default_output(config: TrainConfig, parts: Parts, group: str) -> str:
    if config.checkpoint_format:
        return str(epoch_files.default_folder(config.checkpoint_format))
    origin = weights.read(config.weights)[1] if config.weights else weights.Origin()
    return str(
        default_path(layered([presets.brought(config, parts, origin), given(config)]).arch, group, resumable=True)
    )


def _first_state(run: Run) -> Checkpoint:
    pattern, learner = run.job.config.checkpoint_format, run.learner
    if pattern and (found := epoch_files.latest(pattern, run.plan.epochs)):
        epoch, path = found
        epoch_files.adopt(path, run.job.model, learner.optimizer)
        learner.statistics.restart()
        learner.update_average(1, is_warming_up=True)
        run.progress = Progress(epoch, 0, epoch * run.plan.steps_per_epoch)
        run.job.notices.append(f"Going on from {path}, after epoch {epoch}.")
    return run.snapshot()


def _best_commit(team: Team, memory: Memory) -> Checkpoint | None:
    """The newest commit that any worker holds. A death during a commit can leave some with the one before."""
    mine = memory.committed
    held = team.gather((mine["step"], mine["validated_step"], memory.losses) if mine else (-1, -1, 0))
    step, _, memory.losses = max(held)
    if memory.losses >= _MOST_LOSSES_WITHOUT_PROGRESS:
        team.fail_together(
            HvdtrainError(
                f"Workers died {memory.losses} times in a row without getting past step {step}, so the cause is not "
                "chance. The launcher's output shows how they ended. Fix that, and run the same command again."
            )
        )
    return team.cluster.broadcast(mine, root=held.index(max(held))) if step >= 0 else None


def _require_lockstep(run: Run) -> None:
    """Synchronised BatchNorm communicates in every forward pass, so a worker with one pass less would hang them all."""
    plan, cluster = run.plan, run.team.cluster
    if cluster.elastic or run.job.config.compile:
        other = "an elastic job" if cluster.elastic else "--compile"
        raise InputError(f"--sync-bn does not work with {other}. Leave one of them out.")
    whole, last = (count % cluster.size for count in plan.micro_batch_counts())
    if whole or last:
        remedy = f"Make the global batch a multiple of {plan.batch_size * cluster.size}" if whole else "Add --drop-last"
        which = "those of a step" if whole else "those of an epoch's short last step"
        raise InputError(
            f"--sync-bn needs equally many micro-batches on all workers, and {which} cannot be dealt evenly to "
            f"{cluster.size}. {remedy}."
        )


def _require_shared_folder(run: Run) -> None:
    """Any host of an elastic job may become rank 0."""
    token = run.path / run.team.lead(lambda: f".shared-{secrets.token_hex(8)}")

    def look() -> None:
        deadline = time.monotonic() + 5  # network file systems cache listings
        while not token.exists():
            if time.monotonic() > deadline:
                raise InputError(
                    f"This host does not see rank 0's {run.path}. An elastic job needs --output on a file system "
                    "that all hosts share."
                )
            time.sleep(0.1)

    try:
        run.team.lead(token.touch)
        run.team.each(look)
    finally:
        if run.folder:
            token.unlink(missing_ok=True)


def _say_finished(run: Run) -> None:
    if run.folder:
        is_whole = run.progress.epoch >= run.plan.epochs or not run.plan.is_over(run.progress)
        reason = "has finished" if is_whole else f"has reached --max-steps {run.plan.max_steps}"
        say("\n".join([f"{run.path} {reason}, so there is nothing to do.", *describe.outcome(run.result())]))
        if run.folder.status().get("state") != "finished":  # killed just after its last checkpoint
            run.set_status("finished", 0)


def _announce(run: Run, notices: list[str]) -> None:
    if not run.folder:
        return
    cluster, progress = run.team.cluster, run.progress
    header = [
        *describe.data_and_workers(run.job, cluster),
        describe.batch(run.plan, cluster.size, run.job.config.adaptive_batch),
        describe.rate(run.learner.rates),
        describe.run(run.plan, progress, run.path),
    ]
    scored = run.standing.validated_step, run.standing.tested_step
    event = Started(header, progress.step, *scored, run.plan.last_step(progress), run.plan.epochs, cluster.size)
    run.reporters = [Console(), Records(run.path), *dashboards(run.job.config, run.path)]
    if run.job.config.profile:
        run.reporters.append(Profile(run.path / "trace.json"))
    run.set_status("running", None)
    run.report(lambda reporter: reporter.started(event))
    for notice in (*run.folder.notices, *notices, *run.job.notices):
        run.notice(notice)


@contextlib.contextmanager
def _ending(run: Run, memory: Memory) -> Iterator[None]:
    began, first_step, summary = time.monotonic(), run.progress.step, []
    cluster = run.team.cluster
    try:
        yield
        run.finish_saving()
        run.set_status("finished", 0)
        speed = run.bottleneck.seconds and run.bottleneck.images / run.bottleneck.seconds
        summary = describe.finished(run.result(), run.plan, time.monotonic() - began, speed)
        summary[1:1] = run.bottleneck.verdict(run.job, run.plan.utilisation(cluster.size))
        summary += run.learner.batch.forecast(run.plan, run.progress)
    except (Regroup, Left):
        summary = [f"The workers are changing after step {run.progress.step:,}."]
        raise
    except Stopped:
        run.set_status("stopped", Stopped.exit_code)
        summary = describe.stopped(run.progress.step, run.path) + run.learner.batch.forecast(run.plan, run.progress)
        _end_reports(run, summary)
        run.team.check()  # a launcher kills rank 0 as soon as another worker exits
        raise
    except BaseException as error:
        if cluster.elastic and cluster.is_peer_loss(error) and run.committed:
            memory.losses = 1 + (memory.losses if run.committed["step"] == first_step else 0)
            summary = [f"A worker was lost. Going back to step {run.committed['step']:,}."]
            run.keep(run.committed, save=True)  # too few workers may be left to go on
        else:
            failure = Failure.of(error)
            run.set_status("failed", failure.exit_code, failure.message)
        raise
    finally:
        memory.committed = run.committed or memory.committed
        _end_reports(run, summary)


def _end_reports(run: Run, summary: list[str]) -> None:
    reporters, run.reporters = run.reporters, []
    for reporter in reporters:
        reporter.ended(summary)
