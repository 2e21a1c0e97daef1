"""Chooses channels_last where there are convolutions for oneDNN or for tensor cores, and the model can take it."""

import copy
from collections.abc import Callable

import torch
from torch import nn

from hvdtrain.data.split import Batch
from hvdtrain.models.modes import evaluating
from hvdtrain.step.task import Task
from hvdtrain.system import seeding
from hvdtrain.system.device import Hardware

Example = Callable[[], Batch]


def pays(model: nn.Module, hardware: Hardware) -> bool:
    has_convolutions = any(isinstance(module, nn.Conv2d) for module in model.modules())
    return has_convolutions and (hardware.device.type == "cpu" or hardware.precision != "fp32")


def can_take_it(model: nn.Module, task: Task, hardware: Hardware, example: Example) -> bool:
    """Tries a copy of a model that we do not know. As a rule, what fails is `x.view(len(x), -1)`.

    A step function, a hook or a patched `forward` would reach from the copy into the user's own objects. A model
    that has one is not tried, and keeps the usual layout.
    """
    is_patched = any(x._forward_hooks or x._forward_pre_hooks or "forward" in vars(x) for x in model.modules())
    if task.has_own_step or is_patched:
        return False
    batch = example()
    if not batch.size:
        return True
    try:
        twin = copy.deepcopy(model)
        hardware.lay_out_model(twin)
        with torch.no_grad(), seeding.preserved():
            task.outputs(twin.eval(), batch)
    except Exception:  # a fault that has nothing to do with the layout shows in the first real pass
        return False
    return True


def give_shapes(model: nn.Module, task: Task, example: Example) -> None:
    """Lazy layers have no parameters until their first pass, which a plain loop must take beforehand too."""
    if any(isinstance(parameter, nn.UninitializedParameter) for parameter in model.parameters()):
        batch = example()
        with torch.no_grad(), evaluating(model):
            if batch.size:
                task.try_out(model, batch)
