"""Builds the training step of `Trainer`: the optimizer, its learning rate, and the sum over the workers."""

import torch
from torch import nn

from hvdtrain.config.schema import part
from hvdtrain.data.decoding.sizes import sides
from hvdtrain.data.loading.gpu_decode import images_of
from hvdtrain.errors import InputError
from hvdtrain.run.assembly import Components
from hvdtrain.run.session import Session
from hvdtrain.schedule import ScheduleSettings, peak_lr
from hvdtrain.step import optimizers
from hvdtrain.step.batchnorm import RunningStatistics
from hvdtrain.step.compiling import Compiled, CompileSettings
from hvdtrain.step.groups import GroupSettings, decay_groups
from hvdtrain.step.lr import LearningRate
from hvdtrain.step.overrides import Overrides
from hvdtrain.step.train_step import StepSettings, TrainStep
from hvdtrain.system.resources import LARGE_BLOCK, keep_freed_memory


def assemble_step(components: Components, overrides: Overrides, session: Session) -> TrainStep:
    config, model = components.config, components.model
    assert components.modes
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("The model has no parameter that requires a gradient, so there is nothing to train.")
    if config.sync_bn:
        _require_equal_shares(session)
    if overrides.optimizer:
        optimizer = overrides.optimizer(list(model.parameters()))
    else:
        optimizer = _built_in_optimizer(components, session)
    lr = LearningRate(optimizer, part(config, ScheduleSettings), overrides.scheduler)
    lr.fit_to(session.stepper.plan)
    update = session.distribute(model, optimizer, whole_model=True)
    exactness, team = session.exactness, session.team
    step = TrainStep(
        model=model,
        modes=components.modes,
        task=components.task,
        update=update,
        lr=lr,
        statistics=exactness.buffers(model) if exactness else RunningStatistics(model, team.cluster),
        hardware=components.hardware,
        team=team,
        settings=part(config, StepSettings),
        compiled=_compiled(components) if config.compile else None,
    )
    if not overrides.optimizer:
        grouping, classes = part(config, GroupSettings), len(components.data.classes)
        unfreezing = optimizers.Unfreezing(
            model, optimizer, grouping, classes=classes, can_grow=not overrides.scheduler
        )
        step.before_update.append(unfreezing)
    if components.hardware.device.type == "cpu":
        # Large activations come and go together. Large parameters' gradients and copies would leave holes among them.
        keep_freed_memory(large_blocks=all(p.nbytes < LARGE_BLOCK for p in components.model.parameters()))
    return step


def _compiled(components: Components) -> Compiled:
    config, images = components.config, images_of(components.data.train)
    settings = CompileSettings(
        is_repeatable=config.exact or config.deterministic,
        has_several_hosts=len(set(components.hardware.hosts)) > 1,
        has_own_images=images is not None,
        last_size=sides(images.sizes[-1]) if images and images.sizes else None,
    )
    return Compiled(components.model, components.task, settings)


def _built_in_optimizer(components: Components, session: Session) -> torch.optim.Optimizer:
    config, model, classes = components.config, components.model, len(components.data.classes)
    peak, _ = peak_lr(part(config, ScheduleSettings)) or (1.0, "")
    groups = decay_groups(model, part(config, GroupSettings), classes)
    only_in_loss = {*nn.ModuleList(components.task.modules).parameters()} - {*model.parameters()}
    if any(parameter.requires_grad for parameter in only_in_loss):
        session.notices.add("The loss has parameters that the optimizer lacks. To train them, pass optimizer=.")
    settings = part(config, optimizers.OptimizerSettings)
    return optimizers.build(model, groups, settings, peak, session.team, classes=classes)


def _require_equal_shares(session: Session) -> None:
    """Refuses --sync-bn unless all workers get equally many micro-batches, since each forward pass communicates."""
    plan, cluster = session.stepper.plan, session.team.cluster
    if cluster.elastic or session.config.compile:
        other = "an elastic job" if cluster.elastic else "--compile"
        raise InputError(f"--sync-bn does not work with {other}. Leave one of them out.")
    in_whole_step, in_last_step = plan.micro_batch_counts()
    if in_whole_step % cluster.size:
        which, remedy = "those of a step", f"Make the global batch a multiple of {plan.batch_size * cluster.size}"
    elif in_last_step % cluster.size:
        which, remedy = "those of an epoch's short last step", "Add --drop-last"
    else:
        return
    raise InputError(
        f"--sync-bn needs equally many micro-batches on all workers, and {which} cannot be shared evenly by "
        f"{cluster.size}. {remedy}."
    )
