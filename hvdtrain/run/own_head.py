"""Finds the head of a model that the user has written, if a setting or the data's classes depend on it."""

from functools import partial

from torch import nn

from hvdtrain.config.schema import TrainConfig, is_default
from hvdtrain.data.classes import Known
from hvdtrain.data.loading.prefetch import Prefetcher
from hvdtrain.data.split import Data
from hvdtrain.models import factory, heads
from hvdtrain.run import task_assembly, trial
from hvdtrain.run.data import has_left_out_classes, with_classes_inside
from hvdtrain.run.request import Request

_ACT_ON_THE_HEAD = ("new_head", "freeze_backbone", "head_init_std", "head_lr_factor")
_NEED_THE_HEAD = (*_ACT_ON_THE_HEAD, "weights", "layer_decay")


def find_head(
    request: Request, config: TrainConfig, model: nn.Module, data: Data, known: Known, prefetcher: Prefetcher
) -> Data:
    """Traces a user's model if the run depends on its head. Returns the data, with any classes that this settles."""
    overrides = request.overrides
    is_users = overrides.model is not None or factory.is_factory(config.arch)
    are_classes_open = has_left_out_classes(data, overrides)
    is_needed = config.optimizer == "muon" or not all(is_default(config, name) for name in _NEED_THE_HEAD)
    split = data.val if data.train is None else data.train  # an export has neither
    if not (is_users and split is not None and (is_needed or are_classes_open)):
        return data

    def trace(data: Data) -> bool:
        task = request.team.each(partial(task_assembly.plain_task, config, overrides, data, prefetcher.hardware.device))
        return trial.follow_data_flow(model, task, split, prefetcher, request.team)

    is_traced = trace(data)
    if are_classes_open:
        data = with_classes_inside(data, config, overrides, known, training=request.training)
        if is_traced and data.classes:  # they may single out one of several outputs
            trace(data)
    if request.training and not all(is_default(config, name) for name in _ACT_ON_THE_HEAD):
        request.team.each(partial(heads.require_clear, model))
    if is_needed and not is_traced and (head := heads.last_layer(model, heads.width(model, len(data.classes)))):
        request.notices.add(
            f"The model's head is taken to be its layer {head[0]!r}, from the order of definition, since a copy of "
            "the model could not be tried. If another layer gives the outputs, define that one last."
        )
    return data
