"""Chooses between the channels_last and the usual memory format, for a model and its inputs."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from hvdtrain.data.loading.prefetch import Prefetcher
from hvdtrain.data.split import Batch, Split
from hvdtrain.models.modes import evaluating
from hvdtrain.run import trial
from hvdtrain.step.task import Task
from hvdtrain.system import seeding
from hvdtrain.system.device import Hardware

Example = Callable[[], Batch]


def choose(
    model: nn.Module, task: Task, split: Split | None, prefetcher: Prefetcher, *, asked: bool | None, needs_trial: bool
) -> None:
    """Sets the hardware's `channels_last` as the user has asked, or else where it is faster and the model allows it."""
    hardware = prefetcher.hardware
    example = partial(trial.example, split, prefetcher)
    _initialise_lazy_layers(model, task, example)
    hardware.channels_last = _is_faster(model, hardware) if asked is None else asked
    if asked is None and hardware.channels_last and needs_trial:
        hardware.channels_last = _works(model, task, hardware, example)


def _is_faster(model: nn.Module, hardware: Hardware) -> bool:
    """Tells whether the model has convolutions that channels_last speeds up: on a CPU, or on tensor cores."""
    has_convolutions = any(isinstance(module, nn.Conv2d) for module in model.modules())
    return has_convolutions and (hardware.device.type == "cpu" or hardware.precision != "fp32")


def _works(model: nn.Module, task: Task, hardware: Hardware, example: Example) -> bool:
    """Tries channels_last on a copy of an unknown model. As a rule, what fails is `x.view(len(x), -1)`.

    A model that cannot be tried safely keeps the usual format.
    """
    if not trial.is_safe(model, task):
        return False
    batch = example()
    if not batch.size:
        return True
    try:
        throwaway = copy.deepcopy(model)
        hardware.lay_out_model(throwaway)
        with torch.no_grad(), seeding.preserved():
            task.outputs(throwaway.eval(), batch)
    except Exception:  # a fault that has nothing to do with the format shows in the first real pass
        return False
    return True


def _initialise_lazy_layers(model: nn.Module, task: Task, example: Example) -> None:
    """Runs one forward pass if the model has lazy layers, which have no parameters until then."""
    if any(isinstance(parameter, nn.UninitializedParameter) for parameter in model.parameters()):
        batch = example()
        with torch.no_grad(), evaluating(model):
            if batch.size:
                task.try_out(model, batch)
