"""`--dry-run`: the real start, up to the first write, and then a rehearsal in place of the training."""

import contextlib
from collections.abc import Iterator
from functools import partial

import torch

from hvdtrain.cluster.ending import Failure
from hvdtrain.cluster.team import Team
from hvdtrain.config import TrainConfig
from hvdtrain.errors import InputError, is_out_of_memory
from hvdtrain.forecast import stand_in, wording
from hvdtrain.forecast.estimate import Target, estimate
from hvdtrain.forecast.read_only import DryLaunch
from hvdtrain.forecast.timed_steps import rehearse
from hvdtrain.run import defaults, summary
from hvdtrain.run.assembly import assemble
from hvdtrain.run.session import Session
from hvdtrain.run.startup import join, launching
from hvdtrain.run.training import Run
from hvdtrain.step.overrides import Overrides
from hvdtrain.system.resources import usable_cores
from hvdtrain.system.terminal import note, say


def dry_run(config: TrainConfig, target: Target) -> None:
    team, overrides = join(config, None), Overrides()
    output = partial(defaults.output, config, overrides, team.cluster.group, claims=False)
    with launching(config, team, output, DryLaunch) as launch, contextlib.ExitStack() as cleanup:
        assert isinstance(launch, DryLaunch)
        session, neighbours = Session(launch, cleanup), list[int]()
        if (target.workers or 1) > 1:
            session.team = Team(planned := _stand_in(config, target))
            neighbours = cleanup.enter_context(stand_in.share_of_cores(planned.local_size))
        with _refusing_what_does_not_fit():
            job = assemble(
                session.config, overrides, team, training=True, resumed=session.origin, planned=session.team.cluster
            )
            run = session.team.each(lambda: Run(session, job, overrides, ()))
            session.broadcast(run)
            if _start(run, launch):
                plan, progress = session.plan, session.progress
                with stand_in.kept_busy(neighbours):
                    rehearsal = rehearse(run)
                if team.is_leader:
                    found = estimate(run, plan, progress, rehearsal, target)
                    say("\n".join(wording.forecast(run, plan, rehearsal, found)))
                    for notice in wording.shortages(run, rehearsal, found):
                        note(notice)
        if team.is_leader:
            say(f"This was a dry run. Nothing was written to {session.path}.")
        team.check()


def _stand_in(config: TrainConfig, target: Target) -> stand_in.StandIn:
    """The hosts are taken to be like this one."""
    assert target.workers
    on_gpu = config.device != "cpu" and torch.cuda.is_available()
    per_host = target.workers_per_host or (torch.cuda.device_count() if on_gpu else usable_cores())
    return stand_in.StandIn(target.workers, min(target.workers, per_host))


def _start(run: Run, launch: DryLaunch) -> bool:
    """Says what the real start would. Returns whether there are steps to take."""
    session, job, folder = run.session, run.job, launch.folder
    plan, progress = session.plan, session.progress
    if run.has_ended or plan.is_over(progress):
        if folder:
            rest = "there is nothing to do" if run.has_ended else "only its last scoring is left"
            say("\n".join([f"{session.path} has finished, so {rest}.", *run.outcome(None)]))
        return False
    with session.team.guard():
        session.cleanup.callback(job.prefetcher.close)
        session.notices += job.prefetcher.start(job.data.splits.values(), must=bool(job.config.loader_workers))
        if folder:
            folder.begin(job.config)
    session.team.check()
    if folder:
        start = "it would resume" if progress.step else "it would be a new run"
        lines = [wording.curve(run.train_step.lr.schedule), f"{summary.run(plan, progress, session.path)}; {start}"]
        say("\n".join([*run.header(), *lines]))
        for notice in [*folder.notices, *session.notices, *job.notices]:
            note(notice)
    return True


@contextlib.contextmanager
def _refusing_what_does_not_fit() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            error._hvdtrain_failure = Failure(Failure.of(error).message, InputError.exit_code)  # type: ignore[union-attr]
        raise
