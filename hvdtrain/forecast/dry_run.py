"""Runs `--dry-run`: the real start up to its first write, and then a few timed steps in place of the training."""

import contextlib
from collections.abc import Iterator

import torch

from hvdtrain.cluster.ending import Failure
from hvdtrain.cluster.team import Team
from hvdtrain.config import TrainConfig
from hvdtrain.errors import InputError, is_out_of_memory
from hvdtrain.forecast import stand_in, wording
from hvdtrain.forecast.estimate import Target, estimate
from hvdtrain.forecast.read_only import read_only_folder
from hvdtrain.forecast.timed_steps import measure
from hvdtrain.lr_search.search import announce_search
from hvdtrain.run import summary
from hvdtrain.run.startup import join, working
from hvdtrain.run.training import Training
from hvdtrain.run.training_start import start_training
from hvdtrain.step.overrides import Overrides
from hvdtrain.system.resources import usable_cores
from hvdtrain.system.terminal import note, say, say_lines


def dry_run(config: TrainConfig, target: Target) -> None:
    team = join(config, None)
    with working(config, team, is_dry_run=True) as worker, contextlib.ExitStack() as cleanup:
        planned: Team | None = None
        neighbours_cores: list[int] = []
        if (target.workers or 1) > 1:
            planned = Team(_stand_in(config, target))
            neighbours_cores = cleanup.enter_context(stand_in.share_of_cores(planned.cluster.local_size))
        with _refusing_what_does_not_fit():
            training = start_training(
                config,
                Overrides(),
                (),
                worker,
                cleanup,
                choose_lr=announce_search,
                open_folder=read_only_folder,
                planned=planned,
            )
            if _begin(training):
                _forecast(training, target, neighbours_cores)
        if team.is_leader:
            say(f"This was a dry run. Nothing was written to {training.session.output}.")
        team.check()


def _stand_in(config: TrainConfig, target: Target) -> stand_in.StandIn:
    """Returns a pretended cluster of the target's size, whose hosts are taken to be like this one."""
    assert target.workers
    on_gpu = config.device != "cpu" and torch.cuda.is_available()
    per_host = target.workers_per_host or (torch.cuda.device_count() if on_gpu else usable_cores())
    return stand_in.StandIn(target.workers, min(target.workers, per_host))


def _begin(training: Training) -> bool:
    """Restores the run and prints the header that a real start would. Returns whether there are steps to take."""
    session, stepper = training.session, training.session.stepper
    restored = session.checkpointer.restore(training, session.notices)
    if training.has_ended or stepper.is_over:
        if session.team.is_leader:
            rest = "there is nothing to do" if training.has_ended else "only its last scoring is left"
            say("\n".join([f"{session.output} has finished, so {rest}.", *training.outcome(None)]))
        return False
    session.prepare(training, restored)
    if session.team.is_leader:
        run_line = summary.run_line(stepper.plan, stepper.progress, session.output)
        start = "it would resume" if stepper.progress.step else "it would be a new run"
        say("\n".join([*training.header(), wording.lr_curve(training.train_step.lr.schedule), f"{run_line}; {start}"]))
        session.notices.show_with(note)
    return True


def _forecast(training: Training, target: Target, neighbours_cores: list[int]) -> None:
    session = training.session
    plan, progress = session.stepper.plan, session.stepper.progress  # measuring changes the plan
    with stand_in.kept_busy(neighbours_cores):
        measured = measure(training)
    if session.team.is_leader:
        found = estimate(training, plan, progress, measured, target)
        say_lines(wording.forecast(training, plan, measured, found), indent=len("measured "))
        wording.note_shortages(training, measured, found)


@contextlib.contextmanager
def _refusing_what_does_not_fit() -> Iterator[None]:
    """Makes running out of memory end with the exit code of a wrong flag, which is what it means in a dry run."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            error._hvdtrain_failure = Failure(Failure.of(error).message, InputError.exit_code)  # type: ignore[union-attr]
        raise
