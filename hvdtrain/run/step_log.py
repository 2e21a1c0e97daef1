"""Records the steps, and watches them for a loss that is not finite, unreadable images and what limits the speed."""

import math

from hvdtrain.data.split import most_unreadable
from hvdtrain.data.unreadable import SkippedImages
from hvdtrain.errors import HvdtrainError
from hvdtrain.plan.steps import Step
from hvdtrain.reporting.events import Trained
from hvdtrain.results import FitResult
from hvdtrain.run import consistency, summary
from hvdtrain.run.assembly import Components
from hvdtrain.run.bottleneck import Bottleneck
from hvdtrain.run.learning import LearningCheck
from hvdtrain.run.session import Session
from hvdtrain.step.meter import Meter, Reading


class StepLog:
    """Turns the meter's readings into records. All workers call its methods together."""

    def __init__(self, session: Session, components: Components, meter: Meter) -> None:
        self._session, self._components, self._meter = session, components, meter
        self._team, self._config = session.team, components.config
        self._bottleneck, self._learning = Bottleneck(), LearningCheck()
        self._unlogged: tuple[Step, float] | None = None  # the last step and its learning rate, until they are logged
        self.unreadable = SkippedImages()

    def add(self, step: Step, lr: float) -> None:
        """Notes a finished step, and writes a record if one is due."""
        self._unlogged = step, lr
        self._session.recorder.report(lambda reporter: reporter.stepped(step.after.step))
        # The first step's record shows early that the run works, and keeps start-up out of the next one.
        if step.after.step % self._config.log_every == 0 or step.after.step == 1:
            self.write()

    def write(self, *, carries_on: bool = False) -> None:
        """Records the steps since the last record, and ends the run if their loss is not finite.

        With `carries_on` they are only checked now, and count in the next record.
        """
        if not self._unlogged:
            return
        (step, lr), self._unlogged = self._unlogged, None
        reading = self._meter.read(carries_on=carries_on)
        if not carries_on or self._session.stepper.plan.is_over(step.after):
            self._report_steps(step, lr, reading)
        self._note_unreadable(reading.skipped)
        if not math.isfinite(reading.loss):
            problem = f"The loss is {reading.loss} by step {step.after.step}."
            self._team.fail_together(f"{problem} {consistency.DIVERGED}", HvdtrainError)

    def _report_steps(self, step: Step, lr: float, reading: Reading) -> None:
        plan = self._session.stepper.plan
        event = Trained(
            step=step.after.step,
            epoch=step.before.epoch,
            epochs_done=plan.epochs_done(step.after),
            lr=lr,
            loss=reading.loss,
            acc1=reading.acc1,
            images=reading.images,
            global_batch=plan.global_batch,
            world_size=self._team.cluster.size,
            images_per_s=reading.images / reading.seconds,
            data_wait=reading.data_wait,
            compute=1 - reading.data_wait - reading.communication_wait,
            communication_wait=reading.communication_wait,
            more=self._session.stepper.batch.values(),
        )
        self._session.recorder.report(lambda reporter: reporter.trained(event))
        self._learning.add(reading)
        if slow_worker := self._bottleneck.add(reading, self._components.hardware.hosts):
            self._session.notices.add(slow_worker)

    def _note_unreadable(self, skipped: list[str]) -> None:
        self._session.notices.extend(self.unreadable.add(skipped))
        size, share = self._session.stepper.plan.size, self._config.max_unreadable
        if len(self.unreadable) > most_unreadable(size, share):
            self._team.fail_together(
                f"{len(self.unreadable):,} of the {size:,} training images are unreadable: over "
                f"--max-unreadable {share:g}. `hvdtrain check-data` lists them. Repair them, or raise the limit."
            )

    def closing_lines(self, result: FitResult, seconds: float) -> list[str]:
        """Sums up a finished run, with advice on its learning or its speed."""
        plan, components = self._session.stepper.plan, self._components
        speed = self._bottleneck.images_per_s
        first_line, *rest = summary.finished(result, plan, seconds, speed, components.data.classes)
        # A run that has learnt nothing gets no advice on how to go faster.
        advice = self._learning.verdict(components, result)
        advice = advice or self._bottleneck.verdict(components, plan.utilisation(self._team.cluster.size))
        return [first_line, *self.unreadable.summary(), *advice, *rest]
