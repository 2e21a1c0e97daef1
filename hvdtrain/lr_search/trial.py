"""Runs one trial: the run's step and schedule in miniature, and then a loss on images that it has not seen."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from hvdtrain.cluster.base import Regroup
from hvdtrain.cluster.team import Votes
from hvdtrain.errors import Left, Stopped
from hvdtrain.models import buffers
from hvdtrain.plan.steps import Plan, Progress
from hvdtrain.run.training import Training
from hvdtrain.system import heartbeat
from hvdtrain.system.terminal import say

TakeStep = Callable[..., tuple[Votes, float]]  # trainer.py's `take_step`

_CHECK_EVERY = 10  # steps between looks at whether the trial has diverged


class Trial(NamedTuple):
    """A throwaway training with no callbacks and no folder. All workers call its methods together."""

    training: Training
    take_step: TakeStep

    def train(self, plan: Plan) -> bool:
        """Goes through the run's whole schedule in the plan's few steps. Returns False if the loss is not finite."""
        training, step_of_run = self.training, self.training.train_step
        stepper = training.session.stepper
        stepper.loader.plan = plan
        for step, my_micro_batches in stepper.steps(contextlib.nullcontext()):
            epochs_done = step_of_run.lr.schedule.epochs * plan.epochs_done(step.before)
            micro_batches = training.begin_step(step, my_micro_batches)
            votes, _ = self.take_step(step_of_run, step, micro_batches, epochs_done, self._my_votes)
            self._follow(votes)
            if votes.repeats_step:
                training.repeat_step(votes)
                stepper.loader.plan = dataclasses.replace(plan)  # a new plan object has the step loaded again
            elif step.after.step % _CHECK_EVERY == 0 and not math.isfinite(step_of_run.meter.read().loss):
                return False
        return True

    def loss(self, plan: Plan) -> float:
        """Returns the mean training loss over the plan's images, or infinity if that is not a finite number.

        The model stays in training mode, since BatchNorm's running statistics lag far behind after so few steps.
        """
        components, team = self.training.components, self.training.session.team
        model, task, hardware = components.model, components.task, components.hardware
        loader = self.training.session.stepper.loader
        loader.plan = plan
        self.training.train_step.merge()
        mine: list[tuple[float, int]] = []
        for step, my_micro_batches in loader.steps(Progress(), contextlib.nullcontext()):
            task.losses.begin_step(plan, step)
            with team.guard(), torch.no_grad():
                for batch, seed, *_ in my_micro_batches:
                    if batch.size:
                        hardware.seed(seed)
                        before = buffers.Snapshot(model)
                        with hardware.computing(training=True, is_usual=batch.size == plan.batch_size):
                            loss, _ = task.loss(model, task.mix(batch), training=True)
                        before.restore()
                        mine.append((float(loss), batch.size))
            self._follow(team.vote(self._my_votes()).result())
        everyones = [pair for theirs in team.gather(mine) for pair in theirs]
        if not everyones or not all(math.isfinite(value) for value, _ in everyones):
            return math.inf
        # fsum does not depend on the order, and so not on the number of workers.
        return math.fsum(value * size for value, size in everyones) / sum(size for _, size in everyones)

    def _my_votes(self) -> Votes:
        heartbeat.beat()
        session = self.training.session
        return Votes(stop=session.stop.is_requested, regroup=session.team.cluster.members_changed)

    def _follow(self, votes: Votes) -> None:
        if votes.stop:
            self.stop()
        if votes.regroup:
            raise Regroup

    def stop(self) -> None:
        """Ends the search after a stop signal. In an elastic job, the workers that have got none begin it again."""
        session = self.training.session
        team, leaves = session.team, session.stop.is_requested
        if team.cluster.elastic and team.vote(Votes(stop=leaves)).result().stop < team.cluster.size:
            raise Left if leaves else Regroup
        if team.is_leader:
            say("Stopped during the search for --lr. Nothing was saved, and the same command begins it again.")
        team.check()  # a launcher kills rank 0 as soon as another worker exits
        raise Stopped
