"""Puts Trainer's step together: the optimizer, its learning rate, and the sum over the workers."""

from torch import nn

from hvdtrain.config.schema import part
from hvdtrain.errors import InputError
from hvdtrain.run.assembly import Job
from hvdtrain.run.session import Session
from hvdtrain.schedule import ScheduleSettings, peak_lr
from hvdtrain.step import optimizers
from hvdtrain.step.batchnorm import RunningStatistics
from hvdtrain.step.groups import GroupSettings, decay_groups
from hvdtrain.step.lr import LearningRate
from hvdtrain.step.overrides import Overrides
from hvdtrain.step.train_step import StepSettings, TrainStep


def assemble_step(job: Job, overrides: Overrides, session: Session) -> TrainStep:
    config, model, grouping = job.config, job.model, part(job.config, GroupSettings)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("The model has no parameter that requires a gradient, so there is nothing to train.")
    factory, scheduler = overrides.optimizer, overrides.scheduler
    of_lr = part(config, ScheduleSettings)
    if factory:
        optimizer = factory(list(model.parameters()))
    else:
        peak, _ = peak_lr(of_lr) or (1.0, "")
        optimizer = optimizers.build(decay_groups(model, grouping), part(config, optimizers.OptimizerSettings), peak)
        if any(p.requires_grad for p in {*nn.ModuleList(job.task.modules).parameters()} - {*model.parameters()}):
            job.notices.append("The loss has parameters that the optimizer lacks. To train them, pass optimizer=.")
    lr = LearningRate(optimizer, of_lr, scheduler)
    assert job.data.train and job.modes
    session.load(config, job.data.train, job.prefetcher)
    lr.fit_to(session.plan)
    update = session.distribute(model, optimizer, whole_model=True)
    statistics = (
        session.exactness.buffers(model) if session.exactness else RunningStatistics(model, session.team.cluster)
    )
    step = TrainStep(
        model, job.modes, job.task, update, lr, statistics, job.hardware, session.team, part(config, StepSettings)
    )
    session.cleanup.callback(step.close)
    if not factory:
        step.before_update.append(optimizers.Unfreezing(model, optimizer, grouping, can_grow=not scheduler))
    if config.sync_bn:
        _require_lockstep(session)
    return step


def _require_lockstep(session: Session) -> None:
    """Synchronised BatchNorm communicates in every forward pass, so a worker with one pass less would hang them all."""
    plan, cluster = session.plan, session.team.cluster
    if cluster.elastic or session.config.compile:
        other = "an elastic job" if cluster.elastic else "--compile"
        raise InputError(f"--sync-bn does not work with {other}. Leave one of them out.")
    whole, last = (count % cluster.size for count in plan.micro_batch_counts())
    if whole or last:
        remedy = f"Make the global batch a multiple of {plan.batch_size * cluster.size}" if whole else "Add --drop-last"
        which = "those of a step" if whole else "those of an epoch's short last step"
        raise InputError(
            f"--sync-bn needs equally many micro-batches on all workers, and {which} cannot be shared evenly by "
            f"{cluster.size}. {remedy}."
        )
