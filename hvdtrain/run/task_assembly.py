"""Builds a run's task: its loss, and what training adds to it."""

import torch
from torch import nn

from hvdtrain.config.schema import TrainConfig, part
from hvdtrain.data.split import Data
from hvdtrain.data.targets.base import LossSettings
from hvdtrain.data.targets.forms import target_form
from hvdtrain.data.targets.scale import Units
from hvdtrain.run import (
    balancing,
    teacher,
)
from hvdtrain.run.request import Request
from hvdtrain.step import mixing
from hvdtrain.step.losses import ClassWeights, Losses
from hvdtrain.step.overrides import Overrides
from hvdtrain.step.task import Task
from hvdtrain.system.device import Hardware


def asked_class_weights(request: Request, config: TrainConfig, data: Data, device: torch.device) -> ClassWeights | None:
    """Returns what --class-weights asks for, if the built-in loss is used for training."""
    team, overrides = request.team, request.overrides
    if not (request.training and data.train and overrides.loss is None and overrides.step is None):
        return None
    of_classes = team.lead(lambda: balancing.class_weights(config, data, request.notices))
    return ClassWeights(of_classes, team.each(data.train.targets), device) if of_classes else None


def _units(data: Data, device: torch.device) -> Units | None:
    return Units(data.target_scale, device) if data.target_scale else None


def plain_task(config: TrainConfig, overrides: Overrides, data: Data, device: torch.device) -> Task:
    losses = Losses(target_form(config), part(config, LossSettings))
    units = _units(data, device)
    return Task(losses, overrides.loss, overrides.step, len(data.classes), units=units, flip_tta=config.flip_tta)


def training_task(
    request: Request,
    config: TrainConfig,
    model: nn.Module,
    data: Data,
    hardware: Hardware,
    class_weights: ClassWeights | None,
    unknown_preprocessing: tuple[str, ...],
) -> Task:
    """Builds the loss with all that only training adds to it: class weights, mixup and CutMix, and a teacher."""
    team, overrides, classes = request.team, request.overrides, len(data.classes)
    settings = part(config, mixing.MixSettings)
    if overrides.transform is not None:
        settings = settings._replace(random_erase=0)
    augmentations = team.each(lambda: mixing.augmentations(settings, classes))
    distillation = None
    if config.teacher and overrides.step is None:
        distillation = teacher.distillation(config, data.classes, unknown_preprocessing, hardware, team)
        distillation.prepare(model)
    losses = Losses(target_form(config), part(config, LossSettings), class_weights)
    return Task(
        losses,
        overrides.loss,
        overrides.step,
        classes,
        augmentations=augmentations,
        distillation=distillation,
        units=_units(data, hardware.device),
        flip_tta=config.flip_tta,
    )
